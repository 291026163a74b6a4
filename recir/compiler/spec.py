"""Lists a node's kernels, each with a spec of its job. A pass asks that, and never for a name."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from recir.lazy import lazy

_T = TypeVar("_T")


@dataclass(frozen=True)
class Work:
    """What a kernel computes for a token."""

    init: bool = False  # the `init` bodies, and not a token's
    outputs: tuple[str, ...] | None = None  # the tensors that it writes out; None is the readout
    wanted: frozenset[str] | None = None  # it runs backwards, for the gradients of these
    row_major: bool = False  # on the caller's own weights and states, with nothing done ahead


@dataclass(frozen=True)
class Spec:
    name: str
    work: Work
    prepares: bool = False  # it does only the part of the work that `bind` does ahead
    silent: bool = False  # it only advances the state
    stored: tuple[tuple[str, str], ...] = ()  # each weight that is not F32, with its type
    tokens: int = 0  # in a block, if it takes a sequence; the planner raises a 1
    streams: int = 0  # in a group, if it takes several
    stream_lanes: bool = False  # rows and states are transposed into scratch, streams along lanes
    clocked: bool = False  # it adds up the time of each of its phases
    indexed: bool = False  # a list gives each token's row, so that rows may be skipped or reversed
    plain: bool = False  # it stands in for a kernel that failed, so it does without what it can

    @property
    def is_row_major(self) -> bool:
        return self.work.row_major or self.prepares

    @property
    def token_lanes(self) -> bool:
        """Whether tokens may fill the vectors."""
        return self.tokens > 1 and not self.streams and self.work.wanted is None


STEP = Spec("step", Work())


class KernelList(Generic[_T]):
    """The kernels of a node, as plans or as compiled code."""

    def find(self, spec: Spec) -> _T | None:
        """The kernel for a spec, or None if the node has no use for one."""
        raise NotImplementedError

    @lazy
    def init(self) -> _T:
        return self._required(Spec("init", Work(init=True, row_major=True)))

    @lazy
    def step(self) -> _T:
        return self._required(STEP)

    @lazy
    def run(self) -> _T:
        return self._required(Spec("run", Work(), tokens=1))

    @lazy
    def advance(self) -> _T:
        return self._required(Spec("advance", Work(), tokens=1, silent=True))

    @lazy
    def indexed(self) -> _T | None:
        return self.find(Spec("indexed", Work(), tokens=1, indexed=True))

    @lazy
    def batch(self) -> _T | None:
        return self.find(Spec("batch", Work(), tokens=1, streams=1))

    @lazy
    def buffers(self) -> _T:
        return self._required(Spec("buffers", Work(row_major=True)))

    def trace(self, names: Iterable[str]) -> _T:
        """A run that writes the named tensors. Like `backward`, it needs the canonical layout."""
        return self._required(Spec("trace", Work(outputs=tuple(sorted(names))), tokens=1))

    def backward(self, wanted: frozenset[str]) -> _T:
        """One block of tokens forwards from a saved state, and then backwards."""
        return self._required(Spec("backward", Work(wanted=wanted), tokens=1))

    def init_backward(self, wanted: frozenset[str]) -> _T:
        return self._required(Spec("init_backward", Work(init=True, wanted=wanted, row_major=True)))

    def _required(self, spec: Spec) -> _T:
        found = self.find(spec)
        assert found is not None
        return found


# The kernels that take no arguments.
NAMES = tuple(name for name, member in vars(KernelList).items() if isinstance(member, lazy))
