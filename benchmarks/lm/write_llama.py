"""Writes a Llama with random weights, as llama.cpp's converter lays one out.

    python -m benchmarks.lm.write_llama OUT.gguf [f32|f16|q8_0|q4_0]

The sizes are those of SmolLM2-135M. The file has no tokenizer.
"""

import sys

from benchmarks.lm.writer import model_file


def write(path, stored="f16", vocab=49152, d=576, layers=30, heads=9, kv_heads=3, wide=1536):
    shared = d // heads * kv_heads
    rows = {"attn_q": d, "attn_k": shared, "attn_v": shared, "attn_output": d}
    rows |= {"ffn_gate": wide, "ffn_up": wide}
    with model_file(path, "llama", stored, vocab, d, layers) as file:
        file.add_context_length(8192)
        file.add_feed_forward_length(wide)
        file.add_head_count(heads)
        file.add_head_count_kv(kv_heads)
        file.add_rope_freq_base(1e5)
        file.tensor("output_norm.weight", file.rng.uniform(0.5, 1.5, d))
        for i in range(layers):
            for name in ("attn_norm", "ffn_norm"):
                file.tensor(f"blk.{i}.{name}.weight", file.rng.uniform(0.5, 1.5, d))
            for name, count in rows.items():
                file.matrix(f"blk.{i}.{name}.weight", count, d)
            file.matrix(f"blk.{i}.ffn_down.weight", d, wide)


if __name__ == "__main__":
    write(*sys.argv[1:3])
