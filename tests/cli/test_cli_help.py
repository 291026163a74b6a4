"""The examples in the help work, and messages advise flags."""

import io
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from command_line import REFERENCE, ROOT, SUMS, cli, saved
from safetensors.numpy import save_file

import recir

COMMANDS = sorted(p.stem.rstrip("_") for p in (ROOT / "recir/cli/commands").glob("[a-z]*.py"))
# The last of a repeated option counts, so these shorten an example and change nothing else.
BRIEFLY = {"bench": ["--seconds", 0], "tune": ["--budget", 0], "generate": ["-n", 2, *REFERENCE]}
PYTHON = re.compile(r"[ `]recir\.[a-z]|`(bind|rec\.)|\b[a-z_]+=(\W|$|True|False)")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_graph(text=None, **stored):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    from onnx_graphs import graph

    sums = """(float[1, 2] x, float[1, 2] h) => (y, float[1, 2] h_next) {
        h_next = Add(h, x)  y = Mul(h_next, w) }"""
    onnx.save(graph(text or sums, **stored or {"w": (2,)}), "model.onnx")
    np.save("x.npy", np.ones((4, 2), np.float32))


def write_amp():
    soundfile = pytest.importorskip("soundfile")
    config = {"receptive_field": 2, "bias": False}
    amp = {"version": "0.5.4", "architecture": "Linear", "config": config, "weights": [0.5, 0.25]}
    saved("amp.nam", amp)
    soundfile.write("guitar.wav", np.full(16, 0.5), 48000)


def write_language_model():
    pytest.importorskip("tokenizers"), pytest.importorskip("jinja2")
    from text_models import SMOLLM2, write_stand_in

    return write_stand_in(Path(SMOLLM2))  # a folder comes before a hub name


def test_a_bare_recir_prints_the_help_with_the_main_jobs_first():
    result = cli()
    assert result == cli("--help") and result.code == 0
    listed = re.findall(r"^    ([a-z]+)\b", result.out, re.M)
    assert listed[:4] == ["run", "bench", "export", "generate"] and sorted(listed) == COMMANDS


def test_wrong_arguments_point_to_the_help():
    code, out, err = cli("run")
    assert (code, out) == (2, "") and "`recir run --help`" in err and err.count("\n") == 3
    assert "`recir run --help`" in cli("run", "ema", "in.wav").err
    assert cli("help", "run") == cli("run", "--help")


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_the_examples_work(command, monkeypatch, tmp_path):
    code, text, _ = cli(*command.split(), "--help")
    assert code == 0 and text.startswith(f"usage: recir {command}")
    examples = text.partition("\nexamples:\n")[2]
    assert f"recir {command}" in examples and max(map(len, examples.splitlines())) <= 80
    for name, write in (
        (".onnx", write_graph),
        (".nam", write_amp),
        ("Smol", write_language_model),
    ):
        if name in examples:
            write()
    if command == "cache":
        monkeypatch.setenv("RECIR_CACHE_DIR", str(tmp_path / "kernels"))
    for line in examples.replace("\\\n", " ").splitlines():
        words, file = shlex.split(line, comments=True), None
        if not words:
            continue
        if words[0] == "echo":
            monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(words[1].encode())))
            words = words[3:]
        if words[-2] == ">":
            *words, _, file = words
        result = cli(*words[1:], *BRIEFLY.get(words[1], []))
        assert words[0] == "recir" and result.code == 0 and result.out, (line, result.err)
        assert '"error"' not in result.out
        if file:
            Path(file).write_text(result.out)


@pytest.mark.parametrize("name", ["a.onnx", "a.nam", "a.gguf", "lstm.json", "./lstm", "no/a.onnx"])
@pytest.mark.parametrize("command", ["run", "check", "import", "generate --ids 1 --"])
def test_a_missing_file_is_not_taken_for_a_cell(command, name):
    if command == "import":
        pytest.importorskip("onnx")
    code, _, err = cli(*command.split(), name)
    assert code == 1 and name.removeprefix("./") in err and "cell" not in err
    assert "hf://" not in err


