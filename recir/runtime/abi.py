"""The table of int64 words that tells the launcher how to call a kernel: a header, then slots."""

# The header. It ends with things of this process, which compiled code cannot know.
(
    KERNEL,
    SLOTS,
    ITEMS,
    GROUP,
    MODE,
    MODE_MASK,
    RELEASES_GIL,
    ARRAY_TYPE,
    FLOAT32,
    TUPLE_TYPE,
    TUPLE_HEAD,
    BOOL_FROM_LONG,
    LONG_AS_LONG,
    SAVE_THREAD,
    RESTORE_THREAD,
    HEADER_WORDS,
) = range(16)

# A slot. The first gives the number of streams, and the others the kernel's arguments.
KIND, VALUE, ITEM, STRIDE, SIZE, WRITTEN, SHAPES, SLOT_WORDS = range(8)

# Kinds of slot.
(
    CONSTANT,  # VALUE, plus STRIDE bytes for each stream
    INTEGER,  # an item
    COUNT,  # the streams in this group
    SHARED,  # an item that is an array, the same for all streams
    ROWS,  # an item that is an array with a row for each stream, plus VALUE bytes
    CHECKED,  # an item that may be anything, and has to be a clean array of SIZE elements
) = range(6)

# An object's head ends with its type. The fields of a PyArrayObject follow, at these bytes.
OBJECT_HEAD = object.__basicsize__
DATA, RANK, DIMENSIONS, STRIDES, DTYPE, FLAGS = 0, 8, 16, 24, 40, 48
CONTIGUOUS_AND_ALIGNED, WRITEABLE = 0x101, 0x400
