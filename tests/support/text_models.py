"""A tiny Llama with a tokenizer, and the check that a compressed text survives another machine."""

import json
import re
from pathlib import Path

import numpy as np
from processes import in_another_process
from safetensors.numpy import save_file

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
PAGE = Path(__file__).parents[2] / "docs" / "compress-text.md"


def byte_tokenizer():
    """The ids 0 and 1 are special, and the next 256 are bytes."""
    import tokenizers

    splitter = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokens = ["<s>", "</s>", *sorted(splitter.alphabet()), "th", "the"]
    numbers = {token: number for number, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [("t", "h"), ("th", "e")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitter, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:2])
    return tokenizer


def write_stand_in(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "llama", "vocab_size": 260, "hidden_size": 16, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 1, "max_position_embeddings": 1024, "eos_token_id": 1}
    rng, layer = np.random.default_rng(0), "model.layers.0"
    shapes = {"model.embed_tokens": (260, 16), "lm_head": (260, 16), "model.norm": 16}
    shapes |= {f"{layer}.{name}_layernorm": 16 for name in ("input", "post_attention")}
    shapes |= {f"{layer}.self_attn.{key}_proj": (16, 16) for key in "qkvo"}
    shapes |= {f"{layer}.mlp.{key}_proj": (16, 16) for key in ("gate", "up", "down")}
    tensors = {f"{name}.weight": rng.uniform(-1, 1, s).astype("f4") for name, s in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | settings))
    chat = {"chat_template": TEMPLATE, "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(chat))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def assert_restored_elsewhere():
    """Runs the page, and restores its bytes with the most basic instructions on two threads."""
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.M | re.S)
    exec("\n".join(blocks), page := {})
    last = f"print(restore({page['packed']!r}, threads=2).encode().hex())"
    basic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    restored = in_another_process("\n".join([*blocks[:-1], last]), **basic)
    assert bytes.fromhex(restored) == page["text"].encode()