def refusal(line):
    code, _, err = cli(*shlex.split(line))
    assert code == 1 and not PYTHON.search(err), err
    return err


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("check open.json", "with --set NAME=N"),
        ("check open.json --set k=2", "--set: the node has no index"),
        ("check node.json -w prefixed.npz", "is --prefix net. missing?"),
        ("check node.json -w prefixed.npz --rename v=w", "--rename maps"),
        ("run gru -w unbiased.npz --set bias=true --example", "--set bias=false"),
        ("run gru -w two.npz --set num_layers=1 --example", "--set num_layers=2"),
        ("run gru -w two.npz --set bias=false --example", "--set bias=true"),
        ("run gru -w both_ways.npz --example", "give --weights a file without"),
        ("run ema --example --backend reference --flush-subnormals", "needs --backend numba"),
        ("export ema --example --target wasm --flush-subnormals", "leave out --flush-subnormals"),
        ("run ema --example --backend reference --state-in plain.safetensors", "to --weights"),
        ("run ema --example --backend reference --state-in layer.safetensors", "does not fit"),
        ("run plain.safetensors", "as --weights"),
        ("run double.safetensors", "saved in float32"),
        ("generate node.json --ids 1", "`recir run`"),
        ("generate layer.safetensors --ids 1", "`recir run`"),
        ("generate plain.safetensors --ids 1", "as --weights"),
        ("check prefixed.npz", "as --weights"),
        ("run node.json --example -i four_axes.npy --backend reference", "one more axis"),
        ("run ema --example --output y.npy", "the option for a file to write is --out"),
        ("run table.csv", "table.csv is not a model"),
        ("import node.json", "neither an ONNX graph nor an amp capture"),
        ("generate gpt2 --ids 1", "OWNER/NAME"),
    ],
)
def test_messages_advise_flags(line, advice):
    saved("node.json", SUMS), saved("open.json", SUMS | {"index": {"i": None}})
    np.save("four_axes.npy", np.ones((1, 1, 1, 3))), Path("table.csv").write_text("a\n1\n")
    np.savez("prefixed.npz", **{"net.blk.0.w": np.ones(3)})
    save_file({"w": np.ones(3, np.float32)}, "plain.safetensors")
    sizes = {"input_size": 2, "hidden_size": 3}
    one = recir.cells.example_data("gru", 0, **sizes, bias=False)[0]
    np.savez("unbiased.npz", **one)
    np.savez("both_ways.npz", **one, **{f"{name}_reverse": w for name, w in one.items()})
    np.savez("two.npz", **recir.cells.example_data("gru", 0, **sizes, num_layers=2)[0])
    for name, dtype in (("layer", "float32"), ("double", "float64")):
        layer = recir.compile(SUMS, backend="reference", dtype=dtype).bind({"blk.0.w": np.ones(3)})
        layer.save(f"{name}.safetensors", layer.init())
    assert advice in refusal(line)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("", "Give the options --latency 1 --time x=2. If each token is to start afresh, give --"),
        ("--time x=2", "give --latency 1 to get each row that many tokens late; --output z leaves"),
        ("--latency 1", "--latency needs --time"),
        ("--time x=2 --state x=y", "cannot be in --time or --constant"),
    ],
)
def test_messages_about_graphs_advise_flags(options, advice):
    text = "(float[1, 1, T] x) => (y, z) { y = Conv<pads = [1, 1]>(x, w)  z = Neg(x) }"
    write_graph(text, w=(1, 1, 3))
    assert advice in refusal(f"import model.onnx {options}")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--ctx 2 --ids 1 2 3", "--ctx may be up to 1024"),
        ("--ctx 2000 --ids 1", "--ctx is 2000"),
        ("--top-p 2 --ids 1", "--top-p must be"),
        ("--temperature -1 --ids 1", "--temperature must be"),
        ("--prompt hello", "with --tokenizer"),
    ],
)
def test_messages_about_language_models_advise_flags(options, advice):
    folder = write_language_model()
    (folder / "tokenizer.json").unlink()
    assert advice in refusal(f"generate {folder} --backend reference {options}")


def test_a_tokenizers_of_version_1_gets_advice(monkeypatch):
    folder = write_language_model()
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    assert 'pip install "tokenizers<1"' in refusal(f"generate {folder} -p hi --backend reference")


def test_python_gets_its_own_advice_after_a_command():
    node = SUMS | {"index": {"i": None}}
    refusal(f"check {saved('open.json', node)}")
    with pytest.raises(recir.SpecError, match="in sizes="):
        recir.compile(node)
