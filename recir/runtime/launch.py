"""Makes Python callables out of kernels; see `launcher` for what they do."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recir.errors import UsageError
from recir.runtime import abi, jit
from recir.runtime.target import host

Launch = Callable[[Any, Any], bool]

_FASTCALL = 0x80
# The control bits of MXCSR or FPCR, their IEEE setting, and the bits that flush subnormals.
_X86_MODES = (0xFFC0, 0x1F80, 0x8040)
_ARM_MODES = (-1, 0, 1 << 24)


class Slot(NamedTuple):
    kind: int
    value: int = 0
    item: int = 0
    stride: int = 0
    size: int = 0
    written: bool = False
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None  # None takes any of that size


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _Table(np.ndarray):
    """The launcher's table, which keeps alive the arrays that it points to."""

    owners: object


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_methods: dict[int, _MethodDef] = {}  # builtins point into these for good


def make_launch(
    kernel: int,
    slots: Sequence[Slot],
    items: int,
    *,
    group: int,
    release_gil: bool,
    flush_subnormals: bool,
    use_disk: bool,
    owners: object,
) -> Launch:
    """A builtin that takes a tuple of `items` items, and one more item."""
    mask, ieee, flush = _float_modes()
    words = [kernel, len(slots), items, group, ieee | flush * flush_subnormals, mask, release_gil]
    words += _process_words()
    shapes: list[int] = []
    for slot in slots:
        words += [*slot[:-1], len(slots) * abi.SLOT_WORDS + len(shapes)]
        shapes += [-1] if slot.shapes is None else [n for s in slot.shapes for n in (len(s), *s)]
    table = np.array(words + shapes, np.int64).view(_Table)
    table.owners = owners
    return _new_builtin(ctypes.addressof(_method(use_disk)), table, None)


@cache
def _method(use_disk: bool) -> _MethodDef:
    source = Path(__file__).with_name("launcher.py").read_text(encoding="utf-8")
    address = jit.address_of(source, "launch", use_disk, framed=False)
    return _methods.setdefault(address, _MethodDef(b"launch", address, _FASTCALL, None))


def _float_modes() -> tuple[int, int, int]:
    if host().is_x86:
        return _X86_MODES
    if host().triple.startswith(("aarch64", "arm64")):
        return _ARM_MODES
    raise UsageError(
        f'recir compiles for x86-64 and ARM64; on {host().triple} use backend="reference"'
    )


@cache
def _process_words() -> list[int]:
    functions = (
        "PyBool_FromLong",
        "PyLong_AsLongLong",
        "PyEval_SaveThread",
        "PyEval_RestoreThread",
    )
    return [
        id(np.ndarray),
        id(np.dtype(np.float32)),
        id(tuple),
        tuple.__basicsize__,
        *(ctypes.cast(getattr(ctypes.pythonapi, f), ctypes.c_void_p).value or 0 for f in functions),
    ]
