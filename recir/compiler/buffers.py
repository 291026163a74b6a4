"""The tensors of a program, and how they stand to those of its node."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

from recir.formats import quantised


class Role(Enum):
    INPUT = "in"
    WEIGHT = "w"
    STATE = "s"
    OUTPUT = "out"
    TEMP = "tmp"


class StoredType(Enum):
    """What a buffer holds in memory. Only weights hold anything but float32."""

    F32 = "F32"
    F16 = "F16"
    BF16 = "BF16"
    INT8 = "INT8"
    # The planes of a quantised weight. An element serves several values of the last dimension.
    QUANT = "8-bit codes"
    WORDS = "words of codes"
    SCALE = quantised.SCALE
    SUBSCALES = quantised.SUBSCALES
    MINIMUM = quantised.MINIMUM
    SUBMINIMA = quantised.SUBMINIMA
    FACTORS = "factors"  # for each column, which pick its code from its word

    @property
    def plane(self) -> str:
        """The name of this plane in a `Quantisation`."""
        return quantised.CODES if self in (StoredType.QUANT, StoredType.WORDS) else self.value

    @property
    def bytes(self) -> int:
        if self in (StoredType.F32, StoredType.WORDS, StoredType.FACTORS):
            return 4
        parts = StoredType.QUANT, StoredType.SUBSCALES, StoredType.SUBMINIMA
        return 1 if self in (StoredType.INT8, *parts) else 2


@dataclass(frozen=True)
class Ring:
    """A state that stays where it is while its origin moves on, by `places` rows a token.

    Rows lie oldest first, and there is room for `capacity` of them. With an `axis`, a row is one
    coordinate of that dimension. Without one, a row is a whole tensor.
    """

    axis: int | None  # counted from the end, so that leading axes do not move it
    length: int  # rows that are kept from one token to the next
    places: int
    capacity: int
    ahead: int = 0  # tokens that a history can take before it overwrites a row that is kept
    newest_first: bool = False  # as the node declares it
    # Rows have a second place, `capacity` on, so that any `capacity` in turn lie side by side.
    doubled: bool = False


@dataclass(frozen=True)
class Filling:
    """A state that is written a row at a time. Past the last row that was written, it is +0."""

    axis: int  # counted from the end
    count: str  # the state that counts the rows up to that one


@dataclass(frozen=True)
class Box:
    """The part of a state tensor that a buffer holds between tokens."""

    tensor: str
    whole: tuple[int, ...]  # the tensor's shape, some dimensions of which may have been merged
    corner: tuple[int, ...]


@dataclass(frozen=True)
class Buffer:
    name: str
    shape: tuple[int, ...]
    role: Role
    home: str | None = None  # the buffer whose memory it uses
    source: str | None = None  # the tensor that it stands for outside the kernel, if not `name`
    minor: int | None = None  # the dimension whose elements are neighbours in memory
    reverse: bool = False  # a state that is carried from the last token to the first
    start: int = 0  # of a part of the row, in the row
    element: StoredType = StoredType.F32
    ring: Ring | None = None
    view: int | None = None  # in a ring: its oldest row, counted from the origin
    box: Box | None = None
    filling: Filling | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def storage(self) -> str:
        return self.home or self.name
