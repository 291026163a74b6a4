"""What instructions and blocks may change."""

from __future__ import annotations

from recir.compiler.kernel.code import LOADS, PURE, Block, Instruction, Item, blocks_of, written_by
from recir.compiler.kernel.values import Array, Variable

Changed = set[Array | Variable]


def is_repeatable(instruction: Instruction) -> bool:
    """Whether it changes nothing, and gives the same result while memory stays the same."""
    op = instruction.op
    is_query = op == "call" and instruction.result is not None and not instruction.detail.written
    return op in PURE or op in LOADS or is_query


def changes(block: Block) -> dict[int, Changed]:
    """What each loop and branch in the block may change, by its `id`."""
    found: dict[int, Changed] = {}

    def visit(item: Item, changed: Changed) -> None:
        if isinstance(item, Instruction):
            changed.update(written_by(item))
            return
        own = found[id(item)] = set()
        for inner in blocks_of(item):
            for part in inner:
                visit(part, own)
        changed |= own

    for item in block:
        visit(item, set())
    return found
