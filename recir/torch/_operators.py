"""The operators `recir::run`, `recir::run_backward` and `recir::step`.

Each takes a program's description and `tensors`: the inputs, the weights, and the state if there is
one. `wanted` says which of those need a gradient. `ragged` is the mask, the resets, the offsets and
whether to reverse.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from recir.api.arguments import MAX_THREADS
from recir.api.sequences import Selection
from recir.errors import UsageError
from recir.torch._program import Call, Program, Pullback, program_of

_RUN = "str program, Tensor[] tensors, Tensor? lengths, bool[] wanted"
_RAGGED = "Tensor? mask, Tensor? reset, Tensor? offsets, bool reverse"

library = torch.library.Library("recir", "DEF")
library.define("step(str program, Tensor[] tensors) -> Tensor[]")
library.define(f"run({_RUN}, {_RAGGED}) -> Tensor[]")
library.define(f"run_backward({_RUN}, Tensor ticket, Tensor[] gradients, {_RAGGED}) -> Tensor[]")

# An operator cannot return a pullback. `run` returns a one-element ticket in its place, which
# autograd saves; the pullback is kept under the ticket's address until that memory is freed.
_pullbacks: dict[int, tuple[object, Pullback]] = {}


class _Lent:
    """`Tensor.numpy()` makes a storage unresizable for good, and FSDP frees one by resizing it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.resolve_neg()

    def __dlpack__(self, **_: Any) -> Any:
        return to_dlpack(self._tensor)


def _array(value: Any) -> Any:
    return np.from_dlpack(_Lent(value)) if isinstance(value, Tensor) else value


def _call(program: Program, tensors: list[Tensor], *selection: Any) -> Call:
    inputs, weights, state = program.split(list(map(_array, tensors)))
    return Call(
        inputs,
        weights,
        state,
        Selection(*map(_array, selection)),
        min(torch.get_num_threads(), MAX_THREADS),
        tensors[len(inputs)].untyped_storage() if weights else program,
    )


def computed(description: str, tensors: list[Tensor], selection: Selection) -> list[Tensor]:
    """The rows and the final state, without an operator that a tracer would see."""
    program = program_of(description)
    return list(map(torch.from_numpy, program.run(_call(program, tensors, *selection))))


def _question(description: str, tensors: list[Tensor], wanted: list[bool]) -> object:
    """Equal for two calls that want the same gradients and have their inputs in the same memory."""
    inputs, _, _ = program_of(description).split(tensors)
    return description, list(wanted), [(x.data_ptr(), x.shape, x.stride()) for x in inputs]


@torch.library.impl(library, "step", "CPU")
def _step(description: str, tensors: list[Tensor]) -> list[Tensor]:
    program = program_of(description)
    return list(map(torch.from_numpy, program.step(_call(program, tensors))))


@torch.library.impl(library, "run", "CPU")
def _run(
    description: str,
    tensors: list[Tensor],
    lengths: Tensor | None,
    wanted: list[bool],
    *ragged: Any,
) -> list[Tensor]:
    """The rows, the final state and the ticket."""
    program, ticket = program_of(description), np.zeros(1, np.int64)
    call = _call(program, tensors, lengths, *ragged)
    if any(wanted):
        results, pullback = program.vjp(call, wanted)
        _pullbacks[ticket.ctypes.data] = _question(description, tensors, wanted), pullback
        weakref.finalize(ticket, _pullbacks.pop, ticket.ctypes.data)
    else:
        results = program.run(call)
    return list(map(torch.from_numpy, [*results, ticket]))


@torch.library.impl(library, "run_backward", "CPU")
def _run_backward(
    description: str,
    tensors: list[Tensor],
    lengths: Tensor | None,
    wanted: list[bool],
    ticket: Tensor,
    gradients: list[Tensor],
    *ragged: Any,
) -> list[Tensor]:
    """The wanted gradients, given those of the rows and of the final state's floats."""
    question, pullback = _pullbacks.get(ticket.data_ptr(), (None, None))
    # Saved tensors may have been copied or recomputed, and the memory that it reads reused.
    if pullback is None or question != _question(description, tensors, wanted):
        program = program_of(description)
        _, pullback = program.vjp(_call(program, tensors, lengths, *ragged), wanted)
    dy, *dstate = (gradient.numpy(force=True) for gradient in gradients)
    pairs = zip(pullback(dy, dstate), itertools.compress(tensors, wanted), strict=True)
    return [torch.from_numpy(np.asarray(found)).reshape(tensor.shape) for found, tensor in pairs]


def _empty_results(description: str, x: Tensor, streams: int) -> list[Tensor]:
    program = program_of(description)
    states = (
        x.new_empty((streams, *shape), dtype=torch.int64 if name in program.integers else x.dtype)
        for name, shape in program.state_shapes.items()
    )
    return [x.new_empty((*x.shape[:-1], program.rec.out_width)), *states]


@torch.library.register_fake("recir::step", lib=library)
def _step_shapes(description: str, tensors: list[Tensor]) -> list[Tensor]:
    return _empty_results(description, tensors[0], tensors[0].shape[0])


@torch.library.register_fake("recir::run", lib=library)
def _run_shapes(
    description: str, tensors: list[Tensor], lengths: Tensor | None, _: list[bool], *ragged: Any
) -> list[Tensor]:
    x, offsets = tensors[0], Selection(lengths, *ragged).offsets
    streams = x.shape[0] if offsets is None else offsets.shape[0] - 1
    return [*_empty_results(description, x, streams), x.new_empty(1, dtype=torch.int64)]


@torch.library.register_fake("recir::run_backward", lib=library)
def _run_backward_shapes(
    description: str, tensors: list[Tensor], lengths: Tensor | None, wanted: list[bool], *_: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(tensors, wanted)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.description, tensors, lengths, _, *flags, ctx.reverse = inputs
    ctx.save_for_backward(output[-1], lengths, *flags, *tensors)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    ticket, lengths, mask, reset, offsets, *tensors = ctx.saved_tensors
    wanted, ragged = list(ctx.needs_input_grad[1]), (mask, reset, offsets, ctx.reverse)
    found = torch.ops.recir.run_backward(
        ctx.description, tensors, lengths, wanted, ticket, of_floats(gradients[:-1]), *ragged
    )
    return None, spread(found, wanted), None, None, *[None] * len(ragged)


def of_floats(gradients: Sequence[Tensor | None]) -> list[Tensor]:
    """The gradients, without what autograd passes for an integer result."""
    return [each for each in gradients if each is not None and each.is_floating_point()]


def spread(found: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
    """The gradients in their arguments' places."""
    remaining = iter(found)
    return [next(remaining) if needed else None for needed in wanted]


def refuse_second_derivative(*_: Any) -> None:
    raise UsageError("recir.torch has no second derivative: its gradients cannot be differentiated")


torch.library.register_autograd("recir::run", _differentiate, setup_context=_save, lib=library)
torch.library.register_autograd("recir::run_backward", refuse_second_derivative, lib=library)
