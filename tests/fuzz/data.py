"""The numbers that go into a node, and the comparison of those that come out."""

import gguf
import ml_dtypes
import numpy as np
from gguf_files import QUANTS, random_blocks, write_gguf

# Zero, two subnormals, the smallest normal, one, the largest number, infinity and NaN.
_MAGNITUDES = (0, 1, 0x12345, 0x00800000, 0x3F800000, 0x7F7FFFFF, 0x7F800000, 0x7FC00000)
SPECIALS = np.uint32([bits | sign for bits in _MAGNITUDES for sign in (0, 1 << 31)]).view("f4")
STORED_TYPES = (*("F32", "F16", "BF16") * 2, *QUANTS)


def draw(rng, shape, special=0.0):
    """`special` is the share of zeros, subnormals, infinities and NaNs."""
    values = np.asarray(0.7 * rng.standard_normal(shape), np.float32)
    chosen = rng.random(shape) < special
    values[chosen] = rng.choice(SPECIALS, np.count_nonzero(chosen))
    return values


def stored(weights, kind, folder):
    """What `bind` takes for weights stored as `kind`, and the float32 values that it holds."""
    if kind not in QUANTS or not weights:
        dtype = {"F16": np.float16, "BF16": ml_dtypes.bfloat16}.get(kind, np.float32)
        narrow = {name: array.astype(dtype) for name, array in weights.items()}
        return narrow, {name: array.astype(np.float32) for name, array in narrow.items()}
    tensors, values = {}, {}
    for name, array in weights.items():
        tensors[name] = values[name] = array.ravel()
        if array.size % (256 if kind.endswith("K") else 32) == 0:
            rng = np.random.default_rng(array.ravel()[:4].view(np.uint32))
            tensors[name] = random_blocks(rng, kind, (1, array.size))
            values[name] = gguf.dequantize(*tensors[name])
    return write_gguf(folder / "weights.gguf", tensors), values


def identity(values):
    """The bits that tell float32 values apart. All NaNs are one."""
    if values.dtype.kind == "i":
        return values
    return np.where(np.isnan(values), np.uint32(0x7FC00000), values.view(np.uint32))


def same_bits(actual, expected, what="values"):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{what}: shape {actual.shape}, not {expected.shape}"
    differ = identity(actual) != identity(expected)
    assert not differ.any(), (
        f"{what}: {differ.sum()} of {differ.size} differ; {np.argwhere(differ)[0].tolist()} is "
        f"{actual[differ][0]!s}, not {expected[differ][0]!s}"
    )


def same_tensors(actual, expected, what):
    assert actual.keys() == expected.keys(), f"{what}: {list(actual)}, not {list(expected)}"
    for name, tensor in expected.items():
        same_bits(actual[name], tensor, f"{what}: {name}")
