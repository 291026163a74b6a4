"""The safetensors format.

The library writes it. It is read here, because the library maps the file into memory, which kills
the process if the file is cut short meanwhile, and does not tell where a tensor lies.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import IO, NamedTuple

import numpy as np

from recir.errors import UsageError
from recir.formats.source import FileSource
from recir.formats.stored import RAW_DTYPES, Shape, StoredTensor

_DTYPES = {
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "F64": "<f8",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
}
_LONGEST_HEADER = 10**8  # the format's own limit
_MOST_DIMENSIONS = 64  # NumPy's limit


class Entry(NamedTuple):
    type: str
    shape: Shape
    start: int  # of its bytes in the file
    stop: int


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]


class DamageError(Exception):
    """A damaged file. The message completes the sentence "The file is ..."."""


class SafetensorsSource(FileSource):
    format = "safetensors"
    metadata: dict[str, str]

    def _read_shapes(self) -> dict[str, Shape]:
        try:
            with self.path.open("rb") as file:
                self._entries, self.metadata = read_header(file)
        except DamageError as damage:
            raise UsageError(f"{self.label} is {damage}") from damage
        return {name: self._entries[name].shape for name in sorted(self._entries)}

    def stored(self, name: str) -> StoredTensor:
        kind, _, offset, _ = self._entries[name]
        if kind not in _DTYPES:
            raise UsageError(
                f"{self._describe(name)} is {kind}; recir reads F32, F16, BF16, F64 and integers"
            )
        dtype = np.dtype(_DTYPES[kind])
        return self._plain(name, offset, dtype, kind if kind in RAW_DTYPES else None)


def read_header(file: IO[bytes]) -> Header:
    """Reads the header, and checks that its tensors fill the rest of the file exactly."""
    size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
    end = 8 + length
    _require_bytes(size, end)
    try:
        if length > _LONGEST_HEADER:
            raise ValueError(f"its header has {length} bytes")
        members = json.loads(file.read(length))
        metadata = members.pop("__metadata__", None) or {}
        if not all(isinstance(value, str) for value in metadata.values()):
            raise ValueError("its metadata holds more than text")
        entries = {name: _entry(name, end, member) for name, member in members.items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamageError(f"corrupted: {error}") from error
    for start, stop in sorted((entry.start, entry.stop) for entry in entries.values()):
        if start != end:
            raise DamageError("corrupted: its tensors overlap or leave a gap")
        end = stop
    _require_bytes(size, end)
    if size > end:
        raise DamageError(f"corrupted: it has {size - end} bytes after its last tensor")
    return Header(entries, metadata)


def read_array(file: IO[bytes], entry: Entry) -> np.ndarray:
    array = np.empty(entry.shape, _DTYPES[entry.type])
    file.seek(entry.start)
    count = file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
    if count != array.nbytes:
        raise DamageError("cut off: it became shorter while it was read")
    return array


def _entry(name: str, origin: int, member: dict) -> Entry:
    kind, shape, (start, stop) = member["dtype"], member["shape"], member["data_offsets"]
    is_valid = isinstance(kind, str) and isinstance(shape, list) and len(shape) <= _MOST_DIMENSIONS
    is_valid = is_valid and all(type(n) is int and 0 <= n < 2**63 for n in (*shape, start, stop))
    if not is_valid or start > stop:
        raise ValueError(f"tensor {name!r} has no proper type, shape and offsets")
    if kind in _DTYPES and math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize != stop - start:
        raise ValueError(f"tensor {name!r} is {kind} {shape}, and has {stop - start} bytes")
    return Entry(kind, tuple(shape), origin + start, origin + stop)


def _require_bytes(size: int, needed: int) -> None:
    if size < needed:
        raise DamageError(
            f"cut off: it has {size} bytes, and its header calls for at least {needed}"
        )


def check_safetensors_name(name: str) -> None:
    if name == "__metadata__" or name.encode(errors="replace").decode() != name:
        raise UsageError(f"a safetensors file cannot hold an array called {name!r:.80}")


def write_safetensors(
    file: IO[bytes], arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None
) -> None:
    from safetensors.numpy import save

    for name in arrays:
        check_safetensors_name(name)
    # The library copies raw memory without looking at strides.
    file.write(save({name: np.asarray(a, order="C") for name, a in arrays.items()}, metadata))
