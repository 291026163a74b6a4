"""What earlier releases saved still opens, and a run goes on from it as if unbroken."""

import pickle

import numpy as np
import pytest
from nodes import node_of
from released_files import FOLDER, GRAPH, LAYERS, OBJECTS, STATES, TAKEN, signal

import recir
from recir.api import migrations


def assert_resumes(layer, state, unbroken):
    inputs = signal(unbroken)
    expected = unbroken.run(unbroken.init(), *inputs)[TAKEN:]
    assert np.isfinite(expected).all()
    found = layer.run(state, *(rows[TAKEN:] for rows in inputs))
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", STATES)
def test_a_state_fits_the_node_that_recir_writes_today(name):
    if "graph" in name:
        pytest.importorskip("onnx")
    layer = STATES[name]()
    state = layer.init()
    state.load(FOLDER / f"{name}.safetensors")
    assert_resumes(layer, state, layer)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_opens_whatever_bind_would_say(name):
    for layer, state in (
        recir.load_checkpoint(FOLDER / f"{name}.safetensors"),
        pickle.loads((FOLDER / f"{name}.pkl").read_bytes()),
    ):
        if name == "overshoot":
            with pytest.raises(recir.UsageError, match="above 1"):
                layer.recurrence.bind(layer.weights)
            node = layer.recurrence.node | {"_quiet": True}
            unbroken = recir.compile(node, "reference").bind({"alpha": [1.5]})
        else:
            unbroken = LAYERS[name]()
        assert_resumes(layer, state, unbroken)


def test_a_pickled_model_opens():
    models = pickle.loads((FOLDER / "whole_model.pkl").read_bytes()), OBJECTS["whole_model"]()
    states = [model.init() for model in models]
    found, expected = (m.run(state, [1, 4, 2]) for m, state in zip(models, states, strict=True))
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_equal(models[0].slots(states[0]), models[1].slots(states[1]))


def test_a_pickled_document_opens():
    documents = pickle.loads((FOLDER / "document.pkl").read_bytes()), OBJECTS["document"]()
    (slot,) = documents[1]
    layers = [document.bind(slot, 1) for document in documents]
    found, expected = (layer.run(layer.init(), *signal(layer)) for layer in layers)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("name", ["iir", "model", "rg_lru", "rls"])
def test_an_edited_node_takes_no_earlier_state(name):
    layer = STATES[name]()
    node = layer.recurrence.node
    node["update"][-1] += " + 1"
    edited = recir.compile(node, "reference").bind(layer.weights)
    with pytest.raises(recir.CheckpointError, match=r"another node|lacks the state 'fault'"):
        edited.init().load(FOLDER / f"{name}.safetensors")


def test_another_graph_takes_no_state_of_an_import(tmp_path):
    parser = pytest.importorskip("onnx.parser")

    def imported(text):
        return recir.onnx.load(parser.parse_model(text), state={"h": "next"}, backend="reference")

    with pytest.raises(recir.CheckpointError, match="another node"):
        imported(GRAPH.replace("Tanh", "Sigmoid")).init().load(FOLDER / "graph.safetensors")
    imported(GRAPH).init().save(tmp_path / "state")
    with pytest.raises(recir.CheckpointError, match="another node"):
        imported(GRAPH.replace("MatMul(h,", "MatMul(x,")).init().load(tmp_path / "state")


def test_migrations_convert_a_state_in_the_order_of_their_changes(tmp_path, monkeypatch):
    def counter(name):
        return node_of({"c": 1}, ["x[c]"], [f"{name}[c] = {name}[c] + x[c]"], f"y[c] = {name}[c]")

    def renaming(old, new, change):
        return migrations.Migration(
            lambda node, saved: counter(old) if node == counter(new) else node,
            lambda saved, node: {new: change(saved.state[old])},
        )

    later = [renaming("a", "b", lambda a: a + 1), renaming("b", "d", lambda b: b * 10)]
    monkeypatch.setattr(migrations, "MIGRATIONS", [*migrations.MIGRATIONS, *later])
    state = recir.compile(counter("d"), "reference").bind().init()
    for name, expected in (("a", 30), ("b", 20), ("d", 2)):
        recir.compile(counter(name), "reference").bind().init({name: 2}).save(tmp_path / name)
        state.load(tmp_path / name)
        assert state.to_dict()["d"].tolist() == [expected]
