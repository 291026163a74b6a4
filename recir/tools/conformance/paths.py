"""A case names a file from its own folder or from one above, such as the suite's."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from recir.tools.conformance.evaluation import Unsupported


def beside(name: Any, folder: Path) -> Path | None:
    if not isinstance(name, str):
        return None
    folder = folder.resolve()
    return next((f / name for f in (folder, *folder.parents) if os.path.isfile(f / name)), None)


def needed(name: Any, folder: Path) -> Any:
    """The file that a name stands for. Null, or a document in its place, stays as it is."""
    if name is None or isinstance(name, dict):
        return name
    if (path := beside(name, folder)) is None:
        raise Unsupported(f"{name} is not here")
    return path
