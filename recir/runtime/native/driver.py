"""Takes streams through ragged sequences by calls of a kernel. It is compiled, never imported.

Each round skips masked rows, resets states, lists the next rows of each lane up to its next reset,
and calls the kernel on them. An indexed kernel reads the list. For any other, the rows are gathered
and scattered, unless they are one stream's and consecutive. `job` describes the argument.
"""

# mypy: disable-error-code="no-untyped-def"

from recir.codegen.numba.primitives import kernel, part_of_kernel
from recir.runtime.native import job as j
from recir.runtime.native.raw import (
    call_with,
    eight_bytes,
    is_set,
    move_float,
    move_reversed,
    zero_bytes,
)
from recir.runtime.native.system import c_int, call, least, set_word, stack, word

EIGHT_SET = 0x0101010101010101
NARROW = 64  # bytes in a row that is quicker to clear with its neighbours than alone


@part_of_kernel
def count_alike(job: int, row: int, most: int, taken: int):
    """Finds how many rows from `row` on, up to `most`, have the mask `taken` and no later reset."""
    mask, reset, step = word(job, j.MASK), word(job, j.RESET), word(job, j.STEP)
    count = 1 if mask | reset else most
    while count + 8 <= most:
        lowest = row + count * step + least(0, 7 * step)
        unlike = eight_bytes(mask + lowest) ^ taken * EIGHT_SET if mask else 0
        unlike |= eight_bytes(reset + lowest) if reset else 0
        if unlike:
            count += zero_bytes(unlike, step)
            break
        count += 8
    while count < most:
        at = row + count * step
        if (mask and is_set(mask, at) != taken) or (reset and is_set(reset, at)):
            break
        count += 1
    set_word(job, j.FOUND, count)


@part_of_kernel
def clear(job: int, row: int, count: int):
    """Zeroes `count` output rows from `row` on."""
    lowest = least(row, row + (count - 1) * word(job, j.STEP))
    for number in range(word(job, j.INPUTS), word(job, j.ARRAYS)):
        record = job + 8 * (j.WORDS + j.RECORD_WORDS * number)
        size = word(record, j.ROW_BYTES)
        call_with(word(job, j.MEMSET), word(record, j.ADDRESS) + lowest * size, 0, count * size)


@part_of_kernel
def move_on(job: int, cursor: int, count: int):
    set_word(cursor, j.ROW, word(cursor, j.ROW) + count * word(job, j.STEP))
    set_word(cursor, j.LEFT, word(cursor, j.LEFT) - count)


@part_of_kernel
def skip(job: int, cursor: int, state: int):
    """Moves on to the next row that is taken, and resets the state if a reset is on the way."""
    mask, reset, start, resets = word(job, j.MASK), word(job, j.RESET), word(job, j.START), 0
    while word(cursor, j.LEFT):
        row = word(cursor, j.ROW)
        resets |= is_set(reset, row) if reset else 0
        if not mask or is_set(mask, row):
            break
        count_alike(job, row, word(cursor, j.LEFT), 0)
        clear(job, row, word(job, j.FOUND))
        move_on(job, cursor, word(job, j.FOUND))
    if resets and word(job, j.FAULT) >= 0:  # the caller has to see that a guard has failed
        resets = 0 if c_int(state + word(job, j.FAULT)) else 1
    if resets:
        writer = word(job, j.MEMMOVE if start else j.MEMSET)
        call_with(writer, state, start, word(job, j.STATE_BYTES))


@part_of_kernel
def list_rows(job: int, cursor: int, rows: int, most: int):
    """Lists up to `most` taken rows before the next reset, and finds how many there are."""
    mask, reset, step = word(job, j.MASK), word(job, j.RESET), word(job, j.STEP)
    first, count = word(cursor, j.ROW), 1
    row, end = first + step, first + word(cursor, j.LEFT) * step
    set_word(rows, 0, first)
    while (row != end) & (count < most) and not (reset and is_set(reset, row)):
        set_word(rows, count, row)
        count += is_set(mask, row) if mask else 1
        row += step
    set_word(rows, count, first)  # an indexed kernel prefetches the next token's row
    set_word(job, j.FOUND, count)


@part_of_kernel
def clear_gaps(job: int, rows: int, count: int):
    """Zeroes the output rows between those listed, and perhaps those too."""
    step, first = word(job, j.STEP), word(rows, 0)
    span = (word(rows, count - 1) - first) * step + 1
    if span == count or word(job, j.ARRAYS) == word(job, j.INPUTS):
        return
    if word(job, j.WORDS + j.RECORD_WORDS * word(job, j.INPUTS) + j.ROW_BYTES) <= NARROW:
        clear(job, first, span)
        return
    for token in range(1, count):
        after = word(rows, token - 1) + step
        if word(rows, token) != after:
            clear(job, after, (word(rows, token) - after) * step)


