"""Functions that copy one tensor between a state and row-major order."""

from __future__ import annotations

from contextlib import ExitStack

from recir.kernel.builder import Builder
from recir.kernel.code import Address, Function
from recir.kernel.integers import Int
from recir.kernel.values import Array
from recir.passes.layout import Layout
from recir.passes.memory.states import Part, StateLayout, window


def copier(states: StateLayout, tensor: str, inwards: bool) -> Function:
    """It takes the state and the values, and writes the state if `inwards`."""
    builder, state, values = Builder(), Array("state"), Array("values")
    for part in states.parts_of(tensor):
        (layout, place), flat = _placed(builder, state, part, inwards), Int()
        with ExitStack() as loops:
            for dimension, (size, stride) in enumerate(
                zip(part.shape, layout.strides, strict=True)
            ):
                at = loops.enter_context(builder.loop(0, size))
                flat = flat * part.box.whole[dimension] + at + part.box.corner[dimension]
                if dimension == layout.blocked:
                    place, at = place + at // layout.block * layout.block_stride, at % layout.block
                place += at * stride
            sides = Address(state, place), Address(values, flat)
            builder.store(sides[not inwards], builder.load(sides[inwards]))
    name, written = ("write", (0,)) if inwards else ("read", (1,))
    return Function(name, (state, values), builder.finished(), written=written)


def _placed(builder: Builder, state: Array, part: Part, inwards: bool) -> tuple[Layout, Int]:
    """A history that is written starts again from origin 0, where no row has a second place."""
    layout, ring, start = part.layout, part.ring, Int(part.start)
    if ring is None or layout.origin is None:
        return layout, start
    at = Address(state, start + layout.origin)
    if inwards and ring.axis is not None:
        builder.store_integer(at, Int())
    origin = builder.load_integer(at, 0, ring.capacity - 1)
    if ring.axis is None:
        return layout, start + (origin + part.view) % ring.capacity * layout.slot_stride
    seen, first = window(layout, ring, part.shape, part.view)
    return seen, start + first + origin * layout.strides[ring.axis]
