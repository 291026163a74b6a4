"""Holds SmolLM2-135M-Instruct to transformers, and its logits to one hash. It downloads the model.

python tests/support/smollm2.py [transformers ways c compression python-arm64]

The last takes minutes, and runs only if it is named.
"""

import hashlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from exported import TOOLCHAINS
from text_models import SMOLLM2, assert_restored_elsewhere

import recir

CHAT = [{"role": "user", "content": "Name the three longest rivers of Europe."}]
CTX, NEW, EMULATED = 128, 32, 7  # tokens
HERE = Path(__file__).parent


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


def in_python(model, ids):
    ways = {
        "step": lambda: stepped(model, ids),
        "step on two threads": lambda: stepped(model, ids, 2),
        "run": lambda: model.run(model.init(), ids)[-1],
        "prefill": lambda: model.prefill(model.init(), ids),
        "prefill on two threads": lambda: model.prefill(model.init(), ids, threads=2),
        "a batch": lambda: model.prefill(model.init(4), [ids] * 4)[3],
        "a ragged batch": lambda: model.prefill(model.init(3), [ids[:5], None, ids])[2],
    }
    assert_one_hash(ways)


def in_c(model, ids):
    def through(toolchain):
        program = Path(folder, "last_logits")
        toolchain.build(f"-I{folder}", source, HERE / "c" / "last_logits.c", "-o", program, "-lm")
        command = [*toolchain.runner, program, weights, *map(str, ids)]
        return np.frombuffer(subprocess.check_output(command), np.float32)

    ids = ids[:EMULATED]
    with tempfile.TemporaryDirectory() as folder:
        _, source, weights = model.layer.export(folder, weights="external")
        ways = {
            f"C by {name}": partial(through, TOOLCHAINS[name]) for name in ("gcc", "aarch64-gcc")
        }
        assert_one_hash({"step": lambda: stepped(model, ids), **ways})


def in_python_on_arm(model, ids):
    from huggingface_hub import hf_hub_download

    ids, config = ids[:EMULATED], hf_hub_download(SMOLLM2, "config.json")
    code = (
        f"import recir, sys; model = recir.load_model({config!r}, ctx={CTX}); "
        f"sys.stdout.buffer.write(model.prefill(model.init(), {ids}, threads=2).tobytes())"
    )
    theirs = subprocess.check_output([HERE.parent / "platforms" / "python-arm64", "-c", code])
    ways = {
        "step": lambda: stepped(model, ids),
        "AArch64": lambda: np.frombuffer(theirs, np.float32),
    }
    assert_one_hash(ways)


def assert_one_hash(ways):
    hashes = set()
    for name, way in ways.items():
        hashes.add(found := hashlib.sha256(way().tobytes()).hexdigest())
        print(found[:16], name, flush=True)
    assert len(hashes) == 1


CHECKS = {
    "transformers": against_transformers,
    "ways": in_python,
    "c": in_c,
    "compression": lambda model, ids: assert_restored_elsewhere(),
    "python-arm64": in_python_on_arm,
}

if __name__ == "__main__":
    model = recir.load_model(SMOLLM2, ctx=CTX)
    for name in sys.argv[1:] or list(CHECKS)[:-1]:
        CHECKS[name](model, model.chat_ids(CHAT))
