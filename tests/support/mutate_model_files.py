"""Damages the settings and headers of each family's folder and GGUF file at random.

Each must give a result or a RecirError, within time and memory.

python tests/support/mutate_model_files.py FIRST LAST [--backend numba]
"""

import json
import pickle
import random
import shutil
import struct
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from families import MODELS, convert, random_model, write_rwkv7
from model_files import write_model
from mutate_documents import VALUES, places
from text_models import TEMPLATE, byte_tokenizer, write_stand_in

import recir
from recir.formats.gguf_file import GgufSource

NAMES = (*MODELS, "rwkv7")
SIZES = (0, 1, 2, 3, 5, 16, 33, 2**16, 2**24, 2**31, 1e-30, 1e30, [0, 1], [[1]], [{}], [True] * 2)
_NOT_IN_GGUF = KeyError, ValueError, TypeError, OverflowError, struct.error  # from its writer


@cache
def sample(name):
    """A temporary folder with the model, a tokenizer, and perhaps both as a GGUF file."""
    kept = tempfile.TemporaryDirectory()
    folder = write_stand_in(Path(kept.name))
    write_rwkv7(folder) if name == "rwkv7" else random_model(name).save_pretrained(folder)
    if architecture := name if name == "rwkv7" else MODELS[name][2]:
        keys, tensors = contents(convert(folder, architecture, folder / "model.gguf"))
        tokens = list(map(byte_tokenizer().id_to_token, range(40)))
        vocabulary = {"model": "gpt2", "pre": "llama3", "tokens": tokens, "bos_token_id": 0}
        vocabulary |= {"token_type": [3, 3] + [1] * 38, "eos_token_id": 1}
        keys |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
        keys["tokenizer.chat_template"] = TEMPLATE
        write_model(folder / "model.gguf", keys.pop("general.architecture"), keys, tensors)
    return kept


def contents(path):
    file = GgufSource(path)
    keys = {key: file.array(key) if v is None else v for key, v in file.metadata.items()}
    return keys, {name: file.read(name) for name in file.names}


def mutated(values, rng):
    for _ in range(rng.choice([1, 1, 2, 3])):
        every = [(values, key) for key in values] if rng.random() < 0.6 else list(places(values))
        if not every:
            break
        holder, key = rng.choice(every)
        if rng.random() < 0.2:
            del holder[key]
        else:
            holder[key] = json.loads(json.dumps(rng.choice(rng.choice([VALUES, SIZES]))))
    return values


def damage_bytes(path, header, rng):
    data = bytearray(path.read_bytes())
    for _ in range(rng.randint(1, 3)):
        data[rng.randrange(header)] = rng.choice([0, 1, 255, rng.randrange(256)])
    path.write_bytes(data)


def damaged(folder, rng):
    """Returns the path to load."""
    gguf, weights = folder / "model.gguf", folder / "model.safetensors"
    if gguf.exists() and rng.random() < 0.6:
        if rng.random() < 0.4:
            damage_bytes(gguf, GgufSource(gguf)._start, rng)
            return gguf
        keys, tensors = contents(gguf)
        architecture = keys.pop("general.architecture")
        with suppress(*_NOT_IN_GGUF):
            return write_model(folder / "edited.gguf", architecture, mutated(keys, rng), tensors)
    data = weights.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    match rng.randrange(8):
        case 0:
            damage_bytes(weights, end, rng)
        case 1:
            header = json.dumps(mutated(json.loads(data[8:end]), rng)).encode()
            weights.write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
        case _:
            others = sorted(folder.glob("*.json"))
            path = rng.choice([folder / "config.json"] * len(others) + others)
            path.write_text(json.dumps(mutated(json.loads(path.read_text()), rng)))
    return folder


def outcome(seed, backend="reference", names=NAMES):
    """The name of the error, or "ran"."""
    rng = random.Random(seed)
    with tempfile.TemporaryDirectory() as top:
        folder = shutil.copytree(sample(rng.choice(names)).name, Path(top, "model"))
        try:
            model = recir.load_model(damaged(folder, rng), backend=backend, ctx=4)
            model.generate(model.init(), [1, 0], 1)
            assert pickle.loads(pickle.dumps(model)).end_ids == model.end_ids
            model.chat_ids([{"role": "user", "content": "the"}])
        except recir.RecirError as error:
            return type(error).__name__
    return "ran"


if __name__ == "__main__":
    from capped import run_seeds

    for each in NAMES:
        sample(each)
    raise SystemExit(run_seeds(outcome, __doc__))
