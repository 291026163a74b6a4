"""The worker threads. Kernels release the GIL, so plain threads run them side by side."""

from __future__ import annotations

import os
from _queue import SimpleQueue  # gevent replaces that of `queue` by one for greenlets
from collections.abc import Callable
from contextlib import suppress

from recir.runtime.system_threads import start_thread

_idle: list[_Worker] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # a child has none of the threads


class _Worker:
    """Handing it a job costs a third of an executor's future, which a step would notice."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[tuple[Callable[[int], None], int]] = SimpleQueue()
        self.results: SimpleQueue[BaseException | None] = SimpleQueue()
        self.is_busy = False
        start_thread(self._serve)

    def _serve(self) -> None:
        while True:
            error = _attempt(*self.jobs.get())
            self.is_busy = False
            self.results.put(error)


def _attempt(job: Callable[[int], None], number: int) -> BaseException | None:
    try:
        job(number)
    except BaseException as error:
        return error
    return None


def _workers(count: int) -> list[_Worker]:
    """Fewer than `count` if the system starts no more threads."""
    workers: list[_Worker] = []
    with suppress(RuntimeError):
        while len(workers) < count:
            try:
                workers.append(_idle.pop())
            except IndexError:
                workers.append(_Worker())
    return workers


def in_parallel(job: Callable[[int], None], count: int) -> None:
    """Runs `job(0)` on this thread and the others on workers, and waits for them all.

    This thread also takes the jobs for which there is no worker, so none may wait for another.
    Nor may one compile: under gevent, a suspended greenlet of this thread may hold the JIT's lock.
    """
    if count == 1:
        job(0)
        return
    workers = _workers(count - 1)
    try:
        for number, worker in enumerate(workers, 1):
            worker.is_busy = True
            worker.jobs.put((job, number))
        errors = [_attempt(job, number) for number in (0, *range(len(workers) + 1, count))]
        errors += (worker.results.get() for worker in workers)
    except BaseException:
        # A signal's handler has raised. No job may write to a state once the call has ended.
        for worker in workers:
            if worker.is_busy:
                worker.results.get()
        raise
    _idle.extend(workers)
    for error in errors:
        if error is not None:
            raise error
