"""Tables in CSV and TSV files, whose columns are chosen by name."""

from __future__ import annotations

import csv
import io
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from recir.errors import LimitError, UsageError
from recir.formats.atomic import atomic_file
from recir.formats.csv_header import Row, find_header, matching, names_in, rows_of
from recir.formats.csv_numbers import decimal_mark, is_number, numbers
from recir.formats.paths import expanded
from recir.formats.source import first_bytes, unreadable
from recir.frontends.language.decoding import decoded
from recir.garbage import without_collection

SUFFIXES = (".csv", ".tsv")
MAX_BYTES = 2**26

_TOTAL = re.compile(r"(grand |sub-?)?totals?:?", re.IGNORECASE)
_SUMMARY = re.compile(r"(sum|average|mean):?", re.IGNORECASE)  # words that data may have too


def is_table_name(path: str | None) -> bool:
    return path is not None and Path(path).suffix.lower() in SUFFIXES


class Table:
    """A file's header and the rows under it. `wanted` are names that help to find the header."""

    @without_collection()
    def __init__(self, path: str, wanted: Sequence[str] = ()) -> None:
        self.label = path
        text = _text_of(path)
        self._delimiter, header = find_header(text, wanted, path)
        try:
            rows = [row for row in rows_of(text, self._delimiter) if row.line > header.line]
        except csv.Error as error:
            raise UsageError(f"{path} is not a valid table: {error}") from None
        self.names = names_in(header)
        # In a single column, a pair of quotes is a missing value and not an empty row.
        is_single = len(self.names) == 1

        def is_data(row: Row) -> bool:
            return any(row.cells) or (is_single and len(row.cells) == 1)

        rows = self._without_headers(rows, header)
        self._rows = list(filter(is_data, rows))
        if not self._rows:
            raise UsageError(f"{path} has no rows under its header in line {header.line}")
        self._empty = [row for row in rows if not is_data(row)]
        self._check_rows()

    def columns(self, patterns: Sequence[str]) -> list[int]:
        """The columns with these names, in this order. A name may have the wildcards * and ?."""
        chosen = []
        for pattern in patterns:
            found = matching(pattern, self.names)
            if not found:
                raise UsageError(f"{self.label} has no column {pattern!r}; it has {self.listed()}")
            if len({self.names[at] for at in found}) < len(found):
                raise UsageError(f"{self.label} has several columns called {pattern!r}")
            chosen += found
        return chosen

    def listed(self) -> str:
        rest = f" and {len(self.names) - 12} more" if len(self.names) > 12 else ""
        return ", ".join(f"{name!r:.60}" for name in self.names[:12]) + rest

    def texts(self, columns: Sequence[int]) -> list[str]:
        """The cells of these columns, row after row."""
        return [row.cells[c] if c < len(row.cells) else "" for row in self._rows for c in columns]

    def values(self, columns: Sequence[int], mark: str | None, allow_missing: bool) -> np.ndarray:
        """The `[rows, columns]` numbers. `mark` is the decimal mark, if the user has given it."""

        def place(at: int) -> str:
            row, column = divmod(at, len(columns))
            name = self.names[columns[column]]
            return f"{self.label}, line {self._rows[row].line}, column {name!r:.60}"

        cells = self.texts(columns)
        values = numbers(cells, mark or decimal_mark(cells, self._delimiter, place), place)
        if not allow_missing and (missing := np.isnan(values)).any():
            raise UsageError(
                f"{place(int(missing.argmax()))} has no value; fill it in, or give --set "
                "missing=skip to a cell that has this option, or --allow-missing to pass NaN on"
            )
        self._check_empty_lines(columns, allow_missing)
        return values.reshape(-1, len(columns))

    def _check_empty_lines(self, columns: Sequence[int], allow_missing: bool) -> None:
        """Refuses a line that could be a token of missing values, since it would be skipped."""
        others = set(range(len(self.names))) - set(columns)
        # Spreadsheets leave lines of separators at the end, where a token would have its label.
        has_labels = any(all(self.texts([column])) for column in others)
        for line, cells in self._empty:
            could_be_missing = allow_missing and len(cells) > 1
            if line < self._rows[-1].line:
                could_be_missing |= len(self.names) == 1
            elif has_labels:
                return
            if could_be_missing:
                raise UsageError(
                    f"{self.label}, line {line} is empty, which may or may not stand for missing "
                    "values; delete the line, or write NA in its cells"
                )

    def _without_headers(self, rows: list[Row], header: Row) -> list[Row]:
        """Files that were joined repeat their header."""
        repeats = [row for row in rows if row.cells == header.cells]
        if repeats and all(map(is_number, filter(None, header.cells))):
            raise UsageError(
                f"{self.label}, line {repeats[0].line} may be data or a repeat of the header, "
                "whose names are numbers; give the columns other names"
            )
        return [row for row in rows if row.cells != header.cells]

    def _check_rows(self) -> None:
        for line, cells in self._rows:
            if any(cells[len(self.names) :]):
                raise UsageError(
                    f"{self.label}, line {line} has {len(cells)} cells, and the header has "
                    f"{len(self.names)}; a cell that holds a {self._delimiter!r} needs quotes"
                )
        for column in range(len(self.names)):
            cells = self.texts([column])
            labels = set(cells)
            totals = {label for label in labels if _TOTAL.fullmatch(label)}
            if _SUMMARY.fullmatch(cells[-1]) and cells.count(cells[-1]) == 1:
                totals.add(cells[-1])
            # A label that every row has is a category, and marks no row as a summary of others.
            if totals and len(labels) > 1:
                at = next(at for at, cell in enumerate(cells) if cell in totals)
                raise UsageError(
                    f"{self.label}, line {self._rows[at].line} is a row of {cells[at]!r}, which "
                    "would be read as a token; delete it"
                )


@contextmanager
def table_writer(path: str) -> Iterator[Callable[[Iterable[Sequence[str]]], None]]:
    """Yields a function that appends rows of text, in UTF-8 with commas, or tabs for .tsv."""
    delimiter = "\t" if path.lower().endswith(".tsv") else ","
    with atomic_file(path) as file:

        def append(rows: Iterable[Sequence[str]]) -> None:
            text = io.StringIO()
            csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
            file.write(text.getvalue().encode())

        yield append


def _text_of(path: str) -> str:
    if first_bytes(path).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UsageError(f"{path} is a workbook or an archive; save the sheet as CSV")
    try:
        if os.path.getsize(expanded(path)) > MAX_BYTES:
            raise LimitError(
                f"{path} is over recir's limit of {MAX_BYTES >> 20} MiB for a table; "
                "save its columns as .npy"
            )
        text = decoded(Path(expanded(path)).read_bytes())
    except OSError as error:
        raise unreadable(path, error) from error
    return re.sub("\r{0,2}\n|\r", "\n", text).rstrip("\x1a")  # DOS's end of file
