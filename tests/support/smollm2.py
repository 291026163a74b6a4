"""Holds SmolLM2-135M-Instruct to transformers, and its logits to one hash. It downloads the model.

python tests/support/smollm2.py [transformers ways compression]
"""

import hashlib
import sys

import numpy as np
from text_models import SMOLLM2, assert_restored_elsewhere

import recir

CHAT = [{"role": "user", "content": "Name the three longest rivers of Europe."}]
CTX, NEW = 128, 32


def against_transformers(model, ids):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    assert ids == tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    every = theirs.generate(torch.tensor([ids]), max_new_tokens=NEW, do_sample=False)
    made = model.generate(model.init(), ids, NEW)
    assert made == every[0, len(ids) :].tolist()
    expected = theirs(every).logits[0].detach().numpy()
    gap = np.abs(model.run(model.init(), ids + made) - expected).max() / np.abs(expected).max()
    print(f"{model.tokenizer.decode(made)!r}\nthe logits differ by {gap:.1e} of the largest")
    assert gap < 1e-4


def stepped(model, ids, threads=1):
    state = model.init()
    return [model.step(state, each, threads=threads) for each in ids][-1]


def assert_one_hash(model, ids):
    ways = {
        "step": lambda: stepped(model, ids),
        "step on two threads": lambda: stepped(model, ids, 2),
        "run": lambda: model.run(model.init(), ids)[-1],
        "prefill": lambda: model.prefill(model.init(), ids),
        "prefill on two threads": lambda: model.prefill(model.init(), ids, threads=2),
        "a batch": lambda: model.prefill(model.init(4), [ids] * 4)[3],
        "a ragged batch": lambda: model.prefill(model.init(3), [ids[:5], None, ids])[2],
    }
    hashes = set()
    for name, way in ways.items():
        hashes.add(found := hashlib.sha256(way().tobytes()).hexdigest())
        print(found[:16], name, flush=True)
    assert len(hashes) == 1


CHECKS = {
    "transformers": against_transformers,
    "ways": assert_one_hash,
    "compression": lambda model, ids: assert_restored_elsewhere(),
}

if __name__ == "__main__":
    model = recir.load_model(SMOLLM2, ctx=CTX)
    for name in sys.argv[1:] or CHECKS:
        CHECKS[name](model, model.chat_ids(CHAT))
