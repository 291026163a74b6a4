"""Infers the sizes of open indices from the shapes of weights and inputs."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from recir.errors import SpecError, UsageError, violation
from recir.frontends.language.checker import parse_open
from recir.frontends.language.limits import MAX_OPEN_INDICES, MAX_RANK, enforce
from recir.frontends.language.parsed import ParsedNode
from recir.frontends.language.products import Conflict, Equation, System
from recir.frontends.language.report import listed, shown
from recir.frontends.language.source import is_integer

_MAX_GROUPINGS = 64
_Reading = list[Equation]  # one way to match a shape with a declaration


class _Fact(NamedTuple):
    """A given shape and the declaration that it belongs to."""

    is_input: bool
    indices: tuple[str, ...]
    shape: tuple[int, ...]
    source: str

    def matched(self, groups: Any, sizes: tuple[int, ...]) -> _Reading:
        pairs = zip(groups, sizes, strict=True)
        return [Equation.product(group, size, self.source) for group, size in pairs]


def infer_sizes(raw: Any, shapes: Mapping[str, Any]) -> dict[str, int]:
    """The size of each open index. A conflict is rule 34, and an undetermined index rule 31.

    `shapes` holds shapes or arrays by tensor name, value name or local name; others are ignored.
    """
    if not isinstance(shapes, Mapping):
        raise UsageError(f"shapes must map names to shapes or arrays; got {type(shapes).__name__}")
    parsed = parse_open(raw)
    open_names = [name for name, size in parsed.sizes.items() if size is None]
    if parsed.dialect:
        enforce(len(open_names), MAX_OPEN_INDICES, "the node", "open sizes to infer")
    facts = list(_facts(parsed, shapes))
    mentioned = {name for fact in facts for name in fact.indices}
    fixed = [
        Equation.product([name], size, f"the node fixes {name} = {size}")
        for name, size in parsed.sizes.items()
        if size and name in mentioned
    ]
    try:
        solved = _solve(System().extended(fixed), facts).solved
    except Conflict as conflict:
        raise _conflict(conflict.sources) from None
    if missing := [name for name in open_names if name not in solved]:
        raise _undetermined(parsed, missing)
    return {name: solved[name] for name in open_names}


def _solve(system: System, facts: list[_Fact]) -> System:
    """Finds the sizes that the facts imply.

    From sure to likely: counts and widths, stored dimensions, then an input's usual form.
    """
    weights = [fact for fact in facts if not fact.is_input]
    for fact in weights:
        system = system.extended(fact.matched([fact.indices], (math.prod(fact.shape),)))
    system, choices = _narrow(system, [_input_readings(fact) for fact in facts if fact.is_input])

    # Only a weight's count has to match, so a stored shape that fits no grouping is no conflict.
    solved = system.solved
    unsolved = (fact for fact in weights if not solved.keys() >= set(fact.indices))
    groupings = (_possible(system, _weight_readings(fact)) for fact in unsolved)
    system, rest = _narrow(system, [*choices, *filter(None, groupings)])
    for readings in choices:
        if readings in rest:
            system, rest = _narrow(system, [(_possible(system, readings) or readings)[:1], *rest])
    return system


def _narrow(system: System, choices: list[list[_Reading]]) -> tuple[System, list[list[_Reading]]]:
    """Adds each reading that is the only possible one of its choice; returns the other choices."""
    while True:
        undecided = []
        for readings in choices:
            possible = _possible(system, readings)
            if len(possible) > 1:
                undecided.append(readings)
            else:
                system = system.extended((possible or readings)[0])
        if len(undecided) == len(choices):
            return system, undecided
        choices = undecided


def _possible(system: System, readings: list[_Reading]) -> list[_Reading]:
    possible = []
    for reading in readings:
        try:
            system.extended(reading)
        except Conflict:
            continue
        possible.append(reading)
    return possible


def _input_readings(fact: _Fact) -> list[_Reading]:
    """Flat rows or declared dimensions, the likelier first: the spec's values are `[T, w]`."""
    rank, given = len(fact.indices), len(fact.shape)
    readings = []
    if rank <= given <= rank + 2 and all(fact.shape[-rank:]):
        readings.append(fact.matched([[name] for name in fact.indices], fact.shape[-rank:]))
    if rank > 1 and 1 <= given <= 3:
        flat = fact.matched([fact.indices], fact.shape[-1:])
        readings.insert(0 if given == 2 else len(readings), flat)
    if not readings:
        text = "an input is [w], [T, w] or [B, T, w], or has its declared dimensions in place of w"
        raise SpecError(violation(34, f"{fact.source}, but {text}"))
    return readings


