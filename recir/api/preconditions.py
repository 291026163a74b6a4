"""What a node says that its tensors must be like, under its prose key `_preconditions`.

The key is prose, so it never refuses a node: an entry that cannot be read is passed over.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from recir import ir
from recir.api.tensor_checks import CHECKS
from recir.errors import UsageError
from recir.formats.arrays import as_float32
from recir.formats.leftovers import leftovers
from recir.formats.source import TensorSource
from recir.formats.tensors import fill
from recir.frontends.language.warnings import QUIET_KEY, stored_shape_warnings
from recir.ir.composition import InputGuard
from recir.ir.functions import literal, where

KEY = "_preconditions"
FIXED_KEY = "_fixed"  # by tensor name, the checksum of values that the node was built from
SIZE = "size"  # the check of an index, and not of a tensor
LAYOUT = "layout"  # the check of a weight's stored shape, and not of its values

_UNREADABLE = ValueError, TypeError, LookupError, AttributeError, OverflowError


def require_weights(
    raw: Mapping[str, Any],
    node: ir.Node,
    source: TensorSource,
    stored: Mapping[str, str],
    application: int,
    elsewhere: Set[str] = frozenset(),
) -> None:
    """Raises the first of `weight_faults`."""
    for fault in weight_faults(raw, node, source, stored, application, elsewhere):
        raise UsageError(fault)


def weight_faults(
    raw: Mapping[str, Any],
    node: ir.Node,
    source: TensorSource,
    stored: Mapping[str, str],
    application: int,
    elsewhere: Set[str] = frozenset(),
) -> Iterator[str]:
    """Why tensors of the right counts would still give a wrong result.

    `stored` is the result of `stored_names`. The tensors in `elsewhere` are read by other nodes of
    the same document, and so are not left over. A weight that `source` lacks is passed over.
    """
    names = {weight.tensor: stored[fill(weight.tensor, application)] for weight in node.weights}
    if raw.get(QUIET_KEY) is not True and (unused := leftovers(names, source.names, elsewhere)):
        yield unused
    yield from _wrong_sizes(raw, node)
    weights = {w.name: w for w in node.weights if names[w.tensor] in source.names}
    shapes = {name: source.shape(names[weight.tensor]) for name, weight in weights.items()}
    if misshapen := stored_shape_warnings(node, shapes, raw):
        yield from (found.message for found in misshapen)
        return
    yield from _changed(raw.get(FIXED_KEY), source, names)

    def read(name: str) -> np.ndarray:
        return source.read(names[weights[name].tensor]).reshape(weights[name].shape)

    for weight in weights.values():
        if fault := _first_fault(entries_of(raw, weight.name), weight, shapes[weight.name], read):
            yield f"the tensor {names[weight.tensor]!r} {fault}"


def weights_checked_by_value(node: ir.Node) -> set[str]:
    """The local names of the weights whose values `weight_faults` reads."""
    fixed, found = node.prose.get(FIXED_KEY), set()
    for weight in node.weights:
        if isinstance(fixed, dict) and weight.tensor in fixed:
            found.add(weight.name)
        for entry in entries_of(node.prose, weight.name):
            if entry.get("check") != LAYOUT:
                with suppress(*_UNREADABLE):
                    found |= {weight.name, *entry.get("beside", ())}
    return found


def fixed_tensors(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The prose with which a node refuses other values for these tensors, weights or not."""
    found = {}
    for name, values in tensors.items():
        with suppress(UsageError):  # no source of weights could give such values
            found[name] = _checksum(as_float32(values, name))
    return {FIXED_KEY: found} if found else {}


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(values.astype("<f4").tobytes())


def _changed(fixed: Any, source: TensorSource, names: Mapping[str, str]) -> Iterator[str]:
    for tensor, checksum in fixed.items() if isinstance(fixed, dict) else ():
        name = names.get(tensor, tensor)
        if name in source.names and _checksum(source.read(name)) != checksum:
            yield (
                f"the tensor {name!r} differs from the one whose values this node was built from, "
                "as a shape's are; import the model that it belongs to"
            )


def entries_of(raw: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    """The conditions on the tensor or the index with this local name, unless they are silenced."""
    entries, quiet = raw.get(KEY), raw.get(QUIET_KEY)
    silenced = quiet is True or name in (quiet if isinstance(quiet, list) else [quiet])
    if silenced or not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict) and entry.get("of") == name]


def on_weights(node: ir.Node, rename: Callable[[str], str]) -> Iterator[dict[str, Any]]:
    """The node's conditions on its weights, for a node in which they have other local names."""
    for weight in node.weights:
        for entry in entries_of(node.prose, weight.name):
            beside = entry.get("beside")
            others = {"beside": [*map(rename, beside)]} if isinstance(beside, list) else {}
            yield entry | {"of": rename(weight.name)} | others


