import numpy as np
import pytest
from dialect_forms import data_for, dialect_node
from nodes import assert_prints_back

import recir
from recir import cells
from recir.api.internal import core_of
from recir.api.preconditions import fixed_tensors


def bound(node, backend="reference"):
    rec = recir.compile(node, backend)
    return rec.bind(data_for(rec)[0])


def alone(layer, *inputs):
    return layer.run(layer.init(), *inputs)


def noise(*shape):
    return np.random.default_rng(len(shape) + shape[-1]).standard_normal(shape, np.float32)


def node(index, inputs, readout, **members):
    names = [declared.partition("[")[0] for declared in inputs]
    given = {"index": index, "in": names, "inputs": inputs, "readout": readout}
    return {"dialect": "recir-1", **given, **members}


TOTAL = node({"i": 4}, ["x[i]"], "y[i] = s[i]", update=["s[i] = s[i] + x[i] + 1"])
PRODUCT = node({"i": 4}, ["a[i]", "b[i]"], "y[i] = a[i] * b[i] + 1")
HALVES = node({"i": 4, "h": 2}, ["x[i]"], ["low[h] = x[h]", "high[h] = x[h + 2] * 2"])
WIDE = dialect_node({"i": 4, "j": 6}, "x[j]", "y[i] = sum(j, W[i,j] * x[j])", ["W[i,j]"])
BOUNDS = {"low": 1, "high": 3}


def late(tokens):
    """Offline it is the identity."""
    update = ["past[r,i] = where(r, past[r - 1,i], x[i])"]
    readout = f"y[i] = past[{tokens},i]"
    return node({"i": 4, "r": tokens + 1}, ["x[i]"], readout, update=update, _latency=tokens)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_a_graph_gives_the_bits_of_its_layers(backend):
    total, product, halves, wide = (bound(n, backend) for n in (TOTAL, PRODUCT, HALVES, WIDE))
    layers = {
        "y": (product, "mixed", "gain"),  # before what it reads
        "sum": (total, "x"),
        "split": (halves, "sum"),
        "mixed": (wide, "split.high", "x"),
        "again": (total, "y"),
    }
    whole = recir.compose(["gain", "x"], layers, ["again", "split", "split.low", "x"])
    gain, x = noise(9, 4), noise(9, 1, 4)[:, 0]
    split = alone(halves, alone(total, x))
    y = alone(product, alone(wide, np.hstack([split[:, 2:], x])), gain)
    assert np.array_equal(
        alone(whole, gain, x), np.hstack([alone(total, y), split, split[:, :2], x])
    )
    rec = whole.recurrence
    assert [tensor.value for tensor in rec.inputs] == ["gain", "x"]
    assert [part.name for part in rec.outputs] == [
        "again",
        "split.low",
        "split.high",
        "split.low",
        "x",
    ]
    assert (list(whole.weights), [s.name for s in rec.state]) == (["mixed.W"], ["l1_s", "l4_s"])
    assert_prints_back(core_of(whole).written)


def test_one_input_may_hold_all_the_values_of_a_layer():
    whole, x = recir.compose(["both"], {"y": (bound(PRODUCT), "both")}, ["y"]), noise(3, 8)
    assert np.array_equal(alone(whole, x), x[:, :4] * x[:, 4:] + 1)


def test_branches_are_delayed_to_meet_and_start_with_their_first_real_row():
    def graph(first, second):
        layers = {"a": (bound(first), "x"), "b": (TOTAL, "a"), "c": (second, "b")}
        layers |= {"d": (TOTAL, "x"), "y": (PRODUCT, "c", "d")}
        return recir.compose(["x"], layers, ["y", "b", "x"])

    streamed, offline, x = graph(late(2), late(1)), graph(late(0), late(0)), noise(9, 4)
    rows = alone(streamed, x)
    assert (streamed.latency, offline.latency) == (3, 0)
    assert not rows[:3].any() and np.array_equal(rows[3:], alone(offline, x)[:-3])
    assert recir.chain([bound(late(2)), TOTAL, late(3)]).latency == 5


def test_a_guard_waits_for_its_layer_to_start():
    guarded = node({"i": 4}, ["x[i]"], "y[i] = ok[i]", let=["ok[i] = x[i]"], guards={"ok": "low"})
    whole = recir.chain([bound(late(1)), guarded | {"dialect": "recir-2"}])
    assert alone(whole, np.ones((2, 4))).tolist() == [[0] * 4, [1] * 4]
    with pytest.raises(recir.UsageError, match="low"):
        alone(whole, np.zeros((2, 4)))


def test_the_sample_rate_is_that_of_the_inputs():
    front = [cells.frames(size=8, hop=4), cells.rfft(size=8), cells.mel(size=8, bands=2, rate=8000)]
    assert recir.chain(front).recurrence.node["_sample_rate"] == 8000
    resampled = recir.chain([recir.chain([cells.resample(up=1, down=6, size=24)]), *front])
    assert resampled.recurrence.node["_sample_rate"] == 48000
    with pytest.raises(recir.UsageError, match="layer 0 for 16000 Hz, layer 3 for 8000 Hz"):
        recir.chain([TOTAL | {"_sample_rate": 16000}, *front])


