"""Names, text and data as C source. Nothing that a user wrote can leave its quotes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from string import Template

import numpy as np

_BYTES_A_LINE = 32
_NUMBERS_A_LINE = 16
_LINES_A_CHUNK = 2**15
_NOT_PLAIN = re.compile(rb'[^ -~]|["\\?]')  # two question marks would start a trigraph
_IN_COMMENTS = re.compile(r"[^ -~]|[\\?]|(?<=\*)/|(?<=/)\*")


def template_text(file_name: str) -> str:
    return (Path(__file__).with_name("templates") / file_name).read_text(encoding="utf-8")


def template(file_name: str, **fields: object) -> str:
    """The file's text, with each `$field` filled in."""
    return Template(template_text(file_name)).substitute(fields)


def comment(text: str) -> str:
    """One line of ASCII that is harmless inside a comment."""
    return _IN_COMMENTS.sub("_", " ".join(text.split()))


def string(text: str) -> str:
    """A literal of the text in UTF-8."""
    escaped = _NOT_PLAIN.sub(lambda found: b"\\%03o" % found[0][0], encoded(text))
    return f'"{escaped.decode()}"'


def encoded(text: str) -> bytes:
    return text.encode("utf-8", "backslashreplace")


def data(name: str, array: np.ndarray) -> Iterator[bytes]:
    """Defines `name` as the array's bytes.

    They form a string, which compilers read tens of times faster than a list of numbers, in as
    much less memory, and which keeps every NaN's bits.
    """
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    yield f"static const char {name}[{len(raw) + 1}] __attribute__((aligned(64))) =".encode()
    spellings = np.array([_shortest(bytes([number])) for number in range(256)], "S4")
    chunk = _BYTES_A_LINE * _LINES_A_CHUNK
    for start in range(0, max(len(raw), 1), chunk):
        spelled = spellings[raw[start : start + chunk]]
        spelled = np.pad(spelled.view("u4"), (0, -len(spelled) % _BYTES_A_LINE))
        lines = spelled.reshape(-1, _BYTES_A_LINE)
        opening, closing = (np.full((len(lines), 1), s, "S4").view("u4") for s in (b'\n"', b'"'))
        yield np.hstack([opening, lines, closing]).tobytes().replace(b"\0", b"")
    yield b";\n" if len(raw) else b' "";\n'


def numbers(name: str, array: np.ndarray) -> Iterator[bytes]:
    """Defines `name` as the bits of the array's elements. ISO C has no string that is so long."""
    kind = {1: "char", 2: "short", 4: "int"}[array.itemsize]
    words = np.ascontiguousarray(array).reshape(-1).view(f"u{array.itemsize}")
    floats = f" float values[{len(words)}];" * (
        array.itemsize == 4
    )  # so that it may be read as such
    members = f"unsigned {kind} bits[{len(words)}];{floats}"
    yield f"static const union {{ {members} }} {name} = {{{{".encode()
    for start in range(0, len(words), _NUMBERS_A_LINE):
        line = words[start : start + _NUMBERS_A_LINE].tolist()
        yield f"\n{','.join(map(hex, line))},".encode()
    yield b"}};\n"


def _shortest(byte: bytes) -> bytes:
    """A digit is escaped too, or it would lengthen the escape before it."""
    return b"\\%o" % byte[0] if byte.isdigit() or _NOT_PLAIN.match(byte) else byte
