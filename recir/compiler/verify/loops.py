"""Checks that a plan's loops take each point once, and keep the order of every dependence."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from recir.compiler.analysis import dependence
from recir.compiler.buffers import Role
from recir.compiler.plan import Bound, Extent, Loop, Order, Path, Plan, Range, walk
from recir.compiler.program import REDUCTIONS, Kind, Program, Statement, Tokens, dimension_of
from recir.ir import Index
from recir.ir.text import spell


def nesting(plan: Plan) -> Iterator[str]:
    placed, program = list(walk(plan.nests)), plan.program
    if sorted(s.name for s, _ in placed) != sorted(s.name for s in plan.program.statements):
        yield "the nests do not hold each statement once"
    for statement, path in placed:
        indices = [index for loop in path for index in (loop.along, *loop.merged)]
        if sorted(indices) != sorted(statement.loops):
            yield f"the loops around {statement.name} are not those of its indices"
        if statement.kind in REDUCTIONS and (not path or path[-1].along != statement.over):
            yield f"the innermost loop of {statement.name} is not the one that it runs over"
        for loop in path:
            if loop.limit and statement.limit != (loop.along, loop.limit):
                yield f"the loop over {loop.along.name} stops before {statement.name} is done"
        if statement.kind is Kind.FOLD and statement.lane != statement.over:
            yield f"the fold {statement.name} does not run along its lanes"
        if plan.spec.indexed and takes_rows_as_lanes(program, statement):
            yield f"{statement.name} takes indexed rows in one vector"
        for loop, index in ((each, i) for each in path for i in (each.along, *each.merged)):
            if loop.is_vector != (index in (statement.lane, statement.across)):
                yield f"the loop over {index.name} does not suit the lanes of {statement.name}"
            descends = statement.descends(index)
            if descends is not None and not _runs(loop, descends):
                way = "backwards" if descends else "forwards"
                yield f"the loop over {index.name} must run {way} for {statement.name}"


def takes_rows_as_lanes(program: Program, statement: Statement) -> bool:
    """Whether one vector holds the inputs or outputs of several tokens."""
    roles = {program.buffers[access.tensor].role for access in statement.accesses}
    is_along_tokens = program.tokens in (statement.lane, statement.across)
    return is_along_tokens and not roles.isdisjoint((Role.INPUT, Role.OUTPUT))


def _runs(loop: Loop, descending: bool) -> bool:
    """Whether its trips come one at a time, in that direction."""
    return loop.jam == 1 and loop.order is (Order.BACKWARD if descending else Order.FORWARD)


def coverage(plan: Plan) -> Iterator[str]:
    """The ranges of each loop have to take every value of its index once."""
    for loop in dict.fromkeys(loop for _, path in walk(plan.nests) for loop in path):
        if not _covers(plan.program, loop, loop.ranges, loop.stop):
            yield f"the ranges of the loop over {loop.along.name} do not take each value once"


def _covers(program: Program, loop: Loop, ranges: tuple[Range, ...], stop: Bound) -> bool:
    if [*(each.start for each in ranges), stop] != [0, *(each.stop for each in ranges)]:
        return False
    for each in ranges:
        if isinstance(stop, Extent):
            start = each.start.multiple if isinstance(each.start, Extent) else each.start
            is_sound = isinstance(each.stop, Extent) and start % each.stop.multiple == 0
            is_sound = is_sound and not each.inner
            may_overrun = not loop.is_vector and _may_repeat(program, loop)
        else:
            is_sound = isinstance(each.stop, int) and each.trips > 0
            may_overrun = is_sound and loop.is_vector and each.trips == 1
        if not is_sound or not (each.is_whole or (may_overrun and each.stop == stop)):
            return False
        if each.inner and not _covers(program, loop, each.inner, min(each.step, len(each.values))):
            return False
    return True


def _may_repeat(program: Program, loop: Loop) -> bool:
    """Whether running the body twice for one value does no harm."""
    return not any(
        s.name in program.state_of or s.kind in (Kind.FOLD, Kind.SCATTER) or s.over == loop.along
        for s in loop.statements
    )


def order(plan: Plan) -> Iterator[str]:
    program = plan.program
    where = {statement: (at, path) for at, (statement, path) in enumerate(walk(plan.nests))}
    for link in dependence.dependences(program, program.statements):
        first, second = program.statements[link.first], program.statements[link.second]
        (early, path), (late, other) = where[first], where[second]
        for loop in _common(path, other):
            if loop.along == link.carried_by:
                if not _runs(loop, _descends(program, link, second)) or loop.is_vector:
                    yield f"the loop over {loop.along.name} runs the wrong way for {second.name}"
                break
            if first is not second and not _is_safe(link, loop.along):
                yield f"{first.name} and {second.name} may not share a loop over {loop.along.name}"
        else:
            if early > late:
                yield f"{second.name} runs before {first.name}, which it has to follow"


def _is_safe(link: dependence.Dependence, index: Index) -> bool:
    return link.is_pointwise(index) or (isinstance(index, Tokens) and link.carried_by is None)


def _descends(program: Program, link: dependence.Dependence, second: Statement) -> bool:
    if link.carried_by != program.tokens:
        return second.scans[-1].reverse
    return program.buffers[program.state_of[link.write.tensor]].reverse


def _common(path: Path, other: Path) -> Iterator[Loop]:
    pairs = itertools.takewhile(lambda pair: pair[0] is pair[1], zip(path, other, strict=False))
    return (loop for loop, _ in pairs)


def races(plan: Plan) -> Iterator[str]:
    """Within a shared nest, no trip may touch what another one writes."""
    program, nests = plan.program, dict[Statement, Loop]()
    outside: dict[Loop, list[Index]] = {}
    for statement, path in walk(plan.nests):
        for depth, nest in enumerate(path):
            if nest.sharing:
                if nests.setdefault(statement, nest) is not nest:
                    yield f"{statement.name} is shared among threads twice"
                outside[nest] = [loop.along for loop in path[:depth]]
    users: dict[str, set[Loop | None]] = {name: set() for name in plan.private}
    for statement in program.statements:
        for access in statement.accesses:
            users.get(program.buffers[access.tensor].storage, set()).add(nests.get(statement))
    for name, found in users.items():
        if len(found) > 1 or None in found:
            yield f"each thread has its own {name}, but it is used outside their nest"
    for nest, bound in outside.items():
        index, statements = nest.shared_loop.along, nest.statements
        if not _has_even_trips(nest.shared_loop):
            yield f"the ranges of the loop over {index.name} cut across the trips of threads"
        for statement in statements:
            buffer, at = program.buffers[statement.name], dimension_of(statement.target, index)
            if at is None or statement.descends(index) is not None:
                yield f"threads cannot share the loop over {index.name} of {statement.name}"
                continue
            is_apart = buffer.role is Role.OUTPUT or plan.layouts[buffer.storage].holds_all(at)
            if not is_apart and buffer.storage not in plan.private:
                yield f"threads would write {statement.name} in the same place"
        for link in dependence.dependences(program, statements, bound):
            if not link.is_pointwise(index):
                yield f"one thread reads {spell(link.read)} while another writes it"


def _has_even_trips(loop: Loop) -> bool:
    """Whether every trip starts at a multiple of the loop's step, by which threads divide it."""
    starts = (at for each in loop.ranges for at in each.values[:: each.step][:2])
    return loop.is_dynamic or all(at % loop.step == 0 for at in starts)
