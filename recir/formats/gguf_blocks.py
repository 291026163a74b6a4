"""Takes apart the bytes of GGUF's quantised blocks."""

from __future__ import annotations

import numpy as np

from recir.formats.quantised import CODES, IN_GGUF, MINIMUM, SCALE, SUBMINIMA, SUBSCALES

# The bytes of each part of a block, in the file's order.
_PARTS = {
    "Q4_0": {SCALE: 2, "low": 16},
    "Q4_1": {SCALE: 2, MINIMUM: 2, "low": 16},
    "Q5_0": {SCALE: 2, "high": 4, "low": 16},
    "Q5_1": {SCALE: 2, MINIMUM: 2, "high": 4, "low": 16},
    "Q2_K": {"groups": 16, "low": 64, SCALE: 2, MINIMUM: 2},
    "Q3_K": {"high": 32, "low": 64, "groups": 12, SCALE: 2},
    "Q4_K": {SCALE: 2, MINIMUM: 2, "groups": 12, "low": 128},
    "Q5_K": {SCALE: 2, MINIMUM: 2, "groups": 12, "high": 32, "low": 128},
    "Q6_K": {"low": 128, "high": 64, "groups": 16, SCALE: 2},
}


def decoded(data: np.ndarray, type_name: str) -> np.ndarray:
    """The blocks of a type in `IN_GGUF`, from a row of bytes for each."""
    kind = IN_GGUF[type_name]
    if kind.bits == 8:
        return data.reshape(-1).view(kind.dtype.newbyteorder("<"))
    sizes = _PARTS[type_name]
    parts = dict(zip(sizes, np.split(data, np.cumsum([*sizes.values()])[:-1], 1), strict=True))
    blocks, is_k = np.empty(len(data), kind.dtype), kind.block > kind.group

    low_bits = 8 * sizes["low"] // kind.block
    codes = _fields(parts["low"], low_bits, 64 if kind.bits == 6 else 32 if is_k else 16)
    if "high" in parts:
        codes |= _fields(parts["high"], kind.bits - low_bits, 32 if is_k else 1) << low_bits
    blocks[CODES] = codes.view(np.int8) + np.int8(kind.codes.start)

    blocks[SCALE] = parts[SCALE].view("<f2")
    if kind.has_minima:  # Q4_1 and Q5_1 add theirs
        blocks[MINIMUM] = parts[MINIMUM].view("<f2") if is_k else -parts[MINIMUM].view("<f2")
    for name, values in _groups(parts["groups"], kind.bits).items() if is_k else ():
        blocks[name] = values.view(np.int8)
    return blocks


def _groups(data: np.ndarray, bits: int) -> dict[str, np.ndarray]:
    """The subscales and subminima of the K-quant whose codes have so many bits."""
    if bits == 2:
        return {SUBSCALES: data & 15, SUBMINIMA: data >> 4}
    if bits == 3:
        return {SUBSCALES: (_fields(data[:, :8], 4, 8) | _fields(data[:, 8:], 2, 4) << 4) - 32}
    if bits == 6:
        return {SUBSCALES: data}
    # Each has six bits. The last four borrow the two that the first four leave in their bytes.
    first, rest = data[:, :8], _fields(data[:, 8:], 4, 4)
    both = np.concatenate([x.reshape(-1, 2, 4) for x in (first & 63, rest | first >> 6 << 4)], 2)
    return {SUBSCALES: both[:, 0], SUBMINIMA: both[:, 1]}


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` bytes hold that many fields in their lowest bits, and the next ones above."""
    runs = data.reshape(len(data), -1, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & 2**bits - 1
    return fields.reshape(len(data), -1)
