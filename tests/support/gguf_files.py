"""Writes GGUF files for the tests, with the format's own library."""

import json

import gguf
import numpy as np

QUANTS = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
# Where the float16 numbers of a block lie, if not at its start.
_HALVES = {"Q2_K": (80, 82), "Q3_K": (108,), "Q6_K": (208,)}


def random_blocks(rng, name, shape, size=1.0):
    """Random bytes of a quantised type, as `write_gguf` takes them, with values of about `size`."""
    kind = gguf.GGMLQuantizationType[name]
    block, length = gguf.GGML_QUANT_SIZES[kind]
    raw = rng.integers(256, size=(np.prod(shape) // block, length), dtype=np.uint8)
    unit = size / 2 ** (int(name[1]) - 1) / (32 if block > 32 else 1)
    for at in _HALVES.get(name, (0,) if name.endswith("0") else (0, 2)):
        raw[:, at : at + 2] = rng.normal(0, unit, (len(raw), 1)).astype("<f2").view(np.uint8)
    return raw.reshape(*shape[:-1], -1), kind


def write_gguf(path, tensors, document=None, strings=(), **options):
    """A tensor is an array, or a pair of its stored bytes and its type."""
    writer = gguf.GGUFWriter(path, "test", **options)
    writer.add_array("tokenizer.ggml.tokens", ["a", "bc"])
    writer.add_array("tokenizer.ggml.scores", [0.5, 1.5])
    for key, value in dict(strings).items():
        writer.add_string(key, value)
    if document is not None:
        text = json.dumps(document) if isinstance(document, dict) else document
        writer.add_string("paperkiln.ir", text)
    for name, tensor in tensors.items():
        stored, kind = (tensor, None) if isinstance(tensor, np.ndarray) else tensor
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