def _weight_readings(fact: _Fact) -> list[_Reading]:
    """Each way in which the stored dimensions may be runs of the declared ones."""
    rank, given = len(fact.indices), len(fact.shape)
    if given > rank:
        ones = [axis for axis, size in enumerate(fact.shape) if size == 1]
        if math.comb(len(ones), given - rank) > _MAX_GROUPINGS:
            return []
        squeezed = {
            tuple(size for axis, size in enumerate(fact.shape) if axis not in dropped)
            for dropped in itertools.combinations(ones, given - rank)
        }
        return [fact.matched([[name] for name in fact.indices], s) for s in sorted(squeezed)]
    if given == 0 or math.comb(rank - 1, given - 1) > _MAX_GROUPINGS:
        return []
    bounds = ((0, *cuts, rank) for cuts in itertools.combinations(range(1, rank), given - 1))
    return [
        fact.matched([fact.indices[a:b] for a, b in itertools.pairwise(cuts)], fact.shape)
        for cuts in bounds
    ]


def _facts(parsed: ParsedNode, shapes: Mapping[str, Any]) -> Iterator[_Fact]:
    statements = [*parsed.section("weights"), *parsed.section("inputs")]
    outer_names = {statement.outer_name for statement in statements}
    for statement in (each for each in statements if each.indices):
        assert statement.name and statement.indices
        local, is_input = statement.name.text, statement.section == "inputs"
        indices = tuple(word.text for word in statement.indices)
        enforce(len(indices), MAX_RANK, f"the tensor {local}", "dimensions")
        keys = _keys(statement.outer_name, shapes, numbered=not is_input)
        if not keys and local in shapes and local not in outer_names:
            keys = [local]
        by_shape = {_shape_of(key, shapes[key]): key for key in reversed(keys)}
        for shape, key in by_shape.items():
            source = f"{shown(key)} has the shape {list(shape)} for {local}[{','.join(indices)}]"
            if not all(shape[-1:] if is_input else shape):
                raise SpecError(violation(34, f"{source}, but no size may be 0"))
            yield _Fact(is_input, indices, shape, source)


def _keys(name: str, shapes: Mapping[str, Any], numbered: bool) -> list[str]:
    if not numbered or "{i}" not in name:
        return [name] if name in shapes else []
    pattern = re.compile(r"(?:[0-9]+|\{i\})".join(map(re.escape, name.split("{i}"))))
    return [key for key in shapes if isinstance(key, str) and pattern.fullmatch(key)]


def _shape_of(key: str, value: Any) -> tuple[int, ...]:
    shape = (value,) if is_integer(value) else getattr(value, "shape", value)
    if not isinstance(shape, tuple | list) or not all(
        is_integer(size) and 0 <= size < 1 << 63 for size in shape
    ):
        raise UsageError(f"shapes: {shown(key)} must be an array or a shape, such as (512, 128)")
    return tuple(map(int, shape))


def _conflict(sources: tuple[str, ...]) -> SpecError:
    if len(sources) == 1:
        return SpecError(violation(34, f"{sources[0]}, which no whole sizes give"))
    return SpecError(violation(34, f"no sizes fit: {sources[0]}, but {' and '.join(sources[1:])}"))


def _undetermined(parsed: ParsedNode, missing: list[str]) -> SpecError:
    telling = dict.fromkeys(
        shown(statement.outer_name)
        for statement in parsed.statements
        if statement.outer_name and any(word.text in missing for word in statement.indices or ())
    )
    hint = f", or give the full shape of {listed(telling)}" if telling else ""
    text = f"the shapes leave {listed(missing, len(missing))} undetermined; fix a size in the node"
    return SpecError(violation(31, text + hint, "index"))


def listed_names(raw: Any, section: str) -> list[str]:
    """The values of `in` or the tensors of `weights`, in a node that is not yet checked."""
    member = raw.get(section) if isinstance(raw, dict) else None
    if isinstance(member, dict):
        member = [value for key, value in member.items() if not key.startswith("_")]
    return [item for item in member if isinstance(item, str)] if isinstance(member, list) else []
