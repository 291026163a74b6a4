"""The int64 words that tell the driver what to do. The launcher lays them out as its arguments.

The header is followed by a record for each input, output and state, and then by the kernel's frame
of arguments. A place is the number of a word.
"""

# These come with each call: four arrays, and then integers.
(
    BLOCK,  # a state for each stream
    CURSORS,
    STAGING,  # a state for each lane, if there are several, and then the gathered rows
    LISTS,  # ROOM row numbers for each lane, and one more
    STEP,  # from a token's row to the next one's, 1 or -1
    CURSOR_COUNT,
    MASK,  # the address of a byte for each row, or 0
    RESET,  # the same
    START,  # the address of the state that a reset copies, or 0 for zeros
    GIVEN,
) = range(10)

(
    KERNEL,
    FRAME,  # the place of the kernel's first argument
    TOKENS_PLACE,
    STREAMS_PLACE,
    LANES,  # the most streams in one call
    FEWEST,  # with fewer streams left, the driver returns
    ROOM,  # the rows in a lane's list
    LONG,  # consecutive rows that are worth a call of their own
    INDEXED,  # whether the kernel reads the list, so that nothing is gathered
    BUDGET,  # the tokens after which the driver returns; a later call goes on from there
    STATE_BYTES,
    FAULT,  # the offset in bytes of the state `fault`, or -1 for a node without guards
    INPUTS,  # how many records are inputs
    ARRAYS,  # inputs or outputs
    RECORDS,  # inputs, outputs or states
    MEMMOVE,
    MEMSET,
    FOUND,  # where a helper leaves its answer
    WORDS,
) = range(GIVEN, GIVEN + 19)

# A cursor: a stream's number, its next row, and how many rows it has left.
STREAM, ROW, LEFT, CURSOR_WORDS = range(4)
# A record: the place of its argument, and where its rows are and are gathered. A state has only a
# PLACE, and as its ADDRESS its offset in a stream's state.
PLACE, ADDRESS, ROW_BYTES, GATHERED, RECORD_WORDS = range(5)
