"""How a cell is written down, and the registry of cells."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ParamSpec

from recir.api.arguments import unknown_name, whole_number
from recir.cells._draws import Draw
from recir.errors import LimitError, UsageError

Size = int | None  # a parameter annotated so may be left open; one annotated `int` may not

_LARGEST_SIZE = 2**24
_Sizes = ParamSpec("_Sizes")


@dataclass(frozen=True, kw_only=True)
class Cell:
    """A node's parts, with a distribution for each input and weight that keeps the state finite."""

    index: Mapping[str, Size]
    inputs: Mapping[str, Draw]  # by declaration; its local name is also its value name
    weights: Mapping[str, tuple[str, Draw]] = field(default_factory=dict)
    init: Sequence[str] = ()
    let: Sequence[str] = ()
    update: Sequence[str]
    readout: str
    quiet: Sequence[str] = ()  # names whose warnings are silenced


REGISTRY: dict[str, Callable[..., Cell]] = {}


def cell(define: Callable[_Sizes, Cell]) -> Callable[_Sizes, dict[str, Any]]:
    """Registers a definition, and turns it into a function that returns the JSON node."""
    REGISTRY[define.__name__] = define

    @functools.wraps(define)
    def node(*positional: _Sizes.args, **sizes: _Sizes.kwargs) -> dict[str, Any]:
        if positional:
            names = ", ".join(inspect.signature(define).parameters)
            raise UsageError(f"{define.__name__} takes its sizes by name: {names}")
        return as_node(define.__name__, sized(define.__name__, sizes))

    return node


def definition(name: str) -> Callable[..., Cell]:
    if not isinstance(name, str) or name not in REGISTRY:
        raise unknown_name(name, "a cell", sorted(REGISTRY))
    return REGISTRY[name]


def sized(name: str, sizes: Mapping[str, Any]) -> Cell:
    define = definition(name)
    parameters = inspect.signature(define).parameters
    checked = {}
    for key, size in sizes.items():
        if key not in parameters:
            raise unknown_name(key, f"a size of {name}", parameters)
        if size is None and parameters[key].annotation != "Size":
            raise UsageError(f"{name} cannot leave {key} open: its formulas depend on that size")
        checked[key] = None if size is None else whole_number(size, f"{key} of {name}", least=1)
        if size is not None and size > _LARGEST_SIZE:
            raise LimitError(f"{key} of {name} is above the limit of {_LARGEST_SIZE}")
    return define(**checked)


def as_node(name: str, parts: Cell) -> dict[str, Any]:
    node = {
        "_about": " ".join((REGISTRY[name].__doc__ or "").split()),
        "_quiet": list(parts.quiet),
        "op": "recurrence",
        "in": [declaration.partition("[")[0] for declaration in parts.inputs],
        "state": name,
        "index": dict(parts.index),
        "inputs": list(parts.inputs),
        "weights": {declaration: tensor for declaration, (tensor, _) in parts.weights.items()},
        "init": list(parts.init),
        "let": list(parts.let),
        "update": list(parts.update),
        "readout": parts.readout,
        "out": "out",
    }
    return {key: value for key, value in node.items() if value}
