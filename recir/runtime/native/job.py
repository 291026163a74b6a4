"""The int64 words that tell the walker what to do. The launcher lays them out as its arguments.

The header is followed by the arrays, the state tensors and the kernel's own arguments. A name that
ends in _AT is the number of a word.
"""

(
    KERNEL,
    ARGUMENTS_AT,
    TOKENS_AT,  # the kernel's argument for the number of tokens
    STREAMS_AT,  # and that for the streams in a group
    LANES,  # the most streams in one call
    LEAST,  # the fewest; with fewer left, the walker returns
    ROOM,  # the tokens that can be staged for a lane
    LONG,  # the tokens from which a stretch runs where it lies; only for one lane
    BUDGET,  # the tokens after which the walker returns; a later walk goes on from there
    STEP,  # from a token's row to the next one's, 1 or -1
    MASK,  # a byte for each row, or 0
    RESET,
    INITIAL,  # the state to restart from, or 0 for zeros
    BLOCK,  # a state for each stream
    HELD,  # a state for each lane, if there are several
    STATE_BYTES,
    CURSORS,
    CURSOR_COUNT,
    PICKED,  # ROOM row numbers for each lane
    PICKS,  # whether the kernel reads those, so that nothing is staged; only for one lane
    INPUT_COUNT,
    ARRAY_COUNT,  # the inputs, then the outputs
    STATE_COUNT,
    MEMMOVE,
    MEMSET,
    FOUND,  # where a helper leaves its answer
    WORDS,
) = range(27)

# A cursor: where a stream is, and how many rows it has left.
STREAM, ROW, LEFT, CURSOR_WORDS = range(4)
# An array of rows, its staging area, and the argument that takes one or the other.
ROWS, ROW_BYTES, STAGED, ROWS_AT, ARRAY_WORDS = range(5)
# A state tensor: its bytes from the start of a state, and its argument.
OFFSET, STATE_AT, STATE_WORDS = range(3)
