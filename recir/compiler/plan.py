"""Loop nests, and the plan of a kernel: all that the lowering is told."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from recir.compiler.choices import Choices
from recir.compiler.heuristics import Heuristics
from recir.compiler.layout import Layout
from recir.compiler.program import Program, Statement, Streams, Tokens, count
from recir.compiler.spec import Spec
from recir.ir import Index, Read
from recir.lazy import lazy

_LONG_STEP = 50_000  # work, beside which reading a clock costs nothing


class Extent(NamedTuple):
    """The run-time extent of a loop's index, rounded down to a multiple."""

    multiple: int = 1


Bound = int | Extent


class Range(NamedTuple):
    """The trips of `range(start, stop, step)`. A trip takes `step` values of the index.

    It takes them at once, as a vector or as jammed copies of the body, unless the range is
    strip-mined: then the `inner` ranges walk them, counting from the trip's first. A vector that
    passes `stop` is padded, and a jammed copy that passes it repeats the last value.
    """

    start: Bound
    stop: Bound
    step: int = 1
    inner: tuple[Range, ...] = ()

    @property
    def values(self) -> range:
        assert isinstance(self.start, int) and isinstance(self.stop, int)
        return range(self.start, self.stop)

    @property
    def trips(self) -> int:
        return -(-len(self.values) // self.step)

    @property
    def is_whole(self) -> bool:
        """Whether its last trip is known to end at `stop`."""
        if isinstance(self.stop, int):
            return len(self.values) % self.step == 0
        start = self.start.multiple if isinstance(self.start, Extent) else self.start
        return start % self.step == self.stop.multiple % self.step == 0

    @property
    def leaves(self) -> list[Range]:
        """The innermost ranges, each of which has its own copy of the body."""
        return [leaf for each in self.inner for leaf in each.leaves] or [self]


class Order(Enum):
    FORWARD = "forwards"
    BACKWARD = "backwards"
    ALTERNATING = "backwards on every other token"


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` for each value of an index. Each of its ranges is one loop of the kernel."""

    along: Index
    body: tuple[Loop | Statement, ...]
    ranges: tuple[Range, ...]  # in ascending order, whichever way they run
    order: Order = Order.FORWARD
    is_vector: bool = False
    merged: tuple[Index, ...] = ()  # inner indices that are coalesced with it, to bound the depth
    limit: Read | None = None  # trips that start at this value or later are left out
    sharing: Sharing | None = None  # threads take it together
    prefetches: tuple[Read | NextPanel, ...] = ()  # of each trip; a read stands for its vector

    @lazy
    def statements(self) -> list[Statement]:
        return [statement for statement, _ in walk(self.body)]

    @property
    def size(self) -> int:
        return self.along.size * count(self.merged)

    @property
    def is_dynamic(self) -> bool:
        """Whether it stops at a run-time extent. Streams that fill a vector are padded instead."""
        is_stream = isinstance(self.along, Streams) and not self.is_vector
        return is_stream or isinstance(self.along, Tokens)

    @property
    def stop(self) -> Bound:
        return Extent() if self.is_dynamic else self.size

    @property
    def step(self) -> int:
        """The values of its index that a whole trip takes."""
        return self.ranges[0].step

    @property
    def trips(self) -> int:
        return -(-self.size // self.step)

    @lazy
    def width(self) -> int:
        """The most values that the body takes at once: a vector's lanes, or jammed copies."""
        return max(leaf.step for each in self.ranges for leaf in each.leaves)

    @property
    def jam(self) -> int:
        return 1 if self.is_vector else self.width

    @property
    def reverse(self) -> bool:
        return self.order is Order.BACKWARD

    @lazy
    def is_unrolled(self) -> bool:
        """Whether it is straight-line code."""
        return not self.is_dynamic and all(r.trips == 1 and not r.inner for r in self.ranges)

    def in_order(self, ranges: Sequence[Range]) -> Sequence[Range]:
        return ranges[::-1] if self.reverse else ranges

    @lazy
    def is_independent(self) -> bool:
        """Whether its iterations may run in any order."""
        ways = (statement.descends(self.along) for statement in self.statements)
        return not isinstance(self.along, Tokens) and all(way is None for way in ways)

    @property
    def shared_loop(self) -> Loop:
        """The loop whose trips are shared out: this one, or one inside it."""
        assert self.sharing is not None
        return next(loop for loop in next(walk([self]))[1] if loop.along == self.sharing.along)


@dataclass(frozen=True)
class Sharing:
    """Each thread runs a nest for some of the trips of its loop over `along`."""

    along: Index
    parts: int  # the threads that its work is worth, with a whole block of tokens


@dataclass(frozen=True)
class NextPanel:
    """Asks for a tile's share of the weights that the next vector of a product reads."""

    start: Read
    tiles: Index  # the tokens or streams, `jam` of which make a tile
    jam: int
    lanes: Index
    back: int  # panels to the next one once the loop over `lanes` has turned; 0 if it never does


Item = Loop | Statement
Nests = tuple[Item, ...]
Path = tuple[Loop, ...]


def walk(nests: Sequence[Item], path: Path = ()) -> Iterator[tuple[Statement, Path]]:
    """Each statement in order, with the loops around it."""
    for item in nests:
        if isinstance(item, Loop):
            yield from walk(item.body, (*path, item))
        else:
            yield item, path


def map_loops(nests: Nests, change: Callable[[Loop, Path], Loop], path: Path = ()) -> Nests:
    """Changes each loop, inner ones first. `change` is also given the loops around it."""
    return tuple(
        change(replace(item, body=map_loops(item.body, change, (*path, item))), path)
        if isinstance(item, Loop)
        else item
        for item in nests
    )


def _phases(item: Item) -> Sequence[Item]:
    if isinstance(item, Statement) or item.is_vector or item.is_independent or item.is_dynamic:
        return [item]
    is_scan = all(statement.over != item.along for statement in item.statements)
    is_long = sum(statement.work for statement in item.statements) >= _LONG_STEP * item.along.size
    return item.body if is_scan and is_long else [item]


def code_length(item: Item) -> int:
    """Estimates the operations and reads in the code of a loop or a statement."""
    if isinstance(item, Statement):
        return len(item.exprs)
    ranges = item.ranges[:1] if item.is_dynamic else item.ranges  # the others seldom run
    copies = sum(1 if item.is_vector or each.inner else each.step for each in ranges)
    return copies * sum(map(code_length, item.body))


def taken_by(path: Sequence[Loop]) -> dict[Index, int]:
    """How many values of its index each of these loops takes at a time."""
    widths = {loop.along: loop.step if loop.is_vector else loop.jam for loop in path}
    return widths | {index: 1 for loop in path for index in loop.merged}


@dataclass(frozen=True)
class Plan:
    """A kernel's program, loops and memory. Each pass fills in some of it."""

    spec: Spec
    choices: Choices
    program: Program
    prepare: Program | None = None  # computes the weights that are not the node's own
    derivative: Program | None = None  # a backward program as first made, for the kernel check
    fixed: Mapping[str, Layout] = field(default_factory=dict)  # layouts that are not ours to choose
    packed: Mapping[str, int] = field(default_factory=dict)  # each weight's minor in the step
    nests: Nests = ()
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # by storage
    scratch: Mapping[str, int] = field(default_factory=dict)  # where each temporary starts
    scratch_size: int = 0
    state_size: int = 0  # from one stream's state to the next
    parts: int = 1  # the most threads that one stream can use
    private: frozenset[str] = frozenset()  # temporaries that each of those threads has its own of
    private_size: int = 0  # of one thread's memory for them, in which `scratch` places them

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def heuristics(self) -> Heuristics:
        return self.choices.heuristics

    @property
    def phases(self) -> list[Item]:
        """The nests, with a long inner recurrence taken apart into those of its body."""
        return [part for nest in self.nests for part in _phases(nest)]

    @property
    def tokens(self) -> Tokens | None:
        return self.program.tokens

    @property
    def streams(self) -> Streams | None:
        return self.program.streams
