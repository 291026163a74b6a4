"""Tables in CSV and TSV files, whose columns are chosen by name."""

from __future__ import annotations

import csv
import fnmatch
import io
import itertools
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from recir.errors import LimitError, UsageError
from recir.formats.atomic import atomic_file
from recir.formats.csv_numbers import decimal_mark, is_missing, is_number, numbers
from recir.formats.paths import expanded
from recir.formats.source import first_bytes, unreadable
from recir.frontends.language.decoding import decoded
from recir.garbage import without_collection

SUFFIXES = (".csv", ".tsv")
MAX_BYTES = 2**26

_DELIMITERS = "\t;|,"  # a tie goes to the first, since a comma may also be a decimal mark
_FIRST_ROWS = 200  # the header is among these
_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)


class _Row(NamedTuple):
    line: int
    cells: list[str]


def is_table_name(path: str | None) -> bool:
    return path is not None and Path(path).suffix.lower() in SUFFIXES


class Table:
    """A file's header and the rows under it. `wanted` are names that the header is known by."""

    @without_collection()
    def __init__(self, path: str, wanted: Sequence[str] = ()) -> None:
        self.label = path
        text = _text_of(path)
        try:
            self._delimiter, header = self._layout(text, wanted)
            rows = [row for row in _rows(text, self._delimiter) if row.line > header.line]
        except csv.Error as error:
            raise UsageError(f"{path} is not a valid table: {error}") from None
        self.names = _names(header)
        while self.names and not self.names[-1]:
            self.names.pop()
        # In a single column, a pair of quotes is a missing value and not an empty row.
        is_single = len(self.names) == 1

        def is_data(row: _Row) -> bool:
            return any(row.cells) or (is_single and len(row.cells) == 1)

        rows = [row for row in rows if row.cells != header.cells]  # as in files that were joined
        self._rows = list(filter(is_data, rows))
        if not self._rows:
            raise UsageError(f"{path} has no rows under its header in line {header.line}")
        self._gaps = [row for row in rows if not is_data(row) and row.line < self._rows[-1].line]
        self._check_rows()

    def columns(self, patterns: Sequence[str]) -> list[int]:
        """The columns with these names, in this order. A name may have the wildcards * and ?."""
        chosen = []
        for pattern in patterns:
            found = _matching(pattern, self.names)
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
        for row in self._gaps:
            # Leaving out a row of missing values would shift all later tokens in time.
            if len(self.names) == 1 or (allow_missing and len(row.cells) > 1):
                raise UsageError(
                    f"{self.label}, line {row.line} is empty, which may or may not stand for "
                    "missing values; delete the line, or write NA in its cells"
                )
        return values.reshape(-1, len(columns))

    def _layout(self, text: str, wanted: Sequence[str]) -> tuple[str, _Row]:
        """The delimiter and the header row."""
        samples = {delimiter: _first_rows(text, delimiter) for delimiter in _DELIMITERS}
        if not any(samples.values()):
            raise UsageError(f"{self.label} is empty, or starts with a quote that is never closed")
        ranked = sorted(_DELIMITERS, key=lambda delimiter: -_agreement(samples[delimiter]))
        if not _agreement(samples[ranked[0]]):
            ranked = [","]
        named = ((d, _named_header(samples[d], wanted)) for d in ranked if wanted)
        delimiter, header = next(
            (found for found in named if found[1]), (ranked[0], _likely_header(samples[ranked[0]]))
        )
        if header is None:
            raise UsageError(
                f"{self.label} has no header: no row of names above a row with a number, "
                f"separated by commas, semicolons or tabs, in its first {_FIRST_ROWS} rows"
            )
        above = [row for row in samples[delimiter] if row.line == header.line - 1]
        if above and not wanted and len(list(filter(None, header.cells))) == 1:
            raise UsageError(
                f"{self.label} may have its header in line {header.line - 1} or {header.line}; "
                "name the column with --columns"
            )
        below = [row for row in samples[delimiter] if row.line > header.line]
        if delimiter == "," and len(header.cells) == 1 and any(len(r.cells) > 1 for r in below):
            return ";", header  # a single column with decimal commas
        return delimiter, header

    def _check_rows(self) -> None:
        for line, cells in self._rows:
            if any(cells[len(self.names) :]):
                raise UsageError(
                    f"{self.label}, line {line} has {len(cells)} cells, and the header has "
                    f"{len(self.names)}; a cell that holds a {self._delimiter!r} needs quotes"
                )
        line, cells = self._rows[-1]
        for column, cell in enumerate(cells):
            if _SUMMARY.fullmatch(cell) and self.texts([column]).count(cell) == 1:
                raise UsageError(f"{self.label}, line {line} is a row of {cell!r}; delete it")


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


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    lines = (line if line.strip(" \n") else "" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield _Row(line, [cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}; check its quotes") from None


def _first_rows(text: str, delimiter: str) -> list[_Row]:
    rows: list[_Row] = []
    with suppress(csv.Error):  # the quotes may well be wrong for this delimiter
        rows += itertools.islice((r for r in _rows(text, delimiter) if any(r.cells)), _FIRST_ROWS)
    return rows


def _agreement(rows: Sequence[_Row]) -> int:
    """How many rows have the most common number of cells, among the rows that have several."""
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values(), default=0)


def _named_header(rows: Sequence[_Row], wanted: Sequence[str]) -> _Row | None:
    return _widest(row for row in rows if all(_matching(name, _names(row)) for name in wanted))


def _likely_header(rows: Sequence[_Row]) -> _Row | None:
    """A row of names that stands right above numbers."""
    return _widest(
        row
        for row, below in itertools.pairwise(rows)
        if not any(map(is_number, row.cells))
        and any(is_number(cell) or (is_missing(cell) and cell) for cell in below.cells)
    )


def _widest(rows: Iterable[_Row]) -> _Row | None:
    """A title has fewer cells than the header."""
    return max(rows, key=lambda row: sum(map(bool, row.cells)), default=None)


def _names(header: _Row) -> list[str]:
    first, *others = header.cells
    return [first.removeprefix("# "), *others]  # as NumPy's savetxt writes it


def _matching(pattern: str, names: Sequence[str]) -> list[int]:
    """The places of the name itself; else of those that it matches in any case, as a pattern."""
    wild = pattern.casefold().replace("[", "[[]")  # brackets hold units
    return [at for at, name in enumerate(names) if name == pattern] or [
        at for at, name in enumerate(names) if name and fnmatch.fnmatchcase(name.casefold(), wild)
    ]
