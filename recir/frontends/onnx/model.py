"""Reading an ONNX file, with the onnx package's own reader."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import uses_external_data

from recir import inputs
from recir.errors import LimitError, UsageError

_OLDEST_OPSET = 9
_MOST_WEIGHTS = 2**27


def given(model: Any) -> onnx.ModelProto:
    if not isinstance(model, onnx.ModelProto):
        raise UsageError(f"a model is a path or a ModelProto, not a {type(model).__name__}")
    if any(map(uses_external_data, _checked_tensors(model, "the model"))):
        raise UsageError("the model's external data is not loaded: give the path of its file")
    return _plain(model, "the model")


def from_file(content: bytes, path: str) -> tuple[onnx.ModelProto, bool]:
    """The model with its external data, and whether the file had all of it."""
    try:
        model = onnx.load_model_from_string(content)
    except (DecodeError, ValueError):
        raise UsageError(f"{path} is damaged or is not an ONNX model") from None
    external = list(filter(uses_external_data, _checked_tensors(model, path)))
    folder = os.path.dirname(os.path.abspath(path))
    for name in {e.value for t in external for e in t.external_data if e.key == "location"}:
        inputs.note(os.path.join(folder, name))
    try:
        onnx.load_external_data_for_model(model, folder)
    except Exception as error:  # onnx raises many kinds
        raise UsageError(
            f"cannot read the external data of {path}, which has to be whole, and in a plain file "
            f"inside the model's folder: {error}"
        ) from None
    return _plain(model, path), not external


def _plain(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    """With its functions inlined, and in an opset that has lowerings."""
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


def constant_of(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        onnx.checker.check_tensor(tensor)
        return onnx.numpy_helper.to_array(tensor)
    except Exception as error:  # onnx and NumPy raise many kinds
        cause = str(error).split(". ")[0]
        raise UsageError(f"the tensor {tensor.name!r} is damaged: {cause}") from None


def _checked_tensors(model: onnx.ModelProto, name: str) -> list[onnx.TensorProto]:
    tensors = list(_tensors_in(model.graph, name))
    tensors += (t for function in model.functions for t in _tensors_in(function, name))
    if sum(max(math.prod(tensor.dims), 0) for tensor in tensors) > _MOST_WEIGHTS:
        raise LimitError(f"the tensors of {name} have more than 2^27 elements together")
    return tensors


def _tensors_in(message: Message, name: str) -> Iterator[onnx.TensorProto]:
    """It also finds names that are not UTF-8, which protobuf gives as bytes."""
    if isinstance(message, onnx.TensorProto):
        yield message
        fields = [(message.DESCRIPTOR.fields_by_name["name"], message.name)]  # spares the data
    else:
        fields = message.ListFields()
    for field, value in fields:
        if field.type == field.TYPE_MESSAGE and field.name != "value_info":
            for item in [value] if isinstance(value, Message) else value:
                yield from _tensors_in(item, name)
        elif field.type == field.TYPE_STRING and field.name != "doc_string":
            texts = [value] if isinstance(value, str | bytes) else value
            if any(isinstance(text, bytes) for text in texts):
                raise UsageError(f"{name} is damaged: it has a name that is not UTF-8")
