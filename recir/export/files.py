"""An export's name, and the writing of its two files."""

from __future__ import annotations

import os
import re
import zlib
from pathlib import Path
from typing import Any

from recir._version import __version__
from recir.backends.c.text import template
from recir.backends.c.unit import Unit
from recir.errors import UsageError
from recir.export import header
from recir.formats.atomic import atomic_file
from recir.formats.paths import expanded
from recir.ir import Node

_LONGEST_NAME = 100
_KEYWORDS = """auto break case char const continue default do double else enum extern float for goto
    if inline int long register restrict return short signed sizeof static struct switch typedef
    union unsigned void volatile while"""


class Destination:
    """Checks the name and the folder before any work is done."""

    def __init__(self, folder: Any, name: Any) -> None:
        _check_name(name)
        path = os.fspath(folder) if isinstance(folder, str | os.PathLike) else None
        if not isinstance(path, str) or not path or "\0" in path:
            raise UsageError(f"expected the path of a folder to export to, got {folder!r:.60}")
        self._name, self._folder = name, Path(expanded(path))
        if os.path.exists(self._folder) and not os.path.isdir(self._folder):
            raise UsageError(f"cannot export to {path}: it is not a folder")

    def write(self, node: Node, unit: Unit, kind: str, **fields: object) -> tuple[Path, Path]:
        """`kind` names the templates of the public functions, and `fields` fill them in."""
        name = self._name
        fields |= {"name": name, "NAME": name.upper()}
        fields |= header.fields(node, name, has_weights=kind == "op")
        fields["functions"] = template(f"{kind}.h", **fields)
        # A header of another export would give the caller wrong sizes, so the C file refuses it.
        fields["stamp"] = zlib.crc32(f"{fields['functions']}{fields['tables']}".encode())
        opening = template("opening.c", version=__version__, **fields)
        closing = f"{fields['definitions']}\n{template(f'{kind}.c', **fields)}"

        paths = self._folder / f"{name}.h", self._folder / f"{name}.c"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make {self._folder}: {error.strerror}") from error
        # Both are written out before either replaces an older file.
        with atomic_file(paths[0]) as declarations:
            declarations.write(template("header.h", version=__version__, **fields).encode())
            declarations.flush()
            with atomic_file(paths[1]) as source:
                source.writelines(unit.chunks(opening, closing))
        return paths


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name):
        problem = "is no C identifier: use ASCII letters, digits and _, with no digit first"
    elif name in _KEYWORDS.split():
        problem = "is a keyword, and so no C identifier"
    elif re.match("_(_|[A-Z]|$)", name):
        problem = "is a C identifier that is reserved for the compiler"
    elif name.lower() == "stddef":
        problem = "would hide <stddef.h>, which the export includes"
    elif len(name) > _LONGEST_NAME:
        problem = f"is longer than {_LONGEST_NAME} characters"
    else:
        return
    raise UsageError(f"the name {name!r:.60} {problem}")
