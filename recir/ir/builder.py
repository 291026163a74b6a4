"""Builds a node. The checker, the importers and composition all make theirs here.

A node is built as a tree of regions, and `Builder.node` flattens that as `Scan` describes. The
builder trusts its caller to keep the dialect's rules on what a body may read.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from recir.ir.base import Expr, Index
from recir.ir.expr import ARITY, EXTREMES, Const, IndexValue, Integer, Read
from recir.ir.functions import where
from recir.ir.guards import FAULT
from recir.ir.node import (
    DIALECT,
    HIDDEN,
    Assignment,
    Input,
    Node,
    Output,
    Scan,
    Tensor,
    Weight,
)
from recir.ir.subscript import Subscript

RESERVED = frozenset(
    {*ARITY, *EXTREMES, "sum", "size", "at", "pi", "inf", "per_layer", FAULT}
    | {"rowsum", "rowmean", "rowmax"}
) - {"neg", "add", "sub", "mul", "div", "pow", "gate"}
_LONGEST_NAME = 40

# An expression stands for `at` of its value.
Coordinate = Subscript | Index | Expr | int


def subscript(coordinate: Coordinate) -> Subscript:
    if isinstance(coordinate, Subscript):
        return coordinate
    if isinstance(coordinate, Index):
        return Subscript(coordinate)
    if isinstance(coordinate, Expr):
        return Subscript.looked_up(coordinate)
    return Subscript(None, coordinate)


class Ref(NamedTuple):
    """A tensor whose `leading` subscripts are fixed. Calling it with the others reads it."""

    name: str
    leading: tuple[Coordinate, ...] = ()

    def __call__(self, *coordinates: Coordinate) -> Read:
        return Read(self.name, tuple(map(subscript, (*self.leading, *coordinates))))

    @property
    def steps(self) -> Ref:
        """A tensor of a finished scan, whose next subscript is the step after which it is read."""
        return Ref(self.name.removesuffix(HIDDEN), self.leading[:-1])


class Region:
    """The assignments of one token, or of one step of a scan. Targets leave out `over`."""

    def __init__(self, over: tuple[Index, ...] = (), reverse: bool = False) -> None:
        self.over, self.reverse = over, reverse  # the scans around and this one, outermost first
        self.inits: list[Assignment] = []
        self.lets: list[Assignment | Region] = []
        self.updates: list[Assignment] = []

    def let(
        self,
        name: str,
        indices: Sequence[Index],
        body: Expr,
        label: str | None = None,
        is_integer: bool = False,
        guard: str | None = None,
    ) -> Ref:
        """Adds a let. With `guard`, the message if it fails, every element has to be positive."""
        self.lets.append(replace(_assignment(name, indices, body, label, is_integer), guard=guard))
        return Ref(name, self.over)

    def state(self, name: str) -> Ref:
        """A state before the step, or after it in an output. `update` declares it."""
        return Ref(name + HIDDEN if self.over else name, self.over)

    def init(
        self, name: str, indices: Sequence[Index], body: Expr, is_integer: bool = False
    ) -> None:
        self.inits.append(_assignment(name, indices, body, None, is_integer))

    def update(
        self,
        name: str,
        indices: Sequence[Index],
        body: Expr,
        label: str | None = None,
        is_integer: bool = False,
    ) -> None:
        self.updates.append(_assignment(name, indices, body, label, is_integer))

    def scan(self, over: Index, reverse: bool = False) -> Region:
        """An inner recurrence, which comes after the lets so far. It needs a state."""
        self.lets.append(region := Region((*self.over, over), reverse))
        return region


class Builder(Region):
    """Collects a node. Each tensor needs an identifier of its own, which `name` can supply."""

    def __init__(self) -> None:
        super().__init__()
        self.indices: list[Index] = []
        self.inputs: list[Input] = []
        self.weights: list[Weight] = []
        self.outputs: list[Assignment] = []
        self._uses = Counter(RESERVED)
        self._shared: dict[tuple[str, int], Index] = {}

    def name(self, label: str) -> str:
        """An identifier like `label` that this method has not given before."""
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", label)
        stem = stem if stem == label else stem.rstrip("_")[-_LONGEST_NAME:]
        stem = stem.lstrip("_")  # in JSON, such a key is prose
        name = stem = stem if stem[:1].isalpha() else f"v_{stem}"
        while self._uses[name]:
            self._uses[stem] += 1
            name = f"{stem}_{self._uses[stem]}"
        self._uses[name] += 1
        return name

    def new_index(self, letter: str, size: int) -> Index:
        self.indices.append(index := Index(self.name(f"{letter}_{size}"), int(size)))
        return index

    def index(self, letter: str, size: int) -> Index:
        """The same index for the same arguments, since only loops over one index can be fused."""
        if (letter, size) not in self._shared:
            self._shared[letter, size] = self.new_index(letter, size)
        return self._shared[letter, size]

    def input(self, name: str, indices: Sequence[Index], value: str) -> Ref:
        self.inputs.append(Input(name, tuple(indices), value))
        return Ref(name)

    def weight(self, name: str, indices: Sequence[Index], tensor: str) -> Ref:
        self.weights.append(Weight(name, tuple(indices), tensor))
        return Ref(name)

    def output(
        self, name: str, indices: Sequence[Index], body: Expr, label: str | None = None
    ) -> None:
        """The next part of the row."""
        self.outputs.append(_assignment(name, indices, body, label))

    def node(self, dialect: str | None = DIALECT, **fields: Any) -> Node:
        """The finished node. `fields` are further ones of `Node`, such as `prose`."""
        readouts = tuple(_placed(self.outputs, "readout"))
        indices, readout, parts = tuple(self.indices), readouts[0], readouts[:0]
        if len(readouts) > 1:
            width = Index("w" + HIDDEN, sum(each.target.numel for each in readouts))
            readout = Assignment(Tensor("row" + HIDDEN, (width,)), Const(0), "readout", "")
            indices, parts = (*indices, width), readouts
        outputs = (Output(each.label or each.target.name, each.target.shape) for each in readouts)
        return Node(
            indices=indices,
            inputs=tuple(self.inputs),
            weights=tuple(self.weights),
            init=tuple(_placed(self.inits, "init")),
            lets=tuple(_flat_lets(self, "", ())),
            updates=tuple(_placed(self.updates, "update")),
            readout=readout,
            parts=parts,
            outputs=tuple(outputs) if dialect else (),
            dialect=dialect,
            **fields,
        )


def regions_of(node: Node) -> Region:
    """The tree that the node was flattened from. Its assignments keep their `scans`."""
    regions = {node.readout.scans: (top := Region())}
    top.inits, top.updates = list(node.init), list(node.updates)
    owners = {let.target.name: let.scans for let in node.lets}

    def region(scans: tuple[Scan, ...]) -> Region:
        if scans not in regions:
            regions[scans] = region(scans[:-1]).scan(scans[-1].over, scans[-1].reverse)
        return regions[scans]

    for let in node.lets:
        name, hidden, is_start = let.target.name.partition(HIDDEN)
        target = replace(let.target, name=name, indices=let.target.indices[len(let.scans) :])
        owner, written = region(owners[name]), replace(let, target=target)
        if is_start:
            owner.inits.append(written)
        elif not hidden:
            (owner.updates if name + HIDDEN in owners else owner.lets).append(written)
    return top


def _assignment(
    name: str, indices: Sequence[Index], body: Expr, label: str | None, is_integer: bool = False
) -> Assignment:
    return Assignment(
        Tensor(name, tuple(indices), is_integer=is_integer), body, "", "", label=label
    )


def _placed(assignments: list[Assignment], section: str) -> list[Assignment]:
    return [replace(a, where=a.where or f"{section}[{n}]") for n, a in enumerate(assignments)]


def _flat_lets(region: Region, prefix: str, scans: tuple[Scan, ...]) -> Iterator[Assignment]:
    for number, item in enumerate(region.lets):
        place = f"{prefix}let[{number}]"
        if isinstance(item, Assignment):
            yield _inside(scans, replace(item, where=place))
            continue
        inner = (*scans, Scan(item.over[-1], item.reverse, place))
        updates = [_inside(inner, update) for update in _placed(item.updates, f"{place}.update")]
        starts = {
            start.target.name: _inside(scans, start, f"{HIDDEN}0")
            for start in _placed(item.inits, f"{place}.init")
        }
        yield from starts.values()
        yield from (_before(update, starts.get(update.target.name)) for update in updates)
        yield from _flat_lets(item, f"{place}.", inner)
        yield from updates


def _inside(scans: tuple[Scan, ...], assignment: Assignment, suffix: str = "") -> Assignment:
    if not scans and not suffix:
        return assignment
    target = assignment.target
    indices = (*(scan.over for scan in scans), *target.indices)
    target = replace(target, name=target.name + suffix, indices=indices)
    return replace(assignment, target=target, scans=scans)


def _before(update: Assignment, start: Assignment | None) -> Assignment:
    """The let that holds a scan's state before the step."""
    target, scan, axis = update.target, update.scans[-1], len(update.scans) - 1
    outer, own = target.indices[:axis], target.indices[axis + 1 :]
    steps_done: Expr = IndexValue(scan.over)
    if scan.reverse:
        steps_done = scan.over.size - 1 - steps_done
    previous = Ref(target.name)(*outer, Subscript(scan.over, 1 if scan.reverse else -1), *own)
    zero = Integer(0) if target.is_integer else Const(0)
    body = where(steps_done, previous, Ref(start.target.name)(*outer, *own) if start else zero)
    return replace(update, target=replace(target, name=target.name + HIDDEN), body=body)
