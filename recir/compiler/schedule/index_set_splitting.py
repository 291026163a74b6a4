"""Splits a loop's range where its bounds checks and index tests change, so that no part has any.

A tiny loop is unrolled, which also keeps its values in registers. A loop whose index is divided by
a constant is strip-mined, which takes the division out.
"""

from __future__ import annotations

from collections.abc import Iterator

from recir.compiler.analysis.ranges import index_test, stacked_along
from recir.compiler.heuristics import Heuristics
from recir.compiler.plan import Loop, Nests, Path, Plan, code_length, map_loops
from recir.compiler.program import Kind, Program, Statement
from recir.compiler.schedule.transformations import split, strip_mined
from recir.ir import Index, Quotient, Remainder, Subscript

_SHORTEST_STRIP = 16


def unroll(plan: Plan) -> Nests:
    def change(loop: Loop, _: Path) -> Loop:
        if loop.is_vector or loop.is_dynamic or loop.merged or not all(map(_is_flat, loop.body)):
            return loop
        most = plan.choices.unroll
        stacks = (isinstance(s, Statement) and stacked_along(s) == loop.along for s in loop.body)
        if most > 1 and all(stacks):  # each trip has a branch of its own, so the code is no longer
            return split(loop, range(loop.size))
        allowed = 2 * most - 1 if _moves_masks(plan.program, loop) else most
        is_short = loop.size * code_length(loop) <= plan.heuristics.unroll_length * allowed
        return split(loop, range(loop.size)) if is_short and loop.size <= allowed else loop

    return map_loops(plan.nests, change)


def _is_flat(item: Loop | Statement) -> bool:
    return isinstance(item, Statement) or (item.is_unrolled and all(map(_is_flat, item.body)))


def _moves_masks(program: Program, loop: Loop) -> bool:
    """Whether its trips differ in which elements of a read are in range, as a filter's taps do."""
    reads = (r for s in loop.body if isinstance(s, Statement) for r in s.reads)
    return any(loop.along in r.free and len(r.free) > 1 and not program.in_range(r) for r in reads)


def split_index_sets(plan: Plan) -> Nests:
    program, heuristics = plan.program, plan.heuristics

    def change(loop: Loop, _: Path) -> Loop:
        if loop.is_dynamic or loop.is_unrolled or loop.merged:
            return loop
        if strip := _strip(loop):
            return strip_mined(loop, strip)
        cut = split(loop, _cuts(program, loop, heuristics))
        work = sum(statement.work for statement in loop.statements)
        is_short = code_length(cut) <= min(heuristics.split_length, work // heuristics.split_work)
        are_few = len(cut.ranges) - len(loop.ranges) <= heuristics.split_cuts
        return cut if is_short and are_few else loop

    return map_loops(plan.nests, change)


def _strip(loop: Loop) -> int:
    if loop.step > 1 or loop.reverse:
        return 0
    subscripts = (s for statement in loop.statements for r in statement.reads for s in r.subscripts)
    divisors = (
        atom.by
        for subscript in subscripts
        for atom, _ in subscript.terms
        if isinstance(atom, Quotient | Remainder) and atom.of == Subscript(loop.along)
    )
    # The shortest strip that is worth a loop has the most quotients constant.
    lengths = sorted(by for by in divisors if loop.trips % by == 0) or [0]
    return next((length for length in lengths if length >= _SHORTEST_STRIP), lengths[-1])


def _cuts(program: Program, loop: Loop, heuristics: Heuristics) -> set[int]:
    """The values of its index at which a new range should start."""
    index, step = loop.along, loop.step
    first, stop, cuts = 0, index.size, set[int]()
    least = sum(statement.work for statement in loop.statements) // heuristics.split_share
    for statement in (s for s in loop.statements if s.work >= least):
        for read in statement.reads:
            shape = program.buffers[read.tensor].shape
            for low, high in _in_range(index, read.subscripts, shape):
                first, stop = max(first, low), min(stop, high)
        if statement.over == index and statement.kind in (Kind.MAX, Kind.MIN):
            cuts.add(1)  # the first term wins without a comparison
        for test in filter(None, map(index_test, statement.exprs)):
            changes = test[2] if test[0] == index else ()
            cuts.update(trip for at in changes for trip in (at // step, -(-at // step)))
    if -(-first // step) < stop // step:
        cuts.update((-(-first // step), stop // step))
    return {trip * step for trip in cuts}


def _in_range(
    index: Index, subscripts: tuple[Subscript, ...], shape: tuple[int, ...]
) -> Iterator[tuple[int, int]]:
    """The values of `index` that keep each subscript in range, if they are at least half."""
    for subscript, size in zip(subscripts, shape, strict=True):
        factor = dict(subscript.summands).get(index)
        if factor is None or (subscript.first >= 0 and subscript.last < size):
            continue
        rest = subscript.plus(Subscript(index).times(-factor))
        if factor > 0:
            low, high = -(rest.first // factor), (size - 1 - rest.last) // factor + 1
        else:
            low, high = -((size - 1 - rest.last) // -factor), rest.first // -factor + 1
        if 2 * (min(high, index.size) - max(low, 0)) >= index.size:
            yield low, high