class InputRange(NamedTuple):
    """The bounds, both allowed, of every element of an input. NaN is within any bounds."""

    position: int
    low: float
    high: float
    what: str
    entry: Mapping[str, Any]

    def holds_for(self, rows: np.ndarray) -> bool:
        """A quick test, which NaN fails too."""
        return not rows.size or bool(
            (self.low == -math.inf or rows.min() >= self.low)
            and (self.high == math.inf or rows.max() <= self.high)
        )

    def require(self, rows: np.ndarray) -> None:
        if not self.holds_for(rows) and (fault := CHECKS["within"](rows, self.low, self.high)):
            raise UsageError(f"{self.what} {_in_words(fault, self.entry)}")

    def guard(self, owner: str) -> InputGuard:
        """These bounds as a guard, for an input of `owner` whose values only a kernel sees."""
        sides = {"below": self.low, "above": self.high}
        sides = {side: bound for side, bound in sides.items() if math.isfinite(bound)}

        def holds(value: ir.Expr) -> ir.Expr:
            found = literal(1)
            for side, bound in sides.items():
                found = where(bound - value if side == "below" else value - bound, 0, found)
            return found

        beyond = " or ".join(f"{side} {bound:g}" for side, bound in sides.items())
        fault = _in_words(f"has a value {beyond}", self.entry)
        return InputGuard(self.position, holds, f"{self.what} of {owner} {fault}")


def input_ranges(raw: Mapping[str, Any], node: ir.Node) -> tuple[InputRange, ...]:
    """The bounds that the node's preconditions set on its inputs.

    Only bounds can hold for an input, since a refusal must not depend on how calls are cut.
    """
    found = []
    for position, tensor in enumerate(node.inputs):
        for entry in entries_of(raw, tensor.name):
            with suppress(*_UNREADABLE), np.errstate(all="ignore"):
                if entry["check"] == "within" and "part" not in entry:
                    bounds = (
                        entry["with"].get("low", -math.inf),
                        entry["with"].get("high", math.inf),
                    )
                    low, high = np.array(bounds, np.float32).reshape(2).tolist()
                    found.append(
                        InputRange(position, low, high, f"the input {tensor.value!r}", entry)
                    )
    return tuple(found)


def _first_fault(
    entries: list[dict[str, Any]],
    weight: ir.Weight,
    shape: tuple[int, ...],
    read: Callable[[str], np.ndarray],
) -> str | None:
    """The first alone, since the later ones tend to follow from it."""
    of_values = [entry for entry in entries if entry.get("check") != LAYOUT]
    for entry in entries:
        if entry.get("check") == LAYOUT and _is_transposed(shape, weight.shape):
            return _in_words(
                f"is stored as {list(shape)}, and {weight} is {list(weight.shape)}", entry
            )
    values = read(weight.name) if of_values else np.empty(0)
    for entry in of_values:
        with suppress(*_UNREADABLE), np.errstate(all="ignore"):
            part = values[tuple(slice(*ends) for ends in entry.get("part", ()))]
            others = map(read, entry.get("beside", ()))
            if fault := CHECKS[entry["check"]](part, *others, **entry.get("with", {})):
                return _in_words(fault, entry)
    return None


def _is_transposed(stored: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """Whether it is the transpose of the matrix whose columns are the last declared axis.

    Without this check, [4, 24] passes for [4, 6, 4], since it also results from merging two axes.
    """
    sizes, wanted = ([size for size in shape if size != 1] for shape in (stored, declared))
    matrix = [math.prod(wanted[:-1]), *wanted[-1:]]
    return len(wanted) > 2 and sizes == matrix[::-1] != matrix


def _wrong_sizes(raw: Mapping[str, Any], node: ir.Node) -> list[str]:
    sizes, found = {index.name: index.size for index in node.indices}, []
    for name, size in sizes.items():
        for entry in entries_of(raw, name):
            with suppress(*_UNREADABLE):
                like, plus = entry["with"]["like"], entry["with"].get("plus", 0)
                if entry["check"] == SIZE and size != sizes[like] + plus:
                    fault = f"the index {name} has the size {size}, and {like} = {sizes[like]}"
                    found.append(_in_words(f"{fault} calls for {sizes[like] + plus}", entry))
    return found


def _in_words(fault: str, entry: Mapping[str, Any]) -> str:
    return (
        f"{fault}; {entry.get('advice', 'the node does not expect that')} "
        f'(if that is meant, list "{entry["of"]}" in "{QUIET_KEY}")'
    )