@part_of_kernel
def copy_rows(job: int, number: int, lane: int, row: int, rows: int, count: int):
    """Gathers an input or scatters an output: the listed `rows`, or else those from `row` on."""
    record = job + 8 * (j.WORDS + j.RECORD_WORDS * number)
    array, size, step = word(record, j.ADDRESS), word(record, j.ROW_BYTES), word(job, j.STEP)
    gathered = word(record, j.GATHERED) + lane * word(job, j.ROOM) * size
    inwards, move = number < word(job, j.INPUTS), word(job, j.MEMMOVE)
    if not rows and step > 0:  # as one long row
        count, size, array, row = 1, count * size, array + row * size, 0
    if size == 4:
        eights = 0 if rows else count // 8
        for eight in range(eights):
            ours, theirs = gathered + 32 * eight, array + 4 * (row - 7) - 32 * eight
            move_reversed(ours if inwards else theirs, theirs if inwards else ours)
        for token in range(8 * eights, count):
            ours = gathered + 4 * token
            theirs = array + 4 * (word(rows, token) if rows else row - token)
            move_float(ours if inwards else theirs, theirs if inwards else ours)
        return
    for turn in range(count):
        token = turn if step > 0 else count - 1 - turn  # the prefetcher likes rising addresses
        ours = gathered + size * token
        theirs = array + size * (word(rows, token) if rows else row - token)
        call_with(move, ours if inwards else theirs, theirs if inwards else ours, size)


@part_of_kernel
def call_kernel(job: int, state: int, row: int, streams: int, count: int):
    """Calls the kernel on the rows from `row`, or if that is negative on the gathered ones."""
    for number in range(word(job, j.RECORDS)):
        record = job + 8 * (j.WORDS + j.RECORD_WORDS * number)
        address = word(record, j.ADDRESS) + row * word(record, j.ROW_BYTES)
        if number >= word(job, j.ARRAYS):
            address += state
        elif row < 0:
            address = word(record, j.GATHERED)
        set_word(job, word(record, j.PLACE), address)
    set_word(job, word(job, j.TOKENS_PLACE), count)
    set_word(job, word(job, j.STREAMS_PLACE), streams)
    call(word(job, j.KERNEL), job + 8 * word(job, j.FRAME))


@part_of_kernel
def take_round(job: int, cursors: int, lists: int, live: int, state: int):
    """Runs as many tokens as all `live` lanes have before a reset.

    `lists` gets the address of each lane's list of rows, or 0 if its rows have no gap.
    """
    room, step, indexed = word(job, j.ROOM), word(job, j.STEP), word(job, j.INDEXED)
    alone = (word(job, j.LANES) == 1) & (step > 0)  # so consecutive rows need no copy
    count = word(job, j.BUDGET) if alone else room
    for lane in range(live):
        cursor, rows = word(cursors, lane), 0
        count = least(count, word(cursor, j.LEFT))
        count_alike(job, word(cursor, j.ROW), 1 if indexed else count, 1)
        is_short = word(job, j.FOUND) < (least(count, word(job, j.LONG)) if alone else count)
        if indexed or (is_short and word(job, j.MASK)):
            rows = word(job, j.LISTS) + 8 * room * lane
            list_rows(job, cursor, rows, least(count, room))
        count = word(job, j.FOUND)
        set_word(lists, lane, rows)
    copies = not indexed and not (alone and not word(lists, 0))
    for lane in range(live):
        if word(lists, lane):
            clear_gaps(job, word(lists, lane), count)
        for number in range(word(job, j.INPUTS) if copies else 0):
            copy_rows(job, number, lane, word(word(cursors, lane), j.ROW), word(lists, lane), count)
    first = 0 if indexed else word(word(cursors, 0), j.ROW)
    call_kernel(job, state, -1 if copies else first, live, count)
    for lane in range(live):
        cursor, rows = word(cursors, lane), word(lists, lane)
        row = word(cursor, j.ROW)
        for number in range(word(job, j.INPUTS), word(job, j.ARRAYS) if copies else 0):
            copy_rows(job, number, lane, row, rows, count)
        move_on(job, cursor, (word(rows, count - 1) - row) * step + 1 if rows else count)
    set_word(job, j.BUDGET, word(job, j.BUDGET) - count * live)


@kernel
def drive(job: int):
    lanes, size, move = word(job, j.LANES), word(job, j.STATE_BYTES), word(job, j.MEMMOVE)
    block, held = word(job, j.BLOCK), word(job, j.STAGING)
    cursors, lists = stack(lanes), stack(lanes)
    live, waiting, state = 0, 0, held
    while True:
        # Brings each lane to a taken row, and gives one whose stream has ended to the next stream.
        lane = 0
        while lane < lanes and (lane < live or waiting < word(job, j.CURSOR_COUNT)):
            is_new = lane == live
            if is_new:
                set_word(cursors, lane, word(job, j.CURSORS) + 8 * j.CURSOR_WORDS * waiting)
                live, waiting = live + 1, waiting + 1
            cursor = word(cursors, lane)
            own = block + word(cursor, j.STREAM) * size
            state = held + lane * size if lanes > 1 else own
            if is_new and lanes > 1:
                call_with(move, state, own, size)
            skip(job, cursor, state)
            if word(cursor, j.LEFT):
                lane += 1
                continue
            live -= 1
            set_word(cursors, lane, word(cursors, live))
            if lanes > 1:
                call_with(move, own, state, size)
                call_with(move, state, held + live * size, size if lane < live else 0)
        if live < word(job, j.FEWEST) or word(job, j.BUDGET) <= 0:
            break
        take_round(job, cursors, lists, live, held if lanes > 1 else state)
    for lane in range(live if lanes > 1 else 0):
        own = block + word(word(cursors, lane), j.STREAM) * size
        call_with(move, own, held + lane * size, size)
