"""Functions that copy one tensor between a state and row-major order."""

from __future__ import annotations

from contextlib import ExitStack

from recir.compiler.kernel.builder import KernelBuilder
from recir.compiler.kernel.code import Address, Function
from recir.compiler.kernel.integers import Int
from recir.compiler.kernel.values import F32, I32, I64, Array
from recir.compiler.limbs import LIMB_BITS, stored_tensors
from recir.compiler.memory.states import Part, StateLayout
from recir.ir import Tensor


def copier(states: StateLayout, tensor: Tensor, inwards: bool) -> Function:
    """A function of the state and the tensor's values, which writes the state if `inwards`."""
    builder, state = KernelBuilder(), Array("state")
    values = Array("values", I64 if tensor.is_integer else F32)
    limbs = enumerate(stored_tensors([tensor]))
    for limb, part in ((n, part) for n, stored in limbs for part in states.parts_of(stored.name)):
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
            if tensor.is_integer:
                _copy_limb(builder, *sides, limb, inwards)
            else:
                builder.store(sides[not inwards], builder.load(sides[inwards]))
    name, written = ("write", (0,)) if inwards else ("read", (1,))
    return Function(name, (state, values), builder.finished(), written=written)


def _copy_limb(
    builder: KernelBuilder, held: Address, whole: Address, limb: int, inwards: bool
) -> None:
    """When an integer is read, the low limb is stored first and the others are added to it."""
    weight = 2 ** (LIMB_BITS * limb)
    if inwards:
        part = builder.integer(builder.load(whole), -(2**63), 2**63 - 1) // weight
        builder.store(held, builder.convert(part % 2**LIMB_BITS if limb < 2 else part, F32))
    else:
        part = builder.integer(builder.convert(builder.load(held), I32)) * weight
        builder.store(whole, part + builder.integer(builder.load(whole)) if limb else part)


def _placed(builder: KernelBuilder, state: Array, part: Part, inwards: bool) -> tuple[Int, Int]:
    """The part's start, and the origin of its ring buffer.

    Writing sets the origin to 0, since no row has to be stored twice there.
    """
    layout, ring, start = part.layout, part.ring, Int(part.start)
    if ring is None or layout.origin is None:
        return start, Int()
    at = Address(state, start + layout.origin)
    if inwards and ring.axis is not None:
        builder.store_integer(at, Int())
    origin = builder.load_integer(at, 0, ring.capacity - 1)
    return start + (origin + part.view) % ring.capacity * layout.slot_stride, origin
