"""Loop nests, and the plan of a kernel: all that the lowering is told."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from recir.compiler.choices import Blocks, Choices
from recir.compiler.layout import Layout
from recir.compiler.program import Program, Statement, Streams, Tokens
from recir.compiler.spec import Spec
from recir.ir import Index, Read, Subscript
from recir.lazy import lazy

_LONG_STEP = 50_000  # work, beside which reading a clock costs nothing


@dataclass(frozen=True, eq=False)
class Loop:
    along: Index
    body: tuple[Loop | Statement, ...]
    blocks: Blocks | None = None  # it steps by vectors
    merged: tuple[Index, ...] = ()  # further indices that it runs through, to bound the depth
    reverse: bool = False
    jam: int = 1  # iterations that run side by side
    narrowed: int = 0  # it takes each block in vectors of this many lanes
    unrolled: bool = False
    cuts: tuple[int, ...] = ()  # trips at which a new copy of the loop starts; see `peel`
    strip: int = 0  # it is two loops, and the inner one takes this many trips
    alternates: bool = False  # it runs backwards on every other token
    sharing: Sharing | None = None  # threads take it together
    prefetches: tuple[Prefetch | NextPanel, ...] = ()

    @lazy
    def statements(self) -> list[Statement]:
        return [statement for statement, _ in walk(self.body)]

    @property
    def trips(self) -> int:
        return self.blocks.count if self.blocks else self.along.size

    @property
    def step(self) -> int:
        """The values of its index that one trip takes."""
        return self.blocks.width if self.blocks else self.jam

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

    @property
    def is_dynamic(self) -> bool:
        """Whether a call decides how far it runs."""
        is_stream = isinstance(self.along, Streams) and self.blocks is None
        return is_stream or isinstance(self.along, Tokens)


@dataclass(frozen=True)
class Sharing:
    """Each thread runs a nest for some of the trips of its loop over `along`."""

    along: Index
    parts: int  # the threads that its work is worth, with a whole block of tokens


@dataclass(frozen=True)
class Prefetch:
    """Asks for `length` elements, which lie `ahead` elements after `start`."""

    start: Read
    ahead: Subscript
    length: int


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


def _phases(item: Item) -> Sequence[Item]:
    if isinstance(item, Statement) or item.blocks or item.is_independent or item.is_dynamic:
        return [item]
    is_scan = all(statement.over != item.along for statement in item.statements)
    is_long = sum(statement.work for statement in item.statements) >= _LONG_STEP * item.trips
    return item.body if is_scan and is_long else [item]


def code_length(item: Item) -> int:
    """Roughly the operations and reads that are written out for it."""
    if isinstance(item, Statement):
        return len(item.exprs)
    copies = item.trips if item.unrolled else item.jam * (1 + len(item.cuts))
    copies += bool(item.blocks and item.blocks.full and item.blocks.rest and not item.unrolled)
    return copies * sum(map(code_length, item.body))


def taken_by(path: Sequence[Loop]) -> dict[Index, int]:
    """How many values of its index each of these loops takes at a time."""
    widths = {loop.along: loop.step for loop in path}
    return widths | {index: 1 for loop in path for index in loop.merged}


@dataclass(frozen=True)
class Plan:
    """Each pass fills in some of it."""

    spec: Spec
    choices: Choices
    program: Program
    prepare: Program | None = None  # computes the weights that are not the node's own
    derivative: Program | None = None  # a backward program as first made, for the kernel check
    given: Mapping[str, Layout] = field(default_factory=dict)  # layouts that are not ours to choose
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
    def phases(self) -> list[Item]:
        """The nests, with a long inner recurrence taken apart into those of its body."""
        return [part for nest in self.nests for part in _phases(nest)]

    @property
    def time(self) -> Tokens | None:
        return self.program.tokens

    @property
    def streams(self) -> Streams | None:
        return self.program.streams
