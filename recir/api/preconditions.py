"""What a node says that its tensors must be like, under its prose key `_preconditions`.

The key is prose, so it never refuses a node: an entry that cannot be read is passed over.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from recir import ir
from recir.api.tensor_checks import CHECKS
from recir.formats.leftovers import leftovers
from recir.formats.source import TensorSource
from recir.formats.tensors import fill
from recir.frontend.warnings import QUIET_KEY

KEY = "_preconditions"
SIZE = "size"  # the check of an index, and not of a tensor

_UNREADABLE = ValueError, TypeError, LookupError, AttributeError, OverflowError


def weight_warnings(
    raw: Mapping[str, Any],
    node: ir.Node,
    source: TensorSource,
    stored: Mapping[str, str],
    application: int,
) -> list[str]:
    """What `bind` warns of besides shapes. `stored` is the result of `stored_names`."""
    names = {weight.tensor: stored[fill(weight.tensor, application)] for weight in node.weights}
    unused = None if raw.get(QUIET_KEY) is True else leftovers(names, source.names)
    found = [] if unused is None else [unused]
    weights = {weight.name: weight for weight in node.weights}

    def read(name: str) -> np.ndarray:
        return source.read(names[weights[name].tensor]).reshape(weights[name].shape)

    for name, weight in weights.items():
        found += _breaches(raw, name, f"the tensor {names[weight.tensor]!r}", read)
    return [*found, *_wrong_sizes(raw, node)]


def input_warnings(raw: Mapping[str, Any], tensor: ir.Input, rows: np.ndarray) -> list[str]:
    """The same for an input's rows, for a caller that can spare a pass over them."""
    what = f"the input {tensor.value!r}"
    return list(_breaches(raw, tensor.name, what, {tensor.name: rows}.__getitem__))


def _entries(raw: Mapping[str, Any], name: str) -> list[dict[str, Any]]:
    entries, quiet = raw.get(KEY), raw.get(QUIET_KEY)
    silenced = quiet is True or name in (quiet if isinstance(quiet, list) else [quiet])
    if silenced or not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict) and entry.get("of") == name]


def _breaches(
    raw: Mapping[str, Any], name: str, what: str, read: Callable[[str], np.ndarray]
) -> Iterator[str]:
    """The first alone, since the later ones tend to follow from it."""
    if not (entries := _entries(raw, name)):
        return
    values = read(name)
    for entry in entries:
        with suppress(*_UNREADABLE), np.errstate(all="ignore"):
            part = values[tuple(slice(*ends) for ends in entry.get("part", ()))]
            others = map(read, entry.get("beside", ()))
            fault = CHECKS[entry["check"]](part, *others, **entry.get("with", {}))
            if fault is not None:
                break
    else:
        return
    yield _in_words(f"{what} {fault}", entry)


def _wrong_sizes(raw: Mapping[str, Any], node: ir.Node) -> list[str]:
    sizes, found = {index.name: index.size for index in node.indices}, []
    for name, size in sizes.items():
        for entry in _entries(raw, name):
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
