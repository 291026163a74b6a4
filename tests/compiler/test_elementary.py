import itertools
import re
from functools import cache

import numpy as np
import pytest

from benchmarks import math_harness as harness

NAMES = list(harness.ULP_BOUNDS)
TARGETS = harness.host_targets()
FASTEST = list(TARGETS.values())[-1]
TINY, HUGE = np.finfo(np.float32).tiny, np.finfo(np.float32).max

SIZES = [0, 1e-45, 1e-40, TINY, 1e-20, 0.5, 0.625, 1 - 2**-24, 1, 1 + 2**-23, 1.5, 2, 2.5, 3, 4, 10]
SIZES += [44.3, 44.4, 87.4, 88.72283, 88.72284, 103.97208, 103.97209, 2**23 - 0.5, 2**23 + 1]
SIZES += [2**24 - 1, 2**24, 2**31, 1e20, HUGE, np.inf, np.nan]
# Near multiples of pi / 2, and where the reduction changes its way.
SIZES += [np.pi / 2, np.pi, 252.89821, 2**20 - 0.0625, 2**20, 16367173 * 2.0**72]
SPECIAL = np.float32(SIZES + [-float(size) for size in SIZES])


def evaluate(name, *arguments):
    return harness.compiled(name, FASTEST, FASTEST.lanes)(*arguments)


@cache
def samples(name):
    """Runs of ordinary values, which take the fast paths, then the same among unusual ones."""
    rng = np.random.default_rng(0)
    if name == "pow":
        x, y = harness.power_samples(rng, 50_000)
        special = np.float32(list(itertools.product(SPECIAL, repeat=2)))
        squares = np.stack([x[::50], np.full_like(x[::50], 2)], axis=1)
        rows = np.concatenate([np.stack([x, y], axis=1), special, squares])
    else:
        spans = [(0, 2), (-5, 5), (-44, 44), (-105, 90)]
        ordinary = [rng.uniform(*span, 50_000).astype(np.float32) for span in spans]
        anything = rng.integers(0, 2**32, 100_000, dtype=np.uint32).view(np.float32)
        rows = np.concatenate([*ordinary, anything, SPECIAL])[:, None]
    return tuple(np.concatenate([rows, rng.permutation(rows)]).T.copy())


@pytest.mark.parametrize("name", NAMES)
def test_error_is_within_the_bound(name):
    got = evaluate(name, *samples(name))
    errors = harness.ulp_errors(got, harness.expected(name, *samples(name)))
    assert errors.max() < harness.ULP_BOUNDS[name], [x[errors.argmax()] for x in samples(name)]


def test_the_error_measure_sees_each_kind_of_fault():
    got = np.float32([1 + 2**-22, 3e-45, -0.0, np.nan, 1, HUGE, np.inf, np.nan])
    want = np.float64([1, 0, 0, 1, np.nan, np.inf, 1e300, np.nan])
    assert harness.ulp_errors(got, want).tolist() == [2, 2, np.inf, np.inf, np.inf, 1, 0, 0]


@pytest.mark.parametrize("name", NAMES)
def test_special_results_are_those_of_c(name):
    arguments = [x.ravel() for x in np.meshgrid(*[SPECIAL] * len(samples(name)))]
    with np.errstate(over="ignore"):
        want = harness.expected(name, *arguments).astype(np.float32)
    special = np.isin(np.abs(want), [0, 1, np.inf]) | np.isnan(want)
    assert special.sum() > 5
    assert harness.same_bits(evaluate(name, *arguments)[special], want[special])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("label", TARGETS)
def test_bits_do_not_depend_on_width_or_cpu(name, label):
    target = TARGETS[label]
    want = harness.compiled(name, TARGETS["generic"], 1)(*samples(name))
    for lanes in (2, target.lanes // 4, target.lanes):
        got = harness.compiled(name, target, lanes)(*samples(name))
        assert harness.same_bits(got, want), lanes


@pytest.mark.parametrize("label", TARGETS)
@np.errstate(invalid="ignore")
def test_floor_is_exact(label):
    (x,) = samples("exp")
    assert harness.same_bits(harness.compiled("floor", TARGETS[label], 8)(x), np.floor(x))


def test_first_power_and_square_are_correctly_rounded():
    (x,) = samples("exp")
    assert harness.same_bits(evaluate("pow", x, np.ones_like(x)), x)
    with np.errstate(all="ignore"):
        assert harness.same_bits(evaluate("pow", x, np.full_like(x, 2)), x * x)


def test_powers_that_are_floats_are_exact():
    cases = [(2, n, 2.0**n) for n in range(-149, 128)]
    cases += [(b, n, b**n) for b in range(-40, 41) for n in range(16) if abs(b**n) < 2**24]
    cases += [(root * root, 0.5, root) for root in range(4096)]
    x, y, want = np.float32(cases).T
    assert np.array_equal(evaluate("pow", x, y), want)


@pytest.mark.parametrize("name", NAMES)
def test_flush_to_zero_only_changes_the_tiniest_values(name):
    torch = pytest.importorskip("torch")
    want = evaluate(name, *samples(name))
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU has no flush-to-zero mode")
    try:
        got = evaluate(name, *samples(name))
    finally:
        torch.set_flush_denormal(False)
    normal_input = ~np.any([np.abs(x) < TINY for x in samples(name)], axis=0)
    unaffected = normal_input & ~(np.abs(want) < 16 * TINY)
    assert harness.same_bits(got[unaffected], want[unaffected])
    assert (np.abs(got[normal_input & ~unaffected]) < 17 * TINY).all()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("triple", "features", "multiply"),
    [
        ("x86_64-unknown-linux-gnu", [], r"\bmulp[sd]"),
        ("x86_64-unknown-linux-gnu", ["avx2", "fma", "avx512f"], r"vmulp[sd].*zmm"),
        ("aarch64-unknown-linux-gnu", ["neon"], r"fmul\s+v"),
    ],
)
def test_assembly_is_vectorised_without_fma_calls_or_estimates(name, triple, features, multiply):
    text = harness.assembly(name, harness.Target(frozenset(features), 16, triple), 16)
    assert re.search(multiply, text)
    assert not re.search(r"\t(v?fn?m(add|sub|la|ls)|call|bl\s|v?rcp|v?rsqrt|frecp)", text)
