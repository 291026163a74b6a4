"""The GGUF format.

The gguf package supplies the type tables and the dequantisers. The header is walked here, because
its reader makes an array of every vocabulary entry (seconds for a real model), wants all names in
UTF-8, and spins on an array whose length is damaged.
"""

from __future__ import annotations

import math
import mmap
import struct
from typing import NamedTuple

import numpy as np

from recir.errors import UsageError
from recir.formats.source import FileSource, Shape

DOCUMENT_KEY = "paperkiln.ir"

_UINT32, _STRING, _ARRAY = 4, 8, 9
_SCALAR_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_PLAIN = {"F32": "f4", "F16": "f2", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
_DEFAULT_ALIGNMENT = 32


class _Entry(NamedTuple):
    shape: Shape
    type: int
    offset: int


class _Cursor:
    """Reads a header in order, and never past the end of the file."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = len(b"GGUF")
        self.order = ">" if data[4:6] == b"\0\0" else "<"  # the version is a small number

    def advance(self, count: int) -> int:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise ValueError("its header runs past the end of the file")
        return start

    def uint32(self) -> int:
        return struct.unpack_from(self.order + "I", self.data, self.advance(4))[0]

    def uint64(self) -> int:
        return struct.unpack_from(self.order + "Q", self.data, self.advance(8))[0]

    def count(self) -> int:
        """The length of a list whose items take eight bytes or more."""
        count = self.uint64()
        if count * 8 > len(self.data) - self.position:
            raise ValueError(f"its header counts {count} items, more than the file has room for")
        return count

    def string(self) -> bytes:
        start = self.advance(self.uint64())
        return self.data[start : self.position]

    def name(self) -> str:
        return self.string().decode(errors="backslashreplace")

    def skip(self, kind: int) -> None:
        if kind == _STRING:
            self.advance(self.uint64())
        elif kind == _ARRAY:
            item = self.uint32()
            if item in _SCALAR_BYTES:
                self.advance(self.uint64() * _SCALAR_BYTES[item])
            else:
                for _ in range(self.count()):
                    self.skip(item)
        elif kind in _SCALAR_BYTES:
            self.advance(_SCALAR_BYTES[kind])
        else:
            raise ValueError(f"its header has a value of unknown type {kind}")


class GgufSource(FileSource):
    format = "GGUF"
    document: bytes | None = None  # the text under DOCUMENT_KEY

    def _read_shapes(self) -> dict[str, Shape]:
        with (
            self.path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            cursor = _Cursor(data)
            version = cursor.uint32()
            if version not in (2, 3):
                raise UsageError(f"{self.label} is GGUF version {version}; recir reads 2 and 3")
            tensor_count, key_count = cursor.count(), cursor.count()
            alignment = self._read_keys(cursor, key_count)
            self._entries = _read_entries(cursor, tensor_count)
            self._order = cursor.order
            self._start = cursor.position + -cursor.position % alignment
            for name, entry in self._entries.items():
                byte_count = _byte_count(entry)
                if byte_count and self._start + entry.offset + byte_count > len(data):
                    raise ValueError(f"tensor {name!r} runs past the end of the file")
        return {name: entry.shape for name, entry in self._entries.items()}

    def _read_keys(self, cursor: _Cursor, count: int) -> int:
        """Keeps the document and returns the alignment of the tensor data."""
        alignment = _DEFAULT_ALIGNMENT
        for _ in range(count):
            key, kind = cursor.name(), cursor.uint32()
            if key == DOCUMENT_KEY and kind == _STRING:
                self.document = cursor.string()
            elif key == "general.alignment" and kind == _UINT32:
                alignment = cursor.uint32()
            else:
                cursor.skip(kind)
        if alignment.bit_count() != 1:
            raise ValueError(f"its alignment, {alignment}, is no power of two")
        return alignment

    def _read_values(self, name: str) -> np.ndarray:
        import gguf

        entry = self._entries[name]
        what = f"tensor {name!r} of {self.label}"
        byte_count = _byte_count(entry)
        if byte_count is None:
            raise UsageError(f"{what} has type {entry.type}, which the gguf package does not know")
        stored = np.fromfile(self.path, np.uint8, byte_count, offset=self._start + entry.offset)
        kind = gguf.GGMLQuantizationType(entry.type)
        if kind.name in _PLAIN:
            return stored.view(self._order + _PLAIN[kind.name]).reshape(entry.shape)
        if self._order == ">":
            raise UsageError(f"{what} is big-endian {kind.name}; convert the file to little-endian")
        try:
            with np.errstate(all="ignore"):
                return gguf.dequantize(stored, kind).reshape(entry.shape)
        except NotImplementedError:
            raise UsageError(
                f"{what} is {kind.name}, which the gguf package cannot dequantise"
            ) from None


def _read_entries(cursor: _Cursor, count: int) -> dict[str, _Entry]:
    entries = {}
    for _ in range(count):
        name = cursor.name()
        if name in entries:
            raise ValueError(f"it lists tensor {name!r} twice")
        rank = cursor.uint32()
        if rank > 64:
            raise ValueError(f"tensor {name!r} has {rank} dimensions")
        dimensions = [cursor.uint64() for _ in range(rank)]
        entries[name] = _Entry(tuple(reversed(dimensions)), cursor.uint32(), cursor.uint64())
    return entries


def _byte_count(entry: _Entry) -> int | None:
    """None for a type newer than the gguf package, which matters only if the tensor is read."""
    import gguf

    if entry.type not in gguf.GGML_QUANT_SIZES:
        return None
    block_elements, block_bytes = gguf.GGML_QUANT_SIZES[entry.type]
    return math.prod(entry.shape) // block_elements * block_bytes
