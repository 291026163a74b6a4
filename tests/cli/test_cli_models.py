"""Whole models and ONNX graphs as the NODE of a command."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import REFERENCE, cli, saved
from numpy.testing import assert_array_equal

import recir
from recir.resources import data_folder
from recir.tools.bench import timing

MODEL = data_folder("spec_cases") / "documents/models/small/small.gguf"
QUICK = ("--seconds", 0, "--tokens", 2, *REFERENCE)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_whole_model_is_timed_in_tokens_a_second_and_compares(monkeypatch):
    ticks = itertools.count(step=0.01)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    report = cli("bench", MODEL, "--model", "--batch", 3, "--json", *QUICK).json()
    (found,) = report["models"]
    assert report["results"] == [] and found["state_bytes"] > 0
    assert [found["decode_tokens_per_s"], found["prefill_tokens_per_s"]] == pytest.approx(
        [300, 600]
    )
    found["decode_tokens_per_s"] = 600
    compared = ("--batch", 3, "--compare", saved("old.json", report))
    assert "300 tokens a second, +100.0%" in cli("bench", MODEL, "--model", *compared, *QUICK).out


def test_a_document_is_timed_by_its_recurrences_and_then_as_a_whole():
    path = MODEL.parent.parent / "every_op/every_op.gguf"
    report = cli("bench", path, "--json", *QUICK).json()
    assert [found["name"] for found in report["results"]] == ["every_op:grid"]
    assert [found["name"] for found in report["models"]] == ["every_op"]
    assert "whole model" not in cli("bench", path, "--slot", "grid", *QUICK).out
    assert cli("bench", MODEL, *QUICK).out.startswith("small: the whole model")  # no recurrence


def test_a_model_runs_on_ids_and_refuses_bad_ones():
    model = recir.load_model(MODEL, backend="reference")
    run = ("run", MODEL, "--model", "-i", "ids.npy", "-o", "logits.npy", *REFERENCE)
    ids = np.array([[1, 0, 2], [2, 2, -1]])
    np.save("ids.npy", ids)
    assert cli(*run, "--lengths", "3,2").code == 0
    assert_array_equal(np.load("logits.npy"), model.run(model.init(2), ids, lengths=[3, 2]))
    for bad, words in [(ids, "out of range"), ([0.5], "integers"), ([0] * (model.ctx + 1), "ctx")]:
        np.save("ids.npy", bad)
        assert words in cli(*run).err
    assert "whole model" in cli(*run, "--slot", "a").err
    assert "single node" in cli("explain", "ema", "--model").err


def test_a_saved_model_is_a_whole_model_for_every_command():
    model = recir.load_model(MODEL, backend="reference")
    model.prefill(state := model.init(), [1, 2])
    model.save("saved"), model.save("live", state), np.save("ids.npy", [3, 0])
    assert cli("check", "saved")[::2] == (0, "")
    assert cli("bench", "saved", *QUICK).out.startswith("saved: the whole model")
    run = ("run", "live", "--model", "-i", "ids.npy", "-o", "logits.npy", *REFERENCE)
    assert cli(*run, "--state-in", "live", "--state-out", "live").code == 0
    assert_array_equal(np.load("logits.npy"), model.run(model.init(), [1, 2, 3, 0])[2:])
    assert recir.load_model("live", backend="reference").vocab == model.vocab
    generate = ("generate", "live", "--ids", 1, "-n", 3, "--json", *REFERENCE)
    assert "--fresh" in cli(*generate).err
    assert cli(*generate, "--fresh").json()["ids"] == list(model.generate(model.init(), [1], 3))


@pytest.mark.parametrize("command", ["generate saved --ids 1", "bench saved"])
def test_a_saved_model_keeps_flushing_subnormals(command, monkeypatch):
    recir.load_model(MODEL, flush_subnormals=True).save("saved")

    def report(node, **options):
        raise recir.UsageError(f"flushes: {options['flush_subnormals']}")

    monkeypatch.setattr("recir.checkpoint.compile", report)
    assert "flushes: True" in cli(*command.split()).err


GRAPH = """<ir_version: 8, opset_import: ["": 17]>
g (float[N,2] x, float[1,2] h, float gain) => (float[N,2] y, float[1,2] h2)
  <float[2,2] W = {1, 2, 3, 4}> {
    p = MatMul(x, W)
    h2 = Add(h, p)
    y = Mul(h2, gain)
}"""
DESCRIBED = ("--shape", "x=1,2", "--constant", "gain=0.5")


@pytest.fixture
def graph():
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model(GRAPH)
    model.graph.node[0].name = "/encoder/mix"
    onnx.save(model, "graph.onnx")
    return "graph.onnx"


def test_a_graph_and_its_checkpoint_run_and_profile_in_the_graphs_names(graph):
    x = np.arange(8, dtype=np.float32).reshape(4, 1, 2)
    np.save("x.npy", x)
    described = (graph, *DESCRIBED, "--state", "h=h2")
    assert cli("import", *described, "-o", "imported").code == 0
    for node in (described, ["imported"]):
        assert cli("run", *node, "-i", "x.npy", "-o", "y.npy", *REFERENCE)[::2] == (0, "")
        assert_array_equal(np.load("y.npy"), np.cumsum(x[:, 0] @ [[1, 2], [3, 4]], 0) / 2)
        (found,) = cli("bench", *node, "--profile", "--json", *QUICK[:4]).json()["results"]
        assert any("/encoder/mix" in part["part"] for part in found["profile"])
        assert sum(part["share"] for part in found["profile"]) == pytest.approx(1)


def test_an_imported_node_is_not_parsed(graph, monkeypatch):
    monkeypatch.delattr("recir.frontends.language.build")
    described = (graph, *DESCRIBED, "--state", "h=h2")
    assert cli("check", *described).code == cli("run", *described, *QUICK[2:]).code == 0


def test_the_options_of_a_graph(graph):
    assert "--state h=h2" in cli("check", graph, *DESCRIBED).err
    assert cli("check", graph, *DESCRIBED, "--state", "none").code == 0
    assert "--shape" in cli("check", graph, *DESCRIBED, "--state", "none", "--set", "N=2").err
    assert "not a language model" in cli("generate", graph, "--ids", 1).err
    assert "twice" in cli("check", graph, *DESCRIBED, "--shape", "x=[1, 2]").err
    for wrong in ("--shape=x=a", "--time=x=1.5", "--constant=gain=loud", "--state=h"):
        assert cli("check", graph, wrong).code == 2
    for beyond in ("1e39", 2**24 + 1):
        result = cli("check", graph, *DESCRIBED[:3], f"gain={beyond}", "--state", "h=h2")
        assert result.code == 1 and "the constant 'gain'" in result.err


def test_an_import_replaces_neither_its_model_nor_by_default_a_users_file(graph):
    import onnx

    model = onnx.load(graph)
    weight = model.graph.initializer[0]
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight), "W"))
    onnx.save(model, graph, save_as_external_data=True, location="data", size_threshold=0)
    described = (graph, *DESCRIBED, "--state", "h=h2")
    for _ in range(2):  # the second finds the graph in the cache, and the first one's file
        assert cli("import", *described).code == 0
        for out in (graph, "data"):
            assert "replace the input" in cli("import", *described, "-o", out).err
    default = "graph.recir.safetensors"
    assert cli("run", default, "--tokens", 1, "--state-out", default, *REFERENCE).code == 0
    assert "more than an earlier import" in cli("import", *described).err
    assert recir.load_checkpoint(default, backend="reference")[1].to_dict()
