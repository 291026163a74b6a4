"""Sizes and options from `--set`, and from the names and shapes in the given files."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from recir import cells
from recir.cli.files import Files
from recir.cli.sources import Source
from recir.errors import RecirError, SpecError, UsageError
from recir.formats.stored import Shape
from recir.frontends import language
from recir.ir import Node, Tensor

_Shapes = Callable[[dict[str, Any]], dict[str, Shape]]


def sized(
    source: Source, given: Mapping[str, Any], files: Files
) -> tuple[dict[str, Any] | Node, dict[str, Any]]:
    """The node of a cell or of a file, and the values of its sizes and of the options given."""
    if source.is_imported:
        if given:
            raise UsageError(
                f"{source.name} fixes its sizes, so --set and --sweep do not apply; "
                "give the open sizes of an ONNX graph with --shape"
            )
        return source.content, {}
    if source.is_cell and files.weights is not None:
        given = _stored_options(source.name, files) | dict(given)
        if "nonlinearity" in cells.default_options(source.name) and "nonlinearity" not in given:
            raise UsageError(
                f"weights do not show the nonlinearity of {source.name}; "
                "say which with --set nonlinearity=tanh or --set nonlinearity=relu"
            )
    try:
        return _sized(source, given, files.shapes)
    except (SpecError, UsageError):
        if not files.recordings:
            raise
    # Audio fits a node for one channel too. If it fits neither way, reading it will say so.
    with suppress(SpecError, UsageError):
        return _sized(source, given, lambda node: files.shapes(node, split_channels=True))
    return _sized(source, given, files.weight_shapes)


def _sized(
    source: Source, given: Mapping[str, Any], shapes_for: _Shapes
) -> tuple[dict[str, Any], dict[str, Any]]:
    if source.is_cell:
        sizes = cells.default_sizes(source.name) | _cell_sizes(source.name, given, shapes_for)
        return cells.get(source.name, **sizes), sizes
    node, sizes = language.fill_sizes(source.content, given), dict(given)
    index = node.get("index")
    if isinstance(index, dict) and None in index.values() and (shapes := shapes_for(node)):
        sizes |= language.infer_sizes(node, shapes)
    return language.fill_sizes(node, sizes), sizes


def _stored_options(cell: str, files: Files) -> dict[str, Any]:
    """The options of torch's recurrent modules that the weights show, if not the defaults."""
    shape, defaults = files.weight_shape, cells.default_options(cell)
    if "num_layers" not in defaults or shape("weight_hh_l0") is None:
        return {}
    renamed = files.naming["rename"]
    if shape("weight_hh_l0_reverse") and not renamed:
        raise UsageError(
            "the weights are those of a bidirectional module, and a stream has one direction; "
            "to run the forward one alone, give --weights a file without the `_reverse` tensors"
        )
    found: dict[str, Any] = {}
    later = (f"weight_hh_l{n}" for n in itertools.count(1))
    found["num_layers"] = 1 + sum(1 for _ in itertools.takewhile(shape, later))
    if re.search(r"_l[1-9]", renamed.get("weight_hh_l0", "")):  # a later layer, to run alone
        found["num_layers"] = 1
    # Beside renamed weights, biases may be there under names that nobody has given.
    found["bias"] = bool(renamed or shape("bias_ih_l0") or shape("bias_hh_l0"))
    found["proj_size"] = (shape("weight_hr_l0") or (0,))[0]
    return {name: value for name, value in found.items() if defaults.get(name, value) != value}


def _cell_sizes(cell: str, given: Mapping[str, Any], shapes_for: _Shapes) -> dict[str, Any]:
    """Infers each size that is not given and that shows in a shape; the rest keep their default."""
    node = cells.get(cell, **given)
    shapes = shapes_for(node)
    if not shapes:
        return dict(given)
    checked = language.build(node)
    tensors = _declarations(checked, shapes)
    visible = {index.name for tensor, _ in tensors for index in tensor.indices}
    defaults = cells.default_sizes(cell)
    options = {name: value for name, value in given.items() if name not in defaults}
    owners = {
        index: size
        for size in defaults
        if size not in given
        for index in _indices_of(cell, size, options)
        if index in visible
    }
    try:
        solved = language.infer_sizes(
            node | {"index": node["index"] | dict.fromkeys(owners)}, shapes
        )
    except SpecError as error:
        if all(_fits(tensor, shape, tensor in checked.inputs) for tensor, shape in tensors):
            return dict(given)
        if error.rule != 31:
            raise
        names = ", ".join(dict.fromkeys(owners.values()))
        raise UsageError(
            f"the files do not fit the default sizes of {cell}, and their shapes do not tell all "
            f"of {names}; give one or more with --set"
        ) from None
    usual = cells.get(cell, **options)["index"]
    found = {size: defaults[size] + solved[index] - usual[index] for index, size in owners.items()}
    return found | dict(given)


def _indices_of(cell: str, size: str, options: Mapping[str, Any]) -> list[str]:
    """The indices that are one of a cell's sizes plus a constant, found by changing it."""
    default = cells.default_sizes(cell)[size]
    usual = cells.get(cell, **options)["index"]
    try:
        doubled = cells.get(cell, **options, **{size: 2 * default})["index"]
    except RecirError:
        return []
    return [name for name, n in usual.items() if doubled.get(name) == n + default]


def _declarations(node: Node, shapes: Mapping[str, Shape]) -> list[tuple[Tensor, Shape]]:
    named = [*((t.value, t) for t in node.inputs), *((t.tensor, t) for t in node.weights)]
    return [(tensor, shapes[name]) for name, tensor in named if name in shapes]


def _fits(tensor: Tensor, shape: Shape, is_input: bool) -> bool:
    if is_input:
        return shape[-1:] == (tensor.numel,) or shape[-len(tensor.shape) :] == tensor.shape
    return math.prod(shape) == tensor.numel
