"""Times recir beside C written for each node, after checking that the two agree.

Times are microseconds of thread CPU time a token, and include the call from Python on both sides.
"""

import argparse
import sys
from statistics import geometric_mean

import numpy as np

from ..measuring import STRICT, WrongResult, aligned, cpu_name, in_turn, timed
from ..yardstick.report import figure, table_text
from . import sides

STEPS = 64  # different tokens, since a repeated one lets some states decay into subnormals
TOLERANCE = 1e-4  # of the largest output, for C that reorders sums; the rest give the same bits
FORMS = ("step", "run")
COMPILERS = ("gcc", "clang")
# These are one long sum, which recir may not reorder. They stay out of the means against C.
ONE_SUM = (("fir", "step"), ("nlms", "step"), ("nlms", "run"))

Times = dict[tuple[str, str], dict[str, float]]  # by node and form, then by side


def rows_of(side: sides.Side, inputs: list[np.ndarray], width: int) -> np.ndarray:
    """From a few steps and then a run, to check both."""
    out = aligned(np.zeros((len(inputs[0]), width)))
    for part in (*range(5), slice(5, None)):
        side([x[part] for x in inputs], out[part])()
    return out


def measure(name: str, rounds: int, compilers: tuple[str, ...]) -> Times:
    layer, inputs = sides.drawn(name)
    ways = {"recir": sides.jit(layer), "C": sides.written(layer, name, "loops.c", "-Ofast")}
    if name in dict(ONE_SUM):
        ways["ordered C"] = sides.written(layer, name, "ordered.c", STRICT)
    ways |= {compiler: sides.exported(layer, compiler) for compiler in compilers}

    rows = {way: rows_of(side, inputs, layer.recurrence.out_width) for way, side in ways.items()}
    for way, got in rows.items():
        error = np.abs(got - rows["recir"]).max() / np.abs(rows["recir"]).max()
        if not error <= (TOLERANCE if way == "C" else 0):
            raise WrongResult(f"{way} and recir differ by {error:.1e} on {name}")

    out = rows["recir"]
    tokens = list(zip(*(x[:STEPS] for x in inputs), strict=True))
    steps = [in_turn([side(token, out[0]) for token in tokens]) for side in ways.values()]
    runs = [side(inputs, out) for side in ways.values()]
    return {
        (name, form): {
            way: spent / count
            for way, spent in zip(ways, timed(*calls, rounds=rounds), strict=True)
        }
        for form, calls, count in (("step", steps, len(tokens)), ("run", runs, len(out)))
    }


def _time(microseconds: float) -> str:
    return f"{microseconds:.4f}" if microseconds < 0.1 else figure(microseconds)


def _summaries(columns: list[list[float]]) -> list[list[str]]:
    return [
        [title, *(f"{summary(ratios):.2f}x" if ratios else "-" for ratios in columns)]
        for title, summary in (("geometric mean", geometric_mean), ("worst", min))
    ]


def against_c(times: Times, names: list[str]) -> list[list[str]]:
    ratios = {case: spent["C"] / spent["recir"] for case, spent in times.items()}
    rows = [["node", "step", "run", "step speed-up", "run speed-up"]]
    for name in names:
        cases = [(name, form) for form in FORMS]
        shown = [f"({ratios[c]:.2f}x)" if c in ONE_SUM else f"{ratios[c]:.2f}x" for c in cases]
        rows.append([name, *(_time(times[case]["recir"]) for case in cases), *shown])
    counted = [[ratios[n, form] for n in names if (n, form) not in ONE_SUM] for form in FORMS]
    return rows + [[title, "", "", *rest] for title, *rest in _summaries(counted)]


def against_ordered_c(times: Times) -> list[list[str]]:
    return [["node", "speed-up"]] + [
        [" ".join(case), f"{times[case]['ordered C'] / times[case]['recir']:.2f}x"]
        for case in ONE_SUM
        if case in times
    ]


def exported_speeds(times: Times, names: list[str]) -> list[list[str]]:
    columns = {
        f"{compiler} {form}": [times[n, form]["recir"] / times[n, form][compiler] for n in names]
        for compiler in COMPILERS
        for form in FORMS
    }
    rows = [[n, *(f"{c[at]:.2f}x" for c in columns.values())] for at, n in enumerate(names)]
    return [["node", *columns], *rows, *_summaries(list(columns.values()))]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.unbundled", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"{', '.join(sides.entries())} (default: all)")
    parser.add_argument("--rounds", type=int, default=3, help="turns for each side (default: 3)")
    parser.add_argument("--exported", action="store_true", help="also time the exported C")
    parser.add_argument("--markdown", action="store_true", help="print Markdown tables")
    args = parser.parse_args()
    if unknown := set(args.names) - set(sides.entries()):
        parser.error(f"unknown names: {' '.join(sorted(unknown))}; --help lists the known ones")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    names, times = args.names or list(sides.entries()), {}
    try:
        for name in names:
            times |= measure(name, args.rounds, COMPILERS if args.exported else ())
    except WrongResult as error:
        sys.exit(f"wrong result: {error}")
    tables = {
        "Microseconds a token, and speed over C's (in brackets if not in the means)": against_c(
            times, names
        ),
        "One long sum, against C that keeps its order": against_ordered_c(times),
    }
    if args.exported:
        tables["Speed of the exported C over the JIT's"] = exported_speeds(times, names)
    for title, rows in tables.items():
        if rows[1:]:
            print(f"{title}:\n\n{table_text(rows, args.markdown)}\n")
    print(f"CPU: {cpu_name()}")


if __name__ == "__main__":
    main()
