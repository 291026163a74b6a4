"""Block quantisation: small integer codes that share scales along a row.

A value is `scale * subscale * code - minimum * subminimum`, in float32 and from left to right. A
type may lack the minima, or the subscales and subminima. Each of those fields of a whole tensor is
a plane, and a kernel reads each plane as an array of its own.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

CODES, SCALE, SUBSCALES, MINIMUM, SUBMINIMA = "codes", "scale", "subscales", "minimum", "subminima"
WORD = np.dtype(np.uint32)


class Quantisation(NamedTuple):
    bits: int  # of a code
    is_signed: bool
    block: int  # values that share a float16 scale and minimum
    group: int  # values that share an int8 subscale and subminimum, if fewer than a block
    has_minima: bool

    @property
    def per_word(self) -> int:
        """The codes in each element of their plane. None lies across two words."""
        return 1 if self.bits == 8 else 32 // self.bits

    @property
    def spans(self) -> dict[str, int]:
        """For each plane, the values that one of its elements serves."""
        pairs = [(SCALE, SUBSCALES), *[(MINIMUM, SUBMINIMA)] * self.has_minima]
        spans = {whole: self.block for whole, _ in pairs}
        spans |= {part: self.group for _, part in pairs if self.group < self.block}
        return spans | {CODES: self.per_word}

    @property
    def dtype(self) -> np.dtype:
        """The dtype of a block with a byte for each code, which is how blocks are passed around."""
        return _dtype(self)

    @property
    def codes(self) -> range:
        return range(-self.is_signed * 2 ** (self.bits - 1), 2 ** (self.bits - self.is_signed))

    @property
    def bytes_per_value(self) -> float:
        return sum(self.plane_dtype(name).itemsize / span for name, span in self.spans.items())

    def plane_dtype(self, name: str) -> np.dtype:
        return WORD if name == CODES and self.per_word > 1 else self.dtype[name].base

    def plane_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-1], -(-shape[-1] // self.spans[name]))

    def factors(self, columns: int) -> np.ndarray:
        """The power of two that moves each column's code to the top of its word."""
        return 1 << 32 - (np.arange(columns, dtype=WORD) % self.per_word + 1) * self.bits

    def holds(self, other: Quantisation) -> bool:
        """Whether it has every block of the other type, with the same values."""
        mine, theirs = self.codes, other.codes
        return (
            (mine.start <= theirs.start and mine.stop >= theirs.stop)
            and (self.block == other.block and self.group <= other.group)
            and self.has_minima >= other.has_minima
        )

    def converted(self, blocks: np.ndarray) -> np.ndarray:
        """The blocks of a type that it holds, as its own."""
        if blocks.dtype == self.dtype:
            return blocks
        made = np.zeros(blocks.shape, self.dtype)
        for name in blocks.dtype.names or ():
            made[name] = blocks[name].repeat(made[name].shape[-1] // blocks[name].shape[-1], -1)
        return made

    def plane(self, name: str, blocks: np.ndarray) -> np.ndarray:
        """One plane of rows of blocks."""
        field = blocks[name].reshape(*blocks.shape[:-1], -1)
        if name != CODES or self.per_word == 1:
            return field
        masked = field.view(np.uint8) & (2**self.bits - 1)
        words = np.zeros(self.plane_shape(name, field.shape), WORD)
        for place in range(self.per_word):
            codes = masked[..., place :: self.per_word]
            words[..., : codes.shape[-1]] |= codes.astype(WORD) << place * self.bits
        return words

    def blocks(self, planes: Mapping[str, np.ndarray]) -> np.ndarray:
        """The rows of blocks that have these planes."""
        made = np.empty(planes[SCALE].shape, self.dtype)
        for name, plane in planes.items():
            columns = made.shape[-1] * self.block
            field = self.unpacked(plane)[..., :columns] if name == CODES else plane
            made[name] = field.reshape(made[name].shape)
        return made

    def unpacked(self, words: np.ndarray) -> np.ndarray:
        """The codes in a plane, with its padding. Its other axes keep their order in memory."""
        if self.per_word == 1:
            return words
        shape = (*words.shape[:-1], words.shape[-1] * self.per_word)
        codes = np.empty_like(words, np.int8, shape=shape)
        for place in range(self.per_word):
            codes[..., place :: self.per_word] = words >> place * self.bits
        codes <<= 8 - self.bits
        return (codes if self.is_signed else codes.view(np.uint8)) >> 8 - self.bits

    def widened(self, blocks: np.ndarray) -> np.ndarray:
        """The float32 values of rows of blocks."""
        codes = blocks[CODES].reshape(*blocks.shape, self.block // self.group, self.group)
        values = codes.astype(np.float32)
        self.dequantise(values, {name: blocks[name][..., None] for name in self.spans})
        return values.reshape(*blocks.shape[:-1], blocks.shape[-1] * self.block)

    def dequantise(self, codes: np.ndarray, planes: Mapping[str, np.ndarray]) -> None:
        """Turns float32 codes into their values, in place. The other planes broadcast to them."""

        def factor(whole: str, part: str) -> np.ndarray:
            wide = planes[whole].astype(np.float32)
            return wide * planes[part] if part in planes else wide

        codes *= factor(SCALE, SUBSCALES)
        if self.has_minima:
            codes -= factor(MINIMUM, SUBMINIMA)


@cache
def _dtype(kind: Quantisation) -> np.dtype:
    counts = {name: kind.block // span for name, span in (kind.spans | {CODES: 1}).items()}
    fields = ((n, "f2" if n in (SCALE, MINIMUM) else "i1", (k,)) for n, k in counts.items())
    return np.dtype(list(fields))


IN_GGUF = {
    "Q4_0": Quantisation(4, True, 32, 32, False),
    "Q4_1": Quantisation(4, False, 32, 32, True),
    "Q5_0": Quantisation(5, True, 32, 32, False),
    "Q5_1": Quantisation(5, False, 32, 32, True),
    "Q8_0": Quantisation(8, True, 32, 32, False),
    "Q2_K": Quantisation(2, False, 256, 16, True),
    "Q3_K": Quantisation(3, True, 256, 16, False),
    "Q4_K": Quantisation(4, False, 256, 32, True),
    "Q5_K": Quantisation(5, False, 256, 32, True),
    "Q6_K": Quantisation(6, True, 256, 16, False),
}
# The others are for a stack whose matrices differ in type, as the layers of a Q4_K_M file do.
# They have both signed codes and minima, which no type in a file has.
QUANTISED = IN_GGUF | {
    **{f"Q{bits}_M": Quantisation(bits, True, 32, 32, True) for bits in (5, 6, 8)},
    **{f"Q{bits}_KM": Quantisation(bits, True, 256, 16, True) for bits in (3, 5, 6)},
}


def common_type(names: Iterable[str]) -> str | None:
    """The smallest type that holds them all, if they are quantised and there is one."""
    kinds = [QUANTISED.get(name) for name in names]
    able = (n for n, each in QUANTISED.items() if all(k and each.holds(k) for k in kinds))
    return min(able, key=lambda name: QUANTISED[name].bytes_per_value, default=None)
