"""Writes a Mamba language model with random weights, as llama.cpp's converter lays one out.

    python -m benchmarks.lm.write_mamba OUT.gguf [f32|f16|q8_0]

The sizes are those of Mamba-130m. The file has no tokenizer and no `paperkiln.ir`.
"""

import sys

import gguf
import numpy as np

TYPES = {"f32": "F32", "f16": "F16", "q8_0": "Q8_0"}


def write(path, stored="f32", vocab=50280, d=768, layers=24, state=16, taps=4):
    rng, inner, rank = np.random.default_rng(0), 2 * d, -(-d // 16)
    writer = gguf.GGUFWriter(path, "mamba")
    writer.add_context_length(2**20)
    writer.add_embedding_length(d)
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_block_count(layers)
    writer.add_ssm_conv_kernel(taps)
    writer.add_ssm_inner_size(inner)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(rank)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocab)
    writer.add_tokenizer_model("none")

    def add(name, values, kind="F32"):
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(np.asarray(values, np.float32), kind), raw_dtype=kind)

    def matrix(name, rows, columns):
        kind = "F16" if stored == "q8_0" and columns % 32 else TYPES[stored]
        add(name, rng.standard_normal((rows, columns), np.float32) / columns**0.5, kind)

    matrix("token_embd.weight", vocab, d)
    add("output_norm.weight", np.ones(d))
    for i in range(layers):
        add(f"blk.{i}.attn_norm.weight", rng.uniform(0.5, 1.5, d))
        matrix(f"blk.{i}.ssm_in.weight", 2 * inner, d)
        add(f"blk.{i}.ssm_conv1d.weight", rng.uniform(-0.5, 0.5, (inner, taps)))
        add(f"blk.{i}.ssm_conv1d.bias", rng.uniform(-0.1, 0.1, inner))
        matrix(f"blk.{i}.ssm_x.weight", rank + 2 * state, inner)
        matrix(f"blk.{i}.ssm_dt.weight", inner, rank)
        add(f"blk.{i}.ssm_dt.bias", rng.uniform(-5, -2, inner))
        add(f"blk.{i}.ssm_a", -rng.uniform(1, state, (inner, state)))
        add(f"blk.{i}.ssm_d", np.ones(inner))
        matrix(f"blk.{i}.ssm_out.weight", d, inner)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:3])
