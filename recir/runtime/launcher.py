"""The native function between Python and every kernel. It is compiled like one, never imported.

Python calls it as the builtin `launch(items, last)`, bound to a table (see `abi`). It checks the
arrays, sets the floating-point mode, and calls the kernel for each group of streams. It returns
False, having done nothing, if an array cannot be used as it is.
"""

from recir.runtime import abi
from recir.runtime.primitives import kernel, least
from recir.runtime.system import c_int, call, float_mode, set_float_mode, set_word, stack, word


@kernel
def launch(table_array: int, arguments: int, argument_count: int):  # type: ignore[no-untyped-def]
    head = abi.OBJECT_HEAD
    table = word(table_array + head + abi.DATA, 0)
    items, last = word(arguments, 0), word(arguments, 1)
    slots, item_count = word(table, abi.SLOTS), word(table, abi.ITEMS)
    answer = word(table, abi.BOOL_FROM_LONG)
    if word(items + head, -1) != word(table, abi.TUPLE_TYPE) or word(items + head, 0) != item_count:
        return call(answer, 0)

    first = table + 8 * abi.HEADER_WORDS
    values = stack(2 * slots)
    strides = values + 8 * slots
    for number in range(slots):
        slot = first + 8 * abi.SLOT_WORDS * number
        kind, value, stride = word(slot, abi.KIND), word(slot, abi.VALUE), word(slot, abi.STRIDE)
        position = word(slot, abi.ITEM)
        item = (
            word(items + word(table, abi.TUPLE_HEAD), position) if position < item_count else last
        )
        fields = item + head
        if kind == abi.CHECKED:
            if word(fields, -1) != word(table, abi.ARRAY_TYPE):
                return call(answer, 0)
            needed = abi.CONTIGUOUS_AND_ALIGNED | word(slot, abi.WRITTEN) * abi.WRITEABLE
            if (word(fields + abi.DTYPE, 0) != word(table, abi.FLOAT32)) | (
                c_int(fields + abi.FLAGS) & needed != needed
            ):
                return call(answer, 0)
            rank, dimensions = c_int(fields + abi.RANK), word(fields + abi.DIMENSIONS, 0)
            shape, size = word(slot, abi.SHAPES), 1
            # Two shapes follow each other, each as its rank and its sizes. Rank -1 takes any.
            expected = first + 8 * shape
            if word(expected, 0) != rank and word(expected, 0) >= 0:
                expected += 8 * (word(expected, 0) + 1)
            ranked = word(expected, 0)
            if ranked != rank and ranked >= 0:
                return call(answer, 0)
            for axis in range(rank):
                size *= word(dimensions, axis)
                if ranked >= 0 and word(dimensions, axis) != word(expected, axis + 1):
                    return call(answer, 0)
            if size != word(slot, abi.SIZE):
                return call(answer, 0)
        if kind == abi.INTEGER:
            value = call(word(table, abi.LONG_AS_LONG), item)
        if kind >= abi.SHARED:
            value += word(fields + abi.DATA, 0)
        if kind == abi.ROWS:
            stride = word(word(fields + abi.STRIDES, 0), 0)
        set_word(values, number, value)
        set_word(strides, number, stride)

    for number in range(slots):
        slot = first + 8 * abi.SLOT_WORDS * number
        if word(slot, abi.WRITTEN):
            start = word(values, number)
            for other in range(slots):
                size = word(first, abi.SLOT_WORDS * other + abi.SIZE)
                gap = word(values, other) - start
                if (
                    (other != number)
                    & (size > 0)
                    & (-4 * size < gap)
                    & (gap < 4 * word(slot, abi.SIZE))
                ):
                    return call(answer, 0)

    thread = call(word(table, abi.SAVE_THREAD), 0) if word(table, abi.RELEASES_GIL) else 0
    mode = float_mode()
    differs = mode & word(table, abi.MODE_MASK) != word(table, abi.MODE)
    if differs:
        set_float_mode(word(table, abi.MODE))
    streams, group = word(values, 0), word(table, abi.GROUP)
    while streams > 0:
        if group > 1:
            for number in range(slots):
                if word(first, abi.SLOT_WORDS * number + abi.KIND) == abi.COUNT:
                    set_word(values, number, least(group, streams))
        call(word(table, abi.KERNEL), values + 8)
        streams -= group
        if streams > 0:
            for number in range(slots):
                set_word(values, number, word(values, number) + group * word(strides, number))
    if differs:
        set_float_mode(mode)
    if thread:
        call(word(table, abi.RESTORE_THREAD), thread)
    return call(answer, 1)
