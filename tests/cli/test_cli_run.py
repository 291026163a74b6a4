import os
from pathlib import Path

import numpy as np
import pytest
from command_line import REFERENCE, ROWS, SUMS, W, X, cli, document, saved
from gguf_files import write_gguf
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

import recir
from recir.cli import main
from recir.progress import progress_bar

GIVEN = ("node.json", "-w", "w.npz", "-i", "x.npz")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("node.json", SUMS)
    np.savez("w.npz", **{"blk.0.w": W})
    np.savez("x.npz", xs=X)


def run(*arguments):
    return cli("run", *arguments, *REFERENCE)


def rows_of(*arguments):
    result = run(*arguments, "-o", "y.npy")
    assert (result.code, result.err) == (0, "")
    return np.load("y.npy")


def test_the_default_backend_writes_rows_under_the_name_of_the_output():
    save_file({"blk.0.w": W}, "w.safetensors")
    arguments = ("node.json", "-w", "w.safetensors", "-i", "x.npz", "-o", "y.safetensors")
    summary = cli("run", *arguments, "--threads", 2, "--json").json()
    assert_array_equal(load_file("y.safetensors")["ys"], ROWS)
    assert (summary["shape"], summary["data"], summary["non_finite"]) == (
        [4, 3],
        "given data",
        None,
    )


def test_a_lone_array_serves_a_lone_input_and_others_go_by_name():
    np.save("anything.npy", X.astype(">f8"))
    assert_array_equal(rows_of("node.json", "-w", "w.npz", "-i", "anything.npy"), ROWS)
    pair = SUMS | {"in": ["xs", "zs"], "inputs": ["x[i]", "z[i]"]}
    saved("pair.json", pair | {"readout": "y[i] = s[i] - z[i]"})
    assert "lacks 'zs'" in run("pair.json", *GIVEN[1:]).err
    assert_array_equal(rows_of("pair.json", *GIVEN[1:], "-i", "zs=anything.npy"), ROWS - X)


def test_tensor_names_take_a_prefix_a_renaming_and_an_application():
    np.savez("model.npz", **{"net.blk.2.w": W, "net.gain": 2 * W})
    arguments = ("node.json", "-i", "x.npz", "-w", "model.npz", "--prefix", "net.")
    assert_array_equal(rows_of(*arguments, "--application", 2), ROWS)
    assert_array_equal(rows_of(*arguments, "--rename", "blk.{i}.w=gain"), 2 * ROWS)


def test_an_application_of_a_document_follows_its_weight_index():
    model = document(SUMS, SUMS | {"state": "more"}, weight_index={"per_layer": [1, 0]})
    write_gguf("model.gguf", {"blk.0.w": W, "blk.1.w": 2 * W}, model)
    arguments = ("model.gguf", "--slot", "more", "-i", "x.npz")
    assert_array_equal(rows_of(*arguments), 2 * ROWS)
    assert_array_equal(rows_of(*arguments, "--application", 1), ROWS)


def test_open_sizes_come_from_the_files():
    saved("node.json", SUMS | {"index": {"i": None}})
    assert_array_equal(rows_of(*GIVEN), ROWS)


@pytest.mark.parametrize(
    ("cell", "sizes"),
    [
        ("lstm", {"input_size": 5, "hidden_size": 7}),
        ("conv1d_causal", {"channels": 6, "kernel": 3}),
        ("iir", {"channels": 2, "order": 2}),
        ("lstm", {"input_size": 5, "hidden_size": 7, "proj_size": 3, "num_layers": 2}),
        ("conv1d_causal", {"channels": 6, "kernel": 1}),
    ],
)
def test_the_sizes_of_a_cell_come_from_the_files(cell, sizes):
    weights, inputs = recir.cells.example_data(cell, tokens=3, **sizes)
    np.savez("w.npz", **weights), np.save("x.npy", inputs[0])
    layer = recir.compile(recir.cells.get(cell, **sizes), "reference").bind(weights)
    assert_array_equal(
        rows_of(cell, "-w", "w.npz", "-i", "x.npy"), layer.run(layer.init(), *inputs)
    )


