"""A few of the fuzzer's cases, and that it finds what it is meant to."""

import ctypes
import faulthandler
import json
import os
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fuzz import runner
from fuzz.case import Case, random_case
from fuzz.data import same_bits
from fuzz.families import FAMILIES
from fuzz.guards import Guards
from fuzz.shrink import shrink

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
FOUND = json.loads(Path(__file__).with_name("cases.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    """The families take the checks in turn."""
    seed = list(FAMILIES).index(family)
    checks = list(runner.CHECKS)
    runner.check(random_case(seed, [family], [checks[seed % len(checks)]]))


@needs_fork
@pytest.mark.parametrize("name", FOUND)
def test_what_the_fuzzer_once_found(name):
    assert runner.fault_of(Case(**FOUND[name])) is None


def test_the_comparison_tells_zeros_apart():
    with pytest.raises(AssertionError):
        same_bits(np.float32([0.0]), np.float32([-0.0]))


def test_guards_see_a_write_beside_an_array():
    guards = Guards(random.Random(0))
    array = guards.on_cache_line(np.zeros(32, np.float32), 16)
    guards.check()
    ctypes.memset(array.ctypes.data - 1, 0, 1)
    with pytest.raises(AssertionError, match="overwritten"):
        guards.check()


@needs_fork
def test_a_read_past_an_array_is_a_finding(monkeypatch):
    def past_the_end(trial):
        faulthandler.disable()
        array = trial.guarded.on_cache_line(np.zeros(32, np.float32), 16)
        ctypes.string_at(array.ctypes.data + array.nbytes, 4)

    monkeypatch.setitem(runner.CHECKS, "run", past_the_end)
    assert runner.fault_of(random_case(0, checks=["run"])) in ("crash: SIGSEGV", "crash: SIGBUS")


def test_shrinking_keeps_only_what_a_fault_needs():
    def fault_of(case):
        return "planted: a square root" if "sqrt" in str(case.node["update"]) else None

    node = {
        "in": ["x", "g"],
        "index": {"i": 40, "j": 7},
        "inputs": ["x[i]", "g[j]"],
        "weights": {"W[i,j]": "W"},
        "let": ["t[i] = sum(j, W[i,j] * g[j])^2"],
        "update": ["h[i] = 0.5 * h[i - 1] + sqrt(abs(t[i]) + x[i])", "m[j] = g[j]"],
        "readout": "y[i] = h[i] * m[0]",
    }
    small, _ = shrink(replace(random_case(0), node=node), "planted", fault_of)
    assert small.node["update"] == ["h[i] = sqrt(1)"] and not small.node["let"]
    assert (small.node["index"]["i"], small.tokens, small.schedule) == (1, 1, {})
