"""The widths and the tensor shapes that each op asks for and gives (rules 37 and 39 to 44)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from recir.formats.stored import Shape

Width = int | None  # None where an op that recir declines, or the lack of a file, hides it


class ListOf(NamedTuple):
    """What a list has in place of a width."""

    widths: tuple[Width, ...]

    def __str__(self) -> str:
        return f"of a list of {len(self.widths)}"


Form = Width | ListOf
Mismatch = tuple[int, str]  # with its rule


def flattened(forms: Sequence[Form]) -> list[Width]:
    """The widths, with a list's entries in its place."""
    return [w for form in forms for w in (form.widths if isinstance(form, ListOf) else [form])]


def output_widths(
    op: str,
    attributes: Mapping[str, Any],
    forms: Sequence[Form],
    stored: Mapping[str, Shape],
    model: Mapping[str, Any],
) -> tuple[list[Form], list[Mismatch]]:
    """The widths, and what does not fit. `stored` has the shapes at hand, by attribute."""
    for position, form in enumerate(forms):
        needs_list = position == 0 and op in ("append", "depth_attend")
        if form is not None and isinstance(form, ListOf) != needs_list:
            return [], [(37, f"in[{position}] {'must' if needs_list else 'cannot'} be a list")]
    widths = flattened(forms)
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
            return [*parts], fit.mismatches
        case "rmsnorm":
            group = attributes["group"] or width
            if width and group and width % group:
                fit.add(f"group is {group}, which does not divide the width {width}")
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
        case "rope":
            return _rope_widths(fit, attributes), fit.mismatches
        case "attention":
            width = _attention_width(fit, attributes)
        case "mla_attention":
            heads, rank, rotated = (attributes[key] for key in ("heads", "kv_rank", "qk_rope"))
            fit.inputs(heads * attributes["qk_nope"], heads * rotated, rank, rotated)
            fit.tensor("k_b", heads, rank, attributes["qk_nope"], rule=42)
            fit.tensor("v_b", heads, attributes["v_head_dim"], rank, rule=42)
            width = heads * attributes["v_head_dim"]
        case "moe_ffn":
            count = attributes["n_experts"]
            hidden = fit.rows("experts.up", width and count * width, is_matrix=False)
            fit.tensor("router", count, width)
            fit.tensor("experts.gate", count, hidden, width)
            fit.tensor("experts.up", count, hidden, width)
            fit.tensor("experts.down", count, width, hidden)
            fit.tensor("selection_bias", count, rule=44)
        case "list" | "append":
            return [None if op == "append" and not forms[0] else ListOf(tuple(widths))], []
        case "depth_attend":
            width = next(filter(None, widths), None)
            fit.inputs(*[width] * len(widths))
            fit.tensor("weight", width)
    return [width or None], fit.mismatches


def _rope_widths(fit: _Fit, attributes: Mapping[str, Any]) -> list[Form]:
    heads, size = attributes["heads"], attributes["head_dim"]
    widths = heads * size, (attributes["kv_heads"] or heads) * size
    fit.inputs(*widths, None)
    for key in ("freq_factors", "freq_factors.short", "freq_factors.long"):
        fit.tensor(key, (attributes["n_rot"] or size) // 2, rule=41)
    return [*widths]


def _attention_width(fit: _Fit, attributes: Mapping[str, Any]) -> int:
    heads, size = attributes["heads"], attributes["head_dim"]
    fit.inputs(heads * size, *[attributes["kv_heads"] * size] * 2)
    if buckets := attributes["position_bias.buckets"]:
        rows = max(max(buckets) + 1, fit.rows("position_bias.weight", heads) or 0)
        fit.exactly("position_bias.weight", 39, (rows, heads))
    if (farthest := attributes["relative_kv.max_distance"]) is not None:
        for key in ("relative_kv.key", "relative_kv.value"):
            fit.exactly(key, 40, (farthest + 1, size), (farthest + 1, heads * size))
    return heads * size


class _Fit:
    def __init__(
        self, attributes: Mapping[str, Any], widths: Sequence[Width], stored: Mapping[str, Shape]
    ) -> None:
        self._attributes, self._widths, self._stored = attributes, widths, stored
        self.mismatches: list[Mismatch] = []
        for key, shape in stored.items():
            if 0 in shape:
                self.add(f"{self._described(key)}, which holds nothing")

    def add(self, text: str, rule: int = 37) -> None:
        self.mismatches.append((rule, text))

    def inputs(self, *wanted: Width) -> None:
        for position, (width, needed) in enumerate(zip(self._widths, wanted, strict=True)):
            if width and needed and width != needed:
                self.add(f"in[{position}] has the width {width}, and needs {needed}")

    def tensor(self, key: str, *shape: Width, rule: int = 37) -> None:
        """Axes of size 1 do not count: PyTorch stores a depthwise kernel as [C, 1, K]."""
        if key not in self._stored or None in shape:
            return
        if [n for n in self._stored[key] if n != 1] != [n for n in shape if n != 1]:
            self.add(f"{self._described(key)}, and needs to be {list(shape)}", rule)

    def exactly(self, key: str, rule: int, *shapes: Shape) -> None:
        if key in self._stored and self._stored[key] not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            self.add(f"{self._described(key)}, and needs to be {wanted}", rule)

    def columns(self, key: str) -> Width:
        return (self._stored[key] or (1,))[-1] if key in self._stored else None

    def rows(self, key: str, columns: Width, is_matrix: bool = True) -> Width:
        if key not in self._stored:
            return None
        shape = self._stored[key]
        if is_matrix and len(shape) == 2:
            return shape[0]
        return max(1, math.prod(shape) // columns) if columns else None

    def _described(self, key: str) -> str:
        return f"{key} {self._attributes[key]!r} is {list(self._stored[key])}"
