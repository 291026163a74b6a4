"""The widths and the tensor shapes that each op asks for and gives (rule 37)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from recir.formats.stored import Shape

Width = int | None  # None where an op that recir declines, or the lack of a file, hides it


def output_widths(
    op: str,
    attributes: Mapping[str, Any],
    widths: Sequence[Width],
    stored: Mapping[str, Shape],
    model: Mapping[str, Any],
) -> tuple[list[Width], list[str]]:
    """The widths, and what does not fit. `stored` has the shapes at hand, by attribute."""
    fit = _Fit(attributes, widths, stored)
    width = widths[0]
    match op:
        case "embedding":
            width = model.get("d") or fit.columns("weight")
            fit.tensor("weight", model.get("vocab") or fit.rows("weight", width), width)
            fit.tensor("state_weight", fit.rows("state_weight", width), width)
        case "pos_embedding":
            fit.tensor("weight", model.get("ctx") or fit.rows("weight", width), width)
        case "linear":
            rows = fit.rows("weight", width)
            fit.tensor("weight", rows, width)
            fit.tensor("bias", rows)
            width = rows
        case "scale" | "layernorm":
            fit.tensor("weight", width)
            fit.tensor("bias", width)
        case "split":
            parts = [size * attributes["groups"] for size in attributes["sizes"]]
            fit.inputs(sum(parts))
            return list(parts), fit.misfits
        case "rmsnorm":
            group = attributes["group"] or width
            if width and group and width % group:
                fit.misfits.append(f"group is {group}, which does not divide the width {width}")
            fit.tensor("weight", group)
        case "add" | "sub" | "mul" | "expr":
            width = next(filter(None, widths), None)
            fit.inputs(*[width] * len(widths))
        case "mul_col":
            fit.inputs(width, 1)
        case "rms_row":
            width = 1
        case "linear_attention":
            width = attributes["heads"] * attributes["head_dim"]
            fit.inputs(width, width, width)
        case "ssm_scan":
            width = attributes["n"]
            fit.inputs(width)
            for key, shape in {"a": (width, width), "b": (width,), "c": (width,), "d": ()}.items():
                fit.tensor(key, *shape)
        case "conv1d_causal":
            width = attributes["channels"]
            fit.inputs(width)
            fit.tensor("weight", width, attributes["kernel"])
            fit.tensor("bias", width)
        case "selective_scan":
            width, size = attributes["channels"], attributes["d_state"]
            fit.inputs(width, width, size, size)
            fit.tensor("a", width, size)
            fit.tensor("d", width)
    return [width or None], fit.misfits


class _Fit:
    def __init__(
        self, attributes: Mapping[str, Any], widths: Sequence[Width], stored: Mapping[str, Shape]
    ) -> None:
        self._attributes, self._widths, self._stored = attributes, widths, stored
        self.misfits: list[str] = []
        for key, shape in stored.items():
            if 0 in shape:
                self.misfits.append(f"{self._described(key)}, which holds nothing")

    def inputs(self, *wanted: Width) -> None:
        for position, (width, needed) in enumerate(zip(self._widths, wanted, strict=True)):
            if width and needed and width != needed:
                self.misfits.append(f"in[{position}] has the width {width}, and needs {needed}")

    def tensor(self, key: str, *shape: Width) -> None:
        """Axes of size 1 do not count: PyTorch stores a depthwise kernel as [C, 1, K]."""
        if key not in self._stored or None in shape:
            return
        if [n for n in self._stored[key] if n != 1] != [n for n in shape if n != 1]:
            self.misfits.append(f"{self._described(key)}, and needs to be {list(shape)}")

    def columns(self, key: str) -> Width:
        return (self._stored[key] or (1,))[-1] if key in self._stored else None

    def rows(self, key: str, columns: Width) -> Width:
        if key not in self._stored:
            return None
        shape = self._stored[key]
        if len(shape) == 2:
            return shape[0]
        return max(1, math.prod(shape) // columns) if columns else None

    def _described(self, key: str) -> str:
        return f"{key} {self._attributes[key]!r} is {list(self._stored[key])}"
