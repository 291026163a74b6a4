"""Writes GGUF files for the tests, with the format's own library."""

import json

import gguf
import numpy as np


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
