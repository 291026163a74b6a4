"""What each optional pass gains: the time of a kernel without it, over the time with it.

    python -m benchmarks.passes
    python -m benchmarks.passes models/gtcrn.onnx mamba.gguf --passes peel prefetch

A name is a bundled cell, an unbundled node, a GGUF file, or an ONNX file that
`streaming/models.json` lists. Only kernels whose source the pass changes are timed.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import numpy as np

import recir
from recir.api.internal import bound_of
from recir.compiler import planner

from .measuring import Call, aligned, cpu_name, in_turn, timed
from .streaming.models import listed
from .unbundled import sides
from .yardstick.report import table_text

# A kernel cannot do without these two, so a schedule turns off what is optional in them.
BY_SCHEDULE = {"fusion": recir.Schedule(fuse=False), "in_place": recir.Schedule(in_place=False)}
OPTIONAL = (
    *("merge", "align", "inline", "pieces", "rotate", "pad", "hoist", "record", "staging"),
    *("in_place", "narrow", "token_lanes", "fusion", "width", "widen", "unroll", "jam", "peel"),
    *("alternate", "prefetch"),
)
TOKENS, STEPS = 96, 16


def loaded(name: str, **options) -> tuple[recir.Layer, list[np.ndarray]]:
    """A layer and the inputs of a run."""
    rng, path = np.random.default_rng(0), Path(name)
    if path.suffix == ".gguf":
        return recir.load_model(name, **options).layer, [rng.integers(0, 256, (TOKENS, 1))]
    if path.suffix == ".onnx":
        from recir import onnx

        model = listed(path.parent)[path.stem]
        layer = onnx.load(model.path, **model.options, **options)
        return layer, [rng.normal(0, 0.1, (TOKENS, x.numel)) for x in layer.recurrence.inputs]
    if name in sides.entries():
        return sides.drawn(name, options)
    weights, inputs = recir.cells.example_data(name, tokens=4 * TOKENS)
    return recir.compile(recir.cells.get(name), **options).bind(weights), inputs


def calls(name: str, schedule: recir.Schedule | None = None) -> dict[str, tuple[str, Call]]:
    """The source of the step and the run, and a call of each."""
    layer, inputs = loaded(name, schedule=schedule, cache=False)
    kernels, state, rows = bound_of(layer).kernels, layer.init(), [aligned(x) for x in inputs]
    out = aligned(np.zeros((len(rows[0]), layer.recurrence.out_width)))
    tokens = zip(*(x[:STEPS] for x in rows), strict=True)
    step = in_turn([partial(layer.step, state, *token, out=out[0]) for token in tokens])
    run = partial(layer.run, state, *rows, out=out)
    return {"step": (kernels.step.source, step), "run": (kernels.run.source, run)}


def gains(name: str, passes: list[str]) -> Iterator[tuple[str, str, float]]:
    usual = calls(name)
    for off in passes:
        groups = {
            group: [each for each in found if each.name != off or off in BY_SCHEDULE]
            for group, found in vars(planner).items()
            if group.endswith("_PASSES")
        }
        with mock.patch.multiple(planner, **groups):
            changed = calls(name, BY_SCHEDULE.get(off))
        for kernel, (source, call) in changed.items():
            if source != usual[kernel][0]:
                call(), usual[kernel][1]()
                without, with_it = timed(call, usual[kernel][1], rounds=3)
                yield off, kernel, without / with_it


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.passes", description=__doc__)
    parser.add_argument("names", nargs="*", help="default: every cell and unbundled node")
    parser.add_argument("--passes", nargs="+", choices=OPTIONAL, default=OPTIONAL)
    args = parser.parse_args()
    found: dict[str, dict[str, float]] = {off: {} for off in args.passes}
    for name in args.names or dict.fromkeys([*recir.cells.names(), *sides.entries()]):
        for off, kernel, gain in gains(name, args.passes):
            found[off][case := f"{Path(name).stem} {kernel}"] = gain
            print(f"{off}: {case} {gain:.2f}x", flush=True)
    rows = [["pass", "kernels", "geometric mean", "least", "most"]]
    for off, each in found.items():
        ends = (end(each, key=each.__getitem__) for end in (min, max) if each)
        mean = f"{geometric_mean(each.values()):.2f}x" if each else "-"
        rows.append([off, str(len(each)), mean, *([f"{each[c]:.2f}x, {c}" for c in ends] or "--")])
    print(f"\n{table_text(rows, True)}\n\nCPU: {cpu_name()}")


if __name__ == "__main__":
    main()
