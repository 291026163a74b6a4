"""Bits that must never move. `python tests/digests.py` checks more ways and sizes."""

import json
import re

import digests
import numpy as np
import pytest
from processes import in_another_process

from recir import Schedule

SMALL = [name for name in digests.CASES if name.startswith("small/")]


@pytest.mark.parametrize("name", SMALL)
def test_rows_keep_their_bits(name):
    case = digests.CASES[name]
    assert digests.digest(digests.run(*digests.layer_and_inputs(case))) == case["rows"]


def keeps_gradients(cell, node=None, **options):
    case = digests.CASES[f"small/{cell}"]
    layer, inputs = digests.layer_and_inputs(case | {"node": node or case["node"]}, **options)
    return digests.digest(digests.vjp(layer, inputs)) == case["gradients"]


@pytest.mark.parametrize("cell", ["gated_delta_rule", "iir", "lstm", "mamba1", "mamba2", "rls"])
def test_gradients_keep_their_bits(cell):
    assert keeps_gradients(cell)


@pytest.mark.parametrize(
    ("cell", "schedule"),
    [
        ("gated_delta_rule", Schedule(lane="d", inline=False, time_block=3)),
        ("mamba2", Schedule(lane="n", vector_width=2, registers=1, fuse=False, in_place=False)),
    ],
)
def test_no_schedule_moves_a_gradient(cell, schedule):
    assert keeps_gradients(cell, schedule=schedule)


def test_no_cpu_moves_a_gradient():
    code = "import test_digests; assert test_digests.keeps_gradients('mamba1')"
    in_another_process(code, NUMBA_CPU_NAME="generic")


def test_no_name_of_an_index_moves_a_gradient():
    node = digests.CASES["small/mamba2"]["node"]
    names = {"h": "zh", "p": "mp", "n": "an"}
    renamed = re.sub(r"\b[hpn]\b", lambda name: names[name[0]], json.dumps(node))
    assert keeps_gradients("mamba2", json.loads(renamed))


def test_a_digest_tells_zeros_apart_but_not_nans():
    zero, negative_zero, nan, negative_nan = (
        digests.digest([np.float32([value])]) for value in (0.0, -0.0, np.nan, -np.nan)
    )
    assert zero != negative_zero and nan == negative_nan
