"""ONNX export, as one op that carries the node, and the exporters that cannot carry one."""

from __future__ import annotations

import json
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from recir.api.sequences import Selection
from recir.errors import UsageError
from recir.torch._operators import computed
from recir.torch._program import program_of

_OP = "recir::Recurrence"

# The modules compare sizes only to check their arguments, so a trace loses nothing by it.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"recir\.torch\.")


def refuse_tracing() -> None:
    if torch.jit.is_tracing() and not torch.onnx.is_in_onnx_export():
        refuse("torch.jit.trace")


def refuse(what: str) -> NoReturn:
    raise UsageError(
        f"recir does not support {what}; torch.compile, torch.export and torch.onnx.export work, "
        "and `module.recurrence.bind(module.state_dict()).export(folder)` writes C. "
        "The weights of a module from `from_module` load back into the original"
    )


def onnx_op(description: str, tensors: list[Tensor], selection: Selection) -> Sequence[Tensor]:
    """The rows, then the final state, for either of the ONNX exporters."""
    if any(each is not None for each in selection[:-1]):
        raise UsageError("an ONNX export takes no lengths, mask, reset or offsets")
    if integers := program_of(description).integers:
        raise UsageError(
            f"an ONNX export cannot carry the integer state {min(integers)!r}; "
            "join the layers with `recir.chain` or `recir.compose` instead"
        )
    if torch.jit.is_tracing():
        return _Traced.apply(description, selection.reverse, *tensors)
    shapes = _shapes(description, *tensors[0].shape[:2])
    attributes = _attributes(description, selection.reverse, tensors)
    types = [torch.float32] * len(shapes)
    return torch.onnx.ops.symbolic_multi_out(
        _OP, tensors, attributes, dtypes=types, shapes=shapes, version=1
    )


def _attributes(description: str, reverse: bool, tensors: Sequence[Any]) -> dict[str, Any]:
    parts, (_, _, states) = json.loads(description), program_of(description).split(list(tensors))
    numbers = {"application": parts["application"], "reverse": int(reverse), "states": len(states)}
    return {"node": json.dumps(parts["node"]), **numbers}


def _shapes(description: str, streams: Any, tokens: Any) -> list[list[Any]]:
    program = program_of(description)
    states = ([streams, *shape] for shape in program.state_shapes.values())
    return [[streams, tokens, program.rec.out_width], *states]


class _Traced(torch.autograd.Function):
    """The exporter that traces writes `symbolic` in its place."""

    @staticmethod
    def forward(_: Any, description: str, reverse: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(computed(description, list(tensors), Selection(reverse=reverse)))

    @staticmethod
    def symbolic(graph: Any, description: str, reverse: bool, *tensors: Any) -> Any:
        kind = tensors[0].type()
        shapes = _shapes(description, *(kind.varyingSizes() or [None, None])[:2])
        given = _attributes(description, reverse, tensors).items()
        typed = {f"{name}_{'s' if isinstance(value, str) else 'i'}": value for name, value in given}
        results = graph.op(_OP, *tensors, outputs=len(shapes), **typed)
        for result, shape in zip(results if len(shapes) > 1 else [results], shapes, strict=True):
            result.setType(kind.with_sizes(shape))
        return results
