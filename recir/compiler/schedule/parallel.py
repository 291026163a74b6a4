"""Marks the nests of a finished plan that threads take together. It changes no loop and no layout.

One thread runs the kernel. At a marked nest, each thread runs that nest for some of the trips of
a loop that holds all of its statements, and the first thread goes on when every trip is done.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from recir.compiler.analysis import dependence
from recir.compiler.buffers import Role
from recir.compiler.plan import Item, Loop, Path, Plan, Sharing, walk
from recir.compiler.program import Program, Statement, Streams, Tokens, count, dimension_of
from recir.ir import Index


class _Choice(NamedTuple):
    item: Item
    time: float  # of all its entries


def share_loops(plan: Plan) -> Plan:
    choices = [_best(plan, nest, ()) for nest in plan.nests]
    alone = sum(_instructions(plan, nest) for nest in plan.nests)
    nests = tuple(choice.item for choice in choices)
    loops = list(shared_loops(nests))
    if not loops or sum(choice.time for choice in choices) >= plan.heuristics.thread_gain * alone:
        return plan
    private = frozenset(name for loop in loops for name in _reused(plan, loop))
    return replace(plan, nests=nests, private=private, parts=max(loop.trips for loop in loops))


def shared_loops(nests: tuple[Item, ...]) -> Iterator[Loop]:
    for nest in nests:
        if isinstance(nest, Loop):
            yield from [nest.shared_loop] if nest.sharing else shared_loops(nest.body)


def _best(plan: Plan, item: Item, path: Path) -> _Choice:
    alone, heuristics = _instructions(plan, item), plan.heuristics
    barrier = heuristics.thread_barrier * heuristics.thread_work
    entries = count(index for loop in path for index in (loop.along, *loop.merged))
    parts = int(alone / entries // heuristics.thread_work)
    choices = [_Choice(item, alone)]
    if isinstance(item, Statement) or parts < 2:
        return choices[0]
    barriers = entries
    for loop in _around_all(item):
        if _may_share(plan.program, item, loop, path):
            longest = -(-loop.trips // min(heuristics.threads, parts)) / loop.trips
            marked = replace(item, sharing=Sharing(loop.along, parts))
            choices.append(_Choice(marked, alone * longest + barrier * barriers))
        if isinstance(loop.along, Tokens) and all(s.over is None for s in item.statements):
            # Threads that stream through parts of the same rows prefetch each other's lines.
            barriers += entries * loop.trips // 2
    if item.width == 1 and not item.is_vector:
        inner = [_best(plan, each, (*path, item)) for each in item.body]
        body = tuple(choice.item for choice in inner)
        choices.append(_Choice(replace(item, body=body), sum(choice.time for choice in inner)))
    return min(choices, key=lambda choice: choice.time)


def _instructions(plan: Plan, item: Item) -> float:
    width = plan.choices.vector_width
    return sum(s.work / min(width, s.lane.size if s.lane else 1) for s, _ in walk([item]))


def _around_all(loop: Item) -> Iterator[Loop]:
    """The loops of a nest that hold all of its statements."""
    if isinstance(loop, Loop):
        yield loop
        if len(loop.body) == 1:
            yield from _around_all(loop.body[0])


def _may_share(program: Program, nest: Loop, loop: Loop, path: Path) -> bool:
    index, statements = loop.along, nest.statements
    if loop.merged or isinstance(index, Streams):
        return False
    if any(s.descends(index) is not None or _fills_ring(program, s, index) for s in statements):
        return False
    found = dependence.dependences(program, statements, [outer.along for outer in path])
    return all(link.is_pointwise(index) for link in found)


def _fills_ring(program: Program, statement: Statement, index: Index) -> bool:
    """Rows of a history are stored twice, and a vector's second store may reach its neighbours'."""
    ring = program.buffers[program.buffers[statement.name].storage].ring
    if ring is None:
        return False
    along = ring.axis is not None and statement.target.subscripts[ring.axis].along == index
    return along or isinstance(index, Tokens)


def _reused(plan: Plan, loop: Loop) -> Iterator[str]:
    """The temporaries that each trip keeps in the same place. Every thread needs its own."""
    for statement in loop.statements:
        buffer = plan.program.buffers[plan.program.buffers[statement.name].storage]
        dimension = dimension_of(statement.target, loop.along)
        assert dimension is not None
        if buffer.role is Role.TEMP and not plan.layouts[buffer.name].holds_all(dimension):
            yield buffer.name
