"""The GGUF format.

The gguf package supplies the type tables, and dequantises what recir does not keep narrow. The
header is walked here, because its reader makes an array of every vocabulary entry (seconds for a
real model), wants all names in UTF-8, and spins on an array whose length is damaged.
"""

from __future__ import annotations

import math
import os
import struct
from typing import IO, Any, NamedTuple

import numpy as np

from recir.errors import UsageError
from recir.formats.arrays import as_float32
from recir.formats.gguf_blocks import decoded
from recir.formats.quantised import CODES, IN_GGUF, SCALE
from recir.formats.shards import ShardedSource, numbered_shards
from recir.formats.source import FileSource, first_bytes
from recir.formats.stored import RAW_DTYPES, Shape, StoredTensor, widen

DOCUMENT_KEY = "paperkiln.ir"

_STRING, _ARRAY = 8, 9
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LONGEST_KEPT_ARRAY = 4096  # enough for a value for each layer, and too few for a vocabulary
_PLAIN = {"F32": "f4", "F16": "f2", "F64": "f8", "I8": "i1", "I16": "i2", "I32": "i4", "I64": "i8"}
_DEFAULT_ALIGNMENT = 32


class _Entry(NamedTuple):
    shape: Shape
    type: int
    offset: int


class _Cursor:
    """Reads a header in order, and never past the end of the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        self.position = 0
        self.skip(len(b"GGUF"))
        version = self.take(4)
        self.order = ">" if version[:2] == b"\0\0" else "<"  # the version is a small number
        self.version: int = struct.unpack(self.order + "I", version)[0]

    def skip(self, count: int) -> None:
        self._advance(count)
        self._file.seek(count, os.SEEK_CUR)

    def take(self, count: int) -> bytes:
        self._advance(count)
        content = self._file.read(count)
        if len(content) != count:
            raise ValueError("it became shorter while it was read")
        return content

    def _advance(self, count: int) -> None:
        self.position += count
        if self.position > self.size:
            raise ValueError("its header runs past the end of the file")

    def uint32(self) -> int:
        return struct.unpack(self.order + "I", self.take(4))[0]

    def uint64(self) -> int:
        return struct.unpack(self.order + "Q", self.take(8))[0]

    def count(self) -> int:
        """The length of a list whose items take eight bytes or more."""
        count = self.uint64()
        if count * 8 > self.size - self.position:
            raise ValueError(f"its header counts {count} items, more than the file has room for")
        return count

    def string(self) -> bytes:
        return self.take(self.uint64())

    def name(self) -> str:
        return self.string().decode(errors="backslashreplace")

    def value(self, kind: int) -> Any:
        """Reads one value. It gives None for an array that is long or holds more than numbers."""
        if kind == _STRING:
            return self.name()
        if kind in _SCALARS:
            code = self.order + _SCALARS[kind]
            return struct.unpack(code, self.take(struct.calcsize(code)))[0]
        if kind != _ARRAY:
            raise ValueError(f"its header has a value of unknown type {kind}")
        item = self.uint32()
        if item not in _SCALARS:
            for _ in range(self.count()):
                self.skip(self.uint64()) if item == _STRING else self.value(item)
            return None
        count = self.uint64()
        size = count * struct.calcsize(self.order + _SCALARS[item])
        if count > _LONGEST_KEPT_ARRAY:
            self.skip(size)
            return None
        return list(struct.unpack(f"{self.order}{count}{_SCALARS[item]}", self.take(size)))


class GgufSource(FileSource):
    format = "GGUF"
    document: bytes | None = None  # the text under DOCUMENT_KEY
    metadata: dict[str, Any]  # the other keys
    metadata_types: dict[str, int]  # GGUF's number for the type of each key

    def _read_shapes(self) -> dict[str, Shape]:
        with self.path.open("rb") as file:
            cursor = _Cursor(file)
            version = cursor.version
            if version not in (2, 3):
                raise UsageError(f"{self.label} is GGUF version {version}; recir reads 2 and 3")
            tensor_count, key_count = cursor.count(), cursor.count()
            alignment = self._read_keys(cursor, key_count)
            self._entries = _read_entries(cursor, tensor_count)
            self._order = cursor.order
            self._start = cursor.position + -cursor.position % alignment
            _check_extents(self._entries, cursor.size - self._start)
        return {name: entry.shape for name, entry in self._entries.items()}

    def _read_keys(self, cursor: _Cursor, count: int) -> int:
        """Keeps the document and the metadata, and returns the alignment of the tensor data."""
        alignment, self.metadata, self.metadata_types = _DEFAULT_ALIGNMENT, {}, {}
        self._arrays: dict[str, int] = {}  # where each starts
        for _ in range(count):
            key, kind = cursor.name(), cursor.uint32()
            if key in self.metadata_types:
                raise ValueError(f"it lists the key {key!r} twice")
            self.metadata_types[key] = kind
            if kind == _ARRAY:
                self._arrays[key] = cursor.position
            if key == DOCUMENT_KEY and kind == _STRING:
                self.document = cursor.string()
            elif key == "general.alignment":
                alignment = cursor.value(kind)
            else:
                self.metadata[key] = cursor.value(kind)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"its alignment, {alignment!r:.40}, is no power of two")
        return alignment

    def array(self, key: str) -> list[Any]:
        """An array of any length, such as a vocabulary, which is empty if it is absent."""
        if key not in self._arrays:
            return []
        with self._reading(), self.path.open("rb") as file:
            self._require_unchanged()
            cursor = _Cursor(file)
            cursor.skip(self._arrays[key] - cursor.position)
            kind = cursor.uint32()
            return [cursor.value(kind) for _ in range(cursor.uint64())]

    def stored(self, name: str) -> StoredTensor:
        import gguf

        entry, what = self._entries[name], self._describe(name)
        if entry.type not in gguf.GGML_QUANT_SIZES:
            raise UsageError(f"{what} has type {entry.type}, which the gguf package does not know")
        kind, offset = gguf.GGMLQuantizationType(entry.type), self._start + entry.offset
        narrow = kind.name if kind.name in RAW_DTYPES else None
        if kind.name in _PLAIN:
            return self._plain(name, offset, np.dtype(self._order + _PLAIN[kind.name]), narrow)
        if self._order == ">":
            raise UsageError(f"{what} is big-endian {kind.name}; convert the file to little-endian")
        if narrow == "BF16":
            return self._plain(name, offset, np.dtype("<u2"), narrow)
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if math.prod(entry.shape) % block:
            raise UsageError(f"{what} is corrupted: {kind.name} comes in blocks of {block} values")

        def raw(start: int, stop: int) -> np.ndarray:
            first, last = start // block, -(-stop // block)
            return self._items(offset, np.dtype(np.uint8), first * block_bytes, last * block_bytes)

        def dequantised(start: int, stop: int) -> np.ndarray:
            data = raw(start, stop)
            values = dequantize(data.data, kind.name, len(data) // block_bytes * block, what)
            return values[start % block :][: stop - start]

        def blocks(start: int, stop: int) -> np.ndarray:
            return (decoded if narrow else _as_q8_0)(
                raw(start, stop).reshape(-1, block_bytes), kind.name
            )

        if narrow or kind.name == "IQ4_NL":
            return StoredTensor(entry.shape, narrow or "Q8_0", blocks)
        return StoredTensor(entry.shape, "F32", dequantised)


class SplitGgufSource(ShardedSource, GgufSource):
    """The files that `llama-gguf-split` makes. The first has the keys."""

    def __init__(self, label: str, shards: list[GgufSource], gap: str | None) -> None:
        ShardedSource.__init__(self, label, shards, gap)
        first = shards[0]
        self.path, self.document, self.metadata = first.path, first.document, first.metadata
        self.metadata_types = first.metadata_types
        self._arrays, self._version = first._arrays, first._version


def dequantize(raw: bytes | memoryview, type_name: str, count: int, what: str = "it") -> np.ndarray:
    """The float32 values of `count` elements, from their little-endian bytes in a GGUF type."""
    import gguf

    if type_name not in gguf.GGMLQuantizationType.__members__:
        raise UsageError(f"{type_name!r} is not a GGUF type")
    kind = gguf.GGMLQuantizationType[type_name]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if count % block or len(raw) != count // block * block_bytes:
        raise UsageError(
            f"{len(raw)} bytes are not {count} values of {type_name}, "
            f"which takes {block_bytes} bytes for {block}"
        )
    if type_name in RAW_DTYPES and type_name not in IN_GGUF:
        return widen(np.frombuffer(raw, RAW_DTYPES[type_name]), type_name)
    if type_name in _PLAIN:
        return as_float32(np.frombuffer(raw, "<" + _PLAIN[type_name]), what)
    if not count:
        return np.empty(0, np.float32)
    try:
        with np.errstate(all="ignore"):
            return gguf.dequantize(np.frombuffer(raw, np.uint8), kind)
    except NotImplementedError:
        raise UsageError(
            f"{what} is {type_name}, which the gguf package cannot dequantise"
        ) from None


def _as_q8_0(blocks: np.ndarray, type_name: str) -> np.ndarray:
    """Recodes blocks of a float16 scale and 32 small integers, which a scale of 1 brings out."""
    recoded = np.empty(len(blocks), RAW_DTYPES["Q8_0"])
    scales = blocks[:, :2].view("<f2")[:, 0]
    recoded[SCALE], scales[:] = scales[:, None], 1
    integers = dequantize(blocks.reshape(-1).data, type_name, recoded[CODES].size)
    recoded[CODES] = integers.reshape(len(blocks), -1)
    return recoded


def open_gguf(path: str) -> GgufSource:
    """A GGUF file, with the other files of its set if it is split."""
    source = GgufSource(path)
    count = source.metadata.get("split.count")
    if not isinstance(count, int) or count < 2:
        return source
    shards, gap = numbered_shards(path, _open_shard)
    if gap is None and len(shards) != count:
        gap = (
            f"{path} is one of {count} shards, and the others are found only by names like "
            f"model-00001-of-{count:05}.gguf"
        )
    return SplitGgufSource(path, shards, gap)


def _open_shard(path: str) -> GgufSource:
    if not first_bytes(path).startswith(b"GGUF"):
        raise UsageError(f"{path} is not a GGUF file")
    return GgufSource(path)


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


def _check_extents(entries: dict[str, _Entry], size: int) -> None:
    """A damaged type, shape or offset would otherwise read a neighbour's bytes as weights."""
    # Tied tensors may share all of their bytes.
    extents = {(e.offset, count): name for name, e in entries.items() if (count := _byte_count(e))}
    end, previous = 0, ""
    for (offset, count), name in sorted(extents.items()):
        if offset + count > size:
            raise ValueError(f"tensor {name!r} runs past the end of the file")
        if offset < end:
            raise ValueError(f"the tensors {previous!r} and {name!r} overlap")
        end, previous = offset + count, name


def _byte_count(entry: _Entry) -> int | None:
    """A tensor's size in the file, or None if its type is newer than the gguf package."""
    import gguf

    if entry.type not in gguf.GGML_QUANT_SIZES:
        return None
    block_elements, block_bytes = gguf.GGML_QUANT_SIZES[entry.type]
    return math.prod(entry.shape) // block_elements * block_bytes
