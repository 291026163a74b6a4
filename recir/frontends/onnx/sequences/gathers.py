"""Ops that pick positions in a pattern that repeats, as resampling and framing do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from recir.frontends.onnx.call import Live, OpCall, Refused, value_of
from recir.frontends.onnx.program import constant, is_constant
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.frames import at_length, on_frames
from recir.frontends.onnx.sequences.streams import Frame, Stream, is_steady, moved
from recir.frontends.onnx.sequences.tables import period_of
from recir.frontends.onnx.sequences.windows import Sliding, shifted, slid
from recir.frontends.onnx.weights import fixed

REDUCES = "takes a fixed part of the sequence, so it reduces over time"


class Taps(NamedTuple):
    """Result `q` reads the positions `reads[q % len(reads)] + down * (q // len(reads))`.

    It is their sum by `weights`, or without those has the further axes of `reads`.
    """

    reads: np.ndarray
    down: int
    weights: np.ndarray | None = None

    def at(self, results: np.ndarray) -> np.ndarray:
        periods, phases = np.divmod(results, len(self.reads))
        return self.reads[phases] + self.down * periods.reshape(-1, *[1] * (self.reads.ndim - 1))


def picked(clock: Clock, x: Stream, taps: Taps, lengths: Sequence[int]) -> Stream:
    """A position before the first is the first."""
    up, down, builder = len(taps.reads), taps.down, clock.builder
    # A window ends with the last result that a token makes complete, so that none has to wait.
    newest = np.maximum.accumulate(taps.at(np.arange(-up, up)).reshape(2 * up, -1).max(1))[up:]
    skipped = int(((newest - x.lead) // down).sum()) % up
    reads = taps.at(np.arange(up) - skipped)
    start = int(reads.min())
    sliding = Sliding(int(reads.max()) - start + 1, down, up)

    def compute(positions: Frame) -> Frame:
        count = sliding.complete(positions.shape[x.axis])
        at = np.add.outer(down * np.arange(count) - start, reads)
        if taps.weights is None:
            return moved(positions, lambda own: own.take(at.reshape(-1, *at.shape[2:]), x.axis))
        along = np.moveaxis(value_of(positions), x.axis, -1)
        weights = constant(np.roll(taps.weights, skipped, 0))
        if is_constant(along):
            sums = (along[..., at] * weights).cumsum(-1)[..., -1].astype(x.dtype)
        else:
            patches = builder.viewed(along, lambda own: own[..., at], 1, [along.ndim - 1])
            sums = builder.dot(weights, patches)
        sums = np.moveaxis(sums.reshape(*along.shape[:-1], -1), -1, x.axis)
        return Live(sums, x.dtype) if isinstance(positions, Live) else sums

    return slid(clock, shifted(clock, x, -start, mode="edge"), sliding, compute, lengths, skipped)


def last(clock: Clock, x: Stream, count: int) -> Live:
    """The last positions so far."""
    x = x.unmixed()
    x = clock.delayed(x, x.lead)
    if not clock.ends_with_input(x):
        raise Refused("takes the end of a sequence that does not end where the input does")
    if count > max(x.lead, 0) + x.rate:
        raise Refused(REDUCES)
    positions = clock.builder.ids(clock.window(x, max(count - x.rate, 0))[-count:])
    return Live(x.joined(positions), x.dtype, f"the end of the sequence from {clock.node}")


def _gather(clock: Clock, call: OpCall, x: Stream) -> list[Any] | None:
    """The last position, as a classifier reads it, or a pattern."""
    given, is_plain = call.operands[1], call.op == "Gather"
    if x.axis != (call.axis() if is_plain else 0) or isinstance(given, Live):
        return None
    if not is_plain and (given.shape[-1] != 1 or call.attributes.get("batch_dims")):
        return None
    if isinstance(given, Stream):
        if given not in clock.tables or given.outer != 1:
            return None
        places = [clock.tables[given](probe) for probe in (0, 1)]
    else:
        places = [fixed(at_length(call, probe).operands[1]) for probe in (0, 1)]
    places = places if is_plain else [at[..., 0] for at in places]
    pairs = ((at, x.shape_at(probe)[x.axis]) for probe, at in enumerate(places))
    # In a sequence of one position, 0 may as well mean the first.
    is_last = all(np.isin(at, (-1, n - 1 or -1)).all() for at, n in pairs)
    if not isinstance(given, Stream) and is_last:
        if not is_steady(given):
            return None
        return [moved(last(clock, x, 1), lambda ids: ids.take(0 * places[0], x.axis))]
    if not places[0].ndim or not places[0].size or clock.is_open != isinstance(given, Stream):
        return None
    extents = [np.ptp(places[0], axis).max() for axis in range(places[0].ndim)]
    along = given.axis if isinstance(given, Stream) else int(np.argmax(extents))
    found = _by_table(clock, x.unmixed(), [np.moveaxis(at, along, 0) for at in places])
    if found is None or not along:
        return None if found is None else [found]
    order = [axis for axis in range(len(found.shape)) if axis != x.axis]
    order.insert(x.axis + along, x.axis)
    node = helper.make_node("Transpose", [], ["result"], perm=order)
    return on_frames(clock, node, 13, [found], [x.axis + along])


def _by_table(clock: Clock, x: Stream, tables: list[np.ndarray]) -> Stream | None:
    """The positions that each result reads, at both lengths. Near the ends they may be others."""
    table, middle = tables[0], len(tables[0]) // 2
    up = period_of(np.diff(table, axis=0))
    if up is None or middle + up >= len(table):
        return None
    down, *others = np.unique(table[middle + up] - table[middle]).tolist()
    if others or down < 1 or 2 * table.max() < x.lengths[0] - 1:
        return None
    taps = Taps(Taps(table[middle:][:up], down).at(np.arange(up) - middle), down)
    clock.whole(Fraction(x.rate, down))
    patterns = (taps.at(np.arange(len(at))).clip(min=0) for at in tables)
    misses = [(a != b).reshape(len(a), -1).any(1) for a, b in zip(tables, patterns, strict=True)]
    start = int(np.flatnonzero(misses[0][:middle]).max(initial=-1)) + 1
    stops = [start + int(np.append(each[start:], True).argmax()) for each in misses]
    # The first results may break the pattern if they read what later ones do, as a reflection does.
    near = range(start, min(*stops, 2 * (start + up) + 1))
    later = {table[place].tobytes(): place for place in reversed(near)}
    copies = tuple(later.get(first.tobytes(), -1) for first in table[:start])
    if -1 in copies or not np.array_equal(table[:start], tables[1][:start]):
        return None
    regular = picked(clock, x, taps, stops)
    if len(set(clock.beyond(regular))) > 1:
        return None
    clock.resampled, regular = Fraction(up, down), replace(regular, lengths=tuple(map(len, tables)))
    if not copies:
        return regular
    found = replace(regular, copies=copies)
    clock.regular[found] = regular, start
    return found


RULES = dict.fromkeys(["Gather", "GatherND"], _gather)
