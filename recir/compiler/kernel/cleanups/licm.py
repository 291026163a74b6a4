"""Moves each value out of the loops that it does not depend on. Nothing leaves a branch."""

from __future__ import annotations

from typing import NamedTuple

from recir.compiler.kernel.cleanups.effects import Changed, changes, is_repeatable
from recir.compiler.kernel.code import (
    Block,
    For,
    Instruction,
    Item,
    Shared,
    blocks_of,
    read_by,
    values_of,
    with_blocks,
)
from recir.compiler.kernel.values import Value


class _Level(NamedTuple):
    items: list[Item]
    changed: Changed | None = None  # None if nothing may leave it
    surely_runs: bool = False


def hoist(block: Block) -> Block:
    changed = changes(block)
    depths: dict[Value, int] = {}
    levels: list[_Level] = []

    def visit(block: Block, level: _Level) -> Block:
        levels.append(level)
        for item in block:
            if isinstance(item, Instruction):
                depth = len(levels) - 1
                if level.changed is not None and is_repeatable(item):
                    needed = max([depths.get(value, 0) for value in values_of(item)], default=0)
                    while depth > needed and _may_leave(item, levels[depth]):
                        depth -= 1
                levels[depth].items.append(item)
                if item.result is not None:
                    depths[item.result] = depth
            elif isinstance(item, For):
                depths[item.counter] = len(levels)
                inner = _Level([], changed[id(item)], (item.stop - item.start).least > 0)
                level.items.append(item._replace(body=visit(item.body, inner)))
            else:
                if isinstance(item, Shared):
                    depths.update(dict.fromkeys(item.given[:2], len(levels)))
                blocks = [visit(inner, _Level([])) for inner in blocks_of(item)]
                level.items.append(with_blocks(item, blocks))
        return tuple(levels.pop().items)

    return visit(block, _Level([]))


def _may_leave(instruction: Instruction, level: _Level) -> bool:
    if level.changed is None:
        return False
    if not (arrays := read_by(instruction)):
        return True
    if not level.changed.isdisjoint(arrays):
        return False
    return level.surely_runs or _cannot_fault(instruction)


def _cannot_fault(instruction: Instruction) -> bool:
    if instruction.op not in ("load", "load_part") or instruction.result is None:
        return False
    (array, at), *bounds = instruction.args
    first, stop = 0, instruction.result.type.lanes
    if bounds:
        first, stop = max(first, bounds[0].least), min(stop, bounds[1].most)
    return array.size is not None and at.least + first >= 0 and at.most + stop <= array.size
