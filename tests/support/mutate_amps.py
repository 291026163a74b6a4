"""Loads damaged amp files. Each must give PyTorch's output or a RecirError, within time and memory.

python tests/support/mutate_amps.py FIRST LAST [--backend numba]
"""

import copy
import json
import math
import random
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from amp_files import FILMS, KERAS_MODELS, MODELS, array, capture, keras_file, played, wavenet

import recir

RATE = 1000  # so that half a second of silence is short
SIZES = [1, 1, 2, 2, 3, 4, 6]
NUMBERS = [0, -1, 0.5, 2.0, 64, 4096, 10**5, 2**24, 2**24 + 1, 2**63, 10**400, 1e39, math.nan]
TEXTS = ["", "\0", "é", "{0}", "y" * 5000, "Tanh", "PReLU", "Hardtanh", "gated", "blended", "none"]
TEXTS += ["LSTM", "WaveNet", "Linear", "dense", "gru", "softmax", "relu", "same", "valid", "0.8.0"]
NESTED = json.loads("[" * 70 + "]" * 70)
OTHERS = [None, True, False, [], {}, [1], [2, 2], [[1], 2], [None], {"active": True}, NESTED]
KEYS = ["bottleneck", "gated", "gating_mode", "groups", "groups_input", "head", "head1x1", "bias"]
KEYS += ["layer1x1", "slimmable", "in_channels", "out_channels", "activation", "dilation", *FILMS]
SLIMMABLE = {"method": "slice_channels_uniform", "kwargs": {}}
ALL_MODELS = MODELS | {"slimmable": wavenet(array(4, slimmable=SLIMMABLE))}


def places(value):
    """Each member and item as its owner and its key, but only one of a list's many numbers."""
    keys = list(value) if isinstance(value, dict) else range(len(value))
    for key in keys:
        if isinstance(value[key], float) and isinstance(value, list) and key:
            continue
        yield value, key
        if isinstance(value[key], dict | list) and value[key] != NESTED:
            yield from places(value[key])


def mutate(file, rng):
    owner, key = rng.choice(list(places(file)))
    anything = copy.deepcopy(rng.choice(rng.choice([SIZES, NUMBERS, TEXTS, OTHERS])))
    match rng.randrange(8), owner[key]:
        case 0, _:
            del owner[key]
        case 1, dict(members):
            members[rng.choice(KEYS)] = anything
        case 1, list(items) if items:
            items.append(copy.deepcopy(items[-1]))
        case 2 | 3 | 4, bool(flag):
            owner[key] = not flag
        case 2 | 3 | 4, int() | float():
            owner[key] = rng.choice(rng.choice([SIZES, SIZES, NUMBERS]))
        case 2 | 3 | 4, str():
            owner[key] = rng.choice(TEXTS)
        case _:
            owner[key] = anything


def plain(value):
    """Without the members that are null, and with whole numbers as integers."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return list(map(plain, value))
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**24
        else value
    )


def damaged_file(seed):
    rng = random.Random(seed)
    if not rng.randrange(3):
        file = keras_file(rng.choice(list(KERAS_MODELS)), seed)
    else:
        file = capture(rng.choice(list(ALL_MODELS.values())), seed, 1, 0)[0]
        for owner, key in places(file):
            owner[key] = RATE if key == "sample_rate" else copy.deepcopy(owner[key])
        if not rng.randrange(8):
            config = {
                "submodels": [{"max_value": top, "model": copy.deepcopy(file)} for top in (0.5, 1)]
            }
            file = {"version": "0.7.0", "architecture": "SlimmableContainer", "config": config}
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        mutate(file, rng)
    with suppress(Exception):  # most damage is to be refused
        if "architecture" in file and rng.randrange(2):
            refill(file)
    return file


def refill(file):
    """Gives the file as many weights as its refusal asks for, so that more damage gets through."""
    weights = file["weights"]
    file["weights"] = weights * 3
    try:
        recir.amp.load(file, backend="reference")
    except recir.UsageError as error:
        needed = str(error).partition("the configuration needs ")[2].replace(",", "")
        file["weights"] = file["weights"][: int(needed)] if needed.isdigit() else weights


def outcome(seed, backend="reference"):
    file = damaged_file(seed)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "amp.json")).write_text(json.dumps(file))
        try:
            layer = recir.amp.load(path, backend=backend)
        except recir.RecirError as error:
            return type(error).__name__
    rec = layer.recurrence
    is_large = sum(tensor.numel for tensor in (*rec.inputs, *rec.state)) > 10**5
    if is_large or any(abs(tensor).max() > 100 for tensor in layer.weights.values()):
        return "loaded"  # it would take minutes, or float32 is no longer near float64
    x = np.random.default_rng(seed).uniform(-1, 1, (12, *rec.input_widths)).astype(np.float32)
    silence = RATE // 2 * ("architecture" in file)
    expected = played(plain(file), torch.tensor(np.pad(x.T, [(0, 0), (silence, 0)])).double())
    expected = expected[:, silence:].T.numpy()
    scale = np.nan_to_num(abs(expected), posinf=0).max(initial=1)
    np.testing.assert_allclose(layer.run(layer.init(), x), expected, rtol=0, atol=1e-4 * scale)
    return "ran"


if __name__ == "__main__":
    from capped import run_seeds

    torch.set_num_threads(1)
    raise SystemExit(run_seeds(outcome, __doc__))
