"""How a cell is written down, and the registry of cells."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ParamSpec, get_args, get_type_hints

import numpy as np

from recir import ir
from recir.api import preconditions
from recir.api.arguments import unknown_name, whole_number
from recir.cells._draws import Draw
from recir.errors import LimitError, UsageError
from recir.frontends.language.warnings import QUIET_KEY
from recir.ir.text import as_json

Size = int | None  # a parameter annotated so may be left open; one annotated `int` may not
# Any other annotation makes an option.
Count = int
OpenCount = int | None

_MAY_BE_OPEN = "Size", "OpenCount"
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
    update: Sequence[str] = ()
    readout: str
    quiet: Sequence[str] = ()  # names whose warnings are silenced
    preconditions: Sequence[dict[str, Any]] = ()
    members: Mapping[str, Any] = field(default_factory=dict)  # further ones of its JSON

    @classmethod
    def built(cls, made: ir.Node, inputs: Draw, weights: Draw, **prose: Any) -> Cell:
        """A cell in the dialect, whose formulas code has made. No person can act on a warning."""
        node = as_json(made)
        return cls(
            index=node["index"],
            inputs=dict.fromkeys(node["inputs"], inputs),
            weights={declared: (name, weights) for declared, name in node["weights"].items()},
            let=node.get("let", ()),
            update=node.get("update", ()),
            readout=node["readout"],
            members={"dialect": node["dialect"], QUIET_KEY: True, **prose},
        )


def expect(
    tensor: str,
    check: str,
    advice: str,
    part: Sequence[Sequence[int | None]] = (),
    beside: Sequence[str] = (),
    **bounds: Any,
) -> dict[str, Any]:
    """A precondition on a tensor, or on the `part` of it that a start and a stop an axis give."""
    entry: dict[str, Any] = {"of": tensor, "part": list(map(list, part)), "beside": list(beside)}
    entry |= {"check": check, "with": bounds}
    return {key: value for key, value in entry.items() if value} | {"advice": advice}


def log_decay(tensor: str) -> dict[str, Any]:
    return expect(tensor, "within", "the cell takes the logarithm of the decay", high=0)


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


def is_size(parameter: inspect.Parameter) -> bool:
    return parameter.annotation in ("Size", "int")


def sized(name: str, sizes: Mapping[str, Any]) -> Cell:
    define = definition(name)
    parameters = inspect.signature(define).parameters
    for key in sizes:
        if key not in parameters:
            raise unknown_name(key, f"a size of {name}", parameters)
    given = {key: _checked(name, parameters[key], value) for key, value in sizes.items()}
    parts = define(**given)
    ties = (
        tie
        for key, parameter in parameters.items()
        if parameter.annotation in _MAY_BE_OPEN and given.get(key, parameter.default) != 0
        for tie in _ties(key, define(**given | {key: None}), define(**given | {key: 1}))
    )
    return replace(parts, preconditions=[*parts.preconditions, *ties, *_layouts(parts)])


def _layouts(parts: Cell) -> list[dict[str, Any]]:
    """IR_SPEC matches a weight by its count alone, but a cell knows the order of its axes."""
    advice = "it would be read row-major, so transpose it"
    return [
        expect(declaration.partition("[")[0], preconditions.LAYOUT, advice)
        for declaration in parts.weights
        if "," in declaration
    ]


def _ties(size: str, opened: Cell, filled: Cell) -> list[dict[str, Any]]:
    """The indices that one open size leaves open must be filled alike."""
    (first, base), *others = (
        (index, number)
        for index, number in filled.index.items()
        if number is not None and opened.index[index] is None
    )
    advice = f"both follow from {size}, so the sizes or the weights are another cell's"
    return [
        expect(index, preconditions.SIZE, advice, like=first, plus=number - base)
        for index, number in others
    ]


def _checked(name: str, parameter: inspect.Parameter, value: Any) -> Any:
    key, kind = parameter.name, parameter.annotation
    if kind == "bool":
        if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
            raise UsageError(f"{key} of {name} must be True or False, not {value!r}")
        return bool(value)
    if kind.startswith("Literal"):
        choices = get_args(get_type_hints(REGISTRY[name])[key])
        if not isinstance(value, str) or value not in choices:
            raise unknown_name(value, f"a choice for {key} of {name}", choices)
        return value
    if value is None:
        if kind not in _MAY_BE_OPEN:
            raise UsageError(f"{name} cannot leave {key} open: its formulas depend on that size")
        return None
    number = whole_number(value, f"{key} of {name}", least=min(1, parameter.default))
    if number > _LARGEST_SIZE:
        raise LimitError(f"{key} of {name} is above the limit of {_LARGEST_SIZE}")
    return number


def as_node(name: str, parts: Cell) -> dict[str, Any]:
    node = {
        "_about": " ".join((REGISTRY[name].__doc__ or "").split()),
        "_quiet": list(parts.quiet),
        "op": "recurrence",
        "in": [declaration.partition("[")[0] for declaration in parts.inputs],
        "state": name if parts.update else None,
        "index": dict(parts.index),
        "inputs": list(parts.inputs),
        "weights": {declaration: tensor for declaration, (tensor, _) in parts.weights.items()},
        "init": list(parts.init),
        "let": list(parts.let),
        "update": list(parts.update),
        "readout": parts.readout,
        "out": "out",
        preconditions.KEY: list(parts.preconditions),
        **parts.members,
    }
    return {key: value for key, value in node.items() if value}
