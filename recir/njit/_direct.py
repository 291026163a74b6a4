"""One stream's step on flat arrays, with no launcher, which would take longer than a small kernel.

A record holds what the launcher's table says for that case. Any other goes to the launcher.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from recir.codegen.numba.target import host
from recir.codegen.numba.vectors import INT
from recir.runtime.native import abi
from recir.runtime.native.system import claim_lock, read_float_mode, release_lock

# Then, for each array, the address of its word in the table's frame, and its length.
_KERNEL, _ARGUMENTS, _MODE, _MODE_MASK, _LOCK, _ARRAYS, _FIRST = range(7)


class Flat(NamedTuple):
    """A float32 array of one dimension, in compiled code."""

    data: ir.Value
    length: ir.Value
    is_clean: ir.Value


def record_of(table: np.ndarray) -> np.ndarray:
    """A call through it writes to the frame of `table`. It accepts none if the table needs more."""
    frame, count = table[abi.HEADER_WORDS :], table[abi.ITEMS] + 1
    described = frame[table[abi.FRAME_WORDS] :]
    slots = described[: table[abi.SLOTS] * abi.SLOT_WORDS].reshape(-1, abi.SLOT_WORDS)
    slots = slots[np.argsort(slots[:, abi.ITEM])]
    is_simple = (
        frame[0] == 1
        and not table[abi.RANGES]
        and slots[:, abi.ITEM].tolist() == list(range(count))
        and (slots[:, abi.KIND] == abi.CHECKED).all()
        and (described[slots[:, abi.SHAPES]] == 1).all()
    )
    if not is_simple:
        return np.zeros(_FIRST, np.int64)
    words = frame.ctypes.data + 8 * np.append(slots[:, abi.PLACE], table[abi.FIRST_ARGUMENT])
    arrays = np.stack([words[:-1], described[slots[:, abi.SHAPES] + 1]], axis=1)
    head = [table[abi.KERNEL], words[-1], *table[[abi.MODE, abi.MODE_MASK, abi.LOCK]], count]
    return np.array([*head, *arrays.ravel()], np.int64)


def word(builder: ir.IRBuilder, address: ir.Value, number: int) -> ir.Value:
    return builder.load(builder.gep(builder.inttoptr(address, INT.as_pointer()), [INT(number)]))


def try_call(
    builder: ir.IRBuilder, record: ir.Value, arrays: Sequence[Flat], done: ir.Value
) -> None:
    """The last array is written. It stores 1 in `done` if it has made the call."""

    def equals(value: ir.Value, number: int) -> ir.Value:
        return builder.icmp_signed("==", value, word(builder, record, number))

    def ends_before(first: Flat, second: Flat) -> ir.Value:
        end = builder.add(first.data, builder.mul(first.length, INT(4)))
        return builder.icmp_unsigned("<=", end, second.data)

    with builder.if_then(equals(INT(len(arrays)), _ARRAYS), likely=True):
        mode = builder.and_(read_float_mode(builder, host()), word(builder, record, _MODE_MASK))
        tests, out = [equals(mode, _MODE)], arrays[-1]
        for position, array in enumerate(arrays):
            tests += [array.is_clean, equals(array.length, _FIRST + 2 * position + 1)]
        tests += [builder.or_(ends_before(x, out), ends_before(out, x)) for x in arrays[:-1]]
        lock = word(builder, record, _LOCK)
        with (
            builder.if_then(reduce(builder.and_, tests), likely=True),
            builder.if_then(claim_lock(builder, lock), likely=True),
        ):
            for position, array in enumerate(arrays):
                place = word(builder, record, _FIRST + 2 * position)
                builder.store(array.data, builder.inttoptr(place, INT.as_pointer()))
            kind = ir.FunctionType(INT, [INT]).as_pointer()
            kernel = builder.inttoptr(word(builder, record, _KERNEL), kind)
            builder.call(kernel, [word(builder, record, _ARGUMENTS)])
            release_lock(builder, lock)
            builder.store(INT(1), done)
