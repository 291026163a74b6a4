"""Finds the index along which one stream's work can go to threads that never wait for each other.

Nests whose outer loop runs over that index are shared out. Each thread repeats the others on its
own scratch, and on its own copy of any state that they update.
"""

from __future__ import annotations

from dataclasses import replace

from recir.passes import dependence
from recir.passes.nests import Loop, Nests, walk
from recir.passes.program import Program

_MOST_REPEATED = 0.25  # of the work


def share_loops(program: Program, nests: Nests) -> tuple[Nests, int, frozenset[str]]:
    """The nests, the most threads that they can use, and the states that each thread copies."""
    placed = [(at, s) for at, nest in enumerate(nests) for s, _ in walk([nest])]
    work = [0] * len(nests)
    for at, statement in placed:
        work[at] += statement.work
    heaviest = nests[work.index(max(work))]
    if not isinstance(heaviest, Loop) or heaviest.is_dynamic or heaviest.trips < 2:
        return nests, 1, frozenset()
    index = heaviest.along
    shared = {
        at
        for at, nest in enumerate(nests)
        if isinstance(nest, Loop) and (nest.along, nest.blocks) == (index, heaviest.blocks)
    }
    conflicts = dependence.conflicts(program, [statement for _, statement in placed])
    # Backwards, because repeating a nest means repeating what it reads.
    for (earlier, later), found in sorted(conflicts.items(), key=lambda item: -item[0][1]):
        source, reader = placed[earlier][0], placed[later][0]
        pointwise = all(dependence.is_pointwise(conflict, index) for conflict in found)
        if source != reader and not (reader in shared and pointwise):
            shared.discard(source)
    if sum(work[at] for at in shared) < (1 - _MOST_REPEATED) * sum(work):
        return nests, 1, frozenset()
    private = (program.state_of.get(s.name) for at, s in placed if at not in shared)
    marked = (
        replace(nest, shared=True) if at in shared and isinstance(nest, Loop) else nest
        for at, nest in enumerate(nests)
    )
    return tuple(marked), heaviest.trips, frozenset(filter(None, private))
