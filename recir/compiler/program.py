"""The form that the passes work on: one token's statements over named buffers.

Every buffer is written by one statement. A state `s` is only read; its value after the token is
another buffer, which `Program.updates` names. A statement reads only what earlier ones wrote, but
for the one read of a `Kind.CARRY`.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from recir.compiler.buffers import Buffer, Role
from recir.compiler.machine import op_cost
from recir.ir import (
    Const,
    Expr,
    Index,
    IndexValue,
    Op,
    Read,
    Scan,
    Subscript,
    postorder,
    reads_of,
    rewrite,
)
from recir.lazy import lazy

ZERO = Const(0)
PARTIALS = 16  # of a fold; the same on every CPU, because it decides the order of a sum


class Axis(Index):
    """An index that a kernel adds to the node's own. A call decides how far it runs."""


class Tokens(Axis):
    """A block of tokens."""


class Streams(Axis):
    """A group of streams."""


class Kind(Enum):
    ASSIGN = "assign"
    SUM = "sum"  # adds the body over `over`, in order
    MAX = "maxof"
    MIN = "minof"
    CARRY = "carry"  # an inner state before its step: it reads a later buffer, one step back
    TRANSPOSE = "transpose"  # a copy between a buffer that runs along `lane` and one along `across`
    # Gradients have no prescribed order, so they may sum along the lanes. A fold adds term k of
    # `over` into partial sum k % PARTIALS, and a total adds those up as a balanced tree.
    FOLD = "fold"
    TOTAL = "total"
    # `target = base + term`, or `term` alone, for each element of `term` in turn. The target
    # overwrites the base, and has its subscripts, which may be of any kind.
    SCATTER = "scatter"


REDUCTIONS = (Kind.SUM, Kind.MAX, Kind.MIN)
IDENTITIES = {Kind.SUM: 0.0, Kind.MAX: -math.inf, Kind.MIN: math.inf}


class Limit(NamedTuple):
    """A statement is not needed from `stop` on, which is read at run time."""

    along: Index
    stop: Read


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
    scans: tuple[Scan, ...] = ()  # the inner recurrences that it takes part in, outermost first
    limit: Limit | None = None
    on_words: bool = False  # a sum of 32-bit integers

    @property
    def name(self) -> str:
        return self.target.tensor

    @lazy
    def free(self) -> tuple[Index, ...]:
        whole = self.body.args[1] if self.kind is Kind.SCATTER else self.target
        assert isinstance(whole, Read)
        return indices_of(whole)

    @lazy
    def loops(self) -> tuple[Index, ...]:
        return self.free if self.over is None else (*self.free, self.over)

    @lazy
    def exprs(self) -> list[Expr]:
        return list(postorder(self.body))

    @lazy
    def reads(self) -> list[Read]:
        counts = [self.limit.stop] if self.limit else []
        return [*(expr for expr in self.exprs if isinstance(expr, Read)), *counts]

    @property
    def accesses(self) -> list[Read]:
        return [self.target, *self.reads]

    @lazy
    def carried(self) -> Read | None:
        """The read of what the step before left."""
        return reads_of(self.body.args[1])[0] if self.kind is Kind.CARRY else None

    @lazy
    def points(self) -> int:
        return count(self.loops)

    @lazy
    def cost(self) -> int:
        """Roughly the instructions that one point takes."""
        return 1 + (self.over is not None) + sum(map(op_cost, self.exprs))

    @lazy
    def joins(self) -> int:
        """The operations on results of other operations, but for the last."""
        inner = (expr for expr in self.exprs[:-1] if isinstance(expr, Op))
        return sum(any(isinstance(arg, Op) for arg in expr.args) for expr in inner)

    @property
    def work(self) -> int:
        return self.points * self.cost

    def descends(self, index: Index) -> bool | None:
        """The way that the loop over `index` must run; None if its iterations are independent."""
        if self.kind is Kind.CARRY and index == self.scans[-1].over:
            return self.scans[-1].reverse
        if self.kind is Kind.SCATTER and all(s.along != index for s in self.target.subscripts):
            return False
        return False if index == self.over else dict(self.shifts).get(index)

    def map_reads(self, change: Callable[[Read], Expr]) -> Statement:
        if all(change(read) is read for read in self.reads):
            return self
        body = rewrite(self.body, lambda e: change(e) if isinstance(e, Read) else e)
        if self.kind is Kind.SCATTER and isinstance(base := body.args[0], Read):
            return replace(self, target=Read(self.name, base.subscripts), body=body)
        if self.limit and isinstance(count := change(self.limit.stop), Read):
            return replace(self, body=body, limit=self.limit._replace(stop=count))
        return replace(self, body=body)

    def map_accesses(self, change: Callable[[Read], Read]) -> Statement:
        target = rewrite(self.target, lambda e: change(e) if isinstance(e, Read) else e)
        assert isinstance(target, Read)
        changed = self.map_reads(change)
        return changed if target is self.target else replace(changed, target=target)


