"""Bytes to text, for every text format."""

from __future__ import annotations

import json


def decoded(content: bytes | bytearray) -> str:
    """The text of UTF-8, UTF-16, UTF-32 or Windows-1252 bytes, without a byte order mark."""
    # It tries encodings in order. A statistical detector misreads some valid UTF-8.
    from bs4 import UnicodeDammit

    encodings = [json.detect_encoding(content), "cp1252"]
    text = UnicodeDammit(bytes(content), user_encodings=encodings).unicode_markup if content else ""
    return text or ""
