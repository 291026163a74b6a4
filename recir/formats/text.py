"""A user's text, made safe to show."""

from __future__ import annotations

import re

# Controls but for tab and newline, marks that reorder a line, and lone surrogates.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out what a terminal would obey, as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def spreadsheet_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    shown = printable(text)
    return f"'{shown}" if shown.lstrip().startswith(tuple("=+-@")) else shown
