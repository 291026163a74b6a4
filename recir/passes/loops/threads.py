"""Finds the index along which one stream's work can go to threads that never wait for each other.

Nests whose outer loop runs over that index are shared out. Each thread repeats the others on its
own scratch, and on its own copy of any state that they update.
"""

from __future__ import annotations

from dataclasses import replace

from recir.passes.analysis import dependence
from recir.passes.plan import Loop, Nests, walk
from recir.passes.program import Program, Statement

_MOST_REPEATED = 0.25  # of the work


def share_loops(program: Program, nests: Nests) -> tuple[Nests, int, frozenset[str]]:
    """The nests, the most threads that they can use, and the states that each thread copies."""
    if not nests or any(buffer.ring for buffer in program.buffers.values()):
        return nests, 1, frozenset()  # one thread would have to move a ring's origin for all
    placed = [(at, s) for at, nest in enumerate(nests) for s, _ in walk([nest])]
    work = [0] * len(nests)
    for at, statement in placed:
        work[at] += statement.work
    outer = [_outer_loop(nest) for nest in nests]
    heaviest = outer[work.index(max(work))]
    if heaviest is None or heaviest.trips < 2:
        return nests, 1, frozenset()
    index = heaviest.along
    alike = (index, heaviest.blocks)
    shared = {at for at, loop in enumerate(outer) if loop and (loop.along, loop.blocks) == alike}
    found = dependence.dependences(program, [statement for _, statement in placed])
    # Backwards, because repeating a nest means repeating what it reads.
    for link in sorted(found, key=lambda link: -link.second):
        source, reader = placed[link.first][0], placed[link.second][0]
        if source != reader and not (reader in shared and link.is_pointwise(index)):
            shared.discard(source)
    if sum(work[at] for at in shared) < (1 - _MOST_REPEATED) * sum(work):
        return nests, 1, frozenset()
    private = (program.state_of.get(s.name) for at, s in placed if at not in shared)
    marked = (_marked(nest) if at in shared else nest for at, nest in enumerate(nests))
    return tuple(marked), heaviest.trips, frozenset(filter(None, private))


def _outer_loop(nest: Loop | Statement) -> Loop | None:
    """The outermost loop but that over time, if the whole nest is in it."""
    if isinstance(nest, Statement):
        return None
    if nest.is_dynamic:
        return _outer_loop(nest.body[0]) if len(nest.body) == 1 and not nest.blocks else None
    return nest if nest.is_independent else None


def _marked(nest: Loop | Statement) -> Loop:
    assert isinstance(nest, Loop)
    return (
        replace(nest, body=(_marked(nest.body[0]),))
        if nest.is_dynamic
        else replace(nest, shared=True)
    )
