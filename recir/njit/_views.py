"""Arrays and numbers of compiled code, as the launcher would see them if Python had passed them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils, types

from recir.codegen.numba.target import host
from recir.codegen.numba.vectors import INT
from recir.runtime.native import abi
from recir.runtime.native.launch import float_modes
from recir.runtime.native.system import read_float_mode

_EXACT_BELOW = 2.0**24  # Python refuses an integer that would be rounded, and an overflow


class View(NamedTuple):
    """A float32 array in compiled code."""

    data: ir.Value
    sizes: list[ir.Value]
    is_clean: ir.Value  # contiguous, aligned, and with the values that Python would give
    is_writable: bool


def has_view(kind: Any) -> bool:
    if isinstance(kind, types.Array):
        return kind.dtype == types.float32
    return not isinstance(kind, types.Complex)


def view_of(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value, rank: int) -> View:
    """Describes an array or a number for the launcher.

    `rank` is that of flat rows. With an axis fewer, the rows are bare numbers.
    """
    make = _of_array if isinstance(kind, types.Array) else _of_number
    view = make(context, builder, kind, value)
    return view._replace(sizes=view.sizes + [INT(1)] * (len(view.sizes) == rank - 1))


def _of_number(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> View:
    single, is_clean = context.cast(builder, value, kind, types.float32), cgutils.true_bit

    def is_within(bound: float) -> ir.Value:
        return builder.and_(
            builder.fcmp_unordered("<", single, single.type(bound)),
            builder.fcmp_unordered(">", single, single.type(-bound)),
        )

    if isinstance(kind, types.Integer):
        is_clean = is_within(_EXACT_BELOW)
    elif kind == types.float64:  # the caller's mode has rounded it
        mask, ieee, _ = float_modes(host())
        mode = builder.and_(read_float_mode(builder, host()), INT(mask))
        is_clean = builder.and_(builder.icmp_signed("==", mode, INT(ieee)), is_within(math.inf))
    data = builder.ptrtoint(cgutils.alloca_once_value(builder, single), INT)
    return View(data, [], is_clean, False)


def _of_array(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> View:
    array = context.make_array(kind)(context, builder, value)
    sizes, strides = (cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides))
    is_clean = cgutils.true_bit if kind.aligned else cgutils.false_bit
    if kind.layout != "C":
        is_clean = builder.and_(is_clean, _is_contiguous(builder, sizes, strides))
    return View(builder.ptrtoint(array.data, INT), sizes, is_clean, kind.mutable)


def on_stack(builder: ir.IRBuilder, words: dict[int, ir.Value]) -> ir.Value:
    """The address of memory that holds each word at its offset in bytes."""
    memory = cgutils.alloca_once(builder, INT, max(words, default=0) // 8 + 1)
    for offset, value in words.items():
        builder.store(value, builder.gep(memory, [INT(offset // 8)]))
    return builder.ptrtoint(memory, INT)


def like_tuple(builder: ir.IRBuilder, items: list[ir.Value]) -> ir.Value:
    words = {abi.TUPLE_HEAD + 8 * position: item for position, item in enumerate(items)}
    return on_stack(builder, {abi.OBJECT_HEAD: INT(len(items)), **words})


def like_array(builder: ir.IRBuilder, view: View) -> ir.Value:
    flags = INT(abi.CONTIGUOUS_AND_ALIGNED | abi.WRITEABLE * view.is_writable)
    fields = {
        -8: INT(0),
        abi.DATA: view.data,
        abi.RANK: INT(len(view.sizes)),
        abi.DIMENSIONS: on_stack(builder, {8 * axis: n for axis, n in enumerate(view.sizes)}),
        abi.DTYPE: INT(0),
        abi.FLAGS: builder.select(view.is_clean, flags, INT(0)),
    }
    return on_stack(builder, {abi.OBJECT_HEAD + at: value for at, value in fields.items()})


def _is_contiguous(builder: ir.IRBuilder, sizes: Any, strides: Any) -> ir.Value:
    result, expected = cgutils.true_bit, INT(4)
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        equals = (builder.icmp_signed("==", *pair) for pair in ((stride, expected), (size, INT(1))))
        result, expected = builder.and_(result, builder.or_(*equals)), builder.mul(expected, size)
    return result
