"""PyTorch models with recir's cells, through both ONNX exporters, against the models themselves."""

import numpy as np
import pytest

pytest.importorskip("onnx")

import onnx
from nodes import assert_prints_back

import recir
import recir.onnx
from recir.api.internal import core_of

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
from recir.torch import Recurrence, from_module  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)

# It has a start from a weight, an inner recurrence, a shifted state, a guard and two readouts.
NODE = {
    "dialect": "recir-2",
    "in": ["x", "gain"],
    "index": {"c": 4, "d": 4, "k": 3},
    "inputs": ["x[c]", "gain[]"],
    "weights": {"W[c,d]": "blk.{i}.mix", "a[c]": "decay", "first[c]": "decay"},
    "init": ["h[c] = 2 * first[c]"],
    "let": [
        "fine[] = 100 - gain[]",
        {"over": "c", "init": ["t[] = gain[]"], "update": ["t[] = a[c] * t[] + x[c]"]},
    ],
    "guards": {"fine": "the gain is too large"},
    "update": [
        "h[c] = tanh(sum(d, W[c,d] * h[d]) + t[c])",
        "past[k] = where(k, past[k - 1], x[0])",
    ],
    "readout": ["y[c] = h[c] + past[c]", "level[] = sum(c, x[c])"],
}


def cell(node=NODE):
    torch.manual_seed(0)
    return Recurrence(recir.compile(node, "reference"), application=2)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.before, self.after = cell(), torch.nn.Linear(3, 4), torch.nn.Linear(5, 2)

    def forward(self, x):
        return self.after(self.cell(self.before(x), x[..., 0])[0])


def exported(model, inputs, dynamo, folder, axes=None, outputs=("y",)):
    names = {"input_names": list(inputs), "output_names": list(outputs), "dynamo": dynamo}
    if axes and dynamo:
        names["dynamic_shapes"] = [{axis: "T"} for axis in axes.values()]
    elif axes:
        names["dynamic_axes"] = {name: {axis: "T"} for name, axis in axes.items()}
    torch.onnx.export(model.eval(), tuple(inputs.values()), path := folder / "m.onnx", **names)
    return path


def assert_same(layer, rows, wanted):
    np.testing.assert_allclose(rows, wanted.detach().reshape(rows.shape), atol=1e-5)
    assert_prints_back(core_of(layer).written)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_model_streams_as_one_node(dynamo, tmp_path):
    model, x = Model(), torch.randn(1, 30, 3)
    path = exported(model, {"x": x[:, :5]}, dynamo, tmp_path, {"x": 1})
    assert [n.op_type for n in onnx.load(path).graph.node if n.domain == "recir"] == ["Recurrence"]
    assert recir.onnx.suggest(path)["time"] == {"x": 1}
    with pytest.raises(recir.UsageError, match="time="):
        recir.onnx.load(path)
    layer = recir.onnx.load(path, time={"x": 1}, backend="reference" if dynamo else "numba")
    assert_same(layer, layer.run(layer.init(), x[0]), model(x))
    assert {"cell.blk.2.mix", "cell.decay"} <= set(layer.weights)
    with pytest.raises(recir.UsageError, match="the gain is too large"):
        layer.step(layer.init(), [200, 0, 0])


def test_a_cell_alone_keeps_its_bits(tmp_path):
    class Alone(Model):
        def forward(self, x, gain):
            return self.cell(x, gain)[0]

    model, given = Alone(), {"x": torch.randn(1, 9, 4), "gain": torch.randn(1, 9, 1)}
    path = exported(model, given, False, tmp_path)
    layer = recir.onnx.load(path, time={"x": 1, "gain": 1}, backend="reference")
    rows = layer.run(layer.init(), *(x[0] for x in given.values()))
    np.testing.assert_array_equal(rows, model(**given)[0].detach())


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_step_with_part_of_its_state_given(dynamo, tmp_path):
    class Step(Model):
        def forward(self, x, h):
            y, state = self.cell.step(x, x[:, 0], state={"h": h})
            return y, state["h"]

    model, x, h = Step(), torch.randn(6, 2, 4), torch.zeros(2, 4)
    path = exported(model, {"x": x[0], "h": h}, dynamo, tmp_path, outputs=["y", "next"])
    assert recir.onnx.suggest(path)["state"] == {"h": "next"}
    layer, wanted = recir.onnx.load(path, state={"h": "next"}, backend="reference"), []
    for token in x:
        y, h = model(token, h)
        wanted.append(y)
    assert_same(layer, layer.run(layer.init(), x.flatten(1)), torch.stack(wanted))


