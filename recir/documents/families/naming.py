"""Finds a family's tensors in a file, and refuses a file of which some would be left unread.

A role is llama.cpp's name for a tensor, less `blk.N.`. A table gives a file's name for a role, or
for its stem, to which `.weight` or `.bias` is then added. In such a name:

- `a|b` is the first of the two that the file has;
- `a:1/2` is the second half of the rows of `a`, or of each matrix in it;
- `a.*.b` stacks `a.0.b`, `a.1.b` and so on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from itertools import count, takewhile

import numpy as np

from recir.errors import UsageError, worded
from recir.formats.source import TensorSource
from recir.formats.stored import Shape, StoredTensor, as_stored, stack
from recir.formats.tensors import fill

_OUTSIDE_THE_LAYERS = ("token_embd", "token_embd_norm", "output_norm", "output", "rope_freqs")
_MOST_LISTED = 5


class NamedTensors(TensorSource):
    """A file's tensors, and those that are cut from them or stacked from them."""

    def __init__(
        self, file: TensorSource, table: Mapping[str, str], prefix: str, layer: str
    ) -> None:
        """All names but the head's start with `prefix`. In a layer, `layer` comes next."""
        self.label, self._file = file.label, file
        self._table, self._prefix, self._layer = table, prefix, layer
        self._names = dict.fromkeys(file.names)
        self._made: dict[str, Callable[[], StoredTensor]] = {}
        self._read: set[str] = set()

    @property
    def names(self) -> Collection[str]:
        return self._names.keys()

    def shape(self, name: str) -> Shape:
        return self.stored(name).shape if name in self._made else self._file.shape(name)

    def stored(self, name: str) -> StoredTensor:
        return self._made[name]() if name in self._made else self._file.stored(name)

    def has(self, role: str, layer: int) -> bool:
        return any(self._sources(fill(name, layer)) for name in self._spellings(role))

    def name_of(self, role: str, layers: Sequence[int]) -> str:
        """The role's name in a document. It marks that tensor of each of `layers` as read."""
        spellings = self._spellings(role)
        found = (name for name in spellings if self._sources(fill(name, layers[0])))
        pattern = next(found, spellings[0])
        for name in {fill(pattern, layer) for layer in layers}:
            sources = self._sources(name)
            self._read.update(sources)
            if sources and sources != [name]:
                self._add(name, partial(self._derived, name, sources))
        return pattern

    def constant(self, name: str, values: np.ndarray) -> str:
        self._add(name, partial(as_stored, values, name))
        return name

    def ignore(self, is_unused: Callable[[str], object]) -> None:
        """Lets tensors that have no part in the logits stay unread."""
        self._read.update(filter(is_unused, self._file.names))

    def refuse_unread(self, model: str) -> None:
        if unread := [name for name in self._file.names if name not in self._read]:
            more = f" and {len(unread) - _MOST_LISTED} more" if len(unread) > _MOST_LISTED else ""
            raise UsageError(
                f"{self.label} holds {', '.join(map(repr, unread[:_MOST_LISTED]))}{more}, which "
                f"{model} does not read, so only a part of the model would run; correct its "
                "settings, or if that is meant, "
                + worded(
                    "pass only the tensors to run as weights=",
                    "give --weights a file with only the tensors to run",
                )
            )

    def _add(self, name: str, make: Callable[[], StoredTensor]) -> None:
        self._names[name], self._made[name] = None, make

    def _spellings(self, role: str) -> list[str]:
        stem, dot, kind = role.rpartition(".")
        names: Iterable[str] = self._table.get(role, role).split("|")
        if role not in self._table and stem in self._table:
            names = (name + dot + kind for name in self._table[stem].split("|"))
        if stem not in _OUTSIDE_THE_LAYERS:
            return [self._prefix + self._layer + name for name in names]
        return [name if stem == "output" else self._prefix + name for name in names]

    def _sources(self, name: str) -> list[str]:
        """The file's tensors that one is made of, or none if they are absent."""
        whole = name.partition(":")[0]
        names = (whole.replace("*", str(n)) for n in count()) if "*" in whole else [whole]
        return list(takewhile(self._file.names.__contains__, names))

    def _derived(self, name: str, sources: list[str]) -> StoredTensor:
        if "*" in name:
            return stack([self._file.stored(source) for source in sources])
        number, parts = map(int, name.partition(":")[2].split("/"))
        whole = self._file.stored(sources[0])
        *outer, rows, columns = 1, 1, *(size for size in whole.shape if size != 1)
        outer = [size for size in outer if size != 1]
        if rows % parts or not whole.size:
            raise UsageError(f"{sources[0]!r} in {self.label} does not divide into {parts} parts")
        pieces = whole.reshape((math.prod(outer) * parts, rows // parts, columns))
        taken = [pieces.item(n) for n in range(number, pieces.shape[0], parts)]
        return stack(taken).reshape((*outer, rows // parts, columns))
