"""Writes a Mamba language model with random weights, as llama.cpp's converter lays one out.

    python -m benchmarks.lm.write_mamba OUT.gguf [f32|f16|q8_0|q4_0] [mamba|mamba2]

The sizes are those of Mamba-130m or Mamba2-130m. The file has no tokenizer and no `paperkiln.ir`.
"""

import sys

import numpy as np

from benchmarks.lm.writer import model_file


def write(path, stored="f32", family="mamba", vocab=50280, d=768, layers=24, taps=4):
    inner = 2 * d
    state, rank = (16, -(-d // 16)) if family == "mamba" else (128, inner // 64)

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
    with model_file(path, family, stored, vocab, d, layers) as file:
        add, matrix, rng = file.tensor, file.matrix, file.rng
        if family == "mamba2":
            file.add_ssm_group_count(1)
        file.add_context_length(2**20)
        file.add_feed_forward_length(0)
        file.add_head_count(0)
        file.add_ssm_conv_kernel(taps)
        file.add_ssm_inner_size(inner)
        file.add_ssm_state_size(state)
        file.add_ssm_time_step_rank(rank)
        add("output_norm.weight", np.ones(d))
        for i in range(layers):
            add(f"blk.{i}.attn_norm.weight", rng.uniform(0.5, 1.5, d))
            mixer(f"blk.{i}.ssm_")
            matrix(f"blk.{i}.ssm_out.weight", d, inner)


if __name__ == "__main__":
    write(*sys.argv[1:4])
