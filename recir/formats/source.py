"""Named tensors whose values are read on demand."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recir import inputs
from recir.errors import RecirError, UsageError
from recir.formats.arrays import as_float32
from recir.formats.paths import expanded
from recir.formats.stored import RAW_DTYPES, Shape, StoredTensor, as_stored


class TensorSource(ABC):
    """A weight file or a mapping. Names and shapes cost nothing; values are read on demand."""

    label: str  # what a message calls it
    gap: str | None = None  # why some of the model's shards are not among these tensors

    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def shape(self, name: str) -> Shape:
        """The tensor's shape, in NumPy's order."""

    @abstractmethod
    def stored(self, name: str) -> StoredTensor:
        """The tensor in its stored type and shape."""

    def read(self, name: str) -> np.ndarray:
        """The tensor's values as float32, in its stored shape."""
        return self.stored(name).values()

    def require_whole(self) -> None:
        """Raises if tensors may be missing, for a caller to whom their absence means something."""
        if self.gap is not None:
            raise UsageError(self.gap)


class MappingSource(TensorSource):
    """Arrays in memory, such as a torch `state_dict`."""

    label = "the mapping"

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self._tensors = tensors
        self._names = dict.fromkeys(name for name in tensors if isinstance(name, str))

    @property
    def names(self) -> Collection[str]:
        return self._names.keys()

    def shape(self, name: str) -> Shape:
        value = self._tensors[name]
        return tuple(value.shape) if hasattr(value, "shape") else self.read(name).shape

    def stored(self, name: str) -> StoredTensor:
        return as_stored(self._tensors[name], f"tensor {name!r}")


class FileSource(TensorSource):
    """A file that is opened anew for each read, so that there is nothing to close."""

    format: str

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.label = os.fspath(path)
        self.path = Path(expanded(path)).absolute()
        inputs.note(path)
        with self._reading():
            self._version = self._current_version()
            self._shapes = self._read_shapes()

    @property
    def names(self) -> Collection[str]:
        return self._shapes.keys()

    def shape(self, name: str) -> Shape:
        return self._shapes[name]

    @abstractmethod
    def _read_shapes(self) -> dict[str, Shape]: ...

    def _describe(self, name: str) -> str:
        return f"tensor {name!r} of {self.label}"

    def _plain(self, name: str, offset: int, dtype: np.dtype, kind: str | None) -> StoredTensor:
        """A row-major tensor at `offset`. Without a stored type, it is converted as it is read."""

        def read(start: int, stop: int) -> np.ndarray:
            raw = self._items(offset, dtype, start, stop)
            if kind is None:
                return as_float32(raw, self._describe(name))
            return raw.astype(RAW_DTYPES[kind], copy=False)

        return StoredTensor(self.shape(name), kind or "F32", read)

    def _items(self, offset: int, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
        """Read and not mapped, so that the file's pages never count as this process's memory."""
        with self._reading(), self.path.open("rb") as file:
            items = np.fromfile(file, dtype, stop - start, offset=offset + start * dtype.itemsize)
            self._require_unchanged()
            if len(items) != stop - start:
                raise ValueError("a tensor runs past the end of the file")
        return items

    def _current_version(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def _require_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise UsageError(f"{self.label} has changed since it was opened")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except RecirError:
            raise
        except (FileNotFoundError, PermissionError) as error:
            raise unreadable(self.label, error) from error
        except Exception as error:
            # zipfile, zlib, NumPy's header parser and safetensors share no narrower base class.
            raise UsageError(
                f"{self.label} is a cut-off or corrupted {self.format} file: {error}"
            ) from error


def first_bytes(path: str | os.PathLike[str]) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"expected the path of a file, not {type(path).__name__}")
    inputs.note(path)
    try:
        if Path(expanded(path)).is_fifo():
            raise ValueError("it is a pipe, and recir reads a file in parts; save it first")
        with open(expanded(path), "rb") as file:
            return file.read(32)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error


def unreadable(path: str | os.PathLike[str], error: Exception) -> UsageError:
    return UsageError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', None) or error}")
