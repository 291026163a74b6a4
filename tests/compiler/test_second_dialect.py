"""Integers, guards and caches. Python's integers and NumPy give the expected values."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from exported import TOOLCHAINS, needed, run_layer
from fuzz.data import same_bits

import recir
from benchmarks.attention import node as attention
from recir.api.internal import bound_of, node_of
from recir.compiler.plan import walk
from recir.frontends import language
from recir.frontends.language import vocabulary
from recir.ir.builder import RESERVED
from recir.ir.text import as_json

backends = pytest.mark.parametrize("backend", ["reference", "numba"])


def wrapped(number):
    return (number + 2**63) % 2**64 - 2**63


def second(index, readout, **sections):
    common = {"dialect": "recir-2", "in": ["x"], "inputs": ["x[]"]}
    return common | {"index": index, "readout": readout, **sections}


EDGES = [0, 1, -1, 7, -7, 2**21, 2**24 + 1, -(2**42), 2**53 + 2**29 + 1, 2**63 - 1, -(2**63)]
OPERATIONS = {
    "a + b": lambda a, b: a + b,
    "a - b": lambda a, b: a - b,
    "a * b": lambda a, b: a * b,
    "a / b": lambda a, b: a // b if b else 0,
    "mod(a, b)": lambda a, b: a % b if b else 0,
    "max(a, -b)": lambda a, b: max(a, wrapped(-b)),
    "min(abs(a), b)": lambda a, b: min(wrapped(abs(a)), b),
    "less(a, b) + 2 * equal(a, b)": lambda a, b: (a < b) + 2 * (a == b),
    "bitxor(bitand(a, b), bitor(a, 255))": lambda a, b: (a & b) ^ (a | 255),
    "where(a, b, 18446744073709551615)": lambda a, b: b if a > 0 else -1,
}


def formula(text):
    words = (
        text.replace("(", "( ").replace(")", " )").replace(",", " ,").replace("-b", "- b").split()
    )
    return " ".join({"a": "a[i]", "b": "b[i]"}.get(word, word) for word in words)


@backends
def test_arithmetic_is_exact_to_64_bits(backend):
    a, b = np.array([*itertools.product(EDGES, EDGES)]).T
    results = [f"r{number}" for number in range(len(OPERATIONS))]
    updates = [
        f"{name}[i] = {formula(text)}" for name, text in zip(results, OPERATIONS, strict=True)
    ]
    updates += "total[] = sum(i, a[i])", "most[] = maxof(i, b[i] - 1)", "back[i] = int(float(a[i]))"
    node = second(
        {"i": len(a)},
        "y[i] = float(a[i]) + x[]",
        integers=["a", "b", "total", "most", "back", *results],
        update=["a[i] = a[i]", "b[i] = b[i]", *updates],
    )
    layer = recir.compile(node, backend).bind()
    row = layer.step(state := layer.init({"a": a, "b": b}), 0)
    found, pairs = state.to_dict(), list(zip(a.tolist(), b.tolist(), strict=True))
    for name, (text, operation) in zip(results, OPERATIONS.items(), strict=True):
        assert found[name].tolist() == [wrapped(operation(*pair)) for pair in pairs], text
    assert (found["total"], found["most"]) == (wrapped(sum(a.tolist())), 2**63 - 1)
    same_bits(row, a.astype(np.float32))
    assert found["back"].tolist() == [int(x) if abs(x) < 2**63 else 0 for x in row.tolist()]


COUNTER = second(
    {},
    "y[] = float(mod(n[], 1000)) * x[]",
    integers=["n"],
    init=["n[] = 9007199254740993"],
    update=["n[] = n[] + 1"],
)


@backends
def test_an_integer_state_is_stored_exactly(backend, tmp_path):
    layer = recir.compile(COUNTER, backend).bind()
    rows = layer.run(state := layer.init(), np.ones((9, 1)))
    assert rows.ravel().tolist() == [994, 995, 996, 997, 998, 999, 0, 1, 2]
    layer.save(tmp_path / "counter.safetensors", state)
    _, loaded = recir.load_checkpoint(tmp_path / "counter.safetensors")
    for other in loaded, pickle.loads(pickle.dumps(state)), state.copy():
        assert other.to_dict()["n"] == 2**53 + 10


def test_a_stored_checkpoint_of_version_2_opens():
    layer, state = recir.load_checkpoint(Path(__file__).parents[1] / "data/layer_v2.safetensors")
    found, keys = state.to_dict(), np.zeros((2048, 1, 2), np.float32)
    keys[:3, 0] = [[1, 2], [3, 4], [5, 6]]
    assert (layer.recurrence.node["dialect"], found["n"]) == ("recir-2", 3)
    same_bits(found["K"], keys)


def test_exported_c_reads_and_writes_integers():
    found = run_layer(recir.compile(COUNTER).bind(), [np.ones((9, 1))], needed(TOOLCHAINS["gcc"]))
    assert found.selftest == 0
    assert [state["n"] for _, state in found.passes] == [2**53 + 10] * 2


@pytest.mark.parametrize("value", [0.5, np.nan, np.inf, 2.0**63, 2**63, 2**64, "1", 1j])
def test_an_integer_state_takes_only_whole_numbers(value):
    layer = recir.compile(COUNTER, "reference").bind()
    assert layer.init({"n": np.float32(-(2**63))}).to_dict()["n"] == -(2**63)
    with pytest.raises(recir.UsageError, match="cannot take"):
        layer.init({"n": value})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"readout": "y[] = n[]"}, r"the body of 'y' is an integer.*write float"),
        ({"update": ["n[] = n[] + x[]"]}, r"an operand is a float.*write int"),
        ({"update": ["n[] = n[] * 1.5"]}, "an operand is a float"),
        ({"readout": "y[] = exp(n[])"}, "an operand is an integer"),
        ({"integers": ["n", "x"]}, "'x' is an input, which holds floats"),
        ({"guards": {"n": "no"}}, "a guard is a let"),
        ({"let": ["fault[] = x[]"]}, "reserved"),
        ({"dialect": "recir-1"}, '"dialect": "recir-2"'),
    ],
)
def test_faults_are_named(change, message):
    with pytest.raises(recir.SpecError, match=message.replace("'", ".")):
        recir.compile(COUNTER | change)


@pytest.mark.parametrize("size", [2**24 + 1, 2**31 - 1, 2**62 + 1])
def test_a_size_is_an_exact_integer(size):
    node = COUNTER | {"index": {"p": size}, "update": ["n[] = size(p)"]}
    layer = recir.compile(node, "reference").bind()
    layer.step(state := layer.init(), 0)
    assert state.to_dict()["n"] == size
    assert "is a float" in recir.check(node | {"index": {"p": 10**50}})[0].message


def test_a_builder_avoids_every_reserved_name():
    assert vocabulary.WITH_INTEGERS.reserved <= RESERVED


def test_the_first_dialect_keeps_the_new_words_as_names():
    node = second({}, "y[] = less[] + fault[]", let=["less[] = x[]", "fault[] = x[] * 2"])
    layer = recir.compile(node | {"dialect": "recir-1"}).bind()
    assert layer.step(layer.init(), 1).tolist() == [3]


LOOKUP = second(
    {"v": 4},
    "y[] = s[]",
    weights={"E[v]": "E"},
    integers=["id", "known"],
    let=["id[] = int(x[])", "known[] = less(id[], size(v)) * less(-1, id[])"],
    guards={"known": "the id is out of range"},
    update=["s[] = s[] + E[at(id[])]"],
)


def lookup(backend="numba"):
    return recir.compile(LOOKUP, backend).bind({"E": [1, 2, 3, 4]})


@backends
@pytest.mark.parametrize(
    "call",
    [
        lambda layer, state, x: layer.step(state, x[:, 1]),
        lambda layer, state, x: layer.run(state, x),
        lambda layer, state, x: layer.advance(state, x),
        lambda layer, state, x: layer.trace(state, x),
        lambda layer, state, x: layer.vjp(state, x),
        lambda layer, state, x: layer.run(state, x, reset=np.array([[False, False, True]] * 2)),
    ],
)
def test_a_failed_guard_raises_and_changes_nothing(backend, call):
    layer, x = lookup(backend), np.float32([[0, 1, 2], [3, 4, 0]])[..., None]
    layer.step(state := layer.init(batch=2), x[:, 0])
    with pytest.raises(recir.UsageError, match=r"out of range \(the guard 'known'\) in stream 1$"):
        call(layer, state, x)
    assert layer.step(state, x[:, 2]).tolist() == [[4], [5]]


LONG_LOOKUP = LOOKUP | {
    "index": {"v": 4, "k": 40000},
    "update": ["s[] = s[] + E[at(id[])]", "past[k] = where(k, past[k - 1], s[])"],
    "readout": "y[] = s[] + past[3] + past[39999]",
}


@backends
def test_a_failed_guard_leaves_a_large_state_as_it_was(backend):
    layer = recir.compile(LONG_LOOKUP, backend).bind({"E": [1, 2, 3, 4]})
    ids = np.random.default_rng(0).integers(0, 4, (40, 1)).astype(np.float32)
    sums = np.cumsum(ids + 1)
    wanted, state, row = sums + np.pad(sums, (4, 0))[:-4], layer.init(), np.empty(1, np.float32)
    for token, (row[0],) in enumerate(ids):  # the one array is refilled
        found = layer.run(state, row[None]) if token == 21 else layer.step(state, row)
        assert found.item() == wanted[token]
        if token in (0, 5, 6, 21, 23, 39):
            with pytest.raises(recir.UsageError, match=r"\(the guard 'known'\)$"):
                layer.step(state, np.float32([4])) if token != 23 else layer.run(state, [1, 4])
    same_bits(state.to_dict()["past"], np.pad(sums[-2::-1], (0, 39961)).astype(np.float32))


@backends
def test_a_reset_does_not_hide_a_failed_guard(backend):
    layer = recir.compile(LONG_LOOKUP, backend).bind({"E": [1, 2, 3, 4]})
    state, reset = layer.init(), np.array([0, 0, 1, 0])
    assert layer.run(state, [0, 1, 2, 3], reset=reset).ravel().tolist() == [1, 3, 3, 7]
    for mask in None, [1, 1, 0, 0]:
        with pytest.raises(recir.UsageError, match="out of range"):
            layer.run(state, [0, 9, 2, 3], reset=reset, mask=mask)
    assert state.to_dict()["s"] == 7


def test_guards_alone_make_no_unused_let_and_no_state_to_save(tmp_path):
    node = second({}, "y[] = x[]", let=["ok[] = x[]"], guards={"ok": "x is not positive"})
    assert recir.check(node) == []
    recir.compile(node, "reference").bind().save(tmp_path / "layer.safetensors")
    layer, state = recir.load_checkpoint(tmp_path / "layer.safetensors", backend="reference")
    assert layer.step(state, 3).tolist() == [3]


def test_a_state_that_records_a_failed_guard_is_refused():
    layer = lookup()
    with pytest.raises(recir.UsageError, match=r"out of range.* before this call"):
        layer.step(layer.init({"fault": 1}), 0)


def test_guards_hold_in_a_chain_and_gradients_pass_them():
    both = recir.chain([lookup(), lookup()])
    assert both.run(both.init(), np.float32([[0], [0]])).tolist() == [[2], [5]]
    with pytest.raises(recir.UsageError, match="l1_known"):
        both.step(both.init(), 3)
    rows, _, pullback = lookup().vjp(None, np.float32([[1], [3], [1]]))
    assert pullback(np.ones_like(rows)).weights["E"].tolist() == [0, 4, 0, 2]


def test_in_c_a_failed_guard_gives_nan_rows():
    found = run_layer(lookup(), [np.float32([[0], [1], [9], [0]])], needed(TOOLCHAINS["clang"]))
    (rows, state), _ = found.passes
    same_bits(rows.ravel(), np.float32([1, 3, np.nan, np.nan]))
    assert (state["fault"], found.selftest) == (1, 0)


@pytest.mark.parametrize("node", [COUNTER, LOOKUP, attention(8)])
def test_a_printed_node_is_the_same_node(node):
    built = language.build(node)
    assert language.fingerprint(language.build(as_json(built))) == language.fingerprint(built)


def test_attention_works_on_the_part_of_its_cache_in_use(tmp_path):
    layer = recir.compile(attention(2048, heads=2, width=8)).bind()
    q, k, v = np.random.default_rng(0).standard_normal((3, 40, 2, 8), np.float32)
    rows = layer.run(state := layer.init(), q[:39], k[:39], v[:39])
    layer.save(path := tmp_path / "cache.safetensors", state)
    pickled = pickle.dumps(state)
    assert max(path.stat().st_size, len(pickled)) < 4 * 2 * 100 * 16
    for other in state.copy(), pickle.loads(pickled), recir.load_checkpoint(path)[1], state:
        last = layer.step(other, q[39], k[39], v[39])
        same_bits(other.to_dict()["K"], np.concatenate([k, np.zeros((2008, 2, 8), "f4")]))
    shares = np.tril(np.exp(np.einsum("shd,thd->hst", q, k, dtype=np.float64)))
    wanted = np.einsum("hst,thd->shd", shares / shares.sum(-1, keepdims=True), v).reshape(40, -1)
    np.testing.assert_allclose([*rows, last], wanted, atol=1e-5)

    kernels = bound_of(layer).kernels
    for kernel in kernels.step, kernels.run:
        loops = {loop for _, path in walk(kernel.plan.nests) for loop in path if loop.size == 2048}
        assert loops and all(loop.limit for loop in loops)
    layer.reset(state)
    assert not any(state.to_dict()[tensor.name].any() for tensor in node_of(layer).states)
