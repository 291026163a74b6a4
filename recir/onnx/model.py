"""Reading an ONNX file, with the onnx package's own reader."""

from __future__ import annotations

import os
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError

from recir.errors import UsageError
from recir.formats.paths import expanded

_OLDEST_OPSET = 9


def read_model(source: Any) -> onnx.ModelProto:
    """From a path or a `ModelProto`, with its external data loaded and its functions inlined."""
    if isinstance(source, onnx.ModelProto):
        model, name = source, "the model"
    elif isinstance(source, str | os.PathLike):
        model, name = _from_file(name := expanded(source)), name
    else:
        raise UsageError(f"a model is a path or a ModelProto, not a {type(source).__name__}")
    if not model.graph.output or not model.opset_import:
        raise UsageError(f"{name} is damaged or is not an ONNX model: it has no graph or no opset")
    if opset_of(model) > onnx.defs.onnx_opset_version():
        raise UsageError(f"{name} has opset {opset_of(model)}, which needs a newer onnx package")
    try:
        if model.functions:
            model = onnx.inliner.inline_local_functions(model, convert_version=True)
        if opset_of(model) < _OLDEST_OPSET:
            model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    except Exception as error:  # onnx raises many kinds
        raise UsageError(
            f"{name} cannot be brought into a plain form of opset 9 or later: {error}"
        ) from None
    return model


def opset_of(model: onnx.ModelProto) -> int:
    versions = (opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx"))
    return max(versions, default=_OLDEST_OPSET)


def _from_file(path: str) -> onnx.ModelProto:
    try:
        model = onnx.load_model(path, "protobuf", load_external_data=False)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, ValueError):
        raise UsageError(f"{path} is damaged or is not an ONNX model") from None
    try:
        onnx.load_external_data_for_model(model, os.path.dirname(os.path.abspath(path)))
    except Exception as error:  # onnx raises many kinds
        raise UsageError(
            f"cannot read the external data of {path}, which has to be whole, and in a plain file "
            f"inside the model's folder: {error}"
        ) from None
    return model
