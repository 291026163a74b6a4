"""Dependency graphs over positions 0..n-1. A set of positions is an int, one bit each."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence


def members(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest


def bits_of(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


def reachable(start: int, edges: Sequence[int]) -> int:
    """`start` and everything that `edges` lead to from it."""
    seen = frontier = start
    while frontier:
        following = 0
        for position in members(frontier):
            following |= edges[position]
        frontier = following & ~seen
        seen |= frontier
    return seen


def reversed_edges(edges: Sequence[int]) -> list[int]:
    flipped = [0] * len(edges)
    for position, targets in enumerate(edges):
        for target in members(targets):
            flipped[target] |= 1 << position
    return flipped


def ordered(needs: Sequence[int]) -> list[int]:
    """Every position after those that it needs, and otherwise in the order given."""
    waiting, needed_by = list(needs), reversed_edges(needs)
    ready = [position for position, bits in enumerate(needs) if not bits]
    order = []
    while ready:
        position = heapq.heappop(ready)
        order.append(position)
        for later in members(needed_by[position]):
            waiting[later] &= ~(1 << position)
            if not waiting[later]:
                heapq.heappush(ready, later)
    assert len(order) == len(needs), "the dependencies have a cycle"
    return order


def contracted(needs: Sequence[int], groups: Sequence[int]) -> list[int]:
    """The graph between `groups`, which cover every position once."""
    group_of = {position: g for g, bits in enumerate(groups) for position in members(bits)}
    return [
        bits_of(group_of[n] for position in members(bits) for n in members(needs[position] & ~bits))
        for bits in groups
    ]


def cycles(edges: Sequence[int], seeds: Iterable[int]) -> list[int]:
    """For each of `seeds`, itself and all that lie on a cycle with it. No set comes twice."""
    back, found, placed = reversed_edges(edges), [], 0
    for seed in seeds:
        if not placed >> seed & 1:
            found.append(reachable(1 << seed, edges) & reachable(1 << seed, back))
            placed |= found[-1]
    return found
