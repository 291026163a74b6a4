"""What the writers of random GGUF models share."""

from contextlib import contextmanager

import gguf
import numpy as np

TYPES = {"f32": "F32", "f16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0"}


class Writer(gguf.GGUFWriter):
    def __init__(self, path, architecture, stored):
        super().__init__(path, architecture)
        self.rng, self.stored = np.random.default_rng(0), stored

    def tensor(self, name, values, kind="F32"):
        kind = gguf.GGMLQuantizationType[kind]
        self.add_tensor(name, gguf.quantize(np.asarray(values, np.float32), kind), raw_dtype=kind)

    def matrix(self, name, rows, columns):
        kind = "F16" if self.stored.startswith("q") and columns % 32 else TYPES[self.stored]
        values = self.rng.standard_normal((rows, columns), np.float32) / columns**0.5
        self.tensor(name, values, kind)


@contextmanager
def model_file(path, architecture, stored, vocab, width, layers):
    """Yields a writer that has the keys of every model, and then writes the file."""
    writer = Writer(path, architecture, stored)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocab)
    writer.add_tokenizer_model("none")
    writer.matrix("token_embd.weight", vocab, width)
    yield writer
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
