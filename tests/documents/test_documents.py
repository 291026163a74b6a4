import copy
import json
import pickle

import numpy as np
import pytest
import sample_documents
from gguf_files import write_gguf
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from sample_documents import DELETE

import recir
from recir import documents

X = np.ones((1, 4), np.float32)


def slot(name, size, init=0):
    tensors = [{"name": "h", "shape": [size], "init": init}]
    return {
        "name": name,
        "kind": "recurrent",
        "op": "recurrence",
        "dtype": "f32",
        "tensors": tensors,
    }


def model():
    """x[8] -> linear[6] -> split[4, 2] -> relu -> mix[4] -> total[4] -> linear[8]."""
    mix = {
        "op": "recurrence",
        "in": ["u"],
        "state": "mix",
        "index": {"c": 4},
        "inputs": ["x[c]"],
        "weights": {"a[c]": "blk.{i}.a"},
        "update": ["h[c] = h[c] + a[c] * x[c]"],
        "readout": "y[c] = h[c]",
        "out": "m",
    }
    total = {**copy.deepcopy(mix), "in": ["m"], "state": "total", "weights": {}, "out": "t"}
    total |= {"init": ["h[c] = 1"], "update": ["h[c] = h[c] + x[c]"]}
    return {
        "ir_version": 1,
        "model": {"d": 8},
        "embed": {"nodes": [{"op": "embedding", "in": ["tokens"], "weight": "embd", "out": "x"}]},
        "block": {
            "repeat": 3,
            "state": [slot("mix", 4), slot("total", 4, "body"), {"name": "kv", "kind": "kv"}],
            "nodes": [
                {"op": "linear", "in": ["x"], "weight": "blk.{i}.in", "out": "p"},
                {"op": "split", "in": ["p"], "sizes": [4, 2], "out": ["u", "z"]},
                {"op": "relu", "in": ["u"], "out": "u"},
                mix,
                total,
                {"op": "linear", "in": ["t"], "weight": "blk.{i}.out", "out": "x"},
                {"op": "not_judged", "in": 7, "state": "kv"},
            ],
        },
        "head": {"nodes": []},
    }


def tensors(count=3):
    shapes = {"a": 4, "in": (6, 8), "out": (8, 4)}
    return {
        f"blk.{i}.{name}": np.full(shape, i + 1, np.float32)
        for i in range(count)
        for name, shape in shapes.items()
    }


def edited(edits):
    return sample_documents.edited(model(), edits)


def load(source, weights=None):
    return recir.load(source, weights, backend="reference")


def gains(document):
    layers = [document.bind("mix", application=i) for i in range(document.repeat)]
    return [layer.run(layer.init(), X)[0, 0] for layer in layers]


