"""The safetensors format."""

from __future__ import annotations

import importlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np

from recir.errors import UsageError
from recir.formats.source import FileSource, Shape

_READABLE = ("F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64", "U8", "U16", "U32", "U64")
_LONGEST_HEADER = 10**8  # the format's own limit


class SafetensorsSource(FileSource):
    format = "safetensors"

    def _read_shapes(self) -> dict[str, Shape]:
        with self._open() as file:
            names = file.keys()
            return {name: tuple(file.get_slice(name).get_shape()) for name in names}

    def _read_values(self, name: str) -> np.ndarray:
        with self._open() as file:
            dtype = file.get_slice(name).get_dtype()
            if dtype not in _READABLE:
                raise UsageError(
                    f"tensor {name!r} of {self.label} is {dtype}; "
                    "recir reads F32, F16, BF16, F64 and integers"
                )
            if dtype != "BF16":
                return file.get_tensor(name)
            importlib.import_module("ml_dtypes")  # teaches NumPy the name "bfloat16"
            return file.get_tensor(name).astype(np.float32)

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


def write_safetensors(
    file: IO[bytes], arrays: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None
) -> None:
    from safetensors.numpy import save

    for name in arrays:
        if name == "__metadata__" or name.encode(errors="replace").decode() != name:
            raise UsageError(f"a safetensors file cannot hold an array called {name!r}")
    # The library copies raw memory without looking at strides.
    file.write(save({name: np.asarray(a, order="C") for name, a in arrays.items()}, metadata))
