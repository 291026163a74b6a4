"""Generated weights, inputs and states that keep a node's values finite and its branches busy.

A NaN equals any NaN, and a saturated gate ignores its operand, so careless data would hide faults.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from recir import ir
from recir.formats import quantised
from recir.formats.quantised import QUANTISED
from recir.formats.stored import StoredTensor, as_stored, of_rows

Interval = tuple[float, float]

LARGE, SMALL, POSITIVE = 1, 4, 6  # the styles of values up to 100, up to 1/8, and from 0 to 1

_POSITIVE = (0.5, 1.5)
_KEEP_THEIR_OPERANDS = ("floor", "detach", "max", "min", "add", "int", "float")
_ZEROS = (0.0, -0.0)
_EXTREMES = (math.nan, math.inf, -math.inf, 1e-40, -1e-40, 3e38, -3e38)


class Data:
    """Draws the tensors of one node. A `style` is any number from 0, and 0 is the tamest."""

    def __init__(self, node: ir.Node) -> None:
        self._intervals, self._fans = _intervals(node), _fan_ins(node)
        self._integers = node.integers
        numbers = {e.value for e in node.expressions if isinstance(e, ir.Const)}
        # Tests compare with these, so they make ties, and multiples of them cross thresholds.
        self._constants = [1.0, *sorted(n for n in numbers if 1e-6 < abs(n) < 1e9)]

    def values(self, rng: np.random.Generator, name: str, size: int, style: int) -> np.ndarray:
        """Random values for an input or a state."""
        values = self._floats(rng, name, size, style)
        if name not in self._integers:
            return values
        if name in self._intervals and style % 8 != 3:
            return np.floor(values).astype(np.int64)
        # Of every length, and half of them next to a power of two, where limbs carry.
        whole = rng.integers(-(2**63), 2**63, size) >> rng.integers(60 * (style % 2 == 0), 63, size)
        edges = (1 << rng.choice([21, 24, 42, 63], size)) - rng.integers(2, size=size)
        return np.where(rng.random(size) < 0.5 * (style % 4 == 3), edges, whole)

    def _floats(self, rng: np.random.Generator, name: str, size: int, style: int) -> np.ndarray:
        values = rng.random(size, np.float32)
        # An interval that suits one reader may keep another on one branch, so style 2 has none.
        if name in self._intervals and style % 8 != 2:
            low, high = self._intervals[name]
            margin = (high - low) / 8 * (style % 4 == 3)  # now and then, out of range
            values = values * np.float32(high - low + 2 * margin) + np.float32(low - margin)
            return np.floor(values) if high - low > 4 and style % 2 == 0 else values
        values -= np.float32(0.5)
        values *= np.float32((2, 200, 2, 2, 0.25, 2, 2, 8)[style % 8])
        if style % 8 == 2:
            ties = [*_ZEROS * len(self._constants), *self._constants]
            _scatter(rng, values, ties, 0.3)
        elif style % 8 == 3:
            _scatter(rng, values, [*_ZEROS, *_EXTREMES], 0.3 if style % 16 == 3 else 0.02)
        elif style % 8 == 5:
            values *= 2 * rng.choice(np.array(self._constants, np.float32), size)
        elif style % 8 == POSITIVE:
            np.abs(values, out=values)
        return values

    def weight(
        self, rng: np.random.Generator, weight: ir.Weight, stored_type: str, gain: float
    ) -> StoredTensor:
        """A random weight.

        At a `gain` of 1, a sum of products is about as large as its other operand. Above that, a
        weight keeps to no interval.
        """
        if weight.name in self._intervals and gain <= 1:
            values = self.values(rng, weight.name, weight.numel, 0)
        else:
            values = rng.random(weight.numel, np.float32) - np.float32(0.5)
            if fan := self._fans.get(weight.name):
                values *= np.float32(4 * gain / math.sqrt(fan))
            else:  # a scale near 0 would silence what it multiplies
                values = (values + np.copysign(np.float32(0.5), values)) * np.float32(gain)
        return _stored(values.reshape(weight.shape), stored_type)


def _scatter(rng: np.random.Generator, values: np.ndarray, pool: list[float], share: float) -> None:
    places = rng.integers(values.size, size=min(math.ceil(values.size * share), 4096))
    values[places] = rng.choice(np.array(pool, np.float32), len(places))


def _stored(values: np.ndarray, stored_type: str) -> StoredTensor:
    raw: Any
    if stored_type == "F32":
        return as_stored(values, "a weight")
    if stored_type == "F16":
        raw = values.astype(np.float16)
    elif stored_type in ("INT8", "UINT8"):
        raw = values.view(np.uint32).astype(stored_type.lower())
    elif stored_type == "BF16":
        raw = (values.view(np.uint32) >> 16).astype(np.uint16)
    else:
        raw = _quantised(values, QUANTISED[stored_type])
    return of_rows(values.shape, stored_type, raw)


def _quantised(values: np.ndarray, kind: quantised.Quantisation) -> np.ndarray:
    """Blocks whose values are about as large. Their low bits serve as random codes and factors."""
    rows = values.reshape(-1, kind.block)
    noise, blocks = rows.view(np.uint32) * 0x9E3779B1 >> 16, np.empty(len(rows), kind.dtype)
    blocks[quantised.CODES] = (noise % len(kind.codes)).astype(np.int16) + kind.codes.start
    unit, groups = np.abs(rows).max(1, keepdims=True), kind.block // kind.group
    for place, name in enumerate([quantised.SUBSCALES, quantised.SUBMINIMA]):
        if name in kind.spans:
            blocks[name] = 48 + (noise[:, place::2][:, :groups] >> 8) % 32
    unit /= 64 if groups > 1 else 1
    blocks[quantised.SCALE] = unit / (len(kind.codes) / 2)
    if kind.has_minima:
        blocks[quantised.MINIMUM] = unit / (8 if kind.is_signed else 1)
    return blocks


def _fan_ins(node: ir.Node) -> dict[str, int]:
    """For each tensor that a sum runs along, how many of its elements meet in one result."""
    summed: dict[ir.Read, set[ir.Index]] = {}
    for total in (expr for expr in node.expressions if isinstance(expr, ir.Sum)):
        for read in ir.reads_of(total.body):
            if total.index in read.free:
                summed.setdefault(read, set()).add(total.index)
    return {read.tensor: math.prod(i.size for i in indices) for read, indices in summed.items()}


def _intervals(node: ir.Node) -> dict[str, Interval]:
    """Where tensors have to lie so that lookups are in range, and roots and logarithms real."""
    pending: list[tuple[ir.Expr, Interval]] = []
    for expr in node.expressions:
        if isinstance(expr, ir.Op) and expr.name in ("sqrt", "log", "log1p", "pow", "div"):
            pending.append((expr.args[expr.name == "div"], _POSITIVE))
        elif isinstance(expr, ir.Op) and expr.name in ("less", "equal", "sub"):
            for index, other in expr.args, expr.args[::-1]:  # such as a position in a cache
                counted = (
                    index.args[0] if isinstance(index, ir.Op) and index.name == "int" else index
                )
                if isinstance(counted, ir.IndexValue) and not other.free:
                    pending.append((other, (0, counted.index.size)))
    for read in (expr for expr in node.expressions if isinstance(expr, ir.Read) and expr.args):
        for subscript, size in zip(read.subscripts, node.tensors[read.tensor].shape, strict=True):
            pending += _lookups(subscript, 0, size)
    bodies = {a.target.name: a.body for a in (*node.lets, *node.updates)}
    found: dict[str, Interval] = {}
    seen: set[ir.Expr] = set()
    while pending:  # from the end, so that lookups come first
        expr, wanted = pending.pop()
        if expr in seen:
            continue
        seen.add(expr)
        if not isinstance(expr, ir.Read):
            pending += _operands(expr, wanted)
        elif expr.tensor not in found:
            found[expr.tensor] = wanted
            pending += [(bodies[expr.tensor], wanted)] if expr.tensor in bodies else []
    return found


def _lookups(
    subscript: ir.Subscript, low: float, high: float
) -> Iterator[tuple[ir.Expr, Interval]]:
    for atom, factor in subscript.terms:
        start, stop = sorted((end - subscript.offset) / factor for end in (low, high))
        if isinstance(atom, ir.Lookup):
            yield atom.value, (start, stop)
        elif isinstance(atom, ir.Quotient):
            yield from _lookups(atom.of, start * atom.by, stop * atom.by)
        elif isinstance(atom, ir.Remainder):
            yield from _lookups(atom.of, -atom.by, 2 * atom.by)


def _operands(expr: ir.Expr, wanted: Interval) -> list[tuple[ir.Expr, Interval]]:
    """Where its operands should lie for `expr` to lie in `wanted`, as far as that is plain."""
    low, high = wanted
    if isinstance(expr, ir.Reduction):
        return [(expr.body, wanted)] if low > 0 else []
    if not isinstance(expr, ir.Op):
        return []
    first, last = expr.args[0], expr.args[-1]
    if expr.name in ("add", "mul") and isinstance(first, ir.Const):
        first, last = last, first
    number = last.value if isinstance(last, ir.Const) else math.nan
    if wanted is not _POSITIVE and 1e-9 < abs(number) < 1e9:
        by = {"mul": 1 / number, "div": number}.get(expr.name, 1.0)
        shift = {"add": -number, "sub": number}.get(expr.name, 0.0)
        return [(first, (min(low * by, high * by) + shift, max(low * by, high * by) + shift))]
    if expr.name in ("mul", "div") and first is not last:
        return [(first, wanted), (last, _POSITIVE)]
    if expr.name == "where":
        return [(arg, wanted) for arg in expr.args[1:]]
    return [(arg, wanted) for arg in expr.args] if expr.name in _KEEP_THEIR_OPERANDS else []
