"""What every module does in front of the operators. `torch.compile` traces all of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from recir.api import arguments
from recir.api.sequences import Selection
from recir.errors import UsageError
from recir.formats.arrays import as_whole
from recir.torch import _exporters, _transforms


def run(description: str, tensors: list[Tensor], selection: Selection) -> Sequence[Tensor]:
    """The rows, then the final state."""
    if torch.onnx.is_in_onnx_export():
        return _exporters.onnx_op(description, tensors, selection)
    if _transforms.transforming():
        return _transforms.run(description, tensors, selection)
    lengths, *ragged = selection
    return torch.ops.recir.run(description, tensors, lengths, _wanted(tensors), *ragged)[:-1]


def step(description: str, tensors: list[Tensor], inputs: int) -> Sequence[Tensor]:
    """Runs one token. The first `inputs` tensors lack the axis of time."""
    if torch.onnx.is_in_onnx_export() or _transforms.transforming() or any(_wanted(tensors)):
        timed = [x[:, None] for x in tensors[:inputs]]
        rows, *final = run(description, [*timed, *tensors[inputs:]], Selection())
        return [rows[:, 0], *final]
    return torch.ops.recir.step(description, [tensor.detach() for tensor in tensors])


def checked(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise UsageError(f"{what} must be a torch.Tensor, not {type(value).__name__}")
    _require_cpu(value, what)
    if unpack_dual(value).tangent is not None:  # PyTorch would silently drop it
        raise UsageError(f"{what} has a tangent, and recir.torch has no forward-mode derivative")
    if value.dtype == torch.float32:
        return value
    if value.dtype in (torch.float16, torch.bfloat16) and torch.is_autocast_enabled("cpu"):
        return value.float()
    raise UsageError(f"{what} is {value.dtype}, and recir computes in float32; call .float() on it")


def checked_integers(value: Any, what: str) -> Tensor:
    """A state that has no gradient. The operators refuse a number in it that is not whole."""
    if not isinstance(value, Tensor) or value.is_floating_point():
        return checked(value, what).detach()
    _require_cpu(value, what)
    return value


def selection_of(lengths: Any, mask: Any, reset: Any, offsets: Any, reverse: Any) -> Selection:
    """The arguments as the operators take them. The operators check their values."""
    return Selection(
        _control(lengths, "lengths", whole=True),
        _control(mask, "mask", whole=False),
        _control(reset, "reset", whole=False),
        _control(offsets, "offsets", whole=True),
        reverse if isinstance(reverse, bool) else arguments.flag(reverse, "reverse"),
    )


def _control(value: Any, what: str, whole: bool) -> Tensor | None:
    if value is None:
        return None
    if isinstance(value, Tensor):
        _require_cpu(value, what)
        return value.detach().float() if value.is_floating_point() else value
    if torch.compiler.is_compiling():
        return torch.as_tensor(value, device="cpu")
    if whole:
        return torch.from_numpy(arguments.whole_numbers(value, what))
    return torch.from_numpy(arguments.booleans(as_whole(value, what), what).copy())


def _wanted(tensors: list[Tensor]) -> list[bool]:
    recording = torch.is_grad_enabled()
    return [recording and tensor.requires_grad for tensor in tensors]


def _require_cpu(tensor: Tensor, what: str) -> None:
    if not tensor.is_cpu:
        raise UsageError(f"{what} is on the device '{tensor.device}', and recir runs on the CPU")
