"""Prefetches what a processor's own prefetcher would fetch too late."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from recir.compiler.analysis.footprint import has_large_weights
from recir.compiler.buffers import Role
from recir.compiler.plan import Loop, NextPanel, Order, Path, Plan, map_loops
from recir.compiler.program import Statement, dimension_of
from recir.ir import Read


def prefetch_panels(plan: Plan) -> Plan:
    """Where tiles share a panel of large weights, each prefetches its share of the next one."""
    return _prefetching(plan, _next_panels) if has_large_weights(plan) else plan


def prefetch_rows(plan: Plan) -> Plan:
    """Prefetches the next token's rows, which hardware cannot guess where a list names them."""
    return _prefetching(plan, _next_rows)


def _prefetching(plan: Plan, find: Callable[[Plan, Path], Iterator[Read | NextPanel]]) -> Plan:
    def change(loop: Loop, path: Path) -> Loop:
        found = dict.fromkeys([*loop.prefetches, *find(plan, (*path, loop))])
        return replace(loop, prefetches=tuple(found))

    return replace(plan, nests=map_loops(plan.nests, change))


def _next_rows(plan: Plan, path: Path) -> Iterator[Read]:
    loop, outer = path[-1], {loop.along for loop in path}
    for access in (a for s in loop.statements for a in s.accesses if s.lane in a.free):
        is_row = plan.program.buffers[access.tensor].role in (Role.INPUT, Role.OUTPUT)
        if is_row and plan.program.is_plain(access) and loop.along in access.free <= outer:
            token, *rest = access.subscripts
            yield Read(access.tensor, (token.plus(1), *rest))


def _next_panels(plan: Plan, path: Path) -> Iterator[NextPanel]:
    loop, tiles = path[-1], next((o for o in path[:-1] if o.jam > 1 and o.is_dynamic), None)
    if tiles is None or loop.is_unrolled:
        return
    sums = (s for s in loop.body if isinstance(s, Statement) and s.over == loop.along)
    for statement, read in ((s, r) for s in sums for r in s.reads if s.lane in r.free):
        buffer, dimension = plan.program.buffers[read.tensor], dimension_of(read, loop.along)
        if buffer.role is not Role.WEIGHT or dimension is None or read.args:
            continue
        layout = plan.layouts[buffer.name]
        is_panel = 0 < layout.block_stride == layout.strides[dimension] * loop.size
        if is_panel and layout.size > plan.choices.machine.first_level:
            vectors = next(outer for outer in path if outer.along == statement.lane)
            back = max(1, vectors.step // layout.block) * (vectors.order is Order.ALTERNATING)
            yield NextPanel(read, tiles.along, tiles.jam, vectors.along, back)
