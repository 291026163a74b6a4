"""The safetensors format."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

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


class SafetensorsSource(FileSource):
    format = "safetensors"
    metadata: dict[str, str]

    def _read_shapes(self) -> dict[str, Shape]:
        # The library judges the header, but does not tell where a tensor lies.
        with self._open(), self.path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            self._entries, self._start = json.loads(file.read(length)), 8 + length
        self.metadata = self._entries.pop("__metadata__", None) or {}
        return {name: tuple(self._entries[name]["shape"]) for name in sorted(self._entries)}

    def stored(self, name: str) -> StoredTensor:
        entry = self._entries[name]
        kind, offset = entry["dtype"], self._start + entry["data_offsets"][0]
        if kind not in _DTYPES:
            raise UsageError(
                f"{self._describe(name)} is {kind}; recir reads F32, F16, BF16, F64 and integers"
            )
        dtype = np.dtype(_DTYPES[kind])
        return self._plain(name, offset, dtype, kind if kind in RAW_DTYPES else None)

    def _open(self) -> Any:
        from safetensors import SafetensorError, safe_open

        try:
            return safe_open(self.path, framework="numpy")
        except SafetensorError as error:
            raise UsageError(f"{self.label} is {damage_of(self.path, error)}") from error


def damage_of(path: str | os.PathLike[str], error: Exception) -> str:
    """Whether a file that the library refused is cut off or corrupted, in words."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        needed = 8 + int.from_bytes(file.read(8), "little")
        if needed <= min(size, _LONGEST_HEADER):
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                header = json.loads(file.read(needed - 8))
                header.pop("__metadata__", None)
                needed += max(entry["data_offsets"][1] for entry in header.values())
    if size < needed:
        return f"cut off: it has {size} bytes, and its header calls for at least {needed}"
    return f"corrupted: {error}"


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
