"""Runs NumPy code under IEEE rules even when the caller has changed the floating-point mode.

`torch.set_flush_denormal(True)` and libraries built with fast-math leave flush-to-zero on.
"""

from __future__ import annotations

import ctypes
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

_SMALLEST_NORMAL = sys.float_info.min
_ULP = sys.float_info.epsilon
_ALREADY_IEEE = nullcontext()


def is_ieee() -> bool:
    """Whether this thread keeps subnormals and rounds to nearest."""
    keeps_subnormals = _SMALLEST_NORMAL * 0.5 * 2.0 == _SMALLEST_NORMAL
    return keeps_subnormals and 1.0 + 0.25 * _ULP == 1.0 and 1.0 + 0.75 * _ULP > 1.0


def ieee_mode() -> AbstractContextManager[None]:
    """Sets the default mode for a `with` block, and gives the caller's back after it."""
    return _ALREADY_IEEE if is_ieee() else _default_environment()


@contextmanager
def _default_environment() -> Iterator[None]:
    library, default = _c_library()
    saved = (ctypes.c_uint64 * 32)()  # larger than any platform's fenv_t
    library.fegetenv(saved)
    library.fesetenv(default)
    try:
        yield
    finally:
        library.fesetenv(saved)


@cache
def _c_library() -> tuple[ctypes.CDLL, Any]:
    """The C library and its FE_DFL_ENV, which is a macro and so differs by platform."""
    if sys.platform == "win32":
        # The build's platform, not the machine's: Windows for ARM runs x64 programs too.
        control = 0x0000003F if sysconfig.get_platform() == "win-arm64" else 0x3F00003F
        return ctypes.CDLL("ucrtbase"), (ctypes.c_ulong * 2)(control, 0)
    library = ctypes.CDLL(None)
    if sys.platform == "darwin":
        return library, ctypes.byref(ctypes.c_char.in_dll(library, "_FE_DFL_ENV"))
    return library, ctypes.c_void_p(-1)
