"""The corners of the dialect's compiled gradients. test_dialect_forms.py has each plain form."""

import itertools
import json
import re
from collections import Counter

import numpy as np
import pytest
from dialect_forms import data_for, dialect_node
from fuzz.data import same_tensors
from fuzz.gradients import flat

import recir
from recir.compiler.autodiff.inverse import inverse
from recir.compiler.choices import Choices
from recir.compiler.planner import Planner
from recir.compiler.program import Kind
from recir.frontends import language
from recir.ir import Index, Subscript

pytestmark = pytest.mark.filterwarnings("ignore::recir.RecirWarning")


def values(subscripts, indices, numbers):
    at = {index: Subscript(None, n) for index, n in zip(indices, numbers, strict=True)}
    return tuple(subscript.replaced(at.get).offset for subscript in subscripts)


def every(indices):
    return itertools.product(*(range(index.size) for index in indices))


@pytest.mark.parametrize(
    ("subscripts", "cases"),
    [
        ("t + k - 1, c", 3),
        ("2*t + k - 1, c", 2),
        ("t - 2*k, c + 1", 3),
        ("2*t + 2*k, 3 - c", 3),
        ("3*t + k, 2*c", 1),
        ("t / 2, (c + k) % 4", 12),
        ("(t - k) / 2 + (t - k) % 2 * 9, c", 6),
        ("(3*t + k) % 7, (3*t + k) / 7 + 3*c", 1),
        ("t + k + c, 1", 12),
        ("t / 2 % 3 + k, t + c", 12),
    ],
)
def test_an_inverse_finds_each_point_once(subscripts, cases):
    sizes = {"t": 7, "k": 3, "c": 4, "a": 9, "b": 5}
    node = language.build(dialect_node(sizes, "x[a,b]", f"y[t,k,c] = x[{subscripts}]"))
    read, indices = node.readout.body, node.readout.target.indices
    element = Index("a", 9), Index("b", 5)
    found = inverse(read, indices, tuple(map(Subscript, element)))
    known, points = (*element, *found.cases), set(every(indices))
    pairs = Counter(
        (numbers[:2], point)
        for numbers in every(known)
        if (point := values(found.point, known, numbers)) in points
        and not any(values(found.checks, known, numbers))
    )
    taken = ((values(read.subscripts, indices, point), point) for point in points)
    assert pairs == Counter(pair for pair in taken if pair[0] in set(every(element)))
    assert len(list(every(found.cases))) <= cases


def gradients(node, backend="numba", spoil=None):
    rec = recir.compile(node, backend)
    weights, xs = data_for(rec, tokens=19)
    if spoil is not None:
        xs[:, spoil] = np.nan
    rows, _, pullback = rec.bind(weights).vjp(None, xs)
    return flat(pullback(np.cos(np.arange(rows.size, dtype="f4")).reshape(rows.shape)))


def check_against_reference(node, spoil=None):
    found = gradients(node, spoil=spoil)
    for key, wanted in gradients(node, "reference", spoil).items():
        assert np.isfinite(wanted).all() and wanted.any()
        np.testing.assert_allclose(found[key], wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "readout", ["t[2*k]", "maxof(i, t[i]) * k", "t[2*k] + atleast(sum(i, t[i]), 0)"]
)
def test_a_nan_that_no_gradient_reaches_does_no_harm(readout):
    let = ["t[i] = w[i] * x[i]"]
    node = dialect_node({"i": 3, "k": 2}, "x[i]", f"y[k] = {readout}", ["w[i]"], let=let)
    check_against_reference(node, spoil=1)


def test_lookups_inside_and_into_an_inner_recurrence():
    scan = {"over": "f", "update": ["h[i] = 0.5 * h[at(x[f,i] + 2)] + x[f,i] * E[at(h[i] + 2)]"]}
    readout = "y[f] = h[at(x[f,0] + 2), 1] + E[at(x[f,1] + 2)] * h[f,2]"
    check_against_reference(dialect_node({"f": 5, "i": 4}, "x[f,i]", readout, ["E[i]"], let=[scan]))


def test_a_gradient_waits_for_every_scatter_into_it():
    """The scatters share a loop over i by one dimension, and their reader follows another."""
    readout = "y[i,c] = t[i,i,at(x[i,1] + 2),c] + t[0,i,at(x[i,0] + 2),c]"
    index, let = {"i": 3, "j": 3, "k": 4, "c": 16}, ["t[i,j,k,c] = w[i,j,k] * x[i,c]"]
    check_against_reference(dialect_node(index, "x[i,c]", readout, ["w[i,j,k]"], let=let))


def test_no_name_moves_a_bit():
    readout = "y[p,q] = sum(r, x[p + q + r] * E[at(x[q + p] + x[r] + 2)])"
    node = dialect_node({"p": 3, "q": 3, "r": 3, "n": 7}, "x[n]", readout, ["E[n]"])
    names = {"p": "z", "q": "m", "r": "a"}
    renamed = json.loads(re.sub(r"\b[pqr]\b", lambda name: names[name[0]], json.dumps(node)))
    same_tensors(gradients(renamed), gradients(node), "renamed")


def backward_work(node, weight):
    plan = Planner(language.build(node), Choices()).backward(frozenset([weight]))
    assert any(statement.kind is Kind.SCATTER for statement in plan.program.statements)
    return sum(statement.points for statement in plan.program.statements) // plan.tokens.size


def test_an_embedding_costs_the_rows_that_it_looks_up():
    readout = "y[d] = E[at(x[]), d] + 2 * E[at(x[]) + 1, d]"
    assert backward_work(dialect_node({"v": 5000, "d": 32}, "x[]", readout, ["E[v,d]"]), "E") < 500


def test_stacked_weights_cost_each_layer_once():
    lets = ["u0[i] = x[i]", *(f"u{n + 1}[i] = W[{n},i] * u{n}[i] + x[i]" for n in range(20))]
    node = dialect_node({"n": 20, "i": 8}, "x[i]", "y[i] = u20[i]", ["W[n,i]"], let=lets)
    work = backward_work(node, "W")
    assert work < 6 * 20 * 8
    check_against_reference(node)
