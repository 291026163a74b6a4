"""The tensors of case files and of the adapter protocol: a shape, and 8 hex digits a value."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from recir.errors import UsageError


def encode(array: np.ndarray) -> dict[str, Any]:
    return {"shape": list(array.shape), "f32": array.astype(">f4").tobytes().hex()}


def encode_all(value: Any) -> Any:
    """Nested lists and dicts, with each array in them encoded."""
    if isinstance(value, dict):
        return {key: encode_all(member) for key, member in value.items()}
    if isinstance(value, list):
        return [encode_all(item) for item in value]
    return encode(value) if isinstance(value, np.ndarray) else value


def decode(tensor: Any, what: str) -> np.ndarray:
    members = tensor if isinstance(tensor, dict) else {}
    shape, digits = members.get("shape"), members.get("f32")
    if not isinstance(shape, list) or not isinstance(digits, str):
        raise UsageError(f'{what} must be {{"shape": [...], "f32": "<hex>"}}')
    if not all(type(size) is int and size >= 0 for size in shape):
        raise UsageError(f"the shape of {what} must hold integers from 0 up")
    if len(digits) != 8 * math.prod(shape):
        raise UsageError(f"{what} has {len(digits)} hex digits, not 8 for each value of {shape}")
    try:
        return np.frombuffer(bytes.fromhex(digits), ">f4").astype(np.float32).reshape(shape)
    except ValueError as error:
        raise UsageError(f"{what} cannot be read: {error}") from None


def decode_all(tensors: Any, what: str) -> dict[str, np.ndarray]:
    """An object of tensors by name. An absent one is empty."""
    named = members_of(tensors, what)
    return {name: decode(tensor, f"{name!r} of {what}") for name, tensor in named.items()}


def members_of(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise UsageError(f"{what} must be a JSON object")
    return value or {}
