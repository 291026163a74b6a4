"""Shares the trips of a loop among a pool of threads. It is compiled like a kernel, never imported.

Each thread has a queue with the same part of every loop, so that its data stays in its cache. When
that is empty it takes from the others. The kernel's own thread waits only for trips that have been
taken, so a helper that is asleep, late or missing costs nothing. A helper reads a request only
while it holds trips of it, and until those are done the request cannot change.
"""

# mypy: disable-error-code="no-untyped-def"

from recir.codegen.numba import work_queue as q
from recir.codegen.numba.primitives import greatest, kernel, part_of_kernel, ticks  # type: ignore[attr-defined]
from recir.runtime.native.raw import (
    atomic_add,
    atomic_load,
    atomic_store,
    call_with,
    pause,
    replace_if,
    yield_core,
)
from recir.runtime.native.system import call, float_mode, least, set_float_mode, set_word, word

SPINS = 1000  # some tens of microseconds, which cover what a kernel does between two loops
YIELDS = 2000  # about a millisecond on an idle core, which covers what Python does between calls


@part_of_kernel
def take_trips(pool: int, thread: int):
    """Runs trips from the thread's own queue and then from the others, until all are empty."""
    owner, visited, done = thread, 0, 0
    while True:
        worker = pool + 8 * (q.WORKERS + q.WORKER_WORDS * owner)
        queue = atomic_load(worker, q.QUEUE)
        left, threads = queue // q.TRIP, queue % q.TRIP
        if (thread >= threads) | (visited >= threads):
            break
        taken = least(left, greatest(left // 2, atomic_load(worker, q.LEAST_TRIPS)))
        if not left:
            owner, visited = (owner + 1) % threads, visited + 1
        elif replace_if(worker, q.QUEUE, queue, queue - taken * q.TRIP):
            request = word(worker, q.REQUEST)
            trips = word(request, q.TRIPS)
            first = trips * (owner + 1) // threads - left
            if word(request, q.BACKWARDS):
                first = trips * owner // threads + left - taken
            if thread and not done:
                set_float_mode(word(request, q.FLOAT_MODE))
            private = word(pool, q.PRIVATE) + thread * word(pool, q.PRIVATE_BYTES)
            call_with(word(request, q.FUNCTION), request, first, first + taken, private)
            done += taken
    if done:
        own = pool + 8 * (q.WORKERS + q.WORKER_WORDS * thread)
        set_word(own, q.TAKEN, word(own, q.TAKEN) + done)
        atomic_add(pool, q.DONE, done)


@part_of_kernel
def publish(pool: int, request: int, threads: int):
    trips = word(request, q.TRIPS)
    fewest = trips if word(request, q.UNBROKEN) else greatest(1, trips // word(request, q.PARTS))
    set_word(request, q.FLOAT_MODE, float_mode())
    set_word(pool, q.DONE, 0)
    for turn in range(threads):
        thread = threads - 1 - turn
        worker = pool + 8 * (q.WORKERS + q.WORKER_WORDS * thread)
        set_word(worker, q.REQUEST, request)
        atomic_store(worker, q.LEAST_TRIPS, fewest)
        own = trips * (thread + 1) // threads - trips * thread // threads
        atomic_store(worker, q.QUEUE, own * q.TRIP + threads)
        if atomic_load(worker, q.PARKED):
            atomic_store(worker, q.PARKED, 0)
            call(word(pool, q.RELEASE_LOCK), word(worker, q.LOCK))


@part_of_kernel
def share(request: int):
    pool, trips = word(request, q.POOL), word(request, q.TRIPS)
    threads = least(word(pool, q.THREADS), least(trips, word(request, q.PARTS)))
    if threads < 2:
        call_with(word(request, q.FUNCTION), request, 0, trips, word(pool, q.PRIVATE))
        return
    start = ticks()
    publish(pool, request, threads)
    take_trips(pool, 0)
    # On a busy core a yield costs a whole time slice, so it is kept for a helper that has lost its
    # own core: one that is still at work after twice the time of this thread's share.
    patience, spins = 2 * (ticks() - start), 0
    while atomic_load(pool, q.DONE) != trips:
        spins += 1
        if spins > SPINS and ticks() - start >= patience:
            yield_core()
        else:
            pause()


@part_of_kernel
def serve(pool: int, thread: int):
    worker, idle = pool + 8 * (q.WORKERS + q.WORKER_WORDS * thread), 0
    while thread:  # for good
        idle += 1
        if atomic_load(worker, q.QUEUE) >= q.TRIP:
            take_trips(pool, thread)
            idle = 0
        elif idle < SPINS:
            pause()
        elif idle < SPINS + YIELDS:
            yield_core()
        else:
            atomic_store(worker, q.PARKED, 1)
            call_with(word(pool, q.ACQUIRE_LOCK), word(worker, q.LOCK), 1)
            idle = 0


@kernel
def work(address: int, thread: int):
    """The kernel's own thread is 0, and gives its request. A helper gives the pool."""
    if thread:
        serve(address, thread)
    else:
        share(address)
