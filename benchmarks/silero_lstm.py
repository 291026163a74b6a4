"""Runs the trained LSTM of Silero VAD on recir and on torch.nn.LSTM, and times a step of each.

    pip install torch && pip install --no-deps silero-vad
    python -m benchmarks.silero_lstm

Exits with 1 if the two differ by more than 1e-5.
"""

import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import recir

TOLERANCE = 1e-5
TOKENS = 256
PASSES = 20


def stored_name(tensor: str) -> str:
    """Silero has an LSTMCell, whose tensors lack the layer number of torch.nn.LSTM's."""
    return "lstm_cell." + tensor.removesuffix("_l0")


def median_microseconds(step: Callable[[Any], object], tokens: Iterable[Any]) -> float:
    samples = []
    for token in list(tokens) * PASSES:
        start = time.perf_counter()
        step(token)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def main() -> int:
    # Importing silero_vad would need its audio dependencies.
    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None or importlib.util.find_spec("torch") is None:
        sys.exit("this needs: pip install torch && pip install --no-deps silero-vad")
    import torch

    path = Path(package.origin).parent / "data" / "silero_vad_16k.safetensors"
    node = recir.cells.lstm(input_size=None, hidden_size=None)
    sizes = recir.infer_sizes(node, path, rename=stored_name)
    layer = recir.compile(node, sizes=sizes).bind(path, rename=stored_name)
    print(f"inferred sizes: {sizes}")

    lstm = torch.nn.LSTM(sizes["m"], sizes["i"])
    stored = load_file(path)
    lstm.load_state_dict({n: torch.tensor(stored[stored_name(n)]) for n in lstm.state_dict()})
    # In the model, the cell is fed by a ReLU.
    xs = np.random.default_rng(0).standard_normal((TOKENS, sizes["m"]), np.float32).clip(min=0)
    state = layer.init()
    rows = np.stack([layer.step(state, x) for x in xs])
    with torch.inference_mode():
        expected, hidden = lstm(torch.from_numpy(xs))
        difference = np.abs(rows - expected.numpy()).max()
        print(f"largest difference from torch.nn.LSTM over {TOKENS} tokens: {difference:.1e}")

        def torch_step(x: torch.Tensor) -> None:
            nonlocal hidden
            _, hidden = lstm(x, hidden)

        torch.set_num_threads(1)
        theirs = median_microseconds(torch_step, torch.from_numpy(xs)[:, None])
    ours = median_microseconds(lambda x: layer.step(state, x), xs)
    print(f"step on recir:         {ours:6.1f} us")
    print(f"step on torch.nn.LSTM: {theirs:6.1f} us")
    return 0 if difference <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
