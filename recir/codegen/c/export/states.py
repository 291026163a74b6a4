"""Functions that copy one tensor between a state and row-major order."""

from __future__ import annotations

from contextlib import ExitStack

from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import Address, Function
from recir.compiler.kernel.integers import Int
from recir.compiler.kernel.values import Array
from recir.compiler.memory.states import Part, StateLayout


def copier(states: StateLayout, tensor: str, inwards: bool) -> Function:
    """It takes the state and the values, and writes the state if `inwards`."""
    builder, state, values = KernelBuilder(), Array("state"), Array("values")
    for part in states.parts_of(tensor):
        (place, origin), flat = _placed(builder, state, part, inwards), Int()
        layout, ring = part.layout, part.ring
        with ExitStack() as loops:
            for dimension, (size, stride) in enumerate(
                zip(part.shape, layout.strides, strict=True)
            ):
                at = loops.enter_context(builder.loop(0, size))
                flat = flat * part.box.whole[dimension] + at + part.box.corner[dimension]
                if ring and ring.axis == dimension - len(part.shape):
                    row = size - 1 - at if ring.newest_first else at
                    at = layout.lead + (origin + row) % ring.capacity
                if dimension == layout.blocked:
                    place, at = place + at // layout.block * layout.block_stride, at % layout.block
                place += at * stride
            sides = Address(state, place), Address(values, flat)
            builder.store(sides[not inwards], builder.load(sides[inwards]))
    name, written = ("write", (0,)) if inwards else ("read", (1,))
    return Function(name, (state, values), builder.finished(), written=written)


def _placed(builder: KernelBuilder, state: Array, part: Part, inwards: bool) -> tuple[Int, Int]:
    """Its start and origin. A written history starts from 0, where no row has a second place."""
    layout, ring, start = part.layout, part.ring, Int(part.start)
    if ring is None or layout.origin is None:
        return start, Int()
    at = Address(state, start + layout.origin)
    if inwards and ring.axis is not None:
        builder.store_integer(at, Int())
    origin = builder.load_integer(at, 0, ring.capacity - 1)
    return start + (origin + part.view) % ring.capacity * layout.slot_stride, origin
