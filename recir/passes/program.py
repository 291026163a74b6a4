"""The form that the passes work on: one token's statements over named buffers.

Every buffer is written by one statement. A state `s` is only read; its value after the token is
another buffer, which `Program.updates` names.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from recir.ir import (
    ROUNDING_OPS,
    Const,
    Expr,
    Index,
    IndexValue,
    Op,
    Read,
    Subscript,
    postorder,
    reads_of,
    rewrite,
)
from recir.lazy import lazy

ZERO = Const(0)
PARTIALS = 16  # of a fold; the same on every CPU, because it decides the order of a sum

# Names that no node can use, for the axes that `run` and batches add.
TIME, STREAM = "#t", "#b"

_OP_COSTS = {**dict.fromkeys(ROUNDING_OPS, 20), "pow": 80, "div": 8, "sqrt": 8}


class Role(Enum):
    INPUT = "in"
    WEIGHT = "w"
    STATE = "s"
    OUTPUT = "out"
    TEMP = "tmp"


@dataclass(frozen=True)
class Buffer:
    name: str
    shape: tuple[int, ...]
    role: Role
    home: str | None = None  # the state whose memory it overwrites
    source: str | None = None  # the tensor that it stands for outside the kernel, if not `name`
    minor: int | None = None  # the dimension whose elements are neighbours in memory
    reverse: bool = False  # a state that is carried from the last token to the first

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def storage(self) -> str:
        return self.home or self.name


class Kind(Enum):
    ASSIGN = "assign"
    SUM = "sum"  # adds the body over `over`, in order
    TRANSPOSE = "transpose"  # a copy between a buffer that runs along `lane` and one along `across`
    # Gradients have no prescribed order, so they may sum along the lanes. A fold adds term k of
    # `over` into partial sum k % PARTIALS, and a total adds those up as a balanced tree.
    FOLD = "fold"
    TOTAL = "total"


@dataclass(frozen=True, eq=False)
class Statement:
    """Computes every element of `target`, whose subscripts are distinct indices or 0."""

    target: Read
    body: Expr
    origin: str  # the body that it comes from, such as "update[0]"
    kind: Kind = Kind.ASSIGN
    over: Index | None = None
    lane: Index | None = None
    across: Index | None = None
    shifts: tuple[tuple[Index, bool], ...] = ()  # loops that must run one way; True is descending

    @property
    def name(self) -> str:
        return self.target.tensor

    @lazy
    def free(self) -> tuple[Index, ...]:
        return indices_of(self.target)

    @lazy
    def loops(self) -> tuple[Index, ...]:
        return self.free if self.over is None else (*self.free, self.over)

    @lazy
    def reads(self) -> list[Read]:
        return reads_of(self.body)

    @lazy
    def points(self) -> int:
        return count(self.loops)

    @lazy
    def cost(self) -> int:
        """Roughly the instructions that one point takes."""
        return 1 + (self.over is not None) + sum(map(op_cost, postorder(self.body)))

    def descends(self, index: Index) -> bool | None:
        """The way that the loop over `index` must run; None if its iterations are independent."""
        return False if index == self.over else dict(self.shifts).get(index)

    @property
    def work(self) -> int:
        return self.points * self.cost

    def map_reads(self, change: Callable[[Read], Expr]) -> Statement:
        if all(change(read) is read for read in self.reads):
            return self
        body = rewrite(self.body, lambda e: change(e) if isinstance(e, Read) else e)
        return replace(self, body=body)


@dataclass(frozen=True)
class Program:
    buffers: Mapping[str, Buffer]
    statements: tuple[Statement, ...]
    updates: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what the passes did and why, for `explain`

    def changed(
        self,
        statements: Iterable[Statement],
        buffers: Iterable[Buffer] = (),
        notes: Iterable[str] = (),
    ) -> Program:
        """With other statements, and with `buffers` added or replaced."""
        return Program(
            {**self.buffers, **{buffer.name: buffer for buffer in buffers}},
            tuple(statements),
            self.updates,
            (*self.notes, *notes),
        )

    @lazy
    def readers(self) -> dict[str, list[Statement]]:
        found: dict[str, list[Statement]] = {name: [] for name in self.buffers}
        for statement in self.statements:
            for name in dict.fromkeys(read.tensor for read in statement.reads):
                found[name].append(statement)
        return found

    @lazy
    def state_of(self) -> dict[str, str]:
        """The state behind each buffer that holds one, before or after the token."""
        return {name: state for state, after in self.updates.items() for name in (state, after)}

    def is_intermediate(self, name: str) -> bool:
        return self.buffers[name].role is Role.TEMP and name not in self.state_of

    def in_range(self, read: Read) -> bool:
        pairs = zip(read.subscripts, self.buffers[read.tensor].shape, strict=True)
        return all(s.offset >= 0 and s.last < size for s, size in pairs)

    def is_plain(self, read: Read) -> bool:
        """Whether each subscript is a constant in range or its own index, unshifted and as long."""
        pairs = zip(read.subscripts, self.buffers[read.tensor].shape, strict=True)
        along = [(s.along, s.offset, size) for s, size in pairs if s.along]
        whole = all(index.size == size and not offset for index, offset, size in along)
        return whole and len(along) == len(read.free) and self.in_range(read)

    def dependents(self, names: Iterable[str]) -> set[str]:
        """`names`, and every buffer that is computed from one of them within the token."""
        found = set(names)
        for statement in self.statements:
            if any(read.tensor in found for read in statement.reads):
                found.add(statement.name)
        return found


class Temporaries:
    """Makes the buffers that a pass adds."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.made: list[Buffer] = []
        self._taken = set(taken)

    def new(self, hint: str, indices: Iterable[Index], minor: int | None = None) -> Read:
        along = tuple(indices)
        return Read(self.named(hint, tuple(i.size for i in along), minor), identity(along))

    def named(self, hint: str, shape: tuple[int, ...], minor: int | None = None) -> str:
        stem = hint.rstrip("'").split("#")[0]
        name = next(n for k in itertools.count(1) if (n := f"{stem}#{k}") not in self._taken)
        self._taken.add(name)
        self.made.append(Buffer(name, shape, Role.TEMP, minor=minor))
        return name


