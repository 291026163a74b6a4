"""Splits a table's text into rows, and finds its delimiter and its header."""

from __future__ import annotations

import csv
import fnmatch
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from recir.errors import UsageError
from recir.formats.csv_numbers import is_missing, is_number

_DELIMITERS = "\t;|,"  # a tie goes to the first, since a comma may also be a decimal mark
_FIRST_ROWS = 200  # the header is among these


class Row(NamedTuple):
    line: int
    cells: list[str]


def rows_of(text: str, delimiter: str) -> Iterator[Row]:
    lines = (line if line.strip(" \n") else "" for line in io.StringIO(text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            yield Row(line, [cell.strip() for cell in cells])
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}; check its quotes") from None


def names_in(header: Row) -> list[str]:
    """The names of the columns, up to the last that has one."""
    first, *others = header.cells[: _width(header)]
    return [first.removeprefix("# "), *others]  # as NumPy's savetxt writes it


def matching(pattern: str, names: Sequence[str]) -> list[int]:
    """The columns with exactly this name, or else those that it matches as a caseless pattern."""
    wild = pattern.casefold().replace("[", "[[]")  # brackets hold units
    return [at for at, name in enumerate(names) if name == pattern] or [
        at for at, name in enumerate(names) if name and fnmatch.fnmatchcase(name.casefold(), wild)
    ]


def find_header(text: str, wanted: Sequence[str], label: str) -> tuple[str, Row]:
    """The delimiter and the header row. `wanted` are names or patterns that the header has."""
    samples = {delimiter: _first_rows(text, delimiter) for delimiter in _DELIMITERS}
    if not any(samples.values()):
        raise UsageError(f"{label} is empty, or starts with a quote that is never closed")
    ranked = sorted(_DELIMITERS, key=lambda delimiter: -_agreement(samples[delimiter]))
    if not _agreement(samples[ranked[0]]):
        ranked = [","]
    wanted = [name for name in wanted if name.strip("*?")]  # wildcards alone match any row
    named = ((d, _named_header(samples[d], wanted)) for d in ranked if wanted)
    delimiter, header = next(
        (found for found in named if found[1]), (ranked[0], _likely_header(samples[ranked[0]]))
    )
    if header is None:
        raise UsageError(
            f"{label} has no header, which is a line of names above a line with a number, in its "
            f"first {_FIRST_ROWS} lines; add one, or if its names are numbers, list them with "
            "--columns"
        )
    header = next(row for row in samples[delimiter] if row.cells == header.cells)  # not a repeat
    above = [row for row in samples[delimiter] if row.line < header.line]
    below = [row for row in samples[delimiter] if row.line > header.line]
    if not wanted or any(map(is_number, header.cells)):
        _refuse_data_above(header, above, below, label)
    if delimiter == "," and len(header.cells) == 1 and any(len(row.cells) > 1 for row in below):
        return ";", header  # a single column with decimal commas
    return delimiter, header


def _refuse_data_above(header: Row, above: list[Row], below: list[Row], label: str) -> None:
    """The lines above the header are dropped as a title, so none of them may look like data."""
    numeric = _numeric_columns(below[0]) if below else set()
    for row in above:
        is_like_data = numeric and numeric <= _numeric_columns(row)
        if is_like_data or all(map(is_number, filter(None, row.cells))):
            raise UsageError(
                f"{label} has numbers in line {row.line}, above what seems to be its header in "
                f"line {header.line}; put a line of names above the data, and list them with "
                "--columns"
            )
    if above and above[-1].line == header.line - 1 and _width(header) == 1:
        raise UsageError(
            f"{label} may have its header in line {header.line - 1} or {header.line}; "
            "name the column with --columns"
        )


def _first_rows(text: str, delimiter: str) -> list[Row]:
    rows: list[Row] = []
    with suppress(csv.Error):  # the quotes may well be wrong for this delimiter
        rows += itertools.islice((r for r in rows_of(text, delimiter) if any(r.cells)), _FIRST_ROWS)
    return rows


def _agreement(rows: Sequence[Row]) -> int:
    """How many rows have the most common number of cells, among the rows that have several."""
    return max(Counter(len(row.cells) for row in rows if len(row.cells) > 1).values(), default=0)


def _named_header(rows: Sequence[Row], wanted: Sequence[str]) -> Row | None:
    """The first row that has the wanted names with numbers under them, or else the widest."""
    candidates = []
    for row, below in itertools.zip_longest(rows, rows[1:]):
        found = [matching(name, names_in(row)) for name in wanted]
        if all(found):
            if below and _numeric_columns(below).intersection(itertools.chain(*found)):
                return row
            candidates.append(row)
    return _widest(candidates)


def _likely_header(rows: Sequence[Row]) -> Row | None:
    """A row of names that stands right above numbers."""
    return _widest(
        row
        for row, below in itertools.pairwise(rows)
        if not any(map(is_number, row.cells)) and _numeric_columns(below)
    )


def _numeric_columns(row: Row) -> set[int]:
    """Where the row has a number, or a word for a missing one."""
    cells = enumerate(row.cells)
    return {at for at, cell in cells if is_number(cell) or (cell and is_missing(cell))}


def _widest(rows: Iterable[Row]) -> Row | None:
    """The first of the widest rows, since a title has fewer cells than the header."""
    return max(rows, key=_width, default=None)


def _width(row: Row) -> int:
    """The number of cells up to the last that is not empty."""
    return max(at for at, cell in enumerate(row.cells, 1) if cell)
