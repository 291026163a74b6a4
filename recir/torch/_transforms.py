"""The operators under `torch.func`, which takes no autograd rule from `torch.library`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recir.api.sequences import Selection
from recir.errors import UsageError
from recir.torch._operators import of_floats, refuse_second_derivative, spread

_SELECTION = len(Selection._fields)


def transforming() -> bool:
    """Whether `grad`, `vmap` or the like is at work. Tensors then hide `requires_grad`."""
    return torch._C._are_functorch_transforms_active()


def run(description: str, tensors: list[Tensor], selection: Selection) -> tuple[Tensor, ...]:
    """The rows and the final state."""
    return _Run.apply(description, *selection, *tensors)


def _one_by_one(apply: Callable[..., Any], count: int, axes: Any, arguments: Any) -> Any:
    """A weight's gradient is summed over a batch, so `vmap`'s axis cannot become a part of that."""
    if not count:
        raise UsageError("recir.torch cannot vmap over an axis of size 0")
    pairs = list(zip(arguments, axes, strict=True))
    results = [
        apply(*(a.select(axis, n) if isinstance(axis, int) else a for a, axis in pairs))
        for n in range(count)
    ]
    return tuple(map(torch.stack, zip(*results, strict=True))), 0


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(description: str, *rest: Any) -> tuple[Tensor, ...]:
        (lengths, *ragged), tensors = rest[:_SELECTION], list(rest[_SELECTION:])
        unwanted = [False] * len(tensors)
        return tuple(torch.ops.recir.run(description, tensors, lengths, unwanted, *ragged)[:-1])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.description, lengths, mask, reset, offsets, ctx.reverse, *tensors = inputs
        ctx.save_for_backward(lengths, mask, reset, offsets, *tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Any, ...]:
        lengths, mask, reset, offsets, *tensors = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[1 + _SELECTION :])
        selection = lengths, mask, reset, offsets, ctx.reverse
        found = _Backward.apply(
            ctx.description, wanted, *selection, *tensors, *of_floats(gradients)
        )
        return None, *[None] * _SELECTION, *spread(found, wanted)

    @staticmethod
    def jvp(*_: Any) -> None:
        raise UsageError("recir.torch has no forward-mode derivative")

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        return _one_by_one(_Run.apply, info.batch_size, axes, arguments)


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(description: str, wanted: list[bool], *rest: Any) -> tuple[Tensor, ...]:
        (lengths, *ragged), arrays = rest[:_SELECTION], list(rest[_SELECTION:])
        tensors, gradients = arrays[: len(wanted)], arrays[len(wanted) :]
        no_ticket = torch.zeros(1, dtype=torch.int64, device="cpu")
        return tuple(
            torch.ops.recir.run_backward(
                description, tensors, lengths, wanted, no_ticket, gradients, *ragged
            )
        )

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    backward = jvp = staticmethod(refuse_second_derivative)

    @staticmethod
    def vmap(info: Any, axes: Any, *arguments: Any) -> Any:
        return _one_by_one(_Backward.apply, info.batch_size, axes, arguments)
