"""The int64 words through which the threads of a pool share the trips of a loop; see `sharing`."""

MOST_THREADS = 256
LINE = 16  # words; processors fetch cache lines in pairs

# The queue's header. SHARE is the function that a kernel calls, and the next two are Python's own.
SHARE, ACQUIRE_LOCK, RELEASE_LOCK, THREADS, PRIVATE, PRIVATE_BYTES = range(6)
DONE = LINE  # the trips that are finished
WORKERS = 2 * LINE

# Each worker's words. Its queue is the trips that are left, times TRIP, plus the threads that may
# take them. What is written for every loop has a line to itself.
QUEUE, REQUEST, LEAST_TRIPS = range(3)
PARKED, LOCK = range(LINE, LINE + 2)
TAKEN = 2 * LINE  # the trips that it has done, ever
WORKER_WORDS = 3 * LINE
TRIP = 2 * MOST_THREADS

WORDS = WORKERS + WORKER_WORDS * MOST_THREADS

# A kernel's request, on its stack. It starts with the operands of the kernel IR's `Shared`, and
# FUNCTION takes the request, the first trip, the end of the trips and the thread's private memory.
POOL, TRIPS, PARTS, BACKWARDS, UNBROKEN, FUNCTION, FLOAT_MODE, ARGUMENTS = range(8)
