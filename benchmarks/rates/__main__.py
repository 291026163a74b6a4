"""One token of offline models with strides and look-ahead, on recir and as tract's pulsed model.

    pip install onnx torch tract
    python -m benchmarks.rates [NAME ...]

Both engines open the same file, and take the same positions at each call from Python. recir is
timed only if it is within 1e-4 of PyTorch, and a line says where tract is not. A time is the least
processor time of interleaved rounds.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

import recir.onnx
from benchmarks.measuring import Call, WrongResult, cpu_name, timed
from benchmarks.rates.models import MODELS, error_of, export, made

TOKENS, TOLERANCE = 256, 1e-4
COLUMNS = ("token", "latency", "tract, us", "step, us", "speed-up", "run, us")


def pulsed(path: Path, model: torch.nn.Module, period: int) -> tuple[Call, float]:
    """A call of tract, and its error in the last results at the delay that fits best.

    Its first results may be anything, and the delay that it states is wrong after upsampling.
    """
    import tract

    graph = tract.onnx().load(str(path))
    graph.set_input_fact(0, f"1,{model.channels},time,f32")
    graph.set_output_fact(0, None)
    typed = graph.into_model()
    typed.transform(tract.Pulse(period, symbol="time"))
    state, x = typed.into_runnable().spawn_state(), torch.randn(1, model.channels, TOKENS * period)
    pulses = [np.ascontiguousarray(part) for part in np.split(x.numpy(), TOKENS, 2)]
    found = np.concatenate([state.run([pulse])[0].to_numpy() for pulse in pulses], 2)
    with torch.no_grad():
        windows = sliding_window_view(model(x).numpy(), TOKENS // 2, 2)
    error = np.abs(windows - found[..., None, -TOKENS // 2 :]).max((0, 1, 3)).min()
    return lambda: state.run(pulses[:1])[0].to_numpy(), error


def measure(name: str, folder: str) -> list[str]:
    model = made(name)
    path = export(model, Path(folder, f"{name}.onnx"))
    layer = recir.onnx.load(path, **recir.onnx.suggest(path))
    if not (error := error_of(layer, model)) <= TOLERANCE:
        raise WrongResult(f"{name} is off by {error:.1e}")
    (width,), state = layer.recurrence.input_widths, layer.init()
    x, period = torch.randn(TOKENS, width).numpy(), width // model.channels
    out, tokens = layer.run(state, x), itertools.cycle(list(x))
    row = out[0]
    calls = [lambda: layer.step(state, next(tokens), out=row), lambda: layer.run(state, x, out=out)]
    try:
        call, error = pulsed(path, model, period)
        calls.append(call)
        if not error <= TOLERANCE:
            print(f"{name}: tract is off by {error:.1e}")
    except Exception as fault:  # tract has errors of its own
        print(f"{name}: tract is skipped: {' '.join(str(fault).split())[:160]}")
    step, run, *peer = timed(*calls)
    theirs = [f"{peer[0]:.1f}", f"{peer[0] / step:.1f}x"] if peer else ["-", "-"]
    return [
        str(period),
        str(layer.latency),
        theirs[0],
        f"{step:.1f}",
        theirs[1],
        f"{run / TOKENS:.1f}",
    ]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}")
    names = parser.parse_args().names or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"there is no model {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as folder:
        table = {name: measure(name, folder) for name in names}
    print(cpu_name())
    for name, cells in {"": COLUMNS, **table}.items():
        print(f"{name:14}", *(f"{cell:>10}" for cell in cells))


if __name__ == "__main__":
    main()
