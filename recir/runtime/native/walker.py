"""Takes streams through their masks and resets, in either direction, by calls of a plain kernel.

It is compiled like a kernel and never imported; `job` describes its argument. A long stretch of one
stream runs where it lies, and so do all tokens if the kernel takes a list of rows. Other tokens are
copied, a cache's worth at a time, to where they follow one another, and their rows are copied back.
"""

# mypy: disable-error-code="no-untyped-def"

from recir.codegen.numba.primitives import kernel, part_of_kernel
from recir.runtime.native import job as j
from recir.runtime.native.raw import call_with, equal_bytes, is_set, move_float, move_reversed
from recir.runtime.native.system import call, least, set_word, stack, word

EIGHT_SET = 0x0101010101010101
NARROW = 64  # bytes in a row that is quicker to clear with its neighbours than to pick


@part_of_kernel
def count_alike(job: int, flags: int, row: int, most: int, value: int):
    """Finds how many of up to `most` flags from `row` on are `value`. No flags are all alike."""
    step, count = word(job, j.STEP), 0 if flags else most
    lowest = flags + row + least(0, 7 * step)
    while count + 8 <= most:
        alike = equal_bytes(lowest + count * step, value * EIGHT_SET, step)
        if alike < 8:
            count += alike
            break
        count += 8
    while count < most and is_set(flags, row + count * step) == value:
        count += 1
    set_word(job, j.FOUND, count)


@part_of_kernel
def clear(job: int, row: int, count: int):
    """Zeroes `count` output rows from `row` on."""
    lowest = least(row, row + (count - 1) * word(job, j.STEP))
    for number in range(word(job, j.INPUT_COUNT), word(job, j.ARRAY_COUNT)):
        array = job + 8 * (j.WORDS + j.ARRAY_WORDS * number)
        size = word(array, j.ROW_BYTES)
        call_with(word(job, j.MEMSET), word(array, j.ROWS) + lowest * size, 0, count * size)


@part_of_kernel
def settle(job: int, cursor: int, state: int):
    """Moves on to the next token that counts, and restarts the state if a reset is on the way."""
    row, left, skipped = word(cursor, j.ROW), word(cursor, j.LEFT), 0
    mask, reset = word(job, j.MASK), word(job, j.RESET)
    if mask and left and not is_set(mask, row):
        count_alike(job, mask, row, left, 0)
        skipped = word(job, j.FOUND)
        clear(job, row, skipped)
        set_word(cursor, j.ROW, row + skipped * word(job, j.STEP))
        set_word(cursor, j.LEFT, left - skipped)
    if reset:
        passed = least(skipped + 1, left)
        count_alike(job, reset, row, passed, 0)
        if word(job, j.FOUND) < passed:
            initial = word(job, j.INITIAL)
            writer = word(job, j.MEMMOVE if initial else j.MEMSET)
            call_with(writer, state, initial, word(job, j.STATE_BYTES))


@part_of_kernel
def measure(job: int, row: int, most: int):
    """Finds the length of the stretch from a settled `row` with no gap and no further reset."""
    step, count = word(job, j.STEP), 1
    # In growing bites, so that neither search runs far past what the other finds.
    while count < most:
        bite = least(most - count, 64 + count)
        count_alike(job, word(job, j.MASK), row + count * step, bite, 1)
        count_alike(job, word(job, j.RESET), row + count * step, word(job, j.FOUND), 0)
        count += word(job, j.FOUND)
        most = most if word(job, j.FOUND) == bite else count
    set_word(job, j.FOUND, count)


@part_of_kernel
def pick(job: int, cursor: int, picked: int, most: int):
    """Lists up to `most` rows that count, before the next reset, and finds how many there are."""
    row, left, step = word(cursor, j.ROW), word(cursor, j.LEFT), word(job, j.STEP)
    mask, reset, count = word(job, j.MASK), word(job, j.RESET), 1
    set_word(picked, 0, row)
    end = row + left * step
    row += step
    while (row != end) & (count < most):
        if reset and is_set(reset, row):
            break
        set_word(picked, count, row)
        count += is_set(mask, row) if mask else 1
        row += step
    set_word(job, j.FOUND, count)


