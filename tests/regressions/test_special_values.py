"""Every small expression of selects, on every pair of special values, under each compiler."""

import itertools

import numpy as np
import pytest
from exported import TOOLCHAINS, needed, run_layer
from fuzz.data import identity

import recir

MAGNITUDES = np.float32([0, 1e-40, 0.001, 1, np.inf, np.nan])
VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES])
CONSTANTS = ("0", "-0", "0.001")
UNARY = ("{0}", "relu({0})", "abs({0})", "where({0}, {0}, -({0}))", "where(-({0}), 0, {0})")
BINARY = (
    *(f"{name}({pair})" for name in ("max", "min") for pair in ("{0}, {1}", "{1}, {0}")),
    "where({0}, {1}, {0})",
    "where({0}, {0}, {1})",
)
REDUCTIONS = ("maxof(k, where(k, {0}, {1}))", "minof(k, where(k, {1}, {0}))")


def formulas():
    """A select of `x` and another value, inside a select with the same value or a zero."""
    for other in ("z[i]", *CONSTANTS):
        for inner in (form.format("x[i]", other) for form in (*BINARY, *REDUCTIONS)):
            yield from (form.format(inner) for form in UNARY)
            yield from (form.format(inner, other) for form in BINARY)
    yield from (a.format(b.format("x[i]")) for a, b in itertools.product(UNARY, UNARY))


FORMULAS = list(dict.fromkeys(formulas()))
NODE = {
    "dialect": "recir-1",
    "in": ["x", "z"],
    "index": {"i": 8, "k": 2},
    "inputs": ["x[i]", "z[i]"],
    "readout": [f"y{number}[i] = {formula}" for number, formula in enumerate(FORMULAS)],
}
INPUTS = [pairs.reshape(-1, 8) for pairs in np.meshgrid(VALUES, VALUES)]


@pytest.fixture(scope="module")
def layer():
    return recir.compile(NODE).bind()


@pytest.fixture(scope="module")
def wanted():
    layer = recir.compile(NODE, "reference").bind()
    return identity(layer.run(layer.init(), *INPUTS))


def wrong_formulas(rows, wanted):
    differs = (identity(rows) != wanted).reshape(len(rows), len(FORMULAS), -1).any(axis=(0, 2))
    return list(itertools.compress(FORMULAS, differs))


def test_the_jit(layer, wanted):
    steps = np.array([layer.step(layer.init(), *token) for token in zip(*INPUTS, strict=True)])
    assert wrong_formulas(steps, wanted) == []
    assert wrong_formulas(layer.run(layer.init(), *INPUTS), wanted) == []


@pytest.mark.parametrize("name", ["gcc-O3", "clang", "clang-baseline", "aarch64-clang", "wasm"])
def test_exported_c(layer, wanted, name):
    found = run_layer(layer, INPUTS, needed(TOOLCHAINS[name]))
    assert [wrong_formulas(rows, wanted) for rows, _ in found.passes] == [[], []]
    assert found.selftest == 0
