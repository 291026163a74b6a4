"""Amp models in blocks of 64 samples, in Python and as exported C."""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

import recir
from benchmarks.measuring import Exported, WrongResult, aligned, cpu_name, pin, timed
from benchmarks.yardstick.report import table_text

_BLOCK, _RATE = 64, 48000


def measured(path: Path, compiler: str) -> list[str]:
    layer = recir.amp.load(path)
    rec, exported = layer.recurrence, Exported(layer, compiler)
    x = aligned(np.random.default_rng(0).uniform(-0.5, 0.5, (_BLOCK, *rec.input_widths)))
    outs = [aligned(np.zeros((_BLOCK, rec.out_width))) for _ in range(2)]
    calls = [
        partial(layer.run, layer.init(), x, out=outs[0]),
        exported.call(exported.init(), [x], outs[1]),
    ]
    for call in calls:
        call()
    if not np.array_equal(*outs):
        raise WrongResult(path.name)
    jit, in_c = (1000 * time / _BLOCK for time in timed(*calls))
    weights = sum(weight.numel for weight in rec.weights)
    return [path.name, f"{weights:,}", f"{jit:.0f}", f"{in_c:.0f}", f"{1e9 / _RATE / in_c:.0f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help=".nam files, or RTNeural's JSON")
    parser.add_argument("--compiler", default="gcc")
    parser.add_argument("--markdown", action="store_true")
    args = parser.parse_args()
    pin()
    titles = ["model", "weights", "Python, ns a sample", "exported", "over real time at 48 kHz"]
    rows = [measured(path, args.compiler) for path in args.files]
    print(table_text([titles, *rows], args.markdown))
    print(f"\nCPU: {cpu_name()}")


if __name__ == "__main__":
    main()
