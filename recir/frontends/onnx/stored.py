"""Imported graphs in the disk cache.

Finding one needs no `import onnx`, which takes longer than the rest of a cached load. An entry is a
pickle. It lies beside machine code, under the same checksum, and is as trusted.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from recir import ir
from recir._version import __version__
from recir.errors import missing_extra
from recir.runtime import cache

Lowered = tuple[ir.Node, dict[str, np.ndarray]]

_ONNX = importlib.util.find_spec("onnx")
if _ONNX is None or _ONNX.origin is None:
    raise missing_extra("onnx", "onnx")
_INSTALLED = os.stat(_ONNX.origin).st_mtime_ns


def key_of(model: bytes, options: dict[str, Any]) -> str:
    """The cache key of an imported graph.

    It covers the importer's and the IR's source, and is empty unless options are plain data.
    """
    try:
        text = json.dumps(
            [__version__, np.__version__, _INSTALLED, options], default=_plain, sort_keys=True
        )
    except (TypeError, ValueError, RuntimeError):
        return ""
    digest = hashlib.sha256(text.encode())
    for source in sorted(p for f in (__file__, ir.__file__) for p in Path(f).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    digest.update(model)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else np.asarray(value).tolist()


def read(key: str) -> Lowered | None:
    content = cache.read(key, "graph") if key else None
    return None if content is None else pickle.loads(content)


def write(key: str, lowered: Lowered) -> None:
    if key:
        cache.write(key, pickle.dumps(lowered), "graph")