@dataclass(frozen=True)
class Program:
    buffers: Mapping[str, Buffer]
    statements: tuple[Statement, ...]
    updates: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what the passes did and why, for `explain`
    tokens: Tokens | None = None
    streams: Streams | None = None

    def changed(
        self,
        statements: Iterable[Statement],
        buffers: Iterable[Buffer] = (),
        notes: Iterable[str] = (),
    ) -> Program:
        """This program with other statements, and with `buffers` added or replaced."""
        return replace(
            self,
            statements=tuple(statements),
            buffers={**self.buffers, **{buffer.name: buffer for buffer in buffers}},
            notes=(*self.notes, *notes),
        )

    @lazy
    def writers(self) -> dict[str, Statement]:
        """The statement that writes each buffer. For a ring's view, it writes the newest rows."""
        found = {statement.name: statement for statement in self.statements}
        for name, buffer in self.buffers.items():
            if buffer.view is not None and self.updates[buffer.storage] in found:
                found[name] = found[self.updates[buffer.storage]]
        return found

    @lazy
    def readers(self) -> dict[str, list[Statement]]:
        found: dict[str, list[Statement]] = {name: [] for name in self.buffers}
        for statement in self.statements:
            for name in dict.fromkeys(read.tensor for read in statement.reads):
                found[name].append(statement)
        return found

    @lazy
    def scattered(self) -> dict[str, Read]:
        """What each scatter stands for. It holds its base too, so it has the subscripts of both."""
        found: dict[str, Read] = {}
        for statement in (s for s in self.statements if s.kind is Kind.SCATTER):
            write, base = statement.target, statement.body.args[0]
            if isinstance(base, Read) and base.tensor in self.writers:
                earlier = found.get(base.tensor, self.writers[base.tensor].target)
                pairs = zip(write.subscripts, earlier.subscripts, strict=True)
                write = Read(
                    write.tensor, tuple(a if a == b else Subscript(None) for a, b in pairs)
                )
            found[statement.name] = write
        return found

    @lazy
    def state_of(self) -> dict[str, str]:
        """The state behind each buffer that holds one, before or after the token."""
        views = {name: b.storage for name, b in self.buffers.items() if b.view is not None}
        return views | {n: state for state, after in self.updates.items() for n in (state, after)}

    def owner(self, name: str) -> str:
        """The buffer whose layout it has."""
        buffer = self.buffers[name]
        return name if buffer.role is Role.OUTPUT else self.state_of.get(name, buffer.storage)

    def is_intermediate(self, name: str) -> bool:
        return self.buffers[name].role is Role.TEMP and name not in self.state_of

    def in_range(self, read: Read) -> bool:
        return in_range(read, self.buffers[read.tensor].shape)

    def is_plain(self, read: Read) -> bool:
        return is_plain(read, self.buffers[read.tensor].shape)

    def along_minor(self, read: Read) -> list[Index]:
        """The indices that move a read along the dimension whose elements are neighbours."""
        minor = self.buffers[read.tensor].minor
        return [] if minor is None else indices_in(read.subscripts[minor])

    def feeds(self, name: str, state: str) -> bool:
        """Whether a state's new value is computed from the buffer `name` within the token."""
        return bool(self._states_fed[name] & self._state_bits[self.updates[state]])

    @lazy
    def _state_bits(self) -> dict[str, int]:
        return {after: 1 << number for number, after in enumerate(self.updates.values())}

    @lazy
    def _states_fed(self) -> dict[str, int]:
        fed, before = dict.fromkeys(self.buffers, 0) | self._state_bits, None
        while fed != before:  # each depth of inner recurrences takes one more sweep
            before = dict(fed)
            for statement in reversed(self.statements):
                for read in statement.reads:
                    fed[read.tensor] |= fed[statement.name]
        return fed

    def dependents(self, names: Iterable[str]) -> set[str]:
        """`names`, and every buffer that is computed from one of them within the token."""
        found = set(names)
        pending = list(found)
        while pending:
            for reader in self.readers.get(pending.pop(), ()):
                if reader.name not in found:
                    found.add(reader.name)
                    pending.append(reader.name)
        return found


