"""Exports whose weights are external: the block, its file, and the function that packs it."""

import ctypes
import json

import gguf
import ml_dtypes
import numpy as np
import pytest
from command_line import SUMS, W, cli
from exported import TOOLCHAINS, loaded, needed, pointers, tensors_of
from gguf_files import write_gguf
from nodes import node_of

import recir
from recir.codegen.c.export import weights as embedding

# A matrix with a remainder that is read both ways, work for `bind`, a history and an integer that
# start from weights, and a bias of one element.
NODE = node_of(
    {"i": 70, "j": 3, "k": 40, "o": 1},
    ["x[j]"],
    [
        "h[i] = exp(a[i]) * h[i] + sum(j, M[i,j] * x[j])",
        "past[k] = where(k, past[k - 1], x[0])",
        "n[o] = n[o] + 1",
    ],
    "y[j] = sum(i, M[i,j] * h[i]) + past[39] + float(n[0]) + b[0]",
    weights={"M[i,j]": "layers.{i}.M", "a[i]": "a", "b[o]": "b"},
    init=["h[i] = tanh(a[i])", "past[k] = a[k] * b[0]", "n[o] = int(100 * b[o])"],
) | {"dialect": "recir-2", "integers": ["n"]}
X = np.random.default_rng(9).standard_normal((50, 3), np.float32)
QUICK = TOOLCHAINS["clang-O0"]


@pytest.fixture(scope="module")
def captures():
    rec, rng = recir.compile(NODE), np.random.default_rng(0)
    shapes = {w.tensor.format(i=2): w.shape for w in rec.weights}
    return [rec.bind({n: rng.uniform(-1, 0, s) for n, s in shapes.items()}, 2) for _ in range(2)]


@pytest.fixture(scope="module")
def export(captures, tmp_path_factory):
    return captures[0].export(tmp_path_factory.mktemp("first"), weights="external")


@pytest.fixture(scope="module")
def library(export):
    return loaded(export[1], QUICK)


def packed(library, tensors):
    block = np.full(library.model_weights_bytes(), 0xFF, np.uint8)
    library.model_pack(block.ctypes, pointers(*tensors))
    return block


def rows_of(library, block, x, width):
    state, rows = np.empty(library.model_state_bytes(), np.uint8), np.empty((len(x), width), "f4")
    library.model_init(block.ctypes, state.ctypes)
    library.model_step(block.ctypes, state.ctypes, pointers(x), rows.ctypes)
    rest = pointers(x[1:]), rows[1:].ctypes, ctypes.c_size_t(len(x) - 1)
    library.model_run(block.ctypes, state.ctypes, *rest)
    return rows


def verdict(library, block):
    return library.model_check_weights(block.ctypes, ctypes.c_size_t(len(block)))


def test_one_export_gives_the_bits_of_any_capture(captures, library, tmp_path):
    for layer in captures:
        block = packed(library, tensors_of(layer))
        assert (
            block.tobytes() == layer.export(tmp_path, "other", weights="external")[2].read_bytes()
        )
        assert verdict(library, block) == 0
        assert np.array_equal(rows_of(library, block, X, 3), layer.run(layer.init(), X))


def test_the_header_names_the_tensors_as_a_file_does(export):
    assert [path.name for path in export] == ["model.h", "model.c", "model.weights"]
    assert "[70, 3] layers.2.M */" in export[0].read_text()


def test_the_self_test_runs_the_model_on_its_file(captures, export, library):
    memory = np.empty(2**20, np.uint8)
    changed = np.fromfile(export[2], np.float32)
    changed[16:] *= 2
    for block, result in (
        (np.fromfile(export[2], np.uint8), 0),
        (packed(library, tensors_of(captures[0])), 0),
        (changed, 8),
        (packed(library, tensors_of(captures[1])), 10),
        (np.zeros_like(changed), 10),
    ):
        assert library.model_selftest_in(block.ctypes, memory.ctypes) == result
    assert library.model_selftest() == 0


