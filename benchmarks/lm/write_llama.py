"""Writes a Llama with random weights, as llama.cpp's converter lays one out.

    python -m benchmarks.lm.write_llama OUT.gguf [f32|f16|q8_0|q4_0]

The sizes are those of SmolLM2-135M. The file has no tokenizer.
"""

import sys

import gguf
import numpy as np

from benchmarks.lm.write_mamba import TYPES


def write(path, stored="f16", vocab=49152, d=576, layers=30, heads=9, kv_heads=3, wide=1536):
    rng, shared = np.random.default_rng(0), d // heads * kv_heads
    kind, writer = gguf.GGMLQuantizationType[TYPES[stored]], gguf.GGUFWriter(path, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(d)
    writer.add_feed_forward_length(wide)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(1e5)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocab)
    writer.add_tokenizer_model("none")

    def matrix(name, rows, columns):
        values = rng.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)

    def norm(name):
        writer.add_tensor(f"{name}.weight", rng.uniform(0.5, 1.5, d).astype(np.float32))

    rows = {"attn_q": d, "attn_k": shared, "attn_v": shared, "attn_output": d}
    rows |= {"ffn_gate": wide, "ffn_up": wide}
    matrix("token_embd", vocab, d)
    norm("output_norm")
    for i in range(layers):
        norm(f"blk.{i}.attn_norm")
        norm(f"blk.{i}.ffn_norm")
        for name, count in rows.items():
            matrix(f"blk.{i}.{name}", count, d)
        matrix(f"blk.{i}.ffn_down", d, wide)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:3])
