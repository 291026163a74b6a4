"""The numbers in a table's cells, as people and spreadsheets write them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from recir.errors import UsageError
from recir.formats.arrays import as_float32

_MISSING = frozenset(["", "-", "na", "n/a", "#n/a", "#na", "<na>", "nan", "null", "none"])
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_GROUPING = " '\u00a0\u2009\u2019\u202f"
_MINUS = "\u2212"
_EXACT_INTEGERS = 2**24


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?:[{other}{_GROUPING}]\d{{3}})+"
    digits = rf"(?:\d+|{grouped})(?:[{mark}]\d*)?|[{mark}]\d+"
    return re.compile(rf"[+\-{_MINUS}]?(?:{digits})(?:[eE][+-]?\d+)?", re.ASCII)


_OTHER = {".": ",", ",": "."}
_PATTERNS = {mark: _number_pattern(mark, other) for mark, other in _OTHER.items()}


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in (*_PATTERNS.values(), _INFINITY))


def decimal_mark(cells: Sequence[str], delimiter: str, place: Callable[[int], str]) -> str:
    """Whether the cells have a decimal point or a decimal comma. Raises if they do not tell."""
    undecided = None
    for at, cell in enumerate(cells):
        if "." in cell or "," in cell:
            marks = [mark for mark, pattern in _PATTERNS.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0]
            if marks and undecided is None:
                undecided = at
    usual = "," if delimiter == ";" else "."
    if undecided is None:
        return usual
    # Each mark has three digits behind it. That is a fixed number of decimals if all cells have it.
    marked = (usual in cell for cell in cells if any(map(str.isdigit, cell)))
    if not any(_OTHER[usual] in cell for cell in cells) and (delimiter == "," or all(marked)):
        return usual
    raise UsageError(
        f"{place(undecided)}: {cells[undecided]!r} may have a decimal mark or a thousands "
        "separator; say what the decimal mark is with --decimal . or --decimal ,"
    )


def numbers(cells: Sequence[str], mark: str, place: Callable[[int], str]) -> np.ndarray:
    """The float32 value of each cell, and NaN for a missing one. `place` names a cell."""
    pattern = _PATTERNS[mark]
    plain = str.maketrans({mark: ".", _MINUS: "-"} | dict.fromkeys(_OTHER[mark] + _GROUPING))

    def value(at: int, cell: str) -> float:
        if pattern.fullmatch(cell):
            text = cell.translate(plain)
            number = float(text)
            if math.isinf(number):
                raise UsageError(f"{place(at)} has a number too large for float32; scale it first")
            if abs(number) >= _EXACT_INTEGERS:
                as_float32([int(text) if text.lstrip("+-").isdigit() else number], place(at))
            return number
        if _INFINITY.fullmatch(cell):
            return float(cell)
        if is_missing(cell):
            return math.nan
        fault = f"does not have the decimal mark {mark!r}" if is_number(cell) else "is not a number"
        raise UsageError(f"{place(at)}: {cell!r:.60} {fault}")

    return as_float32(np.fromiter(map(value, range(len(cells)), cells), np.float64), "the table")
