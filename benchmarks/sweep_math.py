"""Finds the worst error of each math function over every float32, or for pow, over a sample.

    python -m benchmarks.sweep_math [exp log tanh erf pow sin cos log1p] [--all-targets]

Exits with 1 if a function is past its bound, or if two targets differ in a bit.
"""

import argparse
import sys
from collections.abc import Iterator

import numpy as np
from rich.console import Console
from rich.progress import track

from benchmarks import math_harness as harness

CHUNK = 2**14  # inputs at a time: their float64 arrays stay in the cache
POW_CHUNKS = 2**15


def chunks(name: str) -> Iterator[tuple[np.ndarray, ...]]:
    console, rng = Console(stderr=True), np.random.default_rng(0)
    offsets = np.arange(CHUNK, dtype=np.uint32)
    numbers = range(POW_CHUNKS if name == "pow" else 2**32 // CHUNK)
    for number in track(numbers, name, console=console, disable=not console.is_terminal):
        if name == "pow":
            yield harness.power_samples(rng, CHUNK // 4)
        else:
            yield ((offsets + number * CHUNK).view(np.float32),)


def sweep(name: str, targets: list[harness.Target]) -> bool:
    """Prints one line about the function, and returns whether it passed."""
    *others, fastest = (harness.compiled(name, target, target.lanes) for target in targets)
    worst, worst_at, count, same = 0.0, [], 0, True
    for arguments in chunks(name):
        got = fastest(*arguments)
        errors = harness.ulp_errors(got, harness.expected(name, *arguments))
        at = errors.argmax()
        if errors[at] > worst:
            worst, worst_at = errors[at], [str(argument[at]) for argument in arguments]
        same = same and all(harness.same_bits(got, other(*arguments)) for other in others)
        count += len(got)
    line = f"{name:5}{worst:.4f} ulp at {', '.join(worst_at)}; {count:,} inputs"
    if others:
        line += "; the same bits on every target" if same else "; THE TARGETS DIFFER"
    print(line, flush=True)
    return same and worst < harness.ULP_BOUNDS[name]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="the functions to sweep (default: all)")
    parser.add_argument(
        "--all-targets", action="store_true", help="compare each instruction set that this CPU has"
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(harness.ULP_BOUNDS):
        parser.error(f"unknown functions: {' '.join(sorted(unknown))}")
    targets = list(harness.host_targets().items())[0 if args.all_targets else -1 :]
    print("targets:", ", ".join(label for label, _ in targets))
    passed = [sweep(name, [t for _, t in targets]) for name in args.names or harness.ULP_BOUNDS]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
