"""Checks that exported C gives the JIT's bits, on cells, kinds of kernel and random nodes."""

import argparse
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path

sys.path.extend(map(str, Path(__file__).absolute().parents[1:3]))

import numpy as np
from exported import TOOLCHAINS, drive, owned_source, tensors_of
from fuzz.case import random_case
from fuzz.data import draw, same_bits, same_tensors, stored
from fuzz.families import FAMILIES
from gguf_files import random_blocks, write_gguf
from kernel_kinds import KINDS
from nodes import node_of

import recir

_CELL_TOKENS = 55  # after the first third, a whole block of `run` and an odd rest


def check(layer, inputs, toolchains, weights="embedded"):
    """If `weights` is "owned", it is the export without weights that is checked."""
    rec, state = layer.recurrence, layer.init()
    rows, final = layer.run(state, *inputs), state.to_dict()
    with tempfile.TemporaryDirectory() as folder:

        @cache
        def source_for(target):
            if weights == "owned":
                return owned_source(rec, Path(folder, target), target)
            return layer.export(Path(folder, target), weights=weights, target=target)[1]

        for name, toolchain in toolchains.items():
            result = drive(source_for(toolchain.target), toolchain, rec, inputs, tensors_of(layer))
            for way, (found, tensors) in zip(("step", "run"), result.passes, strict=False):
                same_bits(found, rows, f"{name}: {way}")
                same_tensors(tensors, final, f"{name}: the state after {way}")
            assert result.selftest == 0, f"{name}: the self-test gives {result.selftest}"


def cell(name):
    weights, inputs = recir.cells.example_data(name, tokens=_CELL_TOKENS)
    return recir.compile(recir.cells.get(name)).bind(weights), inputs


def quantised(name):
    rng, shape = np.random.default_rng(0), (50, 512)
    node = node_of(
        {"i": shape[0], "j": shape[1]},
        ["x[j]"],
        ["h[i] = 0.5 * h[i] + sum(j, W[i,j] * x[j])"],
        "y[i] = h[i] + W[i,300]",
        weights={"W[i,j]": "W"},
    )
    with tempfile.TemporaryDirectory() as folder:
        file = write_gguf(Path(folder, "w.gguf"), {"W": random_blocks(rng, name, shape)})
        return recir.compile(node).bind(file), [draw(rng, (21, shape[1]))]


def random_node(seed):
    family = list(FAMILIES)[seed % len(FAMILIES)]  # each in turn, the dialect's too
    case, rng = random_case(seed, [family]), np.random.default_rng(seed)
    rec = recir.compile(case.node, schedule=recir.Schedule(**case.schedule), cache=False)
    weights = {w.tensor: draw(rng, w.shape, case.special) for w in rec.weights}
    inputs = [draw(rng, (case.tokens, x.numel), case.special) for x in rec.inputs]
    with tempfile.TemporaryDirectory() as folder, np.errstate(over="ignore"):
        return rec.bind(stored(weights, case.stored, Path(folder))[0]), inputs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add, cells = parser.add_argument, recir.cells.names()
    add("--cells", nargs="*", choices=cells, default=cells, metavar="CELL", help="default: all")
    kinds = KINDS | {name: partial(quantised, name) for name in ("Q4_K", "Q5_0", "Q6_K")}
    add("--kinds", nargs="*", choices=kinds, default=kinds, metavar="KIND", help="default: all")
    add("--first", type=int, default=0, help="the first seed (default: 0)")
    add("--count", type=int, default=300, help="the number of seeds (default: 300)")
    add("--toolchains", nargs="+", choices=[*TOOLCHAINS, "all"], default=["gcc", "clang"])
    add("--in-turn", action="store_true", help="give each case just one of the toolchains")
    options = parser.parse_args()
    names = list(TOOLCHAINS) if "all" in options.toolchains else options.toolchains
    if lacking := {TOOLCHAINS[name].lacks for name in names} - {None}:
        return f"this needs {', '.join(sorted(lacking))}"

    warnings.simplefilter("ignore", recir.RecirWarning)
    seeds, failed = range(options.first, options.first + options.count), 0
    cases = [
        *((f"cell {name}", partial(cell, name), True) for name in options.cells),
        *((f"kind {name}", kinds[name], True) for name in options.kinds),
        *((f"seed {seed}", partial(random_node, seed), seed % 4 == 0) for seed in seeds),
    ]
    for number, (case, make, also_owned) in enumerate(cases):
        chosen = [names[number % len(names)]] if options.in_turn else names
        toolchains = {name: TOOLCHAINS[name] for name in chosen}
        try:
            layer, inputs = make()
            # The toolchains take turns too, so the weights change places after each round of them.
            is_external = (number + number // len(names) * (len(names) % 2 == 0)) % 2
            check(layer, inputs, toolchains, "external" if is_external else "embedded")
            if also_owned:
                check(layer, inputs, toolchains, "owned")
        except Exception as error:
            failed += 1
            print(f"{case}: {type(error).__name__}: {error}", flush=True)
    print(f"{failed} of {len(cases)} cases failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
