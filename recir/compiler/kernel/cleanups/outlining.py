"""Cuts a long kernel into functions, since a compiler's time grows faster than a function does.

`cut` comes first and marks sections, which no value leaves; `outline` comes last. In between, a
section is a likely branch that is always taken. What threads share becomes a function too.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from recir.compiler.heuristics import Heuristics
from recir.compiler.kernel.code import (
    Address,
    Block,
    For,
    Function,
    If,
    Instruction,
    Item,
    Shared,
    arrays_of,
    blocks_of,
    instructions,
    operands_of,
    values_of,
    walk,
    with_blocks,
    written_by,
)
from recir.compiler.kernel.integers import Int
from recir.compiler.kernel.values import F32, INTEGER, Array, Value, Variable

_PER_BLOCK = 8  # what a loop or a branch counts as


def is_section(item: Item) -> bool:
    return isinstance(item, If) and item.test.known == 1 and item.otherwise == () and item.likely


def cut(block: Block, heuristics: Heuristics) -> Block:
    is_long = _size(block) > heuristics.longest_function
    return _cut(_severed(block, heuristics), heuristics) if is_long else block


def outline(block: Block) -> Block:
    numbers = itertools.count(1)

    def visit(block: Block) -> Iterator[Item]:
        for item in block:
            if isinstance(item, Instruction):
                yield item
            elif is_section(item):
                yield from _as_call(tuple(visit(item.body)), f"section__{next(numbers)}")
            elif isinstance(item, Shared):
                yield _as_share(item, tuple(visit(item.body)), f"shared__{next(numbers)}")
            else:
                yield with_blocks(item, [tuple(visit(inner)) for inner in blocks_of(item)])

    return tuple(visit(block))


def _section(body: Block) -> If:
    return If(Int(1), body, likely=True)


def _size(block: Block) -> int:
    return sum(1 if isinstance(item, Instruction) else _PER_BLOCK for item in walk(block))


def _made(item: Item) -> Value | Variable | None:
    if isinstance(item, Instruction):
        return item.args[0] if item.op == "declare" else item.result
    return item.counter if isinstance(item, For) else None


def _used(block: Block) -> Iterator[Value | Variable]:
    for item in walk(block):
        yield from values_of(item)
        yield from (arg for arg in operands_of(item) if isinstance(arg, Variable))


def _ends(block: Block) -> list[int]:
    """The size of what comes before each item, and of all."""
    return list(itertools.accumulate((_size((item,)) for item in block), initial=0))


def _severed(block: Block, heuristics: Heuristics) -> Block:
    """Takes the floats of a very long formula through the stack, so that it can be cut."""
    ends, items, length = _ends(block), list[Item](), heuristics.outlined_length
    for start, stop, _ in _runs(block, ends, heuristics):
        is_long = ends[stop] - ends[start] > heuristics.longest_function
        pieces = {at: (ends[at] - ends[start]) // length * is_long for at in range(start, stop)}
        last = {used: pieces[at] for at in pieces for used in values_of(block[at])}
        held: dict[Value, Address] = {}
        for piece, places in itertools.groupby(pieces, pieces.__getitem__):
            items += _through_stack(tuple(block[at] for at in places), held, last, piece)
    return tuple(items)


def _through_stack(
    block: Block, held: dict[Value, Address], last: dict[Value, int], piece: int
) -> Iterator[Item]:
    """Loads what earlier pieces have left in `held`, and adds what later ones need."""
    here: dict[Value, Value] = {}
    for item in block:
        if not isinstance(item, Instruction):
            yield item
            continue
        for value in values_of(item):
            if value in held and value not in here:
                here[value] = Value(value.type, value.hint)
                yield Instruction("load", (held[value],), here[value])
        yield item._replace(
            args=tuple(here.get(x, x) if isinstance(x, Value) else x for x in item.args)
        )
        made = item.result
        if made is not None and made.type.element is F32 and last.get(made, piece) > piece:
            array = Array(made.hint, size=made.type.lanes, temporary=True)
            held[made], here[made] = Address(array, Int()), made
            yield Instruction("store", (held[made], made), None, made.type.lanes)


def _cut(block: Block, heuristics: Heuristics) -> Block:
    ends = _ends(block)
    items: list[Item] = []
    first, length = 0, heuristics.outlined_length

    def close(stop: int) -> None:
        items.extend([_section(block[first:stop])] if stop > first else [])

    for start, stop, must_stay in _runs(block, ends, heuristics):
        is_long = ends[stop] - ends[start] > length
        if is_long or must_stay or ends[stop] - ends[first] > length:
            close(start)
            first = start
        if is_long or must_stay:
            run = tuple(_cut_inside(item, heuristics) for item in block[start:stop])
            items += run if must_stay or any(map(is_section, walk(run))) else [_section(run)]
            first = stop
    close(len(block))
    return tuple(items)


def _cut_inside(item: Item, heuristics: Heuristics) -> Item:
    """Cuts a loop's body, but only a very long one, since it costs a call in each trip."""
    if isinstance(item, Instruction):
        return item
    return with_blocks(item, [cut(inner, heuristics) for inner in blocks_of(item)])


def _runs(block: Block, ends: list[int], heuristics: Heuristics) -> Iterator[tuple[int, int, bool]]:
    """Stretches that keep their values to themselves, or else only give out integers."""
    last_use = {used: at for at, item in enumerate(block) for used in _used((item,))}
    start, reach, gives_out = 0, 0, False
    for at, item in enumerate(block):
        made = _made(item)
        if made is not None and (last := last_use.get(made, at)) > at:
            is_far = ends[last] - ends[at] > heuristics.outlined_length
            if isinstance(made, Value) and made.type == INTEGER and is_far:
                gives_out = True
            else:
                reach = max(reach, last)
        if at >= reach:
            yield start, at + 1, gives_out
            start, gives_out = at + 1, False


def _as_call(body: Block, name: str) -> Block:
    """The body as it is, if it needs more than integers and the kernel's arrays."""
    free = _free(body)
    integers = [used for used in free if isinstance(used, Value) and used.type == INTEGER]
    if len(integers) < len(free) or all(item.op == "note" for item in instructions(body)):
        return body
    parameters: tuple[Array | Value, ...] = (*_whole_arrays(body), *integers)
    return (Instruction("call", _arguments(parameters), None, _function(name, parameters, body)),)


def _as_share(item: Shared, body: Block, name: str) -> Instruction:
    # What lies on the stack must lie on each thread's own.
    arrays = (array for array in _whole_arrays(body) if not array.temporary)
    needed: list[Any] = [each for each in (*arrays, *_free(body)) if each not in item.given]
    function = _function(name, (*item.given, *needed), body)
    return Instruction("share", (*item.operands, *_arguments(needed)), None, function)


def _free(body: Block) -> list[Value | Variable]:
    own = set(map(_made, walk(body)))
    return list(dict.fromkeys(used for used in _used(body) if used not in own))


def _whole_arrays(body: Block) -> list[Array]:
    return list(dict.fromkeys(array.within or array for array in arrays_of(body)))


def _function(name: str, parameters: tuple[Array | Value, ...], body: Block) -> Function:
    changed = (thing for item in instructions(body) for thing in written_by(item))
    stored = {thing.within or thing for thing in changed if isinstance(thing, Array)}
    written = tuple(at for at, parameter in enumerate(parameters) if parameter in stored)
    return Function(name, parameters, body, None, written, inline=False)


def _arguments(parameters: Iterable[Array | Value]) -> tuple[Address | Int, ...]:
    return tuple(Address(p, Int()) if isinstance(p, Array) else Int.of(p) for p in parameters)
