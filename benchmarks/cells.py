"""Every bundled cell at its default sizes: compile time, step, prefill, and what tuning gains.

python -m benchmarks.cells [CELL ...] [--tune SECONDS] [--markdown]
"""

import argparse
import dataclasses
import time

import recir
from benchmarks.measuring import cpu_name, pin, timed
from benchmarks.scaling import call_of
from benchmarks.yardstick.report import figure, table_text

_TOKENS = 256


def compile_seconds(cell: str) -> float:
    """From the node to the end of its first step, without the disk cache."""
    weights, inputs = recir.cells.example_data(cell, tokens=1)
    began = time.perf_counter()
    layer = recir.compile(recir.cells.get(cell), cache=False).bind(weights)
    layer.step(layer.init(), *(rows[0] for rows in inputs))
    return time.perf_counter() - began


def tuning_gain(cell: str, evaluator: str, budget: float) -> str:
    """The tuner's choice, measured again beside the default."""
    weights, inputs = recir.cells.example_data(cell, tokens=_TOKENS)
    rec = recir.compile(recir.cells.get(cell))
    found = recir.tune(
        rec, evaluator, budget=budget, weights=weights, inputs=inputs, progress=False
    )
    schedule = dataclasses.replace(found, node=None)
    if schedule == recir.Schedule():
        return "-"
    tokens = None if evaluator == "step" else _TOKENS
    default, tuned = timed(call_of(cell, tokens), call_of(cell, tokens, schedule=schedule))
    return f"{default / tuned:.2f}x {repr(schedule).removeprefix('Schedule')}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cells", nargs="*")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="for each cell and evaluator")
    parser.add_argument("--markdown", action="store_true")
    args = parser.parse_args()
    pin()
    evaluators = ("step", "prefill") if args.tune else ()
    rows = [
        ["cell", "compile, s", "step, us", "prefill, us/token", *(f"tuned {e}" for e in evaluators)]
    ]
    for cell in args.cells or recir.cells.names():
        seconds = compile_seconds(cell)
        step, run = timed(call_of(cell), call_of(cell, _TOKENS))
        gains = (tuning_gain(cell, evaluator, args.tune) for evaluator in evaluators)
        rows.append([cell, f"{seconds:.2f}", figure(step), figure(run / _TOKENS), *gains])
    print(table_text(rows, args.markdown))
    print(f"\nThe first compile includes loading numba. CPU: {cpu_name()}")


if __name__ == "__main__":
    main()
