"""Reading an ONNX file, with the onnx package's own reader."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx.external_data_helper import uses_external_data

from recir import inputs
from recir.errors import LimitError, UsageError
from recir.frontends.onnx.conversion import converted

_MOST_WEIGHTS = 2**27


def given(model: Any) -> onnx.ModelProto:
    if not isinstance(model, onnx.ModelProto):
        raise UsageError(f"a model is a path or a ModelProto, not {type(model).__name__}")
    if any(map(uses_external_data, _checked_tensors(model, "the model"))):
        raise UsageError("the model's external data is not loaded: give the path of its file")
    return converted(model, "the model")


def from_file(content: bytes, path: str) -> tuple[onnx.ModelProto, bool]:
    """The model with its external data, and whether the file had all of it."""
    try:
        model = onnx.load_model_from_string(content)
    except (DecodeError, ValueError):
        raise UsageError(f"{path} is damaged or is not an ONNX model") from None
    external = list(filter(uses_external_data, _checked_tensors(model, path)))
    for tensor in external:
        try:
            tensor.raw_data = _external_bytes(tensor, path)
        except (OSError, ValueError) as error:
            raise UsageError(
                f"cannot read the external data of {path}, which has to be whole, and in a plain "
                f"file inside the model's folder: {error}"
            ) from None
        tensor.data_location = onnx.TensorProto.DEFAULT
        del tensor.external_data[:]
    return converted(model, path), not external


def _external_bytes(tensor: onnx.TensorProto, path: str) -> bytes:
    """Reads a tensor's external data.

    If the model is a link, as in the Hugging Face cache, its data may lie where that leads.
    """
    entry = {pair.key: pair.value for pair in tensor.external_data}
    location, folder = entry.get("location", ""), Path(path).absolute().parent
    inputs.note(os.path.join(folder, location))
    found, homes = Path(os.path.realpath(folder / location)), (folder, Path(path).resolve().parent)
    is_inside = any(found.is_relative_to(home.resolve()) for home in homes)
    if os.path.isabs(location) or ".." in Path(location).parts or not is_inside:
        raise ValueError(f"{location!r} leads out of it")
    if not found.is_file():
        raise ValueError(f"{location!r} is not a file")
    size, offset = found.stat().st_size, int(entry.get("offset", 0))
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"the tensor {tensor.name!r} has no known type")
    most = math.prod(tensor.dims) * onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    length = int(entry.get("length", min(most, size - offset)))
    if length > most:
        raise ValueError(f"the tensor {tensor.name!r} has room for {most} bytes, not {length}")
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(
            f"{location!r} has {size} bytes, and a tensor takes {length} from {offset}"
        )
    with found.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def constant_of(tensor: onnx.TensorProto) -> np.ndarray:
    try:
        onnx.checker.check_tensor(tensor)
        return onnx.numpy_helper.to_array(tensor)
    except Exception as error:  # onnx and NumPy raise many kinds
        cause = str(error).split(". ")[0]
        raise UsageError(f"the tensor {tensor.name!r} is damaged: {cause}") from None


def initializers_of(graph: onnx.GraphProto) -> dict[str, np.ndarray]:
    found = {tensor.name: constant_of(tensor) for tensor in graph.initializer}
    for sparse in graph.sparse_initializer:
        name, values, at = sparse.values.name, *map(constant_of, (sparse.values, sparse.indices))
        if math.prod(sparse.dims) > _MOST_WEIGHTS:
            raise LimitError(f"the tensor {name!r} has more than 2^27 elements")
        try:
            found[name] = dense = np.zeros(sparse.dims, values.dtype)
            dense.flat[np.ravel_multi_index(tuple(at.T), dense.shape) if at.ndim > 1 else at] = (
                values
            )
        except (IndexError, TypeError, ValueError) as error:
            raise UsageError(f"the tensor {name!r} is damaged: {error}") from None
    return found


def _checked_tensors(model: onnx.ModelProto, name: str) -> list[onnx.TensorProto]:
    tensors = list(_tensors_in(model.graph, name))
    tensors += (t for function in model.functions for t in _tensors_in(function, name))
    if sum(max(math.prod(tensor.dims), 0) for tensor in tensors) > _MOST_WEIGHTS:
        raise LimitError(f"the tensors of {name} have more than 2^27 elements together")
    return tensors


def _tensors_in(message: Message, name: str) -> Iterator[onnx.TensorProto]:
    """The tensors in a message, at any depth.

    It also finds names that are not UTF-8, which protobuf gives as bytes.
    """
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
