"""Arrays that touch an unreadable page at one end, and marked bytes at the other."""

import ctypes
import mmap
import os

import numpy as np

PROTECTS = os.name == "posix"
_PAGE = mmap.PAGESIZE
_MARK = 0xFE
_CACHE_LINE = 64


class Guards:
    def __init__(self, rng):
        self._rng = rng
        self._edges = []

    def __call__(self, array):
        """A copy of `array`."""
        return self._placed(np.asarray(array), at_end=self._rng.random() < 2 / 3)

    def on_cache_line(self, raw, size):
        """Stands in for the allocator of recir's own states, weights and scratch."""
        line = _CACHE_LINE // raw.itemsize
        return self._placed(np.resize(raw, -(-size // line) * line), at_end=True)[:size]

    def check(self):
        assert all((edge == _MARK).all() for edge in self._edges), "guards: bytes were overwritten"

    def _placed(self, array, at_end):
        room = (array.nbytes // _PAGE + 1) * _PAGE
        whole = np.frombuffer(mmap.mmap(-1, room + 2 * _PAGE), np.uint8)
        if PROTECTS:
            for page in whole.ctypes.data, whole.ctypes.data + _PAGE + room:
                refused = ctypes.CDLL(None).mprotect(
                    ctypes.c_void_p(page), ctypes.c_size_t(_PAGE), 0
                )
                assert not refused
        inner, start = whole[_PAGE:-_PAGE], room - array.nbytes if at_end else 0
        inner[:] = _MARK
        copy = inner[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        copy[...] = array
        self._edges += [inner[:start], inner[start + array.nbytes :]]
        return copy
