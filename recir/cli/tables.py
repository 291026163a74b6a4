"""Which columns of a table feed which input of the node."""

from __future__ import annotations

import csv
import re
from argparse import ArgumentTypeError, Namespace
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from recir.errors import UsageError
from recir.formats.csv_file import Table
from recir.formats.source import TensorSource
from recir.formats.stored import Shape, StoredTensor, as_stored


class Columns(TensorSource):
    """Some columns of a table as one `[rows, columns]` tensor, parsed when it is first needed."""

    def __init__(self, table: Table, name: str, patterns: Sequence[str], args: Namespace) -> None:
        self.table, self.label = table, table.label
        self._name, self._patterns, self._args = name, patterns, args

    @property
    def names(self) -> Collection[str]:
        return [self._name]

    def shape(self, name: str) -> Shape:
        return self._values.shape

    def stored(self, name: str) -> StoredTensor:
        return as_stored(self._values, self.label)

    @cached_property
    def _values(self) -> np.ndarray:
        args = self._args
        allow_missing = args.allow_missing or dict(args.set).get("missing") == "skip"
        return self.table.values(self.table.columns(self._patterns), args.decimal, allow_missing)


def table_inputs(path: str, value: str | None, args: Namespace) -> list[Columns]:
    """What `--inputs VALUE=PATH` or `--inputs PATH` gives, by `--columns`.

    Without that option, each column is an input of its own name.
    """
    chosen: dict[str | None, list[str]] = dict(args.columns)
    if len(chosen) < len(args.columns):
        raise UsageError("--columns is given twice for one input; list all names with commas")
    if value is not None:
        names = chosen.get(value, chosen.get(None))
        chosen = {} if names is None else {value: names}
    else:
        elsewhere = {argument.partition("=")[0] for argument in args.inputs if "=" in argument}
        chosen = {name: names for name, names in chosen.items() if name not in elsewhere}
    table = Table(path, [name for names in chosen.values() for name in names])
    if not chosen:
        chosen = {name: [name] for name in table.names if name}
    if value is not None:
        if len(chosen) > 1 and value not in chosen:
            raise UsageError(f"choose the columns of {value!r} with --columns; {offer(table)}")
        chosen = {value: chosen.get(value) or next(iter(chosen.values()))}
    return [Columns(table, name or Path(path).stem, names, args) for name, names in chosen.items()]


def offer(table: Table) -> str:
    return f"{table.label} has {table.listed()}"


def column_names(text: str) -> list[str]:
    """A list that is written as a line of CSV, so that a name in quotes may hold a comma."""
    try:
        names = [name.strip() for name in next(csv.reader([text], skipinitialspace=True))]
    except csv.Error:
        names = []
    if not names or not all(names):
        raise ArgumentTypeError(f"expected names of columns with commas between, not {text!r}")
    return names


def columns_of_input(text: str) -> tuple[str | None, list[str]]:
    if named := re.match(r'([^=,"]+)=', text):
        return named[1].strip(), column_names(text[named.end() :])
    return None, column_names(text)
