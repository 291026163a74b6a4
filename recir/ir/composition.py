"""Makes one node of an acyclic graph of nodes, by inlining each under names of its own."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from recir.ir.base import Expr, Index
from recir.ir.builder import Builder, Ref, Region, regions_of
from recir.ir.expr import Extreme, IndexValue, Integer, Read, Reduction, Sum, postorder, reads_of
from recir.ir.functions import minimum, ravel, strides, unravel, where, with_lookups
from recir.ir.node import DIALECT, HIDDEN, SECOND_DIALECT, Assignment, Node, Tensor
from recir.ir.subscript import Lookup, Subscript

_LANES = 32  # partial sums of a guard


class Span(NamedTuple):
    """The row of an earlier member, from the element `start` on."""

    member: int
    start: int = 0


class InputGuard(NamedTuple):
    """A condition on every element of an input."""

    position: int  # among the node's inputs
    holds: Callable[[Expr], Expr]  # 1 for an element that meets it, and else 0
    message: str


class Member(NamedTuple):
    node: Node
    # For each of its inputs: a position among the inputs of the whole, or a span that is as wide.
    sources: Sequence[int | Span]
    tensors: Mapping[str, str]  # what its weight tensors are called in the whole
    number: int | None = None  # in its names, if that is not its position
    start: int = 0  # the tokens before it starts, for which its state stays and its row is 0
    label: str | None = None  # of its row as an output, whose parts become `label.part`
    guards: Sequence[InputGuard] = ()


def name_in_whole(number: int, name: str) -> str:
    """The local name that a tensor of the member with this number gets."""
    return f"l{number}_{name}"


def compose(members: Sequence[Member], outputs: Sequence[int], **fields: Any) -> Node:
    """A node whose row joins the rows of the members `outputs`. `fields` are those of `Node`.

    The name `h` of member 2 becomes `l2_h`. An input of the whole has the shape and the outside
    name that its first reader gives it.
    """
    builder = Builder()
    inputs: dict[int, Tensor] = {}
    rows: dict[int, list[Tensor]] = {}
    spans = (source for member in members for source in member.sources if isinstance(source, Span))
    read = {span.member for span in spans}
    started = _clock(builder, {member.start for member in members} - {0})
    inlined = [
        _Inlined(builder, m.node, at if m.number is None else m.number, started.get(m.start))
        for at, m in enumerate(members)
    ]
    for number, (member, each) in enumerate(zip(members, inlined, strict=True)):
        for tensor, source in zip(member.node.inputs, member.sources, strict=True):
            if isinstance(source, Span):
                each.connect(tensor, rows[source.member], source.start)
            elif source in inputs:
                each.connect(tensor, [inputs[source]], 0)
            else:
                inputs[source] = each.tensor(tensor)
                builder.input(*each.declared(tensor), tensor.value)
        for weight in member.node.weights:
            builder.weight(*each.declared(weight), member.tensors[weight.tensor])
        for place, guard in enumerate(member.guards):
            each.add_guard(place, member.node.inputs[guard.position], guard)
        each.copy(regions_of(member.node), builder, number in read)
        if number in read:
            rows[number] = each.row_as_lets()
    builder.inputs = [each for _, each in sorted(zip(inputs, builder.inputs, strict=True))]
    for place, number in enumerate(outputs):
        is_taken = number in read or number in outputs[:place]
        inlined[number].add_outputs(f"out{place}_" * is_taken, members[number].label)
    is_second = any(member.guards or member.node.dialect == SECOND_DIALECT for member in members)
    return builder.node(SECOND_DIALECT if is_second else DIALECT, **fields)


def _clock(builder: Builder, starts: set[int]) -> dict[int, Expr]:
    """For each count, a value that is positive from the token after that many on."""
    if not starts:
        return {}
    elapsed = builder.state("elapsed")()
    builder.update("elapsed", [], minimum(elapsed + 1, max(starts)))
    return {n: builder.let(f"after{n}", [], elapsed - (n - 0.5))() for n in sorted(starts)}


def substitute(
    body: Expr, index: Callable[[Index], Index], read: Callable[[str, list[Subscript]], Read]
) -> Expr:
    """`body` with other indices, and with each read made anew from its tensor and subscripts."""
    done: dict[Expr, Expr] = {}

    def leaf(old: Index | Lookup) -> Subscript:
        if isinstance(old, Index):
            return Subscript(index(old))
        return Subscript.looked_up(done[old.value])

    for expr in postorder(body):
        args = tuple(done[arg] for arg in expr.args)
        if isinstance(expr, Read):
            subscripts = [subscript.replaced(leaf) for subscript in expr.subscripts]
            done[expr] = with_lookups(read(expr.tensor, subscripts), args)
        elif isinstance(expr, IndexValue):
            done[expr] = IndexValue(index(expr.index))
        elif isinstance(expr, Reduction):
            over = index(expr.index)
            done[expr] = (
                Sum(over, *args) if isinstance(expr, Sum) else Extreme(expr.name, over, *args)
            )
        else:
            done[expr] = expr.with_args(args)
    return done[body]


class _Inlined:
    """One member, as it is added to the whole."""

    def __init__(self, builder: Builder, node: Node, number: int, started: Expr | None) -> None:
        self._builder, self._number, self._started = builder, number, started
        self._names = {name: name_in_whole(number, name) for name in node.tensors}
        self._readouts = node.parts or (node.readout,)
        self._read_out = {read.tensor for read in reads_of(*(r.body for r in self._readouts))}
        self._new_states: dict[str, str] = {}  # the lets that hold states after the token
        builder.indices += (self._index(i) for i in node.indices if HIDDEN not in i.name)

    def declared(self, tensor: Tensor) -> tuple[str, tuple[Index, ...]]:
        return f"l{self._number}_{tensor.name}", tuple(map(self._index, tensor.indices))

    def tensor(self, tensor: Tensor) -> Tensor:
        return Tensor(*self.declared(tensor))

    def connect(self, tensor: Tensor, row: list[Tensor], start: int) -> None:
        """Makes an input the elements from `start` on of a row, which joins those tensors."""
        parts, stop = [], 0
        for part in row:
            if stop < start + tensor.numel and start < stop + part.numel:
                parts.append((part, stop))
            stop += part.numel
        if (parts[0][0].shape, parts[0][1]) == (tensor.shape, start):
            self._names[tensor.name] = parts[0][0].name
            return
        name, declared = self.declared(tensor)
        indices = list(declared)
        for axis, index in enumerate(declared):
            if index in declared[:axis]:  # an input may repeat an index, but a let may not
                indices[axis] = Index(f"again{axis}_{index.name}", index.size)
                if indices[axis] not in self._builder.indices:
                    self._builder.indices.append(indices[axis])
        self._builder.let(name, indices, _element(parts, indices, start))

    def add_guard(self, place: int, tensor: Tensor, guard: InputGuard) -> None:
        """Counts the elements that fail, in partial sums that can be vectorised."""
        builder, suffix, size = self._builder, f"{self._number}_{place}", tensor.numel
        element, lane = Index(f"element{suffix}", size), Index(f"lane{suffix}", min(size, _LANES))
        group = Index(f"group{suffix}", math.ceil(size / lane.size))
        builder.indices += element, lane, group
        value = Ref(self._names[tensor.name])(*unravel(Subscript(element), tensor.shape))
        outside = builder.let(f"outside{suffix}", [element], 1 - guard.holds(value))
        count = Sum(group, outside(Subscript(group).times(lane.size).plus(Subscript(lane))))
        holds = self._once_started(1 - count, 1)
        builder.let(f"within{suffix}", [lane], holds, guard=guard.message)

    def copy(self, source: Region, target: Region, is_read: bool = False) -> None:
        """Copies the assignments of a member's region.

        If the row `is_read`, lets hold the new states that it needs, as it will be lets too.
        """
        for start in source.inits:
            target.init(*self._assignment(start)[:3], start.target.is_integer)
        for item in source.lets:
            if isinstance(item, Region):
                self.copy(item, target.scan(self._index(item.over[-1]), item.reverse))
            else:
                name, indices, body, label = self._assignment(item)
                if item.guard is not None:
                    body = self._once_started(body, Integer(1) if item.target.is_integer else 1)
                target.let(name, indices, body, label, item.target.is_integer, item.guard)
        for update in source.updates:
            name, indices, body, label = self._assignment(update)
            is_integer = update.target.is_integer
            if not target.over:
                body = self._once_started(body, Ref(name)(*indices))
            if is_read and update.target.name in self._read_out:
                new = f"new{self._number}_{update.target.name}"
                self._new_states[update.target.name] = new
                body = target.let(new, indices, body, None, is_integer)(*indices)
            target.update(name, indices, body, label, is_integer)

    def row_as_lets(self) -> list[Tensor]:
        self._names |= self._new_states
        for part in self._readouts:
            self._builder.let(*self._assignment(part))
        return [self.tensor(part.target) for part in self._readouts]

    def add_outputs(self, prefix: str, given: str | None) -> None:
        for part in self._readouts:
            name, indices, body, label = self._assignment(part)
            label = label or part.target.name
            if given is not None:
                label = given if len(self._readouts) == 1 else f"{given}.{label}"
            self._builder.output(prefix + name, indices, self._once_started(body, 0), label)

    def _once_started(self, body: Expr, before: Expr | float) -> Expr:
        return body if self._started is None else where(self._started, body, before)

    def _index(self, index: Index) -> Index:
        return index._replace(name=f"l{self._number}_{index.name}")

    def _assignment(self, old: Assignment) -> tuple[str, tuple[Index, ...], Expr, str | None]:
        body = substitute(old.body, self._index, lambda name, at: Ref(self._names[name])(*at))
        return *self.declared(old.target), body, old.label


def _element(parts: list[tuple[Tensor, int]], indices: list[Index], start: int) -> Expr:
    """The element of a row at `start` plus the position of `indices`. Each part has its start."""
    shape = [index.size for index in indices]
    if len(parts) == 1:
        ((part, first),) = parts
        position = ravel([Subscript(index) for index in indices], shape).plus(start - first)
        return Ref(part.name)(*unravel(position, part.shape))
    low, high = parts[: len(parts) // 2], parts[len(parts) // 2 :]  # halves keep it shallow
    terms = [n * IndexValue(index) for index, n in zip(indices, strides(shape), strict=True)]
    is_low = high[0][1] - (functools.reduce(operator.add, terms) + start)
    return where(is_low, _element(low, indices, start), _element(high, indices, start))
