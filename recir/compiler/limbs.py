"""How kernels hold a 64-bit integer: as three limbs, each a whole number in a float32.

The two low limbs have 21 bits and are never negative. The high one has the sign and the rest.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from recir.ir import Tensor

LIMB_BITS = 21


def limb_names(tensor: str) -> list[str]:
    """The float tensors that stand for an integer one, from the low limb up."""
    return [f"{tensor}%{number}" for number in range(3)]


def stored_tensors(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The float tensors in which kernels hold these: three limbs for each one of integers."""
    return [
        Tensor(name, tensor.indices)
        for tensor in tensors
        for name in (limb_names(tensor.name) if tensor.is_integer else [tensor.name])
    ]


def tensor_of(name: str) -> str:
    """The node's tensor that a limb is a part of. Any other name is given back as it is."""
    return name.partition("%")[0]


def limbs_of(whole: Any) -> list[Any]:
    """The limbs of a Python integer in the range of an int64, or of an array of them."""
    mask = 2**LIMB_BITS - 1
    return [whole & mask, whole >> LIMB_BITS & mask, whole >> 2 * LIMB_BITS]


def joined(limbs: Sequence[np.ndarray]) -> np.ndarray:
    low, middle, high = (limb.astype(np.int64) for limb in limbs)
    return low + (middle << LIMB_BITS) + (high << 2 * LIMB_BITS)


def with_limbs(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The arrays, and the limbs of those that hold integers."""
    return dict(arrays) | {
        limb: np.asarray(values, np.float32)
        for name, array in arrays.items()
        if array.dtype.kind == "i"
        for limb, values in zip(limb_names(name), limbs_of(array), strict=True)
    }