@pytest.mark.parametrize("change", [{"_sample_rate": 44100}, {"readout": "y[j] = h[j] + b[0]"}, {}])
def test_a_block_of_another_export_is_refused(captures, library, tmp_path, change):
    other = recir.compile(NODE | change).bind(captures[0].weights, 2)
    path = other.export(tmp_path, weights="external", target="native" if change else "scalar")[2]
    block = np.resize(np.fromfile(path, np.uint8), library.model_weights_bytes())
    assert verdict(library, block) == 2
    assert np.isnan(rows_of(library, block, X, 3)).all()


def test_a_block_that_is_cut_short_is_refused(export, library):
    assert verdict(library, np.fromfile(export[2], np.uint8)[:-1]) == 1


def test_a_damaged_block_is_refused(export, library):
    block = np.fromfile(export[2], np.uint8)
    for bit in np.random.default_rng(0).integers(8 * 24, 8 * len(block), 200):
        damaged = block.copy()
        damaged[bit // 8] ^= 1 << bit % 8
        assert verdict(library, damaged) == 3
    words = block.view(np.uint32)
    assert words[16] != words[17]
    words[16:18] = words[17], words[16]
    assert verdict(library, block) == 3


def test_a_missing_tensor_leaves_the_block_without_a_tag(captures, export, library):
    block, tensors = np.fromfile(export[2], np.uint8), tensors_of(captures[0])
    given = pointers(*tensors)
    given[1] = None
    library.model_pack(block.ctypes, given)
    assert verdict(library, block) == 2


def test_an_amp_file_is_warmed_up_as_it_is_packed(tmp_path):
    """Its forget gates are so nearly open that no amount of silence settles it."""
    rng, config = np.random.default_rng(0), {"input_size": 1, "hidden_size": 2, "num_layers": 2}
    files = []
    for _ in range(2):
        numbers = rng.uniform(-1, 1, 24 + 12 + 32 + 12 + 3).astype("f4")
        numbers[24:28] = numbers[68:72] = -6, -6, 9, 9
        file = {"version": "0.5.4", "architecture": "LSTM", "config": config, "sample_rate": 2000}
        files.append(file | {"weights": numbers.tolist()})
    first, second = map(recir.amp.load, files)
    library = loaded(first.export(tmp_path, weights="external")[1], QUICK)
    wanted = second.export(tmp_path, "second", weights="external")[2].read_bytes()

    ends = np.cumsum([weight.numel for weight in first.recurrence.weights])
    tensors = np.split(numbers, ends[ends < len(numbers)])
    given = (ctypes.c_void_p * len(ends))(*pointers(*tensors))  # the warmed-up ones are NULL
    block = np.full(len(wanted), 0xFF, np.uint8)
    library.model_pack(block.ctypes, given)
    assert block.tobytes() == wanted == packed(library, tensors_of(second)).tobytes()
    x = X[:, :1].copy()
    assert np.array_equal(rows_of(library, block, x, 1), second.run(second.init(), x))
    assert np.abs(second.weights["warm.layers.0.c"] - second.weights["layers.0.c"]).min() > 1e-3


def _quantised(folder, rng, shape):
    """With scales of either sign, subnormal or 0, and groups whose largest code is not 127."""
    blocks = np.empty((shape[0], shape[1] // 32), [("scale", "f2"), ("codes", "i1", 32)])
    blocks["scale"] = rng.choice([0.0, 6e-8, -3e-6, 0.011, -0.5], blocks.shape)
    blocks["codes"] = rng.integers(-128, 128, (*blocks.shape, 32)) >> rng.integers(
        0, 8, (*blocks.shape, 1)
    )
    return write_gguf(folder / "w.gguf", {"W": (blocks.view("u1"), gguf.GGMLQuantizationType.Q8_0)})


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0"])
def test_narrow_weights_are_packed_exactly_or_not_at_all(tmp_path, kind):
    rng, shape = np.random.default_rng(1), (150, 256)
    node = node_of({"i": 150, "j": 256}, ["x[j]"], [], "y[i] = sum(j, W[i,j] * x[j])")
    node = {k: v for k, v in node.items() if v} | {"dialect": "recir-1", "weights": {"W[i,j]": "W"}}
    if kind == "Q8_0":
        weights = _quantised(tmp_path, rng, shape)
    else:
        values = rng.standard_normal(shape) * 10.0 ** rng.integers(-8, 4, shape)
        values[0, :3] = np.inf, -0.0, 65504
        weights = {"W": values.astype(np.float16 if kind == "F16" else ml_dtypes.bfloat16)}
    layer, x = recir.compile(node).bind(weights), rng.standard_normal((3, 256), np.float32)
    library = loaded(layer.export(tmp_path, weights="external", target="scalar")[1], QUICK)
    (tensor,) = map(np.copy, tensors_of(layer))
    block = packed(library, [tensor])
    assert len(block) < 0.6 * tensor.nbytes
    assert np.array_equal(rows_of(library, block, x, 150), layer.run(layer.init(), x))

    tensor[-1, -1] = 1 + 2.0**-23
    assert verdict(library, packed(library, [tensor])) == 2


def test_an_imported_graph_takes_a_second_training_unless_it_was_built_from_that(tmp_path):
    graphs = pytest.importorskip("onnx_graphs")
    text = """(float[1, 2] x) => (y) {
        p = Pow(x, power)  m = MatMul(p, W)  b = Add(m, bias)  y = Mul(b, power)
    }"""
    first, second = (
        graphs.graph(text, W=np.float32([[1], [n]]), bias=np.float32([n]), power=np.float32([2, 2]))
        for n in (3, 5)
    )
    layer = recir.onnx.load(first)
    library = loaded(layer.export(tmp_path, weights="external")[1], QUICK)
    stored = {t.name: graphs.numpy_helper.to_array(t) for t in second.graph.initializer}
    names, x = [w.tensor for w in layer.recurrence.weights], np.float32([[1, 2], [3, 1]])
    block = packed(library, [stored[name] for name in names])
    assert rows_of(library, block, x, 2).tolist() == [[52, 52], [38, 38]]

    stored["power"] = np.float32([3, 3])
    assert verdict(library, packed(library, [stored[name] for name in names])) == 2


def test_the_limit_is_for_embedded_weights_alone(captures, tmp_path, monkeypatch):
    monkeypatch.setattr(embedding, "MAX_EMBEDDED", 100)
    with pytest.raises(recir.LimitError, match='weights="external"'):
        captures[0].export(tmp_path)
    assert captures[0].export(tmp_path, weights="external")[2].stat().st_size > 100


def test_a_users_own_file_of_weights_is_not_replaced(captures, tmp_path):
    (tmp_path / "model.weights").write_bytes(b"a week of training")
    with pytest.raises(recir.UsageError, match="not written by recir"):
        captures[0].export(tmp_path, weights="external")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"a week of training"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "extern"}, "did you mean 'external'"),
        ({"target": None}, "native, scalar, wasm"),
    ],
)
def test_an_unknown_option_is_refused(captures, tmp_path, options, message):
    with pytest.raises(recir.UsageError, match=message):
        captures[0].export(tmp_path, **options)


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.json").write_text(json.dumps(SUMS))
    np.savez("w.npz", **{"blk.0.w": W})
    given = "export", "sums.json", "-w", "w.npz", "--external-weights"
    assert "--no-weights leaves no weights" in cli(*given, "--no-weights").err
    assert cli(*given, "--target", "wasm").out.split()[1::2] == [
        f"model.{suffix}" for suffix in ("h", "c", "weights", "js")
    ]
    assert cli(*given, "--target", "scalar").code == 0
    library = loaded(tmp_path / "model.c", needed(TOOLCHAINS["tcc"]))
    rows = rows_of(library, np.fromfile("model.weights", np.uint8), np.ones((2, 3), "f4"), 3)
    assert rows.tolist() == [W.tolist(), (2 * W).tolist()]