def test_a_gguf_gives_its_recurrences_and_their_layers(tmp_path):
    document = load(write_gguf(tmp_path / "m.gguf", tensors(), model()))
    assert list(document) == ["mix", "total"]
    assert document["mix"].backend == "reference"
    assert gains(document) == [1, 2, 3]
    assert all(document.bind("mix", i).recurrence is document["mix"] for i in range(3))
    assert gains(pickle.loads(pickle.dumps(document))) == [1, 2, 3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_document_takes_its_weights_from_elsewhere(tmp_path, encoding):
    (tmp_path / "m.ir.json").write_text(json.dumps(model(), indent=1), encoding, newline="\r\n")
    save_file(tensors(), tmp_path / "m.safetensors")
    assert gains(load(tmp_path / "m.ir.json", tmp_path / "m.safetensors")) == [1, 2, 3]


def test_a_document_replaces_the_one_in_a_gguf(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", tensors(), "not JSON")
    assert gains(load(json.dumps(model()), weights=path)) == [1, 2, 3]
    with pytest.raises(recir.UsageError, match=r"document in .*m\.gguf is not valid JSON"):
        load(path)


def test_weights_may_come_as_late_as_bind():
    document = load(model())
    assert document.bind("mix", 2, weights=tensors()).weights["blk.2.a"][0] == 3
    prefixed = {f"m.{name}": array for name, array in tensors().items()}
    assert document.bind("mix", 1, prefixed, prefix="m.").weights["blk.1.a"][0] == 2
    assert document.bind("total").init().to_dict()["h"].tolist() == [1] * 4
    with pytest.raises(recir.UsageError, match="pass weights="):
        document.bind("mix")


def test_weight_index_and_tensor_index_pick_the_tensors():
    shared = {"block/weight_index": {"per_layer": [1, 0, 1], "_note": "prose"}}
    assert gains(load(edited(shared), tensors(2))) == [2, 1, 2]
    own = edited({**shared, "block/nodes/3/tensor_index": "application"})
    assert gains(load(own, tensors())) == [1, 2, 3]
    with pytest.raises(recir.SpecError, match=r"rule 25.*blk\.2\.a"):
        load(own, tensors(2))


def test_a_document_is_a_read_only_mapping():
    document = load(model(), tensors())
    assert "kv" not in document
    assert document.get("kv") is None
    with pytest.raises(TypeError):
        document["kv"] = document["mix"]
    with pytest.raises(recir.UsageError, match="did you mean 'total'"):
        document.bind("totl")
    for application in (-1, 3, 1.0):
        with pytest.raises(recir.UsageError, match="application"):
            document.bind("mix", application)


MIX = model()["block"]["nodes"][3]
CLASH = {"a[c]": "t", "b[c,c]": "t"}


@pytest.mark.parametrize(
    ("edits", "rule", "where"),
    [
        ({"ir_version": 2}, 2, "ir_version"),
        ({"ir_version": True}, 2, "ir_version"),
        ({"ir_version": DELETE}, 2, "ir_version"),
        ({"block/nodes/3/apply": True}, 4, "block.nodes[3]"),
        ({"block/nodes/3/tensor_index": "layer"}, 5, "block.nodes[3].tensor_index"),
        ({"block/state/0": DELETE}, 11, "block.nodes[3]"),
        ({"block/nodes/3/state": DELETE}, 11, "block.state[0]"),
        ({"block/state/2": slot("mix", 4)}, 11, "block.state[2]"),
        ({"block/state/2": slot("idle", 4)}, 11, "block.state[2]"),
        ({"block/state/0/kind": "kv"}, 11, "block.state[0]"),
        ({"head/nodes": [MIX]}, 11, "head.nodes[0]"),
        ({"embed/nodes/0": MIX}, 11, "embed.nodes[0]"),
        ({"block/state/0/dtype": "f16"}, 13, "block.state[0]"),
        ({"block/state/0/tensors": []}, 13, "block.state[0]"),
        ({"block/state/0": slot("mix", 0)}, 13, "block.state[0]"),
        ({"block/state/0": slot("mix", 4, 1)}, 13, "block.state[0]"),
        ({"block/nodes/3/weights/a[c]": "{i}.{i}"}, "17a", "block.nodes[3]"),
        ({"block/weight_index": [0, 1, 2]}, 18, "block.weight_index"),
        ({"block/weight_index": {"per_layer": [0, 1]}}, 18, "block.weight_index"),
        ({"block/weight_index": {"per_layer": [0, -1, 1]}}, 18, "block.weight_index"),
        ({"block/weight_index": {"per_layer": [0, 1.0, 1]}}, 18, "block.weight_index"),
        ({"block/weight_index": {"per_layer": [0, 10**15, 1]}}, 18, "block.weight_index"),
        ({"block/nodes/3/tensor_index": "application"}, 19, "block.nodes[3].tensor_index"),
        ({"block/repeat": 4}, 25, "block.nodes[3].weights"),
        ({"block/repeat": 10**18}, 25, "block.nodes[3].weights"),
        ({"block/nodes/3/out": DELETE}, 31, "block.nodes[3]"),
        ({"block/nodes/3/readout": "y[c] ="}, 31, "block.nodes[3].readout"),
        ({"block/nodes/4/update/0": "h[c] = q[c]"}, 32, "block.nodes[4].update[0]"),
        ({"block/state/0/op": "ssm_scan"}, 33, "block.state[0]"),
        ({"block/state/0": slot("mix", 5)}, 33, "block.state[0]"),
        ({"block/state/1": slot("total", 4)}, 33, "block.state[1]"),
        ({"block/nodes/6/state": "mix"}, 33, "block.nodes[6]"),
        ({"block/nodes/3/weights": CLASH, "block/state/0": slot("mix", 5)}, 33, "block.state[0]"),
        ({"block/nodes/3/weights": CLASH}, 34, "block.nodes[3]"),
        ({"block/nodes/3/weights/a[c]": "blk.{i}.in"}, 34, "block.nodes[3].weights"),
    ],
)
def test_refusals_name_their_rule_and_place(tmp_path, edits, rule, where):
    path = write_gguf(tmp_path / "m.gguf", tensors(), edited(edits))
    with pytest.raises(recir.SpecError) as raised:
        load(path)
    assert raised.value.rule == rule
    assert raised.value.where.startswith(where)
    assert f"(rule {rule}): {raised.value.where}" in str(raised.value)
    assert documents.diagnose(path)[0] == raised.value.diagnostic


def test_a_member_twice_is_rule_35(tmp_path):
    text = json.dumps(model()).replace('"d": 8', '"d": 8, "d": 8')
    assert [f.rule for f in documents.diagnose(write_gguf(tmp_path / "m.gguf", {}, text))] == [35]


def writing_u(op, **attributes):
    """Puts another node in the place of the relu, which feeds the recurrence of width 4."""
    return {"block/nodes/2": {"op": op, "in": ["z"], "out": "u", **attributes}}


@pytest.mark.parametrize(
    ("edits", "width"),
    [
        ({"block/nodes/3/in": ["x"]}, 8),
        ({"block/nodes/1/sizes": [3, 3]}, 3),
        ({"block/nodes/1/groups": 3}, 12),
        ({"block/nodes/1/groups": 2, "block/nodes/1/sizes": [2, 1]}, None),
        ({"block/nodes/1/sizes": {"per_layer": [[3, 3]] * 3}}, None),
        ({"block/nodes/3/readout": "y[k] = h[k]", "block/nodes/3/index/k": 3}, 3),
        (writing_u("relu"), 2),
        (writing_u("add"), None),
        (writing_u("relu", _note={"per_layer": []}), 2),
        (writing_u("relu", apply={"per_layer": [True, False, True]}), None),
        (writing_u("scale", by={"per_layer": [1, 2, 3]}), None),
        ({**writing_u("attention"), "block/nodes/1/sizes": [3, 3]}, None),
        (writing_u("linear", weight="blk.{i}.in"), 6),
        (writing_u("linear", weight="blk.{i}.out", tied_to="blk.0.in"), 8),
        (writing_u("linear", weight="absent", tied_to="blk.0.in"), 6),
        (writing_u("linear", weight="absent"), None),
        ({"block/nodes/3/in": ["x"], "model/d": 4}, 8),  # from the application before
    ],
)
def test_widths_before_a_recurrence(tmp_path, edits, width):
    found = documents.diagnose(write_gguf(tmp_path / "m.gguf", tensors(), edited(edits)))
    errors = [finding for finding in found if finding.severity == "error"]
    assert [error.rule for error in errors] == ([] if width is None else [34])
    assert all(f"the width {width} in" in error.message for error in errors)


def test_a_width_is_checked_in_every_application():
    document = edited(writing_u("linear", weight="u.{i}"))
    weights = tensors() | {f"u.{i}": np.zeros((rows, 2)) for i, rows in enumerate([4, 4, 5])}
    with pytest.raises(recir.SpecError, match="width 5 in application 2"):
        load(document, weights)
    document["block"]["weight_index"] = {"per_layer": [0, 1, 0]}
    assert gains(load(document, weights)) == [1, 2, 1]


def test_a_huge_repeat_loads():
    document = load(
        edited({"block/repeat": 10**18, "block/nodes/3/weights/a[c]": "blk.1.a"}), tensors()
    )
    assert document.bind("mix", 10**17).weights["blk.1.a"][0] == 2


def test_diagnose_gives_all_faults_and_then_warnings():
    edits = {
        "block/nodes/3/update/0": "h[c] = q[c]",
        "block/nodes/4/let": ["unused[c] = x[c]"],
        "block/state/1/dtype": "f16",
    }
    found = documents.diagnose(edited(edits))
    assert [finding.rule for finding in found] == [13, 32, None]
    assert (found[2].severity, found[2].where) == ("warning", "block.nodes[4].let[0]")
    assert documents.diagnose(model(), tensors()) == []


def test_what_is_no_document_is_named(tmp_path):
    save_file(tensors(), tmp_path / "m.safetensors")
    assert documents.is_document(model())
    assert not any(map(documents.is_document, [MIX, [], {"cases": []}]))
    for source, message in [
        (MIX, r"recir\.compile"),
        (edited({"block/repeat": 0}), r"block\.repeat"),
        (edited({"block/nodes/0": 3}), r"block\.nodes"),
        (write_gguf(tmp_path / "m.gguf", tensors()), r"paperkiln\.ir"),
        (tmp_path / "m.safetensors", "holds tensors"),
        (tmp_path / "absent.gguf", "No such file"),
    ]:
        with pytest.raises(recir.UsageError, match=message):
            load(source)


def paths(value, prefix=""):
    members = value.items() if isinstance(value, dict) else enumerate(value)
    for key, member in members:
        yield f"{prefix}{key}"
        if isinstance(member, dict | list):
            yield from paths(member, f"{prefix}{key}/")


ODD_VALUES = [DELETE, None, True, -1, 10**30, 0.5, "", "mix", [], [[]], ["u"], {}, {"a": []}, [{}]]


@settings(max_examples=400)
@given(st.sampled_from(list(paths(model()))), st.sampled_from(ODD_VALUES))
def test_any_edit_loads_or_is_refused_as_diagnosed(path, value):
    document = edited({path: value})
    errors = [f for f in documents.diagnose(document, tensors()) if f.severity == "error"]
    try:
        load(document, tensors())
    except recir.RecirError as error:
        assert str(error) == errors[0].message
    else:
        assert not errors