def test_cells_run_across_a_frame_both_ways_and_then_along_time(tmp_path):
    class DualPath(torch.nn.Module):
        def __init__(self):
            super().__init__()
            both = torch.nn.GRU(3, 2, batch_first=True, bidirectional=True)
            self.across, self.along = from_module(both, backend="reference"), cell()

        def forward(self, x):  # [time, bands, 3]
            bands = self.across(x)[0].transpose(0, 1)
            return self.along(bands, bands[..., 0])[0].transpose(0, 1)

    model, x = DualPath(), torch.randn(12, 5, 3)
    path = exported(model, {"x": x[:7]}, False, tmp_path, {"x": 0})
    layer = recir.onnx.load(path, time={"x": 0}, backend="reference")
    assert_same(layer, layer.run(layer.init(), x.flatten(1)), model(x))


@pytest.mark.parametrize("is_along_time", [True, False])
def test_a_cell_keeps_its_preconditions_from_its_first_real_position(is_along_time, tmp_path):
    class Gated(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = cell(recir.cells.hgrn(channels=1))

        def forward(self, x):  # [1, time, 3]
            late = x[:, 2:] - x[:, :-2]  # which is positive before the start
            given = late[..., :1] if is_along_time else late[0, :, :, None]
            return self.cell(given, given)[0]

    model, x = Gated(), torch.arange(18.0, 0, -1).reshape(1, 6, 3)
    path = exported(model, {"x": x}, False, tmp_path, {"x": 1})
    layer = recir.onnx.load(path, time={"x": 1}, latency=2, state={}, backend="reference")
    assert_same(layer, layer.run(layer.init(), x[0])[2:], model(x))
    with pytest.raises(recir.UsageError, match=r"input 'g' of .* above 0"):
        layer.run(layer.init(), -x[0, :3])


def test_what_the_op_cannot_say_is_refused(tmp_path):
    class Masked(Model):
        def forward(self, x):
            return self.cell(x, x[..., 0], lengths=[1])[0]

    with pytest.raises(recir.UsageError, match="takes no lengths"):
        exported(Masked(), {"x": torch.ones(1, 2, 4)}, False, tmp_path)


@pytest.mark.parametrize("text", ["{", "{}", "[]"])
def test_a_damaged_node_is_refused(text, tmp_path):
    model = onnx.load(exported(Model(), {"x": torch.ones(1, 2, 3)}, False, tmp_path))
    (op,) = (node for node in model.graph.node if node.domain == "recir")
    next(a for a in op.attribute if a.name == "node").s = text.encode()
    with pytest.raises(recir.UsageError, match="carries no valid node"):
        recir.onnx.load(model, time={"x": 1})


def test_a_bare_cell_and_an_integer_state_are_refused_with_advice(tmp_path):
    model, x = Model(), torch.randn(1, 5, 4)
    with pytest.raises(recir.UsageError, match="module of your own"):
        exported(model.cell, {"x": x, "gain": x[..., 0]}, False, tmp_path)
    model.cell = cell(NODE | {"integers": ["n"], "update": [*NODE["update"], "n[] = n[] + 1"]})
    with pytest.raises(recir.UsageError, match="cannot carry the integer state 'n'"):
        exported(model, {"x": x[..., :3]}, False, tmp_path)
