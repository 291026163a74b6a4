"""Makes Python callables out of kernels; see `launcher` for what they do."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recir.backends.numba import abi, jit
from recir.backends.numba.target import Target
from recir.errors import UsageError

Launch = Callable[[tuple[Any, ...], Any], bool]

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


class _Words(np.ndarray):
    """The launcher's table, which keeps alive the arrays that it points to."""

    owners: object


_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
_methods: dict[int, _MethodDef] = {}  # builtins point into these for good


class LaunchTable:
    """How to call a kernel with a tuple of `items` items, and one more item.

    `counts` are the slots for the streams and, if the checks need it, for the tokens. `owners` are
    the arrays whose addresses the slots hold.
    """

    def __init__(
        self,
        kernel: int,
        counts: Sequence[Slot],
        arguments: Sequence[Slot],
        items: int,
        *,
        target: Target,
        group: int,
        tokens_without_gil: int,
        flush_subnormals: bool,
        use_disk: bool,
        owners: object,
    ) -> None:
        mask, ieee, flush = _float_modes(target)
        slots, mode = [*counts, *arguments], ieee | flush * flush_subnormals
        words = [*[0] * abi.KERNEL, kernel, len(slots), len(counts), items, group, mode, mask]
        words += [tokens_without_gil, *_process_words()]
        shapes: list[int] = []
        for slot in slots:
            words += [slot.kind, slot.value, slot.item, slot.stride, slot.size, slot.written]
            words.append(len(slots) * abi.SLOT_WORDS + len(shapes))
            allowed = slot.shapes
            shapes += [n for s in allowed for n in (len(s), *s)] if allowed else [abi.ANY]
        self._words = np.array(words + shapes, np.int64).view(_Words)
        self._method, self._owners = ctypes.addressof(_method(target, use_disk)), owners

    def launch(self, *bases: np.ndarray) -> Launch:
        """The builtin, with the arrays that BASED slots refer to."""
        words = self._words.copy()
        words.owners = (self._owners, bases)
        for number, array in enumerate(bases):
            words[abi.BASES + number] = array.ctypes.data
        return _new_builtin(self._method, words, None)


@cache
def _method(target: Target, use_disk: bool) -> _MethodDef:
    source = Path(__file__).with_name("launcher.py").read_text(encoding="utf-8")
    address = jit.address_of(source, "launch", target, use_disk, framed=False)
    return _methods.setdefault(address, _MethodDef(b"launch", address, _FASTCALL, None))


def _float_modes(target: Target) -> tuple[int, int, int]:
    if target.is_x86:
        return _X86_MODES
    if target.triple.startswith(("aarch64", "arm64")):
        return _ARM_MODES
    raise UsageError(
        f'recir compiles for x86-64 and ARM64; on {target.triple} use backend="reference"'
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
        *(ctypes.cast(getattr(ctypes.pythonapi, f), ctypes.c_void_p).value or 0 for f in functions),
    ]
