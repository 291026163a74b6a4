"""Makes Python callables out of kernels; see `launcher` for what they do."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from recir.codegen.numba.target import Target
from recir.errors import RecirError, UsageError, reference_option
from recir.runtime import jit
from recir.runtime.native import abi

Launch = Callable[[tuple[Any, ...], Any], bool]

_FASTCALL = 0x80
_X86_MODES = (0xFFC0, 0x1F80, 0x8040)  # of MXCSR
_ARM_MODES = (-1, 0, 1 << 24)  # of FPCR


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
    launcher: int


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
        mask, ieee, flush = float_modes(target)
        slots, mode = [*counts, *arguments], ieee | flush * flush_subnormals
        is_one_call = counts[0].kind == abi.CONSTANT and counts[0].value <= group
        live = {
            place: slot
            for place, slot in enumerate(slots)
            if slot.kind not in (abi.CONSTANT, abi.BASED) or (slot.stride and not is_one_call)
        }
        words = [kernel, len(slots), len(live), len(counts), items, group, mode, mask]
        words += [tokens_without_gil, 0, 0, *_process_words(), *(slot.value for slot in slots)]
        shapes: list[int] = []
        for place, slot in live.items():
            words += [slot.kind, place, slot.item, slot.stride, slot.size]
            words += [slot.written, len(live) * abi.SLOT_WORDS + len(shapes)]
            allowed = slot.shapes
            shapes += [n for s in allowed for n in (len(s), *s)] if allowed else [abi.ANY]
        self._words = np.array(words + shapes, np.int64).view(_Words)
        self._based = [(p, slot.item) for p, slot in enumerate(slots) if slot.kind == abi.BASED]
        self._checked = {s.item: n for n, s in enumerate(live.values()) if s.kind == abi.CHECKED}
        self._method, self._owners = _method(target, use_disk), owners

    def launch(
        self,
        *bases: np.ndarray,
        lock: np.ndarray | None = None,
        ranges: Sequence[tuple[Any, ...]] = (),
    ) -> Launch:
        """The builtin, with the arrays that BASED slots refer to.

        `lock` is the counts of the state's lock. Each of `ranges` starts with a checked item's
        number, and the least and the most that its elements may be.
        """
        words, addresses = self._words.copy(), [array.ctypes.data for array in bases]
        pairs = None
        if ranges:
            rows = [(self._checked[r[0]], *np.array(r[1:3], "f4").view(np.int64)) for r in ranges]
            pairs = np.append(np.int64(len(rows)), np.array(rows, np.int64))
            words[abi.RANGES] = pairs.ctypes.data
        if lock is not None:
            words[abi.LOCK] = lock.ctypes.data
        words.owners, words.launcher = (self._owners, bases, lock, pairs), self._method.function
        for place, base in self._based:
            words[abi.HEADER_WORDS + place] += addresses[base]
        return _new_builtin(ctypes.addressof(self._method), words, None)


def without_python(launch: object) -> tuple[int, np.ndarray] | None:
    """The launcher's address and a table, for a caller that may not hold the GIL.

    With this table, integers are plain, and an array's type and float32 are 0. None if `launch`
    is a Python function.
    """
    table = getattr(launch, "__self__", None)
    if not isinstance(table, _Words):
        return None
    words = table.copy()
    words.owners = table.owners
    words[[abi.ARRAY_TYPE, abi.FLOAT32, abi.BOOL_FROM_LONG, abi.LONG_AS_LONG]] = 0
    words[abi.TOKENS_WITHOUT_GIL] = np.iinfo(np.int64).max
    return table.launcher, words


def _check_offsets() -> None:
    """The launcher reads tuples and arrays where `abi` says that their fields lie."""
    array = np.zeros((2, 3), np.float32)
    items, fields = (array, None, None), id(array) + abi.OBJECT_HEAD

    def word(address: int) -> int:
        return ctypes.c_int64.from_address(address).value

    def pair(address: int) -> tuple[int, int]:
        return word(word(address)), word(word(address) + 8)

    # Pointers are followed only once all that is around them has been found right.
    if not (
        word(id(items) + abi.OBJECT_HEAD) == len(items)
        and word(id(items) + abi.TUPLE_HEAD) == id(array)
        and word(fields - 8) == id(np.ndarray)
        and word(fields + abi.DATA) == array.ctypes.data
        and word(fields + abi.DTYPE) == id(array.dtype)
        and ctypes.c_int.from_address(fields + abi.RANK).value == array.ndim
        and ctypes.c_int.from_address(fields + abi.FLAGS).value == array.flags.num
        and pair(fields + abi.DIMENSIONS) == array.shape
        and pair(fields + abi.STRIDES) == array.strides
    ):
        raise RecirError(
            "this build of Python or NumPy lays out its objects in a way that recir's launcher "
            f"does not know; use a standard 64-bit CPython, or {reference_option()}"
        )


@cache
def _method(target: Target, use_disk: bool) -> _MethodDef:
    _check_offsets()
    source = Path(__file__).with_name("launcher.py").read_text(encoding="utf-8")
    address = jit.address_of(source, "launch", target, use_disk, framed=False)
    return _methods.setdefault(address, _MethodDef(b"launch", address, _FASTCALL, None))


def float_modes(target: Target) -> tuple[int, int, int]:
    """The bits that control arithmetic, their IEEE setting, and those that flush subnormals."""
    if target.is_x86:
        return _X86_MODES
    if target.triple.startswith(("aarch64", "arm64")):
        return _ARM_MODES
    raise UsageError(
        f"recir compiles for x86-64 and ARM64; on {target.triple} use {reference_option()}"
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
