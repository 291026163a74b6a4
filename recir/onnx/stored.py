"""Imported graphs in the disk cache, beside the kernels."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy

from recir._version import __version__
from recir.backends.numba import cache
from recir.onnx.interface import Interface

Lowered = tuple[dict[str, Any], dict[str, np.ndarray]]


def key_of(model: onnx.ModelProto, interface: Interface) -> str:
    """It covers the model with its external data, the options, and the importer's own source."""
    fixed = {name: (value.shape, value.tobytes()) for name, value in interface.constants.items()}
    options = interface.inputs, interface.state, interface.lengths, fixed
    digest = hashlib.sha256(repr((__version__, onnx.__version__, options)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    digest.update(model.SerializeToString())
    return digest.hexdigest()


def read(key: str) -> Lowered | None:
    content = cache.read(key)
    if content is None:
        return None
    node, _, weights = content.partition(b"\n")
    return json.loads(node), safetensors.numpy.load(weights)


def write(key: str, lowered: Lowered) -> None:
    node, weights = lowered
    cache.write(key, json.dumps(node).encode() + b"\n" + safetensors.numpy.save(weights))
