"""NumPy's .npz and .npy files. Arrays of objects are pickles, and are refused."""

from __future__ import annotations

import zipfile
from collections.abc import Mapping
from typing import IO

import numpy as np
from numpy.lib import format as npy

from recir.errors import UsageError
from recir.formats.source import FileSource, Shape


class NpzSource(FileSource):
    format = ".npz"

    def _read_shapes(self) -> dict[str, Shape]:
        shapes = {}
        with zipfile.ZipFile(self.path) as archive:
            for member in archive.namelist():
                if member.endswith("data.pkl"):
                    raise pickle_refusal(self.label)
                if member.endswith(".npy"):
                    with archive.open(member) as file:
                        shapes[member.removesuffix(".npy")] = _read_shape(file)
        return shapes

    def _read_values(self, name: str) -> np.ndarray:
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{name}.npy") as file:
            return _read_array(file, f"tensor {name!r} of {self.label}")


class NpySource(FileSource):
    """One tensor, named after the file."""

    format = ".npy"

    def _read_shapes(self) -> dict[str, Shape]:
        with self.path.open("rb") as file:
            return {self.path.stem: _read_shape(file)}

    def _read_values(self, name: str) -> np.ndarray:
        with self.path.open("rb") as file:
            return _read_array(file, self.label)


def write_npz(file: IO[bytes], arrays: Mapping[str, np.ndarray]) -> None:
    # np.savez would take an array called "file" or "allow_pickle" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def pickle_refusal(what: str) -> UsageError:
    return UsageError(
        f"{what} is a pickle, which can run code and is never loaded; "
        "save plain arrays as .safetensors or .npz, or pass them in a mapping"
    )


def _read_header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    first_version = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)


def _read_shape(file: IO[bytes]) -> Shape:
    return _read_header(file)[0]


def _read_array(file: IO[bytes], what: str) -> np.ndarray:
    if _read_header(file)[2].hasobject:
        raise pickle_refusal(what)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)
