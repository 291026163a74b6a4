"""Threads that help one stream's kernel. They live in machine code, and never take the GIL."""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from recir.codegen.numba import work_queue
from recir.formats.arrays import aligned_zeros
from recir.runtime import jit, native
from recir.runtime.kernels import Kernel
from recir.runtime.native.launch import Launch
from recir.runtime.system_threads import start_thread

_BYTES = 4
_Work = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)

_idle: list[_Pool] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # a child has none of the threads


def with_pool(launch: Launch, kernel: Kernel, threads: int) -> Launch:
    """Wraps `launch` so that each call borrows a pool, and passes its address as the last item."""
    needs = min(threads, kernel.interface.parts), kernel.signature.private_size
    work = prepare_pool(kernel)

    def launched(items: tuple[object, ...], last: object) -> bool:
        try:
            pool = _idle.pop()
        except IndexError:
            pool = _Pool(work)
        try:
            if pool.ready_for != needs:
                pool.prepare(*needs)
            return launch((*items, pool.address), last)
        finally:
            _idle.append(pool)

    return launched


def prepare_pool(kernel: Kernel) -> int:
    """Compiles the function that helpers run, and returns its address."""
    return _work_address(kernel.owner.target, kernel.owner.use_disk)


class _Pool:
    """Helper threads for one call at a time. It grows to the most that a call has asked for."""

    def __init__(self, work: int) -> None:
        self.ready_for: tuple[int, int] | None = None
        self._words = aligned_zeros(work_queue.WORDS, np.dtype(np.int64))
        self._private, self._threads = aligned_zeros(0), 1
        self.address = self._words.ctypes.data
        self._words[work_queue.SHARE] = work
        self._words[work_queue.ACQUIRE_LOCK] = _address("PyThread_acquire_lock")
        self._words[work_queue.RELEASE_LOCK] = _address("PyThread_release_lock")

    def prepare(self, threads: int, private_size: int) -> None:
        self.ready_for = None
        with suppress(RuntimeError):  # the system starts no more threads
            while self._threads < threads:
                self._add_helper()
        count = min(threads, self._threads)
        if self._private.size < count * private_size:
            self._private = aligned_zeros(count * private_size)
        self._words[work_queue.THREADS] = count
        self._words[work_queue.PRIVATE] = self._private.ctypes.data
        self._words[work_queue.PRIVATE_BYTES] = private_size * _BYTES
        self.ready_for = threads, private_size

    def _add_helper(self) -> None:
        lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(_address("PyThread_allocate_lock"))()
        if not lock:
            raise MemoryError
        acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
        acquire(_address("PyThread_acquire_lock"))(lock, 0)
        number = self._threads
        self._words[work_queue.WORKERS + work_queue.WORKER_WORDS * number + work_queue.LOCK] = lock
        # Counted first: a number may stay unused, but two threads must never have one.
        self._threads += 1
        start_thread(partial(self._serve, number))

    def _serve(self, number: int) -> None:
        """Runs a helper for good. Its reference to the pool keeps the queue alive."""
        _Work(int(self._words[work_queue.SHARE]))(self.address, number)


def _address(function: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, function), ctypes.c_void_p).value or 0


@cache
def _work_address(target: jit.Target, use_disk: bool) -> int:
    source = Path(native.__file__).with_name("sharing.py").read_text(encoding="utf-8")
    return jit.address_of(source, "work", target, use_disk, framed=False)
