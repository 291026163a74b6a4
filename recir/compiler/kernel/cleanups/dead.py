"""Drops values that nothing uses, stores to temporaries that nothing loads, and empty loops."""

from __future__ import annotations

from collections import defaultdict

from recir.compiler.kernel.code import (
    Block,
    Instruction,
    Item,
    blocks_of,
    read_by,
    values_of,
    with_blocks,
    written_by,
)
from recir.compiler.kernel.values import Array


def remove_dead(block: Block) -> Block:
    providers: defaultdict[object, list[Item]] = defaultdict(list)
    parents: dict[int, Item | None] = {}
    pending: list[Item | None] = []

    def survey(block: Block, parent: Item | None) -> None:
        for item in block:
            parents[id(item)] = parent
            if not isinstance(item, Instruction):
                for inner in blocks_of(item):
                    survey(inner, item)
                continue
            made = [*written_by(item), *filter(None, [item.result])]
            is_seen = any(isinstance(thing, Array) and not thing.temporary for thing in made)
            if is_seen or not made:
                pending.append(item)
            else:
                for thing in made:
                    providers[thing].append(item)

    survey(block, None)
    live: set[int] = set()
    while pending:
        item = pending.pop()
        if item is not None and id(item) not in live:
            live.add(id(item))
            pending.append(parents[id(item)])
            for needed in (
                *values_of(item),
                *(read_by(item) if isinstance(item, Instruction) else ()),
            ):
                pending += providers.pop(needed, ())

    def kept(block: Block) -> Block:
        return tuple(
            item
            if isinstance(item, Instruction)
            else with_blocks(item, [*map(kept, blocks_of(item))])
            for item in block
            if id(item) in live
        )

    return kept(block)
