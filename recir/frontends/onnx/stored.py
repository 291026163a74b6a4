"""Imported graphs in the disk cache, beside the kernels. Finding one needs no `import onnx`, which
takes longer than the rest of a cached load."""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from recir._version import __version__
from recir.errors import missing_extra
from recir.runtime import cache

Lowered = tuple[dict[str, Any], dict[str, np.ndarray]]

_ONNX = importlib.util.find_spec("onnx")
if _ONNX is None or _ONNX.origin is None:
    raise missing_extra("onnx", "onnx")
_INSTALLED = os.stat(_ONNX.origin).st_mtime_ns


def key_of(model: bytes, options: dict[str, Any]) -> str:
    """It also covers the importer's own source. It is empty for options that are not plain data."""
    try:
        text = json.dumps([__version__, _INSTALLED, options], default=_plain, sort_keys=True)
    except (TypeError, ValueError, RuntimeError):
        return ""
    digest = hashlib.sha256(text.encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    digest.update(model)
    return digest.hexdigest()


def _plain(value: Any) -> Any:
    return dict(value) if isinstance(value, Mapping) else np.asarray(value).tolist()


def read(key: str) -> Lowered | None:
    content = cache.read(key, "graph") if key else None
    if content is None:
        return None
    node, _, weights = content.partition(b"\n")
    return json.loads(node), safetensors.numpy.load(weights)


def write(key: str, lowered: Lowered) -> None:
    node, weights = lowered
    if key:
        content = json.dumps(node).encode() + b"\n" + safetensors.numpy.save(weights)
        cache.write(key, content, "graph")
