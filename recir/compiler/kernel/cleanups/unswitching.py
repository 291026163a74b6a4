"""Gives an innermost loop a copy without its selects on range tests that were made outside it."""

from __future__ import annotations

from typing import Any

from recir.compiler.kernel.code import (
    Address,
    Block,
    For,
    If,
    Instruction,
    Item,
    blocks_of,
    with_blocks,
)
from recir.compiler.kernel.integers import Int, every
from recir.compiler.kernel.values import BOOL, Value


def unswitch(block: Block) -> Block:
    tests: dict[Any, Int] = {}  # by the bool that each was converted to

    def visit(item: Item) -> Item:
        if isinstance(item, Instruction):
            is_test = item.op == "convert" and isinstance(item.args[0], Int)
            if is_test and item.result is not None and item.result.type.element is BOOL:
                tests[item.result] = item.args[0]
            return item
        if isinstance(item, For):
            body = [each for each in item.body if isinstance(each, Instruction)]
            if len(body) == len(item.body):
                return _unswitched(item, body, tests)
        return with_blocks(item, [tuple(map(visit, inner)) for inner in blocks_of(item)])

    return tuple(map(visit, block))


def _unswitched(loop: For, body: list[Instruction], tests: dict[Any, Int]) -> Item:
    selects = [each for each in body if each.op == "select" and each.args[0] in tests]
    if not selects or any(each.op == "declare" for each in body):
        return loop
    chosen = {each.result: Instruction("copy", each.args[1:2], each.result) for each in selects}
    passed = loop._replace(body=tuple(chosen.get(each.result, each) for each in body))
    test = every(dict.fromkeys(tests[each.args[0]] for each in selects))
    return If(test, (passed,), (_cloned(loop, body),), likely=True)


def _cloned(loop: For, body: list[Instruction]) -> For:
    made = (loop.counter, *(each.result for each in body if each.result is not None))
    fresh = {value: Value(value.type, value.hint, value.least, value.most) for value in made}

    def renamed(arg: Any) -> Any:
        if isinstance(arg, Address):
            return Address(arg.array, arg.at.replaced(fresh))
        return arg.replaced(fresh) if isinstance(arg, Int) else fresh.get(arg, arg)

    copies = (i._replace(args=tuple(map(renamed, i.args)), result=renamed(i.result)) for i in body)
    return loop._replace(counter=fresh[loop.counter], body=tuple(copies))