def op_cost(expr: Expr) -> int:
    return _OP_COSTS.get(expr.name, 1) if isinstance(expr, Op) else 0


def count(indices: Iterable[Index]) -> int:
    return math.prod(index.size for index in indices)


def identity(indices: Iterable[Index]) -> tuple[Subscript, ...]:
    """The subscripts of a whole tensor. An index of size 1 needs no loop, so it becomes 0."""
    return tuple(Subscript(index if index.size > 1 else None) for index in indices)


def indices_of(read: Read) -> tuple[Index, ...]:
    return tuple(dict.fromkeys(s.along for s in read.subscripts if s.along))


def dimension_of(read: Read, index: Index | None) -> int | None:
    """The one dimension that `index` moves along; None if there is none, or several."""
    found = [d for d, s in enumerate(read.subscripts) if s.along and s.along == index]
    return found[0] if len(found) == 1 else None


def substitute(expr: Expr, values: Mapping[Index, Subscript]) -> Expr:
    """`expr` at other coordinates. It holds no sum, so nothing can be captured."""

    def moved(subscript: Subscript) -> Subscript:
        new = values.get(subscript.along) if subscript.along else None
        return subscript if new is None else Subscript(new.along, new.offset + subscript.offset)

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read):
            return Read(node.tensor, tuple(map(moved, node.subscripts)))
        if isinstance(node, IndexValue) and node.index in values:
            return value_of(values[node.index])
        return node

    return rewrite(expr, rule)


def value_of(subscript: Subscript) -> Expr:
    """A coordinate as a float32, which is exact while it is in range."""
    if subscript.along is None:
        return Const.of(subscript.offset)
    value = IndexValue(subscript.along)
    return Op("add", value, Const.of(subscript.offset)) if subscript.offset else value
