"""Named tensors whose values are read on demand."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from recir.errors import RecirError, UsageError
from recir.formats.arrays import as_float32

Shape = tuple[int, ...]


class TensorSource(ABC):
    """A weight file or a mapping. Names and shapes cost nothing; `read` fetches one tensor."""

    label: str  # what a message calls it

    @property
    @abstractmethod
    def names(self) -> Collection[str]: ...

    @abstractmethod
    def shape(self, name: str) -> Shape:
        """The tensor's shape, in NumPy's order."""

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """The tensor's values as float32, in its stored shape."""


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

    def read(self, name: str) -> np.ndarray:
        return as_float32(self._tensors[name], f"tensor {name!r}")


class FileSource(TensorSource):
    """A file that is opened anew for each read, so that there is nothing to close."""

    format: str

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.label = os.fspath(path)
        self.path = Path(path).absolute()
        with self._reading():
            self._shapes = self._read_shapes()

    @property
    def names(self) -> Collection[str]:
        return self._shapes.keys()

    def shape(self, name: str) -> Shape:
        return self._shapes[name]

    def read(self, name: str) -> np.ndarray:
        shape = self.shape(name)
        with self._reading():
            values = self._read_values(name)
        if values.shape != shape:
            raise UsageError(f"{self.label} has changed since it was opened")
        return as_float32(values, f"tensor {name!r} of {self.label}")

    @abstractmethod
    def _read_shapes(self) -> dict[str, Shape]: ...

    @abstractmethod
    def _read_values(self, name: str) -> np.ndarray: ...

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


def unreadable(path: str | os.PathLike[str], error: Exception) -> UsageError:
    return UsageError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', None) or error}")
