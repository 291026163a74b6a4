"""The thresholds at which the passes take a transformation to pay.

Any values give a correct kernel with the same bits, so the fuzzer varies them. Limits that
correctness needs, and the constants that order a gradient's sums, do not belong here.
"""

from typing import NamedTuple


class Heuristics(NamedTuple):
    # Statements
    inline_size: int = 256  # elements of a let that is better recomputed than stored
    inline_cost: int = 3  # its `Statement.cost` at most: two operations and the store
    pad_reuse: int = 32  # terms of a convolution for each element that is copied
    hoist_size: int = 2**16  # elements that `bind` may compute, if no weight is larger
    # States
    partition_size: int = 64  # elements, for each part of a state
    tiny_states: int = 24  # elements; with quick feedback, that many stay whole
    history_tokens: int = 16  # that a history of wide rows must keep to be worth a ring
    history_row: int = 32  # elements; a ring of such rows always pays
    history_block: int = 256  # tokens in a block, where a token is a few elements
    history_reads: int = 8  # rows; if no access takes more, a ring keeps each row once
    multibuffer_size: int = 128  # elements; a smaller state is quick to copy
    expansion_ratio: int = 4  # of a reader's points to the state's, for it to get a copy
    expansion_cost: int = 40  # the same for a narrow reader, in instructions for each element
    # Blocks of tokens and groups of streams
    block: int = 32
    large_block: int = 96  # each pass over weights that no cache holds has to serve many tokens
    shortest_block: int = 16  # that is better than a loop that waits for its own feedback
    batch_block: int = 16
    backward_block: int = 16
    long_backward_block: int = 64  # where the weights outweigh that many states
    group: int = 64  # streams, where they share weights
    cached_scratch: int = 2**16  # elements that a block may keep, so that they stay in the cache
    # Vectors
    lane_starts: int = 6  # indices from which the search for lanes starts
    sparse_read: int = 64  # a read of less than this part of a weight gets no packing of its own
    widest_transposed_row: int = 2048  # elements, for tokens to fill the lanes
    main_tile: float = 0.75  # of the work, for a tile to choose the width of all vectors
    gain: float = 0.85  # of the time, for narrower vectors or a tile of registers to be taken
    widen_tokens: int = 16  # that must share a panel for it to be widened once
    # Loops
    fusion_window: int = 512  # components that may share loops, which bounds the compile time
    fusion_neighbours: int = 64  # components that one loop tries to take along, likewise
    long_sum: int = 16  # terms, from which a narrow sum takes several tokens at once
    product_work: int = 64  # terms for each token, for a sum to count as a matrix product
    tiled_work: int = 4096  # terms, from which a product with rows of its own gets its own loops
    unroll_length: int = 16  # operations and reads for each trip that the schedule allows
    jam_copies: int = 8
    jam_work: int = 1024  # instructions for each token
    jam_length: int = 640  # operations and reads in all copies
    split_cuts: int = 4
    split_length: int = 1200  # operations and reads in all ranges of a loop
    split_work: float = 32  # times that a loop's work must exceed its code
    split_share: int = 16  # a statement with less than this part of the work keeps its tests
    alternate_trip: int = 2048  # elements that a trip must walk forwards, for the prefetcher
    alternate_caches: int = 2  # times the last cache, beyond which turning round only costs
    # Threads
    thread_work: int = 8000  # the fewest instructions that are worth handing to another thread
    thread_barrier: float = 0.4  # of those, to hand work out and wait for it
    threads: int = 4  # that the choice is made for
    thread_gain: float = 0.8  # of one thread's time, or else the kernel is left alone
    # The kernel IR
    longest_function: int = 1000  # instructions; up to here, one function compiles as fast
    outlined_length: int = 250  # instructions, beside which a call costs little


DEFAULTS = Heuristics()
