"""NumPy's .npz and .npy files. Arrays of objects are pickles, and are refused."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Callable, Mapping
from typing import IO

import numpy as np
from numpy.lib import format as npy

from recir.errors import UsageError, worded
from recir.formats.source import FileSource
from recir.formats.stored import Shape, StoredTensor, as_stored, type_of

_LONGEST_NAME = 2**16 - 1 - len(".npy")


class NpzSource(FileSource):
    format = ".npz"

    def _read_shapes(self) -> dict[str, Shape]:
        self._headers = {}
        with zipfile.ZipFile(self.path) as archive:
            for member in archive.namelist():
                if member.endswith("data.pkl"):
                    raise pickle_refusal(self.label)
                if member.endswith(".npy"):
                    with archive.open(member) as file:
                        self._headers[member.removesuffix(".npy")] = _read_header(file)
        return {name: header[0] for name, header in self._headers.items()}

    def stored(self, name: str) -> StoredTensor:
        def load() -> np.ndarray:
            with self._reading(), zipfile.ZipFile(self.path) as archive:
                self._require_unchanged()
                with archive.open(f"{name}.npy") as file:
                    return npy.read_array(file, allow_pickle=False)

        shape, _, dtype = self._headers[name]
        return _read_whole(shape, dtype, load, self._describe(name))


class NpySource(FileSource):
    """One tensor, named after the file."""

    format = ".npy"

    def _read_shapes(self) -> dict[str, Shape]:
        with self.path.open("rb") as file:
            shape, self._fortran_order, self._dtype = _read_header(file)
            self._start = file.tell()
        end = self._start + math.prod(shape) * self._dtype.itemsize
        if not self._dtype.hasobject and end > self._version[0]:
            raise ValueError(f"it has {self._version[0]} bytes, and its header calls for {end}")
        return {self.path.stem: shape}

    def stored(self, name: str) -> StoredTensor:
        shape, dtype = self.shape(name), self._dtype
        if not self._fortran_order and not dtype.hasobject:
            return self._plain(name, self._start, dtype, type_of(dtype))

        def load() -> np.ndarray:
            return self._items(self._start, dtype, 0, math.prod(shape)).reshape(shape, order="F")

        return _read_whole(shape, dtype, load, self.label)


def _read_whole(
    shape: Shape, dtype: np.dtype, load: Callable[[], np.ndarray], what: str
) -> StoredTensor:
    """A tensor that cannot be read in part. It stays in memory until its last element is read."""
    if dtype.hasobject:
        raise pickle_refusal(what)
    held: StoredTensor | None = None

    def read(start: int, stop: int) -> np.ndarray:
        nonlocal held
        whole = held or as_stored(load(), what)
        held = whole if stop < whole.size else None
        return whole._read(start, stop)

    return StoredTensor(shape, type_of(dtype) or "F32", read)


def check_npz_name(name: str) -> None:
    """zipfile would cut a name at a NUL, and a tool that unpacks it could follow a `..`."""
    encoded, parts = name.encode(errors="replace"), name.replace("\\", "/").split("/")
    leaves = name.startswith(("/", "\\")) or ".." in parts[:-1]
    if encoded.decode() != name or "\0" in name or leaves or len(encoded) > _LONGEST_NAME:
        raise UsageError(f"an .npz file cannot hold an array called {name!r:.80}")


def write_npz(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez would take an array called "file" or "allow_pickle" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def pickle_refusal(what: str) -> UsageError:
    return UsageError(
        f"{what} is a pickle, which can run code and is never loaded; "
        "save plain arrays as .safetensors or .npz" + worded(", or pass them in a mapping", "")
    )


def _read_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    first_version = npy.read_magic(file) == (1, 0)
    header = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)
    if min(header[0], default=0) < 0:
        raise ValueError(f"an array has the shape {list(header[0])}")
    return header
