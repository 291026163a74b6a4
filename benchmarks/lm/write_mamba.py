"""Writes a Mamba language model with random weights, as llama.cpp's converter lays one out.

    python -m benchmarks.lm.write_mamba OUT.gguf [f32|f16|q8_0|q4_0] [mamba|mamba2]

The sizes are those of Mamba-130m or Mamba2-130m. The file has no tokenizer and no `paperkiln.ir`.
"""

import sys

import gguf
import numpy as np

TYPES = {"f32": "F32", "f16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0"}


def write(path, stored="f32", family="mamba", vocab=50280, d=768, layers=24, taps=4):
    rng, inner = np.random.default_rng(0), 2 * d
    state, rank = (16, -(-d // 16)) if family == "mamba" else (128, inner // 64)
    writer = gguf.GGUFWriter(path, family)
    if family == "mamba2":
        writer.add_ssm_group_count(1)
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
        kind = "F16" if stored.startswith("q") and columns % 32 else TYPES[stored]
        add(name, rng.standard_normal((rows, columns), np.float32) / columns**0.5, kind)

    def convolution(stem, channels):
        add(f"{stem}conv1d.weight", rng.uniform(-0.5, 0.5, (channels, taps)))
        add(f"{stem}conv1d.bias", rng.uniform(-0.1, 0.1, channels))

    def mamba(stem):
        matrix(f"{stem}in.weight", 2 * inner, d)
        convolution(stem, inner)
        matrix(f"{stem}x.weight", rank + 2 * state, inner)
        matrix(f"{stem}dt.weight", inner, rank)
        add(f"{stem}dt.bias", rng.uniform(-5, -2, inner))
        add(f"{stem}a", -rng.uniform(1, state, (inner, state)))
        add(f"{stem}d", np.ones(inner))

    def mamba2(stem):
        matrix(f"{stem}in.weight", 2 * inner + 2 * state + rank, d)
        convolution(stem, inner + 2 * state)
        add(f"{stem}dt.bias", rng.uniform(-5, -2, rank))
        add(f"{stem}a", -rng.uniform(1, 16, (rank, 1)))
        add(f"{stem}d", np.ones((rank, 1)))
        add(f"{stem}norm.weight", np.ones((1, inner)))

    mixer = mamba if family == "mamba" else mamba2
    matrix("token_embd.weight", vocab, d)
    add("output_norm.weight", np.ones(d))
    for i in range(layers):
        add(f"blk.{i}.attn_norm.weight", rng.uniform(0.5, 1.5, d))
        mixer(f"blk.{i}.ssm_")
        matrix(f"blk.{i}.ssm_out.weight", d, inner)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:4])