class Temporaries:
    """Makes the buffers that a pass adds."""

    def __init__(self, taken: Iterable[str]) -> None:
        self.made: list[Buffer] = []
        self._taken, self._numbers = set(taken), Counter[str]()

    def new(self, hint: str, indices: Iterable[Index], minor: int | None = None) -> Read:
        along = tuple(indices)
        return Read(self.named(hint, tuple(i.size for i in along), minor), identity(along))

    def named(self, hint: str, shape: tuple[int, ...], minor: int | None = None) -> str:
        stem = hint.rstrip("'").split("#")[0]
        numbers = itertools.count(self._numbers[stem] + 1)
        self._numbers[stem] = next(k for k in numbers if f"{stem}#{k}" not in self._taken)
        name = f"{stem}#{self._numbers[stem]}"
        self.made.append(Buffer(name, shape, Role.TEMP, minor=minor))
        return name


def in_range(read: Read, shape: tuple[int, ...]) -> bool:
    pairs = zip(read.subscripts, shape, strict=True)
    return not read.args and all(s.first >= 0 and s.last < size for s, size in pairs)


def is_plain(read: Read, shape: tuple[int, ...]) -> bool:
    """Whether each subscript is a constant in range or its own index, unshifted and as long."""
    pairs = zip(read.subscripts, shape, strict=True)
    along = [(s.along, s.offset, size) for s, size in pairs if not s.is_constant]
    whole = all(index and index.size == size and not offset for index, offset, size in along)
    return whole and len(along) == len(read.free) and in_range(read, shape)


def count(indices: Iterable[Index]) -> int:
    return math.prod(index.size for index in indices)


def own(indices: Iterable[Index]) -> list[Index]:
    """The indices that are the node's own, and no axis of tokens or streams."""
    return [index for index in indices if not isinstance(index, Axis)]


def identity(indices: Iterable[Index]) -> tuple[Subscript, ...]:
    """The subscripts of a whole tensor. An index of size 1 needs no loop, so it becomes 0."""
    return tuple(Subscript(i if i.size > 1 or isinstance(i, Axis) else None) for i in indices)


def indices_in(subscript: Subscript) -> list[Index]:
    leaves = subscript.leaves()
    return [i for f in leaves for i in ([f] if isinstance(f, Index) else sorted(f.value.free))]


def indices_of(read: Read) -> tuple[Index, ...]:
    return tuple(dict.fromkeys(index for s in read.subscripts for index in indices_in(s)))


def stride_of(read: Read, index: Index | None) -> tuple[int, int] | None:
    """The one dimension that `index` moves along and by how much, if it moves evenly along one."""
    if index not in read.free:
        return None
    found = []
    for dimension, subscript in enumerate(read.subscripts):
        if subscript.along == index:
            found.append((dimension, 1))
        elif subscript.terms and (times := indices_in(subscript).count(index)):
            factor = dict(subscript.terms).get(index)  # type: ignore[arg-type]
            if times > 1 or factor is None:
                return None
            found.append((dimension, factor))
    return found[0] if len(found) == 1 else None


def dimension_of(read: Read, index: Index | None) -> int | None:
    """The one dimension that `index` moves along, if its subscript is `index` alone or shifted."""
    found = stride_of(read, index)
    return found[0] if found and read.subscripts[found[0]].along else None


def substitute(expr: Expr, values: Mapping[Index, Subscript]) -> Expr:
    """`expr` at other coordinates. It holds no sum, so nothing can be captured."""

    def rule(node: Expr) -> Expr:
        if isinstance(node, Read):
            return Read(node.tensor, tuple(s.replaced(values.get) for s in node.subscripts))  # type: ignore[arg-type]
        if isinstance(node, IndexValue) and node.index in values:
            return value_of(values[node.index])
        return node

    return rewrite(expr, rule)


def value_of(subscript: Subscript) -> Expr:
    """A coordinate that is not computed, as a float32. That is exact while it is in range."""
    assert not subscript.terms
    if subscript.along is None:
        return Const.of(subscript.offset)
    value = IndexValue(subscript.along)
    return Op("add", value, Const.of(subscript.offset)) if subscript.offset else value


def expanded(let: Statement, read: Read) -> Expr | None:
    """What `let` computes for `read`; None if it would need a computed coordinate as a number."""
    pairs = zip(let.target.subscripts, read.subscripts, strict=True)
    values = {mine.along: theirs for mine, theirs in pairs if mine.along}
    counted = (expr.index for expr in let.exprs if isinstance(expr, IndexValue))
    return None if any(values[i].terms for i in counted) else substitute(let.body, values)