@part_of_kernel
def transfer(job: int, number: int, lane: int, row: int, picked: int, count: int):
    """Stages an input's rows, or brings an output's back: those `picked`, or those from `row`."""
    array = job + 8 * (j.WORDS + j.ARRAY_WORDS * number)
    rows, size, step = word(array, j.ROWS), word(array, j.ROW_BYTES), word(job, j.STEP)
    staged = word(array, j.STAGED) + lane * word(job, j.ROOM) * size
    inwards, move = number < word(job, j.INPUT_COUNT), word(job, j.MEMMOVE)
    if not picked and step > 0:
        count, size, rows, row = 1, count * size, rows + row * size, 0
    if size == 4 and not picked:
        lowest = rows + 4 * (row + 1 - count) if step < 0 else rows
        target, source = (staged, lowest) if inwards else (lowest, staged)
        for eight in range(count // 8):
            move_reversed(target + 32 * eight, source + 4 * (count - 8) - 32 * eight)
        for token in range(count - count % 8, count):
            move_float(target + 4 * token, source + 4 * (count - 1 - token))
    elif size == 4 and inwards:
        for token in range(count):
            move_float(staged + 4 * token, rows + 4 * word(picked, token))
    elif size == 4:
        for token in range(count):
            move_float(rows + 4 * word(picked, token), staged + 4 * token)
    else:
        for turn in range(count):
            token = turn if step > 0 else count - 1 - turn  # the prefetcher likes rising addresses
            theirs = rows + size * (word(picked, token) if picked else row - token)
            ours = staged + size * token
            call_with(move, ours if inwards else theirs, theirs if inwards else ours, size)


@part_of_kernel
def clear_between(job: int, picked: int, count: int):
    step, first = word(job, j.STEP), word(picked, 0)
    last = job + 8 * (j.WORDS + j.ARRAY_WORDS * (word(job, j.ARRAY_COUNT) - 1))
    if word(job, j.ARRAY_COUNT) > word(job, j.INPUT_COUNT) and word(last, j.ROW_BYTES) <= NARROW:
        clear(job, first, (word(picked, count - 1) - first) * step + 1)
        return
    for token in range(1, count):
        after = word(picked, token - 1) + step
        if word(picked, token) != after:
            clear(job, after, (word(picked, token) - after) * step)


@part_of_kernel
def launch(job: int, state: int, row: int, streams: int, count: int):
    """On the rows from `row`, or if that is negative on the staged ones."""
    for number in range(word(job, j.ARRAY_COUNT)):
        array = job + 8 * (j.WORDS + j.ARRAY_WORDS * number)
        in_place = word(array, j.ROWS) + row * word(array, j.ROW_BYTES)
        set_word(job, word(array, j.ROWS_AT), word(array, j.STAGED) if row < 0 else in_place)
    states = job + 8 * (j.WORDS + j.ARRAY_WORDS * word(job, j.ARRAY_COUNT))
    for number in range(word(job, j.STATE_COUNT)):
        tensor = states + 8 * j.STATE_WORDS * number
        set_word(job, word(tensor, j.STATE_AT), state + word(tensor, j.OFFSET))
    set_word(job, word(job, j.TOKENS_AT), count)
    set_word(job, word(job, j.STREAMS_AT), streams)
    call(word(job, j.KERNEL), job + 8 * word(job, j.ARGUMENTS_AT))


@part_of_kernel
def run_in_place(job: int, cursor: int, state: int):
    """If the stretch is long, or no later one could join it. Finds how many tokens it ran."""
    row, left, step = word(cursor, j.ROW), word(cursor, j.LEFT), word(job, j.STEP)
    most = least(left, word(job, j.BUDGET))
    measure(job, row, most if step > 0 else 1)
    count, reset = word(job, j.FOUND), word(job, j.RESET)
    if (
        count >= word(job, j.LONG)
        or count == most
        or (step > 0 and reset and is_set(reset, row + count))
    ):
        launch(job, state, row, 1, count)
        set_word(cursor, j.ROW, row + count * step)
        set_word(cursor, j.LEFT, left - count)
    else:
        set_word(job, j.FOUND, 0)


@part_of_kernel
def run_picked(job: int, cursor: int, state: int):
    """As many tokens as the list holds, before the next reset. Finds how many that is."""
    row, left, step = word(cursor, j.ROW), word(cursor, j.LEFT), word(job, j.STEP)
    picked = word(job, j.PICKED)
    pick(job, cursor, picked, word(job, j.ROOM))
    count = word(job, j.FOUND)
    passed = (word(picked, count - 1) - row) * step + 1
    set_word(picked, count, row)  # the last token asks for the next one's row too
    if passed > count:
        clear_between(job, picked, count)
    launch(job, state, 0, 1, count)
    set_word(cursor, j.ROW, row + passed * step)
    set_word(cursor, j.LEFT, left - passed)


@part_of_kernel
def run_staged(job: int, cursors: int, live: int, state: int, lists: int):
    """As many tokens as every lane has before its next reset. Finds how many that is."""
    room, step = word(job, j.ROOM), word(job, j.STEP)
    count = room
    for lane in range(live):
        cursor, picked = word(cursors, lane), 0
        count = least(count, word(cursor, j.LEFT))
        measure(job, word(cursor, j.ROW), count)
        if word(job, j.FOUND) < count and word(job, j.MASK):
            picked = word(job, j.PICKED) + 8 * room * lane
            pick(job, cursor, picked, count)
        count = word(job, j.FOUND)
        set_word(lists, lane, picked)
    for lane in range(live):
        for number in range(word(job, j.INPUT_COUNT)):
            transfer(job, number, lane, word(word(cursors, lane), j.ROW), word(lists, lane), count)
    launch(job, state, -1, live, count)
    for lane in range(live):
        cursor, picked = word(cursors, lane), word(lists, lane)
        row, passed = word(cursor, j.ROW), count
        if picked:
            clear_between(job, picked, count)
            passed = (word(picked, count - 1) - row) * step + 1
        for number in range(word(job, j.INPUT_COUNT), word(job, j.ARRAY_COUNT)):
            transfer(job, number, lane, row, picked, count)
        set_word(cursor, j.ROW, row + passed * step)
        set_word(cursor, j.LEFT, word(cursor, j.LEFT) - passed)
    set_word(job, j.FOUND, count)


@kernel
def walk(job: int):
    lanes, size, move = word(job, j.LANES), word(job, j.STATE_BYTES), word(job, j.MEMMOVE)
    block, held = word(job, j.BLOCK), word(job, j.HELD)
    cursors, lists = stack(lanes), stack(lanes)
    live, waiting, state = 0, 0, held
    while True:
        # Settles each lane, and gives one whose stream has ended to the next stream.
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
            settle(job, cursor, state)
            if word(cursor, j.LEFT):
                lane += 1
                continue
            live -= 1
            set_word(cursors, lane, word(cursors, live))
            if lanes > 1:
                call_with(move, own, state, size)
                call_with(move, state, held + live * size, size if lane < live else 0)
        if live < word(job, j.LEAST) or word(job, j.BUDGET) <= 0:
            break
        set_word(job, j.FOUND, 0)
        if word(job, j.PICKS):
            run_picked(job, word(cursors, 0), state)
        elif lanes == 1:
            run_in_place(job, word(cursors, 0), state)
        if not word(job, j.FOUND):
            run_staged(job, cursors, live, held if lanes > 1 else state, lists)
        set_word(job, j.BUDGET, word(job, j.BUDGET) - word(job, j.FOUND) * live)
    for lane in range(live if lanes > 1 else 0):
        own = block + word(word(cursors, lane), j.STREAM) * size
        call_with(move, own, held + lane * size, size)
