"""Subscripts whose arithmetic does not fit 32 bits. Python's integers give the expected rows."""

import numpy as np
import pytest
from exported import TOOLCHAINS, needed, run_layer

import recir

SIZE, WIDTH = 1000, 40
IDS = [0, 3, -1, 5_592_406, 2**22, 2**28, -(2**28), 2**29, 2**30 - 64, 2**30, -(2**31)]
SUBSCRIPTS = [
    "(2654435761 * i) % 1000",
    "768 * id + i",
    "768 * id - i",
    "16 * id + 9 * i",
    "4294967296 * i + id",
    "536870912 * id + i",
    "(536870913 * id + 4294967297 * i) % 997",
    "(i - 2) % 8589934592 / 4294967296 + i",
    "(id - i) / 1099511627776 / 1099511627776 + 1 + i",
    "4294967296 * (i / 2) - 2147483648 * i + i",
]


def expected(subscript, id):
    places = (eval(subscript.replace("/", "//"), {"i": i, "id": id}) for i in range(WIDTH))
    is_usable = "id" not in subscript or abs(id) < 2**30
    return [place + 1 if is_usable and 0 <= place < SIZE else 0 for place in places]


@pytest.fixture(scope="module")
def layer():
    reads = (subscript.replace("id", "at(id[])") for subscript in SUBSCRIPTS)
    node = {
        "dialect": "recir-1",
        "in": ["id"],
        "index": {"i": WIDTH, "n": SIZE},
        "inputs": ["id[]"],
        "weights": {"T[n]": "T"},
        "readout": [f"y{n}[i] = T[{read}] + 0 * id[]" for n, read in enumerate(reads)],
    }
    return recir.compile(node).bind({"T": np.arange(1, SIZE + 1)})


INPUTS = np.float32(IDS)[:, None]
ROWS = [[value for s in SUBSCRIPTS for value in expected(s, id)] for id in IDS]


def test_the_jit(layer):
    assert [layer.step(layer.init(), id).tolist() for id in INPUTS] == ROWS
    assert layer.run(layer.init(), INPUTS).tolist() == ROWS


def test_the_reference(layer):
    reference = recir.compile(layer.recurrence.node, "reference").bind(layer.weights)
    assert reference.run(reference.init(), INPUTS).tolist() == ROWS


def test_the_gradient(layer):
    rows, _, pullback = layer.vjp(None, INPUTS)
    counts = np.bincount(np.ravel(ROWS), minlength=SIZE + 1)[1:]
    assert pullback(np.ones_like(rows)).weights["T"].tolist() == counts.tolist()


@pytest.mark.parametrize("name", ["gcc-sanitized", "clang-O3"])
def test_exported_c(layer, name):
    found = run_layer(layer, [INPUTS], needed(TOOLCHAINS[name]))
    assert [rows.tolist() for rows, _ in found.passes] == [ROWS, ROWS]
