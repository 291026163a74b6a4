"""Work across lanes. Each routine has a function that calls it, and one that writes its body.

The bits do not depend on the width of register that a body is written for.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache

from recir.compiler.kernel import transposes
from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import Address, Function, Operand, Routine
from recir.compiler.kernel.integers import Int, equal
from recir.compiler.kernel.values import BOOL, F32, INTEGER, Array, Constant, Element, Type, Value

DENSE_STRIDE = 8  # up to this, loading the elements between the lanes beats a gather
_ELEMENTS = list(Element)


def load_strided(
    builder: KernelBuilder, at: Address, stride: int, lanes: int, valid: int, hint: str = "v"
) -> Operand:
    """The first `valid` lanes are `stride` apart, and the others hold anything.

    It may read the elements between them too.
    """
    if valid == 1 or stride == 0:
        return builder.broadcast(builder.load(at, hint=hint), lanes)
    if stride == 1:
        return builder.load(at, lanes, 0, valid, loose=True, hint=hint)
    if abs(stride) > DENSE_STRIDE:
        offsets = builder.series(min(lane, valid - 1) * stride for lane in range(lanes))
        return builder.gather(at, offsets, hint=hint)
    routine = Routine("load_every", (stride, lanes, valid, _ELEMENTS.index(at.array.element)))
    return builder.call(routine, at, type=Type(at.array.element.loaded, lanes), hint=hint)


def transpose(
    builder: KernelBuilder,
    target: Address,
    target_stride: Int | int,
    source: Address,
    source_stride: Int | int,
    rows: Int | int,
    columns: Int | int,
) -> None:
    """`target[c * target_stride + r] = source[r * source_stride + c]`, for `rows` and `columns`.

    The settings are the four integers, or None for those that are not constants.
    """
    sizes = [Int.of(size) for size in (target_stride, source_stride, rows, columns)]
    routine = Routine("transpose", tuple(size.known for size in sizes), written=(0,))
    builder.call(routine, target, source, *sizes)


def fold(
    builder: KernelBuilder, at: Address, partials: int, terms: Operand, valid: int, start: Int
) -> None:
    """Adds lane k of `terms` to partial sum k % `partials`. The sums begin when `start` is 0."""
    routine = Routine("fold", (partials, terms.type.lanes, valid), written=(0,))
    builder.call(routine, at, terms, start)


def total(
    builder: KernelBuilder, at: Address, partials: int, stride: int, lanes: int, valid: int
) -> Operand:
    """Each lane is the sum of one row of partial sums, whose halves are added again and again."""
    routine = Routine("total", (partials, stride, lanes, valid))
    return builder.call(routine, at, type=Type(F32, lanes), hint="total")


@lru_cache(maxsize=1024)
def define(routine: Routine, width: int) -> Function:
    """The body for registers of `width` float32 lanes."""
    return _BODIES[routine.name](width, *routine.settings)


def _load_every(width: int, stride: int, lanes: int, valid: int, element: int) -> Function:
    builder, source, parts = KernelBuilder(), Array("source", _ELEMENTS[element]), list[Operand]()
    for first in range(0, lanes, width):
        size, wanted = min(width, lanes - first), min(width, valid - first)
        if wanted < 1:
            parts.append(Constant.of(0, source.element.loaded, size))
            continue
        places = [(first + min(lane, wanted - 1)) * stride for lane in range(size)]
        low, high = min(places), max(places)
        dense = transposes.load_first(builder, Address(source, Int(low)), high - low + 1)
        parts.append(builder.shuffle([dense], (place - low for place in places)))
    result = builder.joined(parts)
    return Function("load_every", (source,), builder.finished(), result)


def _fold(width: int, partials: int, lanes: int, valid: int) -> Function:
    builder, sums = KernelBuilder(), Array("sums")
    terms, start, at = (
        Value(Type(F32, lanes), "terms"),
        Value(INTEGER, "start"),
        Address(sums, Int()),
    )
    nothing = Constant.of(-0.0, F32, partials)  # the only number whose addition changes no other
    is_first = builder.convert(equal(Int.of(start), 0), BOOL)
    held = builder.apply("select", is_first, nothing, builder.load(at, partials))
    for group in range(0, valid, partials):
        picks = (k if k < valid else lanes for k in range(group, group + partials))
        held = builder.apply("add", held, builder.shuffle([terms, nothing], picks))
    builder.store(at, held, partials)
    return Function("fold", (sums, terms, start), builder.finished(), written=(0,))


def _total(width: int, partials: int, stride: int, lanes: int, valid: int) -> Function:
    builder, sums, pieces = KernelBuilder(), Array("sums"), []
    first = 0
    while first < lanes:
        size = 1 << ((lanes - first).bit_length() - 1)
        parts = [
            builder.load(Address(sums, Int(row * stride)), partials, 0, partials * (row < valid))
            for row in range(first, first + size)
        ]
        length = partials
        while length > 1:
            length //= 2
            pairs = [parts[k : k + 2] for k in range(0, len(parts), 2)]
            held = sum(part.type.lanes for part in pairs[0])
            halves = [[k for k in range(held) if k & length == bit] for bit in (0, length)]
            parts = [builder.apply("add", *(builder.shuffle(p, h) for h in halves)) for p in pairs]
        pieces += parts
        first += size
    result = builder.joined(pieces)
    return Function("total", (sums,), builder.finished(), result)


_BODIES: dict[str, Callable[..., Function]] = {
    "load_every": _load_every,
    "transpose": transposes.define,
    "fold": _fold,
    "total": _total,
}
