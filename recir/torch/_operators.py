"""The operators `recir::run`, `recir::run_backward` and `recir::step`.

Each takes a program's description and `tensors`: the inputs, the weights, and the state if there is
one. `wanted` says which of those need a gradient.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recir.api.arguments import MAX_THREADS
from recir.errors import UsageError
from recir.torch._program import Call, Program, Pullback, program_of

_library = torch.library.Library("recir", "DEF")
_library.define("step(str program, Tensor[] tensors) -> Tensor[]")
_library.define("run(str program, Tensor[] tensors, Tensor? lengths, bool[] wanted) -> Tensor[]")
_library.define(
    "run_backward(str program, Tensor[] tensors, Tensor? lengths, bool[] wanted, Tensor ticket, "
    "Tensor[] gradients) -> Tensor[]"
)

# An operator cannot return a pullback. `run` returns a one-element ticket in its place, which
# autograd saves; the pullback is kept under the ticket's address until that memory is freed.
_pullbacks: dict[int, tuple[object, Pullback]] = {}


def _call(program: Program, tensors: list[Tensor], lengths: Tensor | None = None) -> Call:
    inputs, weights, state = program.split([tensor.numpy(force=True) for tensor in tensors])
    return Call(
        inputs,
        weights,
        state,
        None if lengths is None else lengths.numpy(force=True),
        min(torch.get_num_threads(), MAX_THREADS),
        tensors[len(inputs)].untyped_storage() if weights else program,
    )


def _question(description: str, tensors: list[Tensor], wanted: list[bool]) -> object:
    """Equal for two calls that want the same gradients and have their inputs in the same memory."""
    inputs, _, _ = program_of(description).split(tensors)
    return description, list(wanted), [(x.data_ptr(), x.shape, x.stride()) for x in inputs]


@torch.library.impl(_library, "step", "CPU")
def _step(description: str, tensors: list[Tensor]) -> list[Tensor]:
    program = program_of(description)
    return list(map(torch.from_numpy, program.step(_call(program, tensors))))


@torch.library.impl(_library, "run", "CPU")
def _run(
    description: str, tensors: list[Tensor], lengths: Tensor | None, wanted: list[bool]
) -> list[Tensor]:
    """The rows, the final state and the ticket."""
    program, ticket = program_of(description), np.zeros(1, np.int64)
    call = _call(program, tensors, lengths)
    if any(wanted):
        results, pullback = program.vjp(call, wanted)
        _pullbacks[ticket.ctypes.data] = _question(description, tensors, wanted), pullback
        weakref.finalize(ticket, _pullbacks.pop, ticket.ctypes.data)
    else:
        results = program.run(call)
    return list(map(torch.from_numpy, [*results, ticket]))


@torch.library.impl(_library, "run_backward", "CPU")
def _run_backward(
    description: str,
    tensors: list[Tensor],
    lengths: Tensor | None,
    wanted: list[bool],
    ticket: Tensor,
    gradients: list[Tensor],
) -> list[Tensor]:
    """The wanted gradients, given those of the rows and of the final state."""
    question, pullback = _pullbacks.get(ticket.data_ptr(), (None, None))
    # Saved tensors may have been copied or recomputed, and the memory that it reads reused.
    if pullback is None or question != _question(description, tensors, wanted):
        program = program_of(description)
        _, pullback = program.vjp(_call(program, tensors, lengths), wanted)
    dy, *dstate = (gradient.numpy(force=True) for gradient in gradients)
    pairs = zip(pullback(dy, dstate), itertools.compress(tensors, wanted), strict=True)
    return [torch.from_numpy(found).reshape(tensor.shape) for found, tensor in pairs]


def _empty_results(description: str, x: Tensor, leading: int) -> list[Tensor]:
    program = program_of(description)
    shapes = [(x.shape[0], *shape) for shape in program.state_shapes.values()]
    return [x.new_empty(shape) for shape in [(*x.shape[:leading], program.rec.out_width), *shapes]]


@torch.library.register_fake("recir::step", lib=_library)
def _step_shapes(description: str, tensors: list[Tensor]) -> list[Tensor]:
    return _empty_results(description, tensors[0], 1)


@torch.library.register_fake("recir::run", lib=_library)
def _run_shapes(description: str, tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [*_empty_results(description, tensors[0], 2), tensors[0].new_empty(1, dtype=torch.int64)]


@torch.library.register_fake("recir::run_backward", lib=_library)
def _run_backward_shapes(
    description: str, tensors: list[Tensor], lengths: Tensor | None, wanted: list[bool], *_: Any
) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in itertools.compress(tensors, wanted)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.description, tensors, lengths, _ = inputs
    ctx.save_for_backward(output[-1], lengths, *tensors)


def _differentiate(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    ticket, lengths, *tensors = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[1])
    found = iter(
        torch.ops.recir.run_backward(
            ctx.description, tensors, lengths, wanted, ticket, gradients[:-1]
        )
    )
    return None, [next(found) if needed else None for needed in wanted], None, None


def _refuse_second_derivative(*_: Any) -> None:
    raise UsageError("recir.torch has no second derivative: its gradients cannot be differentiated")


torch.library.register_autograd("recir::run", _differentiate, setup_context=_save, lib=_library)
torch.library.register_autograd("recir::run_backward", _refuse_second_derivative, lib=_library)
