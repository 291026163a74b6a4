"""What orders two statements, and whether they may share a loop."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from recir.compiler.analysis import graph
from recir.compiler.program import Kind, Program, Statement
from recir.ir import Index, Read, Subscript


class Dependence(NamedTuple):
    """The statement at position `first` touches memory before the one at `second` does."""

    first: int
    second: int
    write: Read
    read: Read
    carried_by: Index | None = None  # `first` does so on an earlier trip of the loop over this
    moving: int | None = None  # a ring's axis, whose coordinates differ from view to view

    def is_pointwise(self, index: Index) -> bool:
        """Whether each value of `index` reads only what the same value writes."""
        written, read, own = self.write.subscripts, self.read.subscripts, Subscript(index)
        return index != self.carried_by and any(
            written[at] == read[at] == own and at != self.moving for at in range(-len(written), 0)
        )


def dependences(
    program: Program, statements: Sequence[Statement], bound: Collection[Index] = ()
) -> list[Dependence]:
    """The dependences among `statements`, within one trip of each loop over `bound`."""
    position = {statement.name: at for at, statement in enumerate(statements)}
    found: list[Dependence] = []
    for at, statement in enumerate(statements):
        state = program.state_of.get(statement.name)
        if state and program.tokens and not _is_history(program, state):
            found.append(Dependence(at, at, statement.target, statement.target, program.tokens))
        for read in statement.reads:
            state = program.state_of.get(read.tensor)
            writer = position.get(program.updates[state] if state else read.tensor)
            if writer is None:
                continue
            write = program.scattered.get(statements[writer].name, statements[writer].target)
            if state:
                found += _through_state(program, state, Dependence(writer, at, write, read))
            else:
                carried_by = statement.scans[-1].over if read is statement.carried else None
                found.append(Dependence(writer, at, write, read, carried_by))
    return [dependence for dependence in found if dependence.carried_by not in bound]


def delay(program: Program, read: Read) -> int:
    """How many tokens ago the newest row that a read of a ring can meet was written."""
    view = program.buffers[read.tensor]
    ring = program.buffers[view.storage].ring
    assert ring is not None and view.view is not None
    newest = view.view
    if ring.axis is not None:
        subscript, last = read.subscripts[ring.axis], view.shape[ring.axis] - 1
        newest += last - max(0, subscript.first) if ring.newest_first else min(last, subscript.last)
    return max(0, -((newest - ring.length) // ring.places))


def _is_history(program: Program, state: str) -> bool:
    ring = program.buffers[state].ring
    return ring is not None and ring.axis is not None


def _through_state(program: Program, state: str, flow: Dependence) -> Iterator[Dependence]:
    tokens, ring = program.tokens, program.buffers[state].ring
    back = flow._replace(first=flow.second, second=flow.first)
    age = delay(program, flow.read) if ring else int(flow.read.tensor == state)
    if ring and ring.axis is not None:
        # A history has room for a whole block, so nothing that is still needed is overwritten.
        if age < (tokens.size if tokens else 1):
            yield flow._replace(carried_by=tokens if age else None, moving=ring.axis)
        return
    if not age:
        yield flow
    elif program.buffers[flow.write.tensor].home and not ring:
        yield back
    if tokens:
        yield flow._replace(carried_by=tokens)
        yield back._replace(carried_by=tokens)


def needs_of(found: Iterable[Dependence], size: int) -> list[int]:
    needs = [0] * size
    for dependence in found:
        if dependence.first != dependence.second:
            needs[dependence.second] |= 1 << dependence.first
    return needs


def sequential_groups(
    program: Program, statements: Sequence[Statement], bound: Collection[Index] = ()
) -> list[list[Statement]]:
    """The statements in groups, each after those that it needs.

    Those that need each other from one token to the next, or from one step of an inner recurrence
    to the next, are one group. Every other statement is a group of its own.
    """
    found = dependences(program, statements, bound)
    needs = needs_of(found, len(statements))
    groups = graph.cycles(needs, (d.second for d in found if d.carried_by))
    placed = sum(groups)
    groups += (1 << at for at in range(len(statements)) if not placed >> at & 1)
    groups.sort(key=lambda bits: bits & -bits)
    order = graph.ordered(graph.contracted(needs, groups))
    return [[statements[at] for at in graph.members(groups[g])] for g in order]


def carried_axes(
    program: Program, group: Sequence[Statement], bound: Collection[Index] = ()
) -> dict[Index, bool]:
    """The indices along which a group needs itself, and whether each descends.

    The outermost inner recurrence comes first, and the tokens last.
    """
    carried = {d.carried_by for d in dependences(program, group, bound)}
    carries = sorted((s for s in group if s.kind is Kind.CARRY), key=lambda s: len(s.scans))
    found: dict[Index, bool] = {}
    for scan in (s.scans[-1] for s in carries if s.scans[-1].over in carried):
        found.setdefault(scan.over, scan.reverse)
    if program.tokens and program.tokens in carried:
        state = next(program.state_of[s.name] for s in group if s.name in program.state_of)
        found[program.tokens] = program.buffers[state].reverse
    return found
