"""The table of int64 words that tells the launcher how to call a kernel.

A header comes first. The frame has a word for each slot, and the kernel's arguments are its end.
Only the slots whose words can change are described after it.
"""

# The header. It ends with things of this process, which compiled code cannot know.
(
    KERNEL,
    FRAME_WORDS,
    SLOTS,
    FIRST_ARGUMENT,
    ITEMS,
    GROUP,
    MODE,
    MODE_MASK,
    TOKENS_WITHOUT_GIL,
    LOCK,  # the address of the state's two counts, or 0; see `runtime.state_lock`
    RANGES,  # 0, or the address of a count and of pairs: a slot's number and its float32 bounds
    ARRAY_TYPE,
    FLOAT32,
    BOOL_FROM_LONG,  # this and the next are 0 where integers are not Python's
    LONG_AS_LONG,
    SAVE_THREAD,
    RESTORE_THREAD,
    HEADER_WORDS,
) = range(18)

# A slot. The first of the frame gives the number of streams.
KIND, PLACE, ITEM, STRIDE, SIZE, WRITTEN, SHAPES, SLOT_WORDS = range(8)

# Kinds of slot. Each word grows by STRIDE bytes for each stream.
(
    CONSTANT,  # its value
    BASED,  # its value, plus the address of the launch's base number ITEM
    COUNT,  # the streams in this group
    INTEGER,  # an item
    TOKENS,  # an item that multiplies the SIZE and STRIDE of the checked arrays after it
    SHARED,  # an item that is an array, the same for all streams
    ROWS,  # an item that is an array with a row for each stream, plus its value in bytes
    CHECKED,  # an item that may be anything, and has to be a clean array of SIZE bytes
) = range(8)

ANY = -1  # as a rank, any shape; as a size, the number of tokens

# An object's head ends with its type. A tuple's length comes next, or a PyArrayObject's fields.
OBJECT_HEAD, TUPLE_HEAD = object.__basicsize__, tuple.__basicsize__
DATA, RANK, DIMENSIONS, STRIDES, DTYPE, FLAGS = 0, 8, 16, 24, 40, 48
CONTIGUOUS_AND_ALIGNED, WRITEABLE = 0x101, 0x400
