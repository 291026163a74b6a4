"""Sums of 32-bit integers, and products of bytes that take four terms at a time.

An integer sum is exact, so it may be reordered. Each factor is packed by an expression that `split`
lifts out of the sum. For weights, `hoist` then leaves one byte of each to be read for a token.
"""

from __future__ import annotations

from typing import Self

from recir.compiler.program import ZERO, substitute
from recir.ir import Const, Expr, Index, IndexValue, Op, Reduction, Subscript

_TERMS = 4  # in a word


class WordSum(Reduction):
    """Adds words, and wraps round."""

    __slots__ = ()

    def __new__(cls, index: Index, body: Expr) -> Self:
        return cls._intern((body,), body.free - {index}, name="sum", index=index)


def byte_product(index: Index, codes: Expr, values: Expr) -> Expr:
    """The word `sum(index, codes * values)`, for codes from 0 to 255 and values of 16 bits.

    A word takes terms that lie a quarter of the index apart, so that packing reads whole vectors.
    """
    quarter = Index(f"{index.name}/{_TERMS}", -(-index.size // _TERMS))
    starts = range(0, _TERMS * quarter.size, quarter.size)

    def part(factor: Expr, start: int) -> Expr:
        return substitute(factor, {index: Subscript(quarter, start)})

    def code(start: int) -> Expr:
        if start + quarter.size <= index.size:
            return part(codes, start)
        is_term = Op("sub", Const.of(index.size - start), IndexValue(quarter))
        return Op("where", is_term, part(codes, start), ZERO)

    even, odd = (Op("word_of_halves", *(part(values, s) for s in starts[k::2])) for k in (0, 1))
    return WordSum(quarter, Op("word_dot", Op("word_of_bytes", *map(code, starts)), even, odd))