def test_the_samples_of_a_token_are_those_at_the_two_ends():
    def stated(*layers):
        return recir.chain(layers).recurrence.node.get("_frames")

    cut, mended = cells.frames(size=8, hop=4), cells.overlap_add(size=8, hop=2)
    assert stated(cut, mended) == [4, 2] and stated(cut, cells.rfft(size=8)) == [4, 0]
    assert stated(cells.resample(up=1, down=1, size=4), TOTAL) == [4, 4]
    assert stated(cells.resample(up=2, down=1, size=2), TOTAL) == [2, 4]
    assert stated(TOTAL, cut, cells.overlap_add(size=8, hop=4)) == [4, 4]
    assert stated(cells.irfft(size=8), mended) == [1, 2]
    assert stated(TOTAL, TOTAL) is None


def test_a_tensor_that_a_node_was_built_from_stays_fixed():
    rec = recir.compile(WIDE)
    weights = data_for(rec)[0]
    layer = recir.compile(WIDE | fixed_tensors(weights), "reference").bind(weights)
    whole = recir.compose(["x"], {"y": (layer, "x")}, ["y"])
    whole.recurrence.bind(whole.weights)
    with pytest.raises(recir.UsageError, match=r"y\.W"):
        whole.recurrence.bind({"y.W": 2 * weights["W"]})


def test_every_reader_of_an_input_keeps_its_bounds():
    layers = {"s": (bound(TOTAL), "g"), "y": (cells.hgrn(channels=4), "s", "g")}
    with pytest.raises(recir.UsageError, match="the input 'g'"):
        alone(recir.compose(["g"], layers, ["y"]), np.ones((1, 4)))


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_an_inner_layer_keeps_the_bounds_of_its_inputs(backend):
    identity = bound(node({"i": 70}, ["x[i]"], "y[i] = x[i]"), backend)
    gated = bound(cells.hgrn(channels=35), backend)
    whole, x = recir.chain([identity, recir.chain([gated])]), -abs(noise(2, 70))
    x[1, 36:39] = 0, np.nan, -np.inf
    np.testing.assert_array_equal(alone(whole, x), alone(gated, x[:, :35], x[:, 35:]))
    assert_prints_back(core_of(whole).written)
    for place in (35, 66, 69):
        state, spoilt = whole.init(), x.copy()
        spoilt[1, place] = 0.25
        with pytest.raises(recir.UsageError, match=r"'g' of layer 1 has a value above 0; .*logar"):
            whole.run(state, spoilt)
        assert not any(values.any() for values in state.to_dict().values())


@pytest.mark.parametrize("bad", [0.5, 3.5])
def test_both_bounds_of_a_delayed_input_hold_from_its_first_real_row(bad):
    bounded = PRODUCT | {"_preconditions": [{"of": "b", "check": "within", "with": BOUNDS}]}

    def graph(last):
        return recir.compose(["x"], {"a": (bound(late(2)), "x"), "y": (last, "a", "x")}, ["y"])

    x = np.float32([[1, 3, 2, 2], [2, 2, bad, 2], [2] * 4, [2] * 4])
    assert alone(graph(bounded), x[:3])[2].tolist() == [2, 10, 5, 5]
    with pytest.raises(recir.UsageError, match="below 1 or above 3"):
        alone(graph(bounded), x)
    assert alone(graph(bounded | {"_quiet": ["b"]}), x)[3, 2] == bad * bad + 1


def there_and_back(size, hop):
    framing = {"size": size, "hop": hop}
    return recir.chain([bound(cells.frames(**framing)), cells.overlap_add(**framing)])


def test_a_dry_signal_lines_up_with_one_that_went_through_frames():
    layers = {"wet": (there_and_back(12, 4), "x"), "y": (PRODUCT, "wet", "x")}
    whole, x = recir.compose(["x"], layers, ["y"]), np.float32(noise(9, 4) * 8).round()
    assert whole.latency == 2 and np.array_equal(alone(whole, x)[2:], 3 * x[:-2] ** 2 + 1)


def test_parts_of_a_token_add_up_and_cannot_be_lined_up():
    once = there_and_back(10, 4)
    assert (once.latency, once.recurrence.node["_latency"]) == (2, [3, 2])
    assert recir.chain([once, TOTAL, once]).recurrence.node["_latency"] == 3
    assert recir.chain([once, cells.frames(size=8, hop=4)]).recurrence.node["_latency"] == 2
    with pytest.raises(recir.UsageError, match='"x" would have to be delayed by 3/2 tokens'):
        recir.compose(["x"], {"wet": (once, "x"), "y": (PRODUCT, "wet", "x")}, ["y"])


@pytest.mark.parametrize(
    ("inputs", "layers", "outputs", "text"),
    [
        ("x", {"y": (TOTAL, "x")}, ["y"], "inputs must be a list of different names"),
        (["x"], {"y": (TOTAL, "x")}, [], "outputs must be a list"),
        (["x"], {"y": TOTAL}, ["y"], "write 'y' as"),
        (["x"], {"x": (TOTAL, "x")}, ["x"], "both an input and a layer"),
        (["x"], {"sum": (TOTAL, "x")}, ["summ"], "did you mean 'sum'"),
        (["x"], {"a": (PRODUCT, "x", "b"), "b": (TOTAL, "a")}, ["b"], "cycle: a -> b -> a"),
        (["x", "z"], {"y": (TOTAL, "x")}, ["y"], "width of the input 'z'"),
        (["x"], {"y": (WIDE, "x")}, ["y"], "it has weights"),
        (
            ["x"],
            {"h": (HALVES, "x"), "y": (PRODUCT, "x", "h.low")},
            ["y"],
            '"h.low" gives rows of width 2, but layer "y" takes 4 for "a" \\+ 4 for "b"',
        ),
    ],
)
def test_refusals(inputs, layers, outputs, text):
    with pytest.raises(recir.UsageError, match=text):
        recir.compose(inputs, layers, outputs)
