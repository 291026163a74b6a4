import numpy as np
import pytest
from spec_data import cases

import recir
from recir.errors import SpecError, UsageError
from recir.frontends import language


def node(weights=(), inputs=("x[o]",), **sizes):
    """Its tensors and values are called `<local name>.data`."""
    return {
        "in": [f"{text[0]}.data" for text in inputs],
        "index": {"o": 1, **sizes},
        "inputs": inputs,
        "weights": {text: f"{text[0]}.data" for text in weights},
        "update": ["s[o] = 1"],
        "readout": "y[o] = s[o]",
    }


def infer(raw, **shapes):
    return language.infer_sizes(raw, {f"{name}.data": shape for name, shape in shapes.items()})


LSTM = node(["W[g,i,m]", "U[g,i,j]", "b[g,i]"], g=4, i=None, j=None, m=None)


@pytest.mark.parametrize(
    "shapes",
    [
        {"W": (512, 64), "U": (512, 128)},
        {"W": (32768,), "U": (65536,), "b": 512},
        {"W": np.zeros((4, 128, 64)), "U": [512, np.int64(128)], "other": "ignored"},
        {"W": (64, 512), "U": (512, 128), "b": (1, 512)},
    ],
)
def test_an_lstm(shapes):
    assert infer(LSTM, **shapes) == {"i": 128, "j": 128, "m": 64}


def test_squares_and_simultaneous_products():
    assert infer(node(["W[c,c]"], c=None), W=(49,)) == {"c": 7}
    raw = node(["A[a,b]", "B[b,c]", "C[a,c]"], a=None, b=None, c=None)
    assert infer(raw, A=(6,), B=(15,), C=(10,)) == {"a": 2, "b": 3, "c": 5}
    assert infer(raw, A=(1,), B=(15,)) == {"a": 1, "b": 1, "c": 15}


def test_stored_dimensions_of_size_one():
    assert infer(node(["W[c,k]"], c=None, k=None), W=(1536, 1, 4)) == {"c": 1536, "k": 4}


@pytest.mark.parametrize(
    "shape", [(32,), (0, 32), (4, 32), (2, 9, 32), (4, 8), (9, 4, 8), (2, 9, 4, 8)]
)
def test_each_form_of_an_input(shape):
    assert infer(node(inputs=["q[h,d]"], h=4, d=None), q=shape) == {
        "d": 2 if shape == (4, 8) else 8
    }


def test_inputs_settle_each_other():
    raw = node(inputs=["q[h,d]", "g[h]"], h=None, d=None)
    assert infer(raw, q=(2, 9, 32), g=(2, 9, 4)) == infer(raw, q=(9, 4, 8)) == {"h": 4, "d": 8}


def test_a_token_count_is_not_taken_for_a_size():
    with pytest.raises(SpecError, match=r"rule 31.*h, d undetermined.*q\.data"):
        infer(node(inputs=["q[h,d]"], h=None, d=None), q=(9, 32))


@pytest.mark.parametrize("key", ["blk.{i}.w", "blk.12.w", "W"])
def test_names_of_a_tensor(key):
    raw = node(c=None) | {"weights": {"W[c]": "blk.{i}.w"}}
    assert language.infer_sizes(raw, {key: (5,), "blk.a.w": (6,), 3: None}) == {"c": 5}


@pytest.mark.parametrize(
    ("raw", "shapes", "sources"),
    [
        (node(["a[c]"], ["x[c]"], c=None), {"a": (5,), "x": (9, 6)}, ["a.data", "x.data"]),
        (LSTM, {"b": (510,)}, ["b.data", "g = 4"]),
        (LSTM, {"W": (512, 64), "U": (256, 128)}, ["W.data", "U.data"]),
        (node(["W[c,c]"], c=None), {"W": (50,)}, ["W.data"]),
        (node(["W[c]"], c=None), {"W": (0,)}, ["W.data"]),
        (node(["a[c]", "b[c]"], c=None), {"a": 2**28, "b": 2**28 - 1}, ["a.data", "b.data"]),
        (node(inputs=["x[c]"], c=None), {"x": (2, 2, 2, 2)}, ["x.data"]),
    ],
)
def test_a_conflict_names_its_sources(raw, shapes, sources):
    with pytest.raises(SpecError, match="rule 34") as raised:
        infer(raw, **shapes)
    assert all(source in str(raised.value) for source in sources)


def test_undetermined_indices_are_named():
    with pytest.raises(SpecError, match=r"rule 31.*leave j undetermined.*U\.data"):
        infer(LSTM, W=(512, 64))


@pytest.mark.parametrize("shape", ["abc", (1.5,), (-1,), None])
def test_what_is_not_a_shape(shape):
    with pytest.raises(UsageError, match=r"W\.data"):
        infer(LSTM, W=shape)


@pytest.mark.parametrize("case", cases("cells.json"))
def test_each_index_of_a_cell_follows_from_the_others(case):
    built = language.build(case["node"])
    shapes = {name: tensor["shape"] for name, tensor in (case["inputs"] | case["weights"]).items()}
    for name, size in {index for given in built.inputs + built.weights for index in given.indices}:
        raw = case["node"] | {"index": case["node"]["index"] | {name: None}}
        assert language.infer_sizes(raw, shapes) == {name: size}


def test_filling():
    sizes = {"g": 4, "i": np.int32(2), "j": 2, "m": 3}
    assert language.fill_sizes(LSTM, sizes)["index"] == {"o": 1, **sizes}
    assert language.build(LSTM, sizes).weights[0].shape == (4, 2, 3)
    assert LSTM["index"]["i"] is None
    assert [found.rule for found in language.diagnose(LSTM, {"i": 2, "j": 2})] == [31]


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"g": 3}, "fixes g at 4"),
        ({"M": 3}, 'did you mean "m"'),
        ({"i": 0}, "positive integer"),
        ({"i": True}, "positive integer"),
        ([4], "must map"),
    ],
)
def test_sizes_that_cannot_be_filled(sizes, cause):
    with pytest.raises(UsageError, match=cause):
        language.fill_sizes(LSTM, sizes)


def test_stored_names_are_found_as_bind_finds_them():
    node = recir.cells.conv1d_causal(channels=None)
    shapes = {"bias": (5,), "l.0.kernel": (8, 1, 4), "l.1.kernel": (24, 1, 4)}
    naming = {"prefix": "l.{i}.", "rename": {"weight": "kernel"}}
    assert recir.infer_sizes(node, shapes, **naming) == {"c": 8}
    assert recir.infer_sizes(node, shapes, application=1, **naming) == {"c": 24}
