import copy
import gc
import json
import pickle

import numpy as np
import pytest

import recir
from recir import cells

torch = pytest.importorskip("torch")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from recir.torch import Recurrence, _operators  # noqa: E402

LSTM = cells.lstm(input_size=3, hidden_size=5)
MIXER = {
    "in": ["xs", "gate"],
    "index": {"i": 4, "j": 4},
    "inputs": ["x[i]", "g[i]"],
    "weights": {"W[i,j]": "blk.{i}.mix", "V[j,i]": "blk.{i}.mix", "h0[i]": "blk.{i}.start"},
    "init": ["h[i] = 2 * h0[i]"],
    "update": ["h[i] = g[i] * sum(j, W[i,j] * h[j]) + x[i]", "m[i] = 0.5 * m[i] + h[i]"],
    "readout": "y[i] = sum(j, V[j,i] * h[j]) + m[i]",
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def mixer():
    return Recurrence(MIXER, application=2)


@pytest.fixture
def vjp_calls(monkeypatch):
    """The `wrt` of each call of `Layer.vjp`."""
    calls, vjp = [], recir.Layer.vjp

    def recorded(*arguments, **options):
        calls.append(options["wrt"])
        return vjp(*arguments, **options)

    monkeypatch.setattr(recir.Layer, "vjp", recorded)
    return calls


def mixer_inputs(streams=2, tokens=6):
    return [torch.rand(streams, tokens, 4, requires_grad=True) for _ in range(2)]


def mixer_by_autograd(module, xs, gs, state=None):
    mix, start = (module.get_parameter(f"blk.2.{name}") for name in ("mix", "start"))
    state = {"h": 2 * start, "m": torch.zeros(4), **(state or {})}
    h, m, rows = state["h"], state["m"], []
    for x, g in zip(xs.unbind(1), gs.unbind(1), strict=True):
        h, m = g * (h @ mix.T) + x, 0.5 * m + h
        rows.append(h @ mix + m)
    return torch.stack(rows, 1), {"h": h, "m": m}


def assert_same_training(actual, expected, leaves):
    """Two results `(rows, state)` agree, and so do their gradients."""
    torch.testing.assert_close(actual, expected)
    gradients = []
    for rows, state in actual, expected:
        loss = rows.sin().sum() + sum(tensor.cos().sum() for tensor in state.values())
        gradients.append(torch.autograd.grad(loss, leaves, materialize_grads=True))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


def test_an_lstm_state_dict_loads_and_trains_like_nn_lstm():
    theirs, ours = torch.nn.LSTM(3, 5, batch_first=True), Recurrence(LSTM)
    ours.load_state_dict(theirs.state_dict())
    x, h, c = (torch.randn(2, *shape, requires_grad=True) for shape in [(7, 3), (5,), (5,)])
    rows, state = ours(x, state={"h": h, "c": c})
    expected, (_, final) = theirs(x, (h[None], c[None]))
    torch.testing.assert_close((rows, state["c"]), (expected, final[0]))
    found = torch.autograd.grad(rows.sum() + state["c"].sum(), [x, h, c, *ours.parameters()])
    wanted = torch.autograd.grad(expected.sum() + final.sum(), [x, h, c, *theirs.parameters()])
    for a, b in zip(found, wanted, strict=True):
        torch.testing.assert_close(a.reshape(b.shape), b)


def test_given_weights_are_copied_and_keep_their_shapes(tmp_path):
    theirs = torch.nn.LSTM(3, 5)
    np.savez(tmp_path / "w.npz", **{f"rnn.{k}": v for k, v in theirs.state_dict().items()})
    (tmp_path / "node.json").write_text(json.dumps(LSTM))
    for ours in (
        Recurrence(recir.compile(LSTM), theirs.state_dict()),
        Recurrence(tmp_path / "node.json", tmp_path / "w.npz", prefix="rnn."),
    ):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
        assert ours.bias_ih_l0.data_ptr() != theirs.bias_ih_l0.data_ptr()


def test_loading_refuses_a_wrong_count_a_transpose_and_an_overflow():
    module, stored = Recurrence(LSTM), torch.nn.LSTM(3, 5).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch for weight_ih_l0"):
        module.load_state_dict(stored | {"weight_ih_l0": torch.zeros(20, 4)})
    with pytest.raises(recir.UsageError, match="too large for float32"):
        module.load_state_dict(stored | {"bias_ih_l0": torch.full([20], 1e39, dtype=torch.float64)})
    with pytest.raises(recir.UsageError, match="transpose it"):
        module.load_state_dict(stored | {"weight_ih_l0": torch.zeros(3, 20)})


def test_tied_tensors_are_one_parameter_under_the_filled_name(mixer):
    assert list(dict(mixer.named_parameters())) == ["blk.2.mix", "blk.2.start"]
    assert list(torch.nn.Sequential(mixer).state_dict()) == ["0.blk.2.mix", "0.blk.2.start"]


def test_any_tensor_name_is_a_state_dict_key():
    names = ["step", "a", "a.b", "x..y", "p/q r", "n.training", "_paths", "lambda", "recurrence"]
    node = {
        "in": ["x"],
        "index": {"i": 2},
        "inputs": ["x[i]"],
        "weights": {f"w{n}[i]": name for n, name in enumerate(names)},
        "update": ["h[i] = x[i]" + "".join(f" + {n} * w{n}[i]" for n in range(len(names)))],
        "readout": "y[i] = h[i]",
    }
    model = torch.nn.ModuleDict({"cell": Recurrence(recir.compile(node, "reference"))})
    stored = {f"cell.{name}": torch.full((2,), float(n)) for n, name in enumerate(names)}
    model.load_state_dict(stored)
    torch.testing.assert_close(dict(model.state_dict()), stored)
    rows, _ = model["cell"](torch.zeros(1, 1, 2))
    assert rows.tolist() == [[[sum(n * n for n in range(len(names)))] * 2]]


@pytest.mark.parametrize("given", [(), ("m",), ("h", "m")])
def test_gradients_flow_through_init_and_a_given_state(mixer, given):
    inputs = mixer_inputs()
    shapes = {"h": (2, 4), "m": (4,)}
    state = {name: torch.randn(shapes[name], requires_grad=True) for name in given}
    assert_same_training(
        mixer(*inputs, state=state or None),
        mixer_by_autograd(mixer, *inputs, state),
        [*inputs, *mixer.parameters(), *state.values()],
    )


def test_steps_are_differentiable(mixer):
    inputs, state, rows = mixer_inputs(), None, []
    for token in range(6):
        row, state = mixer.step(*(x[:, token] for x in inputs), state=state)
        rows.append(row)
    expected = mixer_by_autograd(mixer, *inputs)
    assert_same_training((torch.stack(rows, 1), state), expected, [*inputs, *mixer.parameters()])


def test_lengths_cut_each_stream(mixer):
    inputs = mixer_inputs()
    rows, state = mixer(*inputs, lengths=[6, 2])
    assert not rows[1, 2:].any()
    assert_same_training(
        (rows[1:, :2], {name: tensor[1:] for name, tensor in state.items()}),
        mixer_by_autograd(mixer, *(x[1:, :2] for x in inputs)),
        [*inputs, *mixer.parameters()],
    )


@pytest.mark.parametrize(("streams", "tokens"), [(0, 3), (2, 0)])
def test_empty_inputs(mixer, streams, tokens):
    rows, state = mixer(*mixer_inputs(streams, tokens))
    assert rows.shape == (streams, tokens, 4)
    (rows.sum() + state["h"].sum()).backward()
    assert mixer.get_parameter("blk.2.start").grad.tolist() == [2 * streams] * 4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("streams", [1, 9])
def test_decoding_has_the_training_bits_and_leaves_the_state_alone(mode, streams):
    module = Recurrence(cells.lstm(input_size=16, hidden_size=16))
    x = torch.randn(streams, 5, 16)
    rows, final = module(x)
    with mode():
        assert torch.equal(module(x)[0], rows)
        state = None
        for token in range(5):
            before, kept = state, copy.deepcopy(state)
            row, state = module.step(x[:, token], state=state)
            assert torch.equal(row, rows[:, token])
            torch.testing.assert_close(before, kept, rtol=0, atol=0)
    torch.testing.assert_close(state, final, rtol=0, atol=0)


def by_optimiser(module):
    module(*mixer_inputs())[0].sum().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()


EDITS = {
    "optimiser": by_optimiser,
    "load": lambda m: m.load_state_dict(Recurrence(MIXER, application=2).state_dict()),
    "assign": lambda m: m.load_state_dict(
        Recurrence(MIXER, application=2).state_dict(), assign=True
    ),
    "data in place": lambda m: m.get_parameter("blk.2.mix").data.mul_(2),
    "new data": lambda m: setattr(m.get_parameter("blk.2.mix"), "data", torch.rand(4, 4).T),
    "numpy": lambda m: m.get_parameter("blk.2.start").detach().numpy().fill(3),
    "reset": Recurrence.reset_parameters,
}


@pytest.mark.parametrize("edit", EDITS)
def test_no_edit_of_the_weights_is_missed(mixer, edit):
    xs, gs = mixer_inputs()
    before, _ = mixer(xs, gs)
    EDITS[edit](mixer)
    with torch.no_grad():
        expected, _ = mixer_by_autograd(mixer, xs, gs)
        assert not torch.allclose(expected, before)
        first, state = mixer.step(xs[:, 0], gs[:, 0])
        second, _ = mixer.step(xs[:, 1], gs[:, 1], state=state)
        torch.testing.assert_close(torch.stack([first, second], 1), expected[:, :2])
        torch.testing.assert_close(mixer(xs, gs)[0], expected)


def test_unchanged_weights_are_bound_once(mixer, monkeypatch):
    mixer(*mixer_inputs())
    monkeypatch.setattr(recir.Layer, "__init__", lambda *_: pytest.fail("bound again"))
    mixer(*mixer_inputs())


def test_a_training_step_runs_forward_once_for_the_needed_gradients(mixer, vjp_calls):
    xs, gs = mixer_inputs()
    mixer.get_parameter("blk.2.mix").requires_grad_(False)
    gc.collect()
    kept = len(_operators._pullbacks)
    loss = mixer(xs, gs.detach())[0].sum()
    loss.backward(retain_graph=True)
    once = xs.grad.clone()
    loss.backward()
    assert torch.equal(xs.grad, 2 * once)
    assert vjp_calls == [["x", "blk.2.start"]]
    assert len(_operators._pullbacks) == kept


def test_an_input_changed_before_backward_is_noticed(mixer):
    xs, gs = (x.detach() for x in mixer_inputs())
    rows, _ = mixer(xs, gs)
    gs.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        rows.sum().backward()


def test_saved_tensors_may_be_copied_or_recomputed(mixer):
    xs, gs = mixer_inputs()
    leaves = [xs, gs, *mixer.parameters()]
    reused = gs.clone()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
        result = mixer(xs, reused)
    reused.data.zero_()
    assert_same_training(result, mixer_by_autograd(mixer, xs, gs), leaves)
    result = checkpoint(mixer, xs, gs, use_reentrant=False)
    assert_same_training(result, mixer_by_autograd(mixer, xs, gs), leaves)


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "recir":
            self.calls.append((operator, arguments))
        return operator(*arguments, **(options or {}))


def test_every_operator_passes_opcheck(mixer):
    inputs = mixer_inputs()
    with OperatorCalls() as seen:
        rows, state = mixer(*inputs, lengths=[6, 2])
        rows.sum().backward()
        with torch.no_grad():
            mixer.step(*(x[:, 0] for x in inputs), state=state)
    assert [op.name() for op, _ in seen.calls] == [
        "recir::run",
        "recir::run_backward",
        "recir::step",
    ]
    for operator, (description, tensors, *rest) in seen.calls:
        leaves = [t.detach().requires_grad_(operator.name() == "recir::run") for t in tensors]
        torch.library.opcheck(operator, (description, leaves, *rest))


def test_torch_compile_takes_the_whole_graph(mixer, vjp_calls):
    compiled = torch.compile(mixer, fullgraph=True, dynamic=True, backend="aot_eager")
    for streams, tokens in (2, 6), (3, 9):
        inputs = mixer_inputs(streams, tokens)
        expected = mixer_by_autograd(mixer, *inputs)
        assert_same_training(compiled(*inputs), expected, [*inputs, *mixer.parameters()])
    assert len(vjp_calls) == 2
    step = torch.compile(mixer.step, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        rows, _ = mixer(*inputs)
        _, state = step(*(x[:, 0] for x in inputs))
        assert torch.equal(step(*(x[:, 1] for x in inputs), state=state)[0], rows[:, 1])


def test_copies_are_independent_and_pickles_carry_their_node(mixer):
    inputs = [x.detach() for x in mixer_inputs()]
    rows, _ = mixer(*inputs)
    twin = copy.deepcopy(mixer)
    pickled = pickle.dumps(mixer)
    mixer.reset_parameters()
    assert torch.equal(twin(*inputs)[0], rows)
    recir.torch._program.program_of.cache_clear()  # as in another process
    assert torch.equal(pickle.loads(pickled)(*inputs)[0], rows)


def test_default_weights_follow_the_torch_seed_and_the_fan_in():
    node = {**MIXER, "index": {"i": 64, "j": 64}}
    first, second = (Recurrence(node).state_dict() for _ in range(2))
    torch.manual_seed(0)
    torch.testing.assert_close(Recurrence(node).state_dict(), first, rtol=0, atol=0)
    assert not torch.equal(first["blk.0.mix"], second["blk.0.mix"])
    assert 0.12 < first["blk.0.mix"].abs().max() <= 0.125


@pytest.mark.parametrize("name", cells.names())
def test_a_bundled_cell_starts_stable(name):
    sizes = {size: min(value, 4) for size, value in cells.default_sizes(name).items()}
    module = Recurrence(recir.compile(cells.get(name, **sizes), "reference"))
    _, inputs = cells.example_data(name, tokens=60, batch=1, **sizes)
    with torch.no_grad():
        assert module(*map(torch.from_numpy, inputs))[0].abs().max() < 1e3


def test_inputs_may_be_strided_or_in_their_declared_shape():
    module = Recurrence(
        recir.compile(cells.retention(heads=2, key_size=3, value_size=3), "reference")
    )
    q = torch.randn(4, 2, 2, 3).transpose(0, 1).requires_grad_()
    flat = q.flatten(2).contiguous()
    assert_same_training(module(q, q, q), module(flat, flat, flat), [q])


def test_autocast_widens_its_narrow_tensors(mixer):
    xs, gs = (x.bfloat16() for x in mixer_inputs())
    with torch.autocast("cpu"):
        rows, _ = mixer(xs, gs)
    assert torch.equal(rows, mixer(xs.float(), gs.float())[0])


def test_a_second_derivative_is_refused(mixer):
    xs, gs = mixer_inputs()
    (gradient,) = torch.autograd.grad(mixer(xs, gs)[0].sum(), xs, create_graph=True)
    with pytest.raises(recir.UsageError, match="second derivative"):
        gradient.sum().backward()


def test_forward_mode_is_refused(mixer):
    xs, gs = (x.detach() for x in mixer_inputs())
    with pytest.raises(recir.UsageError, match="forward-mode"):
        torch.func.jvp(lambda x: mixer(x, gs)[0], (xs,), (xs,))


REFUSALS = {
    "input x.* on the device 'meta'": lambda m, x: m(x.to("meta"), x),
    "parameter 'blk.2.mix' is on the device": lambda m, x: m.to("meta")(x, x),
    "parameter 'blk.2.mix' is torch.float64": lambda m, x: m.double()(x, x),
    "input g.* is torch.float16": lambda m, x: m(x, x.half()),
    "must be a torch.Tensor": lambda m, x: m(x.numpy(), x),
    "takes 2 inputs": lambda m, x: m(x),
    "rule 34": lambda m, x: m(x[..., :3], x),
    r"must be \[B, T, 4\]": lambda m, x: m(x[0], x[0]),
    r"must be \[B, 4\]": lambda m, x: m.step(x, x),
    "the inputs differ": lambda m, x: m(x, x[:, :1]),
    "'z' is not a state tensor": lambda m, x: m(x, x, state={"z": x}),
    "state 'h' must have the shape": lambda m, x: m(x, x, state={"h": x}),
    "state must be a dict": lambda m, x: m(x, x, state=(x, x)),
    "lengths must be between": lambda m, x: m(x, x, lengths=[1, 9]),
    "lengths must be a flat list": lambda m, x: m(x, x, lengths="ab"),
    "float32": lambda m, x: Recurrence(recir.compile(MIXER, "reference", dtype="float64")),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_misuse_is_named(mixer, message):
    with pytest.raises(recir.RecirError, match=message):
        REFUSALS[message](mixer, torch.rand(2, 3, 4))


def test_an_input_that_is_refilled_behind_autograds_back_is_refused():
    x = torch.randn(1, 4, 3)
    y, _ = Recurrence(LSTM)(x)
    x.numpy()[:] = 0
    with pytest.raises(recir.UsageError, match="has changed"):
        y.sum().backward()


def test_a_partial_state_dict_is_held_to_the_preconditions():
    cell = Recurrence(cells.mamba1(channels=4, state_size=2))
    name = next(record.tensor for record in cell.recurrence.weights if record.decl == "A")
    for tensor, words in (torch.ones(4, 2), "A_log"), (-torch.ones(2, 4), "transpose it"):
        with pytest.raises(recir.UsageError, match=words):
            cell.load_state_dict({name: tensor}, strict=False)
    assert cell.load_state_dict({name: -torch.ones(4, 2)}, strict=False).missing_keys


COUNTING = {
    "dialect": "recir-2",
    "in": ["x"],
    "index": {},
    "inputs": ["x[]"],
    "weights": {"w[]": "w"},
    "integers": ["n"],
    "init": ["n[] = 9007199254740993"],
    "update": ["n[] = n[] + 1", "s[] = s[] + w[] * x[] * float(mod(n[], 10))"],
    "readout": "y[] = s[]",
}


def test_an_integer_state_is_an_int64_tensor_without_a_gradient():
    cell, x = Recurrence(COUNTING, {"w": [2]}), torch.ones(1, 2, 1)
    first, state = cell(x)
    second, state = cell(x, state=state)
    assert torch.cat([first, second], 1).flatten().tolist() == [6, 14, 24, 36]
    assert (state["n"].dtype, state["n"].item()) == (torch.int64, 2**53 + 5)
    second[0, -1].backward()
    assert cell.w.grad.item() == 3 + 4 + 5 + 6
    assert torch.func.grad(lambda x: cell(x)[0].sum())(x).flatten().tolist() == [12, 8]
    with torch.no_grad():
        row, after = cell.step(x[:, 0], state=state)
        assert (row.item(), after["n"].item(), state["n"].item()) == (50, 2**53 + 6, 2**53 + 5)
        row, after = cell.step(x[:, 0], state={"n": torch.tensor(4.0)})
        assert (row.item(), after["n"].tolist()) == (8, [5])
        with pytest.raises(recir.UsageError, match=r"cannot take 4\.5"):
            cell(x, state={"n": torch.tensor(4.5)})
    exported = torch.export.export(cell, (x,), {"state": state}).module()
    assert exported(x, state=state)[1]["n"].item() == 2**53 + 7