@pytest.mark.parametrize(
    ("cell", "module", "options"),
    [
        ("lstm", "LSTM", {"num_layers": 3, "proj_size": 2}),
        ("gru", "GRU", {"num_layers": 2, "bias": False}),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_the_options_of_a_torch_module_come_from_its_weights(cell, module, options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = getattr(torch.nn, module)(3, 5, **options)
    np.savez("w.npz", **model.state_dict(prefix="rnn."))
    found = rows_of(cell, "-w", "w.npz", "--prefix", "rnn.", "-i", "x.npz")
    np.testing.assert_allclose(found, model(torch.tensor(X))[0].detach(), atol=1e-5)


@pytest.mark.parametrize("nonlinearity", ["tanh", "relu"])
def test_the_nonlinearity_of_an_rnn_is_asked_for(nonlinearity):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model = torch.nn.RNN(3, 5, 2, nonlinearity=nonlinearity)
    np.savez("w.npz", **model.state_dict())
    unsaid = run("elman", "-w", "w.npz", "-i", "x.npz")
    assert unsaid.code == 1 and "--set nonlinearity=relu" in unsaid.err
    found = rows_of("elman", "-w", "w.npz", "-i", "x.npz", "--set", f"nonlinearity={nonlinearity}")
    np.testing.assert_allclose(found, model(torch.tensor(X))[0].detach(), atol=1e-5)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_bidirectional_module_is_refused(layers):
    torch = pytest.importorskip("torch")
    np.savez("w.npz", **torch.nn.GRU(3, 5, layers, bidirectional=True).state_dict())
    for result in (run("gru", *GIVEN[1:]), cli("check", "gru", "-w", "w.npz")):
        assert result.code == 1 and "bidirectional" in result.err


def test_biases_under_other_names_are_not_taken_for_absent():
    weights, _ = recir.cells.example_data("elman", input_size=3, hidden_size=3)
    np.savez("w.npz", W=weights["weight_ih_l0"], U=weights["weight_hh_l0"], b=W)
    renamed = ("--rename", "weight_ih_l0=W", "--rename", "weight_hh_l0=U")
    assert "bias_ih_l0" in run("elman", *GIVEN[1:], "--set", "nonlinearity=tanh", *renamed).err


def test_sizes_that_flat_rows_leave_open_are_asked_for_and_not_guessed():
    np.savez("x.npz", **dict.fromkeys("qkv", np.ones((2, 24))))
    assert "--set" in run("retention", "-i", "x.npz").err
    summary = run("retention", "-i", "x.npz", "--set", "heads=4", "--json").json()
    assert summary["sizes"] == {"heads": 4, "key_size": 6, "value_size": 6}


def test_example_data_is_drawn_only_when_asked_for():
    assert "needs --weights FILE and --inputs FILE, or --example" in run("ema").err
    assert "needs --weights" in run("node.json", "-i", "x.npz", "--tokens", 2).err
    weights, inputs = recir.cells.example_data("ema", tokens=5, seed=3)
    layer = recir.compile(recir.cells.ema(), "reference").bind(weights)
    assert_array_equal(rows_of("ema", "--tokens", 5, "--seed", 3), layer.run(layer.init(), *inputs))
    assert "on generated inputs" in run("node.json", "-w", "w.npz", "--example").out
    assert rows_of("ema", "--tokens", 0).shape == (0, 1024)


def test_a_saved_state_resumes_the_run():
    rows_of(*GIVEN, "--tokens", 1, "--state-out", "state.safetensors")
    np.savez("x.npz", xs=X[1:])
    assert_array_equal(rows_of(*GIVEN, "--state-in", "state.safetensors"), ROWS[1:])


def test_a_checkpoint_is_a_node_with_its_weights():
    layer = recir.compile(SUMS, "reference").bind({"blk.3.w": W}, application=3)
    state = layer.init()
    layer.run(state, X)
    layer.save("layer", state), state.save("state")
    for checkpoint in ("layer", "state"):
        code, _, err = run(checkpoint, *GIVEN[1:])
        assert code == 1 and f"--state-in {checkpoint}" in err and "--fresh" in err
    assert_array_equal(rows_of("layer", "-i", "x.npz", "--fresh"), ROWS)
    assert_array_equal(rows_of("layer", "-i", "x.npz", "--state-in", "layer"), ROWS + ROWS[-1])
    np.savez("w.npz", **{"blk.0.w": 2 * W})
    for checkpoint in ("layer", "state"):
        assert_array_equal(rows_of(checkpoint, *GIVEN[1:], "--fresh"), 2 * ROWS)
    assert "needs --weights" in run("state", "-i", "x.npz", "--fresh").err
    assert "brings its weights" in run("layer", "-i", "x.npz", "--prefix", "a.").err
    assert "only an ONNX graph takes --time" in run("layer", "--time", "x=0").err
    assert "--fresh" in cli("export", "layer").err and cli("export", "layer", "--fresh").code == 0
    assert [cli(command, "layer").code for command in ("check", "explain", "emit")] == [0, 0, 0]


def test_an_input_that_breaks_a_precondition_of_its_cell_is_refused():
    np.savez("x.npz", x=X, g=np.float32([[-1], [-1], [0.9], [0.9]]) * np.ones(3))
    for lengths in ([], ["--lengths", 3]):
        code, _, err = run("hgrn", "-i", "x.npz", "-o", "y.npy", *lengths)
        assert code == 1 and "'g' has 0.9" in err and not os.path.exists("y.npy")
    assert run("hgrn", "-i", "x.npz", "--lengths", 2)[::2] == (0, "")


@pytest.mark.parametrize("node", [["layer"], GIVEN[:3]])
def test_a_checkpoint_that_is_resumed_in_place_keeps_its_layer(node):
    layer = recir.compile(SUMS, "reference").bind({"blk.3.w": W}, application=3)
    layer.save("layer", layer.init())
    for _ in range(2):
        rows = rows_of(*node, "-i", "x.npz", "--state-in", "layer", "--state-out", "./layer")
    assert_array_equal(rows, ROWS + ROWS[-1])
    loaded, state = recir.load_checkpoint("layer", backend="reference")
    assert_array_equal(loaded.weights["blk.3.w"], W)
    assert_array_equal(state.to_dict()["s"], 2 * ROWS[-1])


def test_a_state_replaces_neither_another_nodes_layer_nor_a_good_state_by_nan():
    recir.compile(recir.cells.ema(channels=1), "reference").bind({"alpha": [0.5]}).save("other")
    rows_of(*GIVEN, "--state-out", "state")
    before = {name: Path(name).read_bytes() for name in ("other", "state")}
    assert "another node" in run(*GIVEN, "--state-out", "other").err
    np.savez("x.npz", xs=X * [1, np.nan, 1])
    code, _, err = run(*GIVEN, "--state-in", "state", "--state-out", "state")
    assert code == 1 and "NaN at token 0" in err
    np.savez("x.npz", xs=X * [1, np.inf, 1])
    code, _, err = run(*GIVEN, "--state-in", "state", "--state-out", "state")
    assert code == 1 and "no longer finite" in err
    assert {name: Path(name).read_bytes() for name in before} == before


def test_a_float64_checkpoint_is_not_run_in_float32():
    recir.compile(SUMS, "reference", dtype="float64").bind({"blk.0.w": W}).save("layer")
    for result in (run("layer", "-i", "x.npz"), cli("export", "layer")):
        assert result.code == 1 and "saved in float64" in result.err
    assert cli("check", "layer")[::2] == (0, "")


@pytest.mark.parametrize("save", [np.savez, lambda path, **arrays: save_file(arrays, path)])
@pytest.mark.parametrize(("value", "words"), [(2**24 + 1, "integer"), (1e39, "too large")])
def test_numbers_that_float32_cannot_hold_are_refused_in_any_file(save, value, words):
    save("bad.npz", **{"xs": np.full((4, 3), value), "blk.0.w": np.full(3, value)})
    for files in (["-w", "bad.npz", "-i", "x.npz"], ["-w", "w.npz", "-i", "bad.npz"]):
        code, _, err = run("node.json", *files)
        assert code == 1 and "bad.npz" in err and words in err


def test_a_batch_with_lengths_over_several_pieces_and_its_trace():
    xs = np.random.default_rng(0).integers(-9, 9, (2, 150, 3)).astype(np.float32)
    expected = np.cumsum(W * xs, axis=1)
    xs[1, 70:], expected[1, 70:] = np.nan, 0
    np.savez("x.npz", xs=xs)
    assert_array_equal(rows_of(*GIVEN, "--lengths", "150,70"), expected)
    assert_array_equal(rows_of(*GIVEN, "--lengths", "150,70", "--trace", "t.npz"), expected)
    with np.load("t.npz") as trace:
        assert list(trace) == ["p", "s", "y"]
        assert_array_equal(trace["s"], expected)
        assert_array_equal(trace["p"][0], W * xs[0])


def test_a_trace_of_some_tensors():
    assert_array_equal(rows_of(*GIVEN, "--trace", "p.npy", "--trace-names", "p"), ROWS)
    assert_array_equal(np.load("p.npy"), W * X)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({(99, 1): np.nan, (120, 0): np.inf}, "NaN at token 99: input x[1] is nan"),
        ({(64, 2): 2e38}, "infinite at token 64: let p[2] is -inf"),
        ({(3, 0): 3e38, (149, 0): 3e38}, "infinite at token 149: state s[0] is inf"),
    ],
)
def test_the_first_value_that_is_not_finite_is_named(values, message):
    xs = np.zeros((150, 3), np.float32)
    for at, value in values.items():
        xs[at] = value
    np.savez("x.npz", xs=xs)
    assert run(*GIVEN)[::2] == (0, f"warning: the run turns {message}\n")


def test_the_stream_that_turns_first_is_named_on_the_default_backend():
    xs = np.zeros((3, 9, 3), np.float32)
    xs[0, 7, 0] = xs[2, 5, 1] = 3e38
    xs[0, 8, 0] = np.nan
    np.savez("x.npz", xs=xs)
    found = cli("run", *GIVEN, "--json").json()["non_finite"]
    assert list(found.values()) == [5, 2, "let", "p", [1], "inf"]


def test_integers_are_left_out_of_a_trace_and_of_the_search_for_infinity():
    let = ["k[i] = int(x[i])", *SUMS["let"]]
    update = ["n[i] = n[i] + k[i]", *SUMS["update"]]
    integers = {"dialect": "recir-2", "integers": ["k", "n"], "let": let, "update": update}
    saved("node.json", SUMS | integers | {"readout": "y[i] = s[i] + 0 * float(n[i])"})
    assert_array_equal(rows_of(*GIVEN, "--trace", "t.npz"), ROWS)
    assert list(np.load("t.npz")) == ["p", "s", "y"]
    np.savez("x.npz", xs=np.float32([[0, 3e38, 0]]))
    assert run(*GIVEN)[::2] == (0, "warning: the run turns infinite at token 0: let p[1] is inf\n")


@pytest.mark.parametrize("shape", [(4, 3), (21, 3), (300, 3), (2, 300, 3)])
def test_printed_rows_are_those_of_the_whole_run(shape):
    xs = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    np.savez("x.npz", xs=xs)
    expected = np.array2string(np.cumsum(W * xs, -2) + 0, max_line_width=100, threshold=64)
    assert run(*GIVEN).out.partition("\n")[2] == f"{expected}\n"


@pytest.mark.parametrize(
    ("text", "row"), [(".5", 0.5), ("+2.", 2), ("1e+1", 10), ("-.5,+1,1.5", [-0.5, 1, 1.5])]
)
def test_a_held_number_may_be_written_in_any_usual_way(text, row):
    found = rows_of(*GIVEN[:3], "--hold", f"xs={text}", "--tokens", 1)
    assert_array_equal(found, [W * row])


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["run", *GIVEN], "Compiling the model"),
        (["export", *GIVEN[:3]], "Compiling the model and writing C"),
        (["bench", *GIVEN, "--seconds", "0"], "compiling and measuring"),
    ],
)
def test_a_terminal_is_told_of_the_compile(command, words, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert main(command) == 0
    out, err = capsys.readouterr()
    assert words in err and words not in out


def test_an_infinity_that_the_node_starts_from_is_no_news():
    update = [*SUMS["update"], "low[i] = low[i]"]
    node = {"init": ["low[i] = -1 / 0"], "update": update, "readout": "y[i] = max(s[i], low[i])"}
    saved("node.json", SUMS | node)
    assert_array_equal(rows_of(*GIVEN), ROWS)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--trace", "t.txt"], "must end in"),
        (["--trace", "t.npy"], "3 arrays"),
        (["--state-out", "./y.npy"], "two outputs"),
        (["--trace", "t.npz", "--trace-names", "q"], "'q' is not a let"),
        (["--state-out", "absent/state.safetensors"], "no folder"),
        (["--state-in", "x.npz"], "x.npz"),
        (["--lengths", "9"], "between 0 and"),
        (["--tokens", "9"], "the inputs have 4"),
        (["-i", "x.npz"], "twice"),
        (["--flush-subnormals"], "numba"),
    ],
)
def test_a_refused_run_writes_nothing(arguments, words):
    code, out, err = run(*GIVEN, "-o", "y.npy", *arguments)
    assert (code, out) == (1, "") and words in err
    assert sorted(os.listdir()) == ["node.json", "w.npz", "x.npz"]


def test_too_much_generated_data_is_refused():
    assert "limit" in run("mamba1", "--tokens", 10**9).err


def test_the_progress_bar_shows_when_asked_and_takes_no_markup(capsys):
    for shown in (None, True):
        with progress_bar("[bold]x[/i]", 4, shown) as advance:
            advance(4)
        out, err = capsys.readouterr()
        assert not out and ("[bold]x[/i]" in err and "100%" in err) == bool(shown)
