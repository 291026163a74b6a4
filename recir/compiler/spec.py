"""What a kernel is to do. A pass asks this, and never for a kernel's name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Work:
    """What it computes for a token."""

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
    tokens: int = 0  # in a block, if it takes a sequence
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
