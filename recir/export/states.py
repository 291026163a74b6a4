"""Functions that copy one tensor between a state and row-major order."""

from __future__ import annotations

from contextlib import ExitStack

from recir.engine.packing import Row
from recir.kernel.builder import Builder
from recir.kernel.code import Address, Function
from recir.kernel.integers import Int
from recir.kernel.values import Array


def copier(row: Row, tensor: str, inwards: bool) -> Function:
    """It takes the state and the values, and writes the state if `inwards`."""
    builder, state, values = Builder(), Array("state"), Array("values")
    layout, place, flat = row.layouts[tensor], Int(row.starts[tensor]), Int()
    with ExitStack() as loops:
        for dimension, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
            at = loops.enter_context(builder.loop(0, size))
            flat = flat * size + at
            if dimension == layout.blocked:
                place, at = place + at // layout.block * layout.block_stride, at % layout.block
            place += at * stride
        sides = Address(state, place), Address(values, flat)
        builder.store(sides[not inwards], builder.load(sides[inwards]))
    name, written = ("write", (0,)) if inwards else ("read", (1,))
    return Function(name, (state, values), builder.finished(), written=written)
