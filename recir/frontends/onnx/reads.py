"""From an array of ids to the reads that give it: affine subscripts, joined at tests of indices."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from recir.frontends.onnx.program import (
    ArrayProgram,
    IdTensor,
    Value,
    compact,
    content_of,
    is_constant,
)

_ANY = -1  # the id of a place that no index reaches
_CONSTANTS = -1  # stands for the owner of every constant but +0
_MOST_JOINS, _JOINS_PER_SOURCE = 12, 6


@dataclass(frozen=True)
class AxisIndex:
    """The index of `axis`, after `steps` such as `("/", 4)`, less `start`."""

    axis: int
    steps: tuple[tuple[str, int], ...] = ()
    start: int = 0

    def then(self, symbol: str, number: int) -> AxisIndex:
        shift = (("-", self.start),) if self.start else ()
        return AxisIndex(self.axis, (*self.steps, *shift, (symbol, number)))


@dataclass(frozen=True)
class Affine:
    offset: int
    terms: tuple[tuple[int, AxisIndex], ...]


@dataclass(frozen=True)
class Numbers:
    """A table. It holds constants, or the ids of what follows from weights."""

    values: Value
    positions: tuple[AxisIndex, ...]


@dataclass(frozen=True)
class Gather:
    variable: IdTensor
    subscripts: tuple[Affine | Numbers, ...]  # numbers are a table of subscripts


@dataclass(frozen=True)
class Join:
    """`low` where the position is below `cut`, else `high`."""

    position: AxisIndex
    cut: int
    low: Pattern
    high: Pattern


@dataclass(frozen=True)
class Overlay:
    """Several patterns laid over each other. At each place, all parts but one are +0."""

    parts: tuple[Pattern, ...]


@dataclass(frozen=True)
class Choice:
    """`high` where the mask is 1, else `low`."""

    mask: Numbers
    low: Pattern
    high: Pattern


Pattern = Numbers | Gather | Join | Overlay | Choice


def fit(program: ArrayProgram, value: Value, as_stored: bool = False) -> Pattern:
    """A value that depends only on weights becomes a table, unless it is read `as_stored`."""
    positions = tuple(AxisIndex(axis) for axis in range(value.ndim))
    if is_constant(value):
        return _numbers(value, positions)
    if not as_stored and program.is_static(value):
        return _table(program, *_squeezed(value, positions))
    key = content_of(value), as_stored
    if key not in program.fitted:
        fitter = _Fitter(program, value, as_stored)
        try:
            program.fitted[key] = fitter.fitted(value, positions)
        except _Irregular:
            program.fitted[key] = fitter.tabled(value, positions)
    return program.fitted[key]


def parts_of(pattern: Pattern | Affine) -> Iterator[Pattern | Affine]:
    yield pattern
    if isinstance(pattern, Join):
        yield from parts_of(pattern.low)
        yield from parts_of(pattern.high)
    elif isinstance(pattern, Overlay | Gather):
        for part in pattern.parts if isinstance(pattern, Overlay) else pattern.subscripts:
            yield from parts_of(part)


def positions_in(pattern: Pattern) -> Iterator[AxisIndex]:
    for part in parts_of(pattern):
        if isinstance(part, Join):
            yield part.position
        elif isinstance(part, Numbers):
            yield from part.positions
        elif isinstance(part, Affine):
            yield from (position for _, position in part.terms)


def is_plain(join: Join) -> bool:
    return not any(isinstance(side, Join) for side in (join.low, join.high))


def interleaves(pattern: Pattern) -> bool:
    """Whether it goes back and forth between reads along some axis."""
    return any(isinstance(part, Join) and part.position.steps for part in parts_of(pattern))


def factors(patterns: list[Pattern], axis: int, size: int) -> list[int]:
    """The factors of an axis that spare the patterns their `/` and `%`, the slowest first."""
    strides = set()
    for position in {p for pattern in patterns for p in positions_in(pattern) if p.axis == axis}:
        stride = 1
        for symbol, number in position.steps:
            if symbol == "-":
                break
            strides.add(stride * number)
            stride *= number if symbol == "/" else 1
    found = []
    for stride in sorted(strides, reverse=True):
        if stride < size and size % stride == 0:
            found.append(size // stride)
            size = stride
    return [*found, size]


class _Irregular(Exception):
    """Joins would take more room than a table."""


def _squeezed(
    value: Value, positions: tuple[AxisIndex, ...]
) -> tuple[Value, tuple[AxisIndex, ...]]:
    value = compact(value)
    kept = tuple(p for p, size in zip(positions, value.shape, strict=True) if size != 1)
    return value.squeeze(), kept


def _numbers(values: Value, positions: tuple[AxisIndex, ...]) -> Numbers:
    return Numbers(*_squeezed(values, positions))


def _table(program: ArrayProgram, ids: Value, positions: tuple[AxisIndex, ...]) -> Numbers:
    if all(source.role == "constant" for source in program.sources(ids)):
        return _numbers(program.constants_in(ids), positions)
    return Numbers(ids, positions)


class _Fitter:
    def __init__(self, program: ArrayProgram, ids: Value, as_stored: bool) -> None:
        self._program, self._opened = program, as_stored
        self._room = _MOST_JOINS + _JOINS_PER_SOURCE * len(program.sources(ids))

    def fitted(self, ids: Value, positions: tuple[AxisIndex, ...]) -> Pattern:
        ids, positions = _squeezed(ids, positions)
        self._program.spend(2 * ids.size)
        sources = self._program.sources(ids[ids > 0])
        if all(map(self._is_tabled, sources)):
            return _table(self._program, np.maximum(ids, 0), positions)
        if len(sources) == 1 and (read := affine_read(sources[0], ids, positions)):
            return read
        self._program.spend(8 * ids.size * (ids.ndim + len(sources) // 8))
        owners, places = self._located(ids, sources)
        # Zeros are first taken for reads out of range, and only then for sides of a join.
        for known in (ids > 0, ids >= 0):
            lines = [_Line(axis, owners, places, known) for axis in range(ids.ndim)]
            lines = sorted((line for line in lines if line.cuts), key=lambda line: len(line.cuts))
            for line in lines:
                if cuts := line.cuts_between_sources():
                    return self._joined(ids, positions, line.axis, cuts)
            for line in lines:
                if period := line.period():
                    return self._folded(ids, positions, line.axis, period)
            if lines:
                line = next((line for line in lines if line.changes), lines[0])
                return self._joined(ids, positions, line.axis, line.changes or line.cuts)
        # The slope along one axis changes with another, as where one of two rows is reversed.
        axis = int(np.argmin(ids.shape))
        return self._joined(ids, positions, axis, [ids.shape[axis] // 2])

    def tabled(self, ids: Value, positions: tuple[AxisIndex, ...]) -> Pattern:
        ids, positions = _squeezed(ids, positions)
        numbers = self._program.constants_in(ids)
        parts: list[Pattern] = [_numbers(numbers, positions)] if numbers.any() else []
        for source in self._program.sources(ids):
            if source.role == "constant":
                continue
            inside = (ids >= source.base) & (ids < source.base + source.size)
            flat = np.where(inside, ids - source.base, 0)
            if not source.dims:
                mask = _numbers(inside.astype(np.float32), positions)
                parts.append(Choice(mask, Numbers(np.zeros(()), ()), Gather(source, ())))
                continue
            tables = [np.where(inside, at, -1) for at in np.unravel_index(flat, source.dims)]
            found = (_numbers(table.astype(np.float32), positions) for table in tables)
            parts.append(Gather(source, tuple(found)))
        return Overlay(tuple(parts))

    def _is_tabled(self, source: IdTensor) -> bool:
        return source.role == "constant" or (source.is_static and not self._opened)

    def _located(self, ids: Value, sources: list[IdTensor]) -> tuple[Value, Value]:
        """Each element's tensor, and a place whose differences are those of its subscripts."""
        owners, places = np.zeros(ids.shape, np.int64), np.zeros(ids.shape, np.int64)
        for source in sources:
            inside = (ids >= source.base) & (ids < source.base + source.size)
            owners[inside] = _CONSTANTS if self._is_tabled(source) else source.base
            dims = [size for size in source.dims if size > 1]
            if dims and not self._is_tabled(source):
                subscripts = np.unravel_index(ids[inside] - source.base, dims)
                places[inside] = np.ravel_multi_index(subscripts, [2 * size for size in dims])
        return owners, places

    def _joined(
        self, ids: Value, positions: tuple[AxisIndex, ...], axis: int, cuts: list[int]
    ) -> Pattern:
        self._room -= 1
        if self._room < 0:
            raise _Irregular
        cut, position = cuts[len(cuts) // 2], positions[axis]
        low, high = np.split(ids, [cut], axis)
        moved = replace(position, start=position.start + cut)
        shifted = (*positions[:axis], moved, *positions[axis + 1 :])
        return Join(position, cut, self.fitted(low, positions), self.fitted(high, shifted))

    def _folded(
        self, ids: Value, positions: tuple[AxisIndex, ...], axis: int, period: int
    ) -> Pattern:
        widths = [(0, -size % period if k == axis else 0) for k, size in enumerate(ids.shape)]
        shape = (*ids.shape[:axis], -1, period, *ids.shape[axis + 1 :])
        both = positions[axis].then("/", period), positions[axis].then("%", period)
        folded = np.pad(ids, widths, constant_values=_ANY).reshape(shape)
        return self.fitted(folded, (*positions[:axis], *both, *positions[axis + 1 :]))


def affine_read(source: IdTensor, ids: Value, positions: tuple[AxisIndex, ...]) -> Gather | None:
    """One read that gives all of `ids`, and is out of range exactly where they are 0."""
    known = ids > 0
    first = np.unravel_index(known.argmax(), ids.shape) if ids.ndim else ()

    def subscripts_at(place: tuple) -> Value:
        found = np.unravel_index(ids[place] - source.base, source.dims or (1,))
        return np.array(found[: len(source.dims)], np.int64)

    slopes = np.zeros((ids.ndim, len(source.dims)), np.int64)
    for axis in range(ids.ndim):
        along = known.swapaxes(0, axis)
        pairs = (along[1:] & along[:-1]).swapaxes(0, axis)
        if pairs.any():
            place = np.unravel_index(pairs.argmax(), pairs.shape)
            after = tuple(at + (k == axis) for k, at in enumerate(place))
            slopes[axis] = subscripts_at(after) - subscripts_at(place)
    offsets = subscripts_at(first) - np.array(first, np.int64) @ slopes
    grids: tuple[Value, ...] = np.indices(ids.shape, sparse=True)
    flat, inside, subscripts = np.int64(0), np.True_, []
    for size, offset, column in zip(source.dims, offsets, slopes.T, strict=True):
        at = offset + sum(grid * slope for grid, slope in zip(grids, column, strict=True) if slope)
        flat, inside = flat * size + at, inside & (at >= 0) & (at < size)
        terms = tuple((int(s), p) for s, p in zip(column, positions, strict=True) if s)
        subscripts.append(Affine(int(offset), terms))
    if ((np.where(inside, flat + source.base, 0) == ids) | (ids == _ANY)).all():
        return Gather(source, tuple(subscripts))
    return None


class _Line:
    """Where the reads stop being affine along one axis."""

    def __init__(self, axis: int, owners: Value, places: Value, known: Value) -> None:
        self.axis, self._size = axis, owners.shape[axis]
        self._owners, self._places, self._known = owners, places, known = tuple(
            np.moveaxis(a, axis, 0).reshape(self._size, -1) for a in (owners, places, known)
        )
        pairs, steps = known[1:] & known[:-1], places[1:] - places[:-1]
        changed = (pairs & (owners[1:] != owners[:-1])).any(1)
        bent = np.append(False, (pairs[1:] & pairs[:-1] & (steps[1:] != steps[:-1])).any(1))
        self.changes: list[int] = (np.flatnonzero(changed) + 1).tolist()
        self.cuts: list[int] = []
        for step in np.flatnonzero(changed | bent).tolist():
            if changed[step] or step not in self.cuts[-1:]:
                self.cuts.append(step + 1)

    def cuts_between_sources(self) -> list[int]:
        if not self.changes:
            return []
        rows, owners = np.nonzero(self._known)[0], self._owners[self._known]
        _, first, which = np.unique(owners, return_index=True, return_inverse=True)
        # A cut is clean if no element after it has an owner that appears before it.
        earliest = np.full(self._size, self._size)
        np.minimum.at(earliest, rows, rows[first][which])
        earliest = np.minimum.accumulate(earliest[::-1])[::-1]
        return [cut for cut in self.changes if earliest[cut] >= cut]

    def period(self) -> int | None:
        """The least shift along the axis that moves all reads of a tensor by one amount."""
        size, cuts = self._size, self.cuts
        small = [n for n in range(2, math.isqrt(size) + 1) if size % n == 0]
        gaps = [cut - cuts[0] for cut in cuts[1:9]]
        for period in sorted({*small, *(size // n for n in small), *gaps, 2} - {1}):
            if 2 * period <= size + (len(cuts) > 1) and self._repeats(period):
                return period
        return None

    def _repeats(self, period: int) -> bool:
        pairs = self._known[period:] & self._known[:-period]
        owners = self._owners[period:][pairs]
        if not owners.size or (owners != self._owners[:-period][pairs]).any():
            return False
        moves = (self._places[period:] - self._places[:-period])[pairs]
        _, first, which = np.unique(owners, return_index=True, return_inverse=True)
        return bool((moves == moves[first][which]).all())
