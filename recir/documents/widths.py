"""Follows the widths of values through a document, as far as its ops fix them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recir import ir
from recir.documents.outline import Outline, Placed, is_count
from recir.errors import Diagnostic, violation
from recir.formats.source import TensorSource
from recir.formats.tensors import fill

_KEEP_WIDTH = (
    *("rmsnorm", "layernorm", "scale", "affine", "gelu", "silu", "sigmoid", "relu"),
    *("add", "sub", "mul", "expr", "pos_embedding"),
)
# Applications differ by their tensors, and a file has those of only so many. The rest, however
# large block.repeat is, are not followed.
_APPLICATIONS_WITHOUT_TENSORS = 64


def width_faults(
    outline: Outline, nodes: Mapping[str, ir.Node], tensors: TensorSource
) -> list[Diagnostic]:
    """Rule 34 for each input of the `nodes`, by place, whose value is known to be another width."""
    flow = _Flow(outline, nodes, tensors)
    for node in outline.embed:
        flow.run(node, number=0)
    faults: dict[str, Diagnostic] = {}
    for application in range(
        min(outline.repeat, len(tensors.names) + _APPLICATIONS_WITHOUT_TENSORS)
    ):
        for node in outline.block:
            inputs = nodes[node.place].inputs if node.place in nodes else ()
            for position, declared in enumerate(inputs):
                width, writer = flow.values.get(declared.value, (None, None))
                if width not in (None, declared.numel):
                    where = f"{node.place}.inputs[{position}]"
                    text = (
                        f"{declared} has width {declared.numel}, but {writer} gives "
                        f"{declared.value!r} the width {width} in application {application}"
                    )
                    faults.setdefault(where, violation(34, text, where))
            flow.run(node, outline.tensor_number(node, application))
    return list(faults.values())


class _Flow:
    def __init__(
        self, outline: Outline, nodes: Mapping[str, ir.Node], tensors: TensorSource
    ) -> None:
        self._outline, self._nodes, self._tensors = outline, nodes, tensors
        self.values: dict[str, tuple[int, str]] = {}  # a known width, and the node that wrote it

    def run(self, node: Placed, number: int) -> None:
        outputs = _as_list(node.raw.get("out"))
        widths = [] if _varies(node.raw) else self._output_widths(node, number)
        if len(widths) != len(outputs):
            widths = [None] * len(outputs)
        for name, width in zip(outputs, widths, strict=True):
            if not isinstance(name, str):
                continue
            if is_count(width):
                self.values[name] = width, f"{node.place} ({node.raw['op']})"
            else:
                self.values.pop(name, None)

    def _output_widths(self, node: Placed, number: int) -> list[Any]:
        raw, op = node.raw, node.raw.get("op")
        if node.place in self._nodes:
            return [self._nodes[node.place].readout.target.numel]
        if op == "embedding":
            return [self._outline.model_width]
        if op == "linear":
            return [self._rows([raw.get("weight"), raw.get("tied_to")], number)]
        if op == "split":
            sizes, groups = _as_list(raw.get("sizes")), raw.get("groups", 1)
            return [size * groups for size in sizes] if all(map(is_count, [*sizes, groups])) else []
        if op in _KEEP_WIDTH:
            first = _as_list(raw.get("in"))[:1]
            return [self.values[n][0] for n in first if isinstance(n, str) and n in self.values]
        return []

    def _rows(self, candidates: list[Any], number: int) -> int | None:
        for tensor in candidates:
            if isinstance(tensor, str) and fill(tensor, number) in self._tensors.names:
                shape = self._tensors.shape(fill(tensor, number))
                return shape[0] if len(shape) == 2 else None
        return None


def _varies(raw: dict[str, Any]) -> bool:
    """Whether the node may not run, or may differ from one application to the next."""
    attributes = [value for key, value in raw.items() if not key.startswith("_")]
    return "apply" in raw or any(
        isinstance(value, dict) and "per_layer" in value for value in (raw, *attributes)
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
