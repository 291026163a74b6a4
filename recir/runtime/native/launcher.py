"""The native function between Python and every kernel. It is compiled like one, never imported.

Python calls it as the builtin `launch(items, last)`, bound to a table (see `abi`). It checks the
arrays, sets the floating-point mode, and calls the kernel for each group of streams. It returns
False, having done nothing, if an array cannot be used as it is, if an input is out of its bounds,
or if the state's lock forbids the call.
"""

from recir.codegen.numba.primitives import kernel
from recir.runtime.native import abi
from recir.runtime.native.system import (
    any_outside,
    c_int,
    call,
    claim,
    float_mode,
    least,
    release,
    set_float_mode,
    set_word,
    stack,
    word,
)


@kernel
def launch(table_array: int, arguments: int, argument_count: int):  # type: ignore[no-untyped-def]
    table = word(table_array + abi.OBJECT_HEAD + abi.DATA, 0)
    items, last = word(arguments, 0), word(arguments, 1)
    slots, item_count = word(table, abi.SLOTS), word(table, abi.ITEMS)
    answer = word(table, abi.BOOL_FROM_LONG)
    if word(items + abi.OBJECT_HEAD, 0) != item_count:
        return call(answer, 0)

    length = word(table, abi.FRAME_WORDS)
    first = table + 8 * (abi.HEADER_WORDS + length)
    frame = stack(length + 3 * slots)
    values = frame + 8 * length
    strides, sizes = values + 8 * slots, values + 16 * slots
    for place in range(length):
        set_word(frame, place, word(table, abi.HEADER_WORDS + place))
    tokens = 1
    for number in range(slots):
        slot = first + 8 * abi.SLOT_WORDS * number
        kind, place, stride = word(slot, abi.KIND), word(slot, abi.PLACE), word(slot, abi.STRIDE)
        value, position, size = word(frame, place), word(slot, abi.ITEM), 0
        item = word(items + abi.TUPLE_HEAD, position) if position < item_count else last
        fields = item + abi.OBJECT_HEAD
        if kind == abi.CHECKED:
            if word(fields, -1) != word(table, abi.ARRAY_TYPE):
                return call(answer, 0)
            needed = abi.CONTIGUOUS_AND_ALIGNED | word(slot, abi.WRITTEN) * abi.WRITEABLE
            is_float32 = word(fields + abi.DTYPE, 0) == word(table, abi.FLOAT32)
            if not is_float32 or c_int(fields + abi.FLAGS) & needed != needed:
                return call(answer, 0)
            rank, dimensions = c_int(fields + abi.RANK), word(fields + abi.DIMENSIONS, 0)
            # Two shapes follow each other, each as its rank and then its sizes.
            shape = first + 8 * word(slot, abi.SHAPES)
            any_shape = word(shape, 0) == abi.ANY
            if word(shape, 0) != rank and not any_shape:
                shape += 8 * (word(shape, 0) + 1)
                if word(shape, 0) != rank:
                    return call(answer, 0)
            size = 4
            for axis in range(rank):
                size *= word(dimensions, axis)
                if not any_shape:
                    expected = word(shape, axis + 1)
                    if word(dimensions, axis) != (tokens if expected == abi.ANY else expected):
                        return call(answer, 0)
            if size != word(slot, abi.SIZE) * tokens:
                return call(answer, 0)
            value, stride = word(fields + abi.DATA, 0), stride * tokens
        elif (kind == abi.SHARED) | (kind == abi.ROWS):
            value += word(fields + abi.DATA, 0)
            if kind == abi.ROWS:
                stride = word(word(fields + abi.STRIDES, 0), 0)
        elif (kind == abi.INTEGER) | (kind == abi.TOKENS):
            value = call(word(table, abi.LONG_AS_LONG), item)
            tokens = value if kind == abi.TOKENS else tokens
        set_word(frame, place, value)
        set_word(values, number, value)
        set_word(strides, number, stride)
        set_word(sizes, number, size)

    for number in range(slots):
        if word(first, abi.SLOT_WORDS * number + abi.WRITTEN):
            for other in range(slots):
                gap, size = word(values, other) - word(values, number), word(sizes, other)
                if (other != number) & (size > 0) & (-size < gap) & (gap < word(sizes, number)):
                    return call(answer, 0)

    ranges = word(table, abi.RANGES)
    for pair in range(word(ranges, 0) if ranges else 0):
        number = word(ranges, 2 * pair + 1)
        if any_outside(word(values, number), word(sizes, number), ranges + 16 * (pair + 1)):
            return call(answer, 0)
    lock = word(table, abi.LOCK)
    if lock:  # noqa: SIM102, since kernels have no `and`
        if claim(lock) == 0:
            return call(answer, 0)

    releases = tokens >= word(table, abi.TOKENS_WITHOUT_GIL)
    thread = call(word(table, abi.SAVE_THREAD), 0) if releases else 0
    mode = float_mode()
    differs = mode & word(table, abi.MODE_MASK) != word(table, abi.MODE)
    if differs:
        set_float_mode(word(table, abi.MODE))
    streams, group, done = word(frame, 0), word(table, abi.GROUP), 0
    while done < streams:
        if done or group > 1:
            for number in range(slots):
                slot = first + 8 * abi.SLOT_WORDS * number
                value = word(values, number) + done * word(strides, number)
                if word(slot, abi.KIND) == abi.COUNT:
                    value = least(group, streams - done)
                set_word(frame, word(slot, abi.PLACE), value)
        call(word(table, abi.KERNEL), frame + 8 * word(table, abi.FIRST_ARGUMENT))
        done += group
    if differs:
        set_float_mode(mode)
    if lock:
        release(lock)
    if releases:
        call(word(table, abi.RESTORE_THREAD), thread)
    return call(answer, 1)
