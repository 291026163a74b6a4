"""The PyTorch modules beside the rest of PyTorch: stand-ins, hooks, transforms and exporters."""

import copy
import itertools

import numpy as np
import pytest

import recir
from recir import cells

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn.utils import prune, rnn  # noqa: E402

from recir.torch import Recurrence, from_module  # noqa: E402

LSTM = cells.lstm(input_size=3, hidden_size=5)
DECAY = {
    "in": ["x"],
    "index": {"i": 1},
    "inputs": ["x[i]"],
    "weights": {"a[i]": "blk.0.a"},
    "update": ["s[i] = a[i] * s[i] + x[i]"],
    "readout": "y[i] = s[i]",
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def lstm():
    return Recurrence(recir.compile(LSTM, "reference"))


def leaves_of(result):
    return [t for t in torch.utils._pytree.tree_leaves(result) if t is not None]


def assert_trains_alike(ours, theirs, *arguments, leaves):
    results, gradients = [], []
    for module in ours, theirs:
        results.append(module(*arguments))
        loss = sum(tensor.sin().sum() for tensor in leaves_of(results[-1]))
        gradients.append(
            torch.autograd.grad(loss, [*leaves, *module.parameters()], retain_graph=True)
        )
    assert type(results[0][1]) is type(results[1][1])
    torch.testing.assert_close(*map(leaves_of, results))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


ORIGINALS = {
    "lstm": lambda: nn.LSTM(3, 5),
    "deep": lambda: nn.LSTM(3, 5, 3, bidirectional=True, proj_size=2, batch_first=True),
    "gru": lambda: nn.GRU(3, 4, 2, bias=False, bidirectional=True, dropout=0.5).eval(),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu", batch_first=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", ORIGINALS)
def test_a_stand_in_takes_every_call_of_the_original(name):
    theirs = ORIGINALS[name]()
    ours = from_module(theirs, backend="reference")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(ours.all_weights, theirs.all_weights, rtol=0, atol=0)
    x = torch.randn(3, 3, 3, requires_grad=True)
    packed = rnn.pack_padded_sequence(x, [2, 1, 3], enforce_sorted=False)
    for given in (x[:, :2], x[0], packed):
        assert_trains_alike(ours, theirs, given, leaves=[x])
        start = [torch.randn_like(t).requires_grad_() for t in leaves_of(theirs(given)[1])]
        hx = tuple(start) if len(start) > 1 else start[0]
        assert_trains_alike(ours, theirs, given, hx, leaves=[x, *start])


def test_a_stand_in_is_initialised_as_usual_and_its_weights_load_back():
    theirs, x = nn.GRU(3, 4, 2, dropout=0.5), torch.randn(4, 2, 3)
    theirs.bias_hh_l0.requires_grad_(False)
    ours, before = from_module(theirs, backend="reference"), copy.deepcopy(theirs.state_dict())
    assert not ours.bias_hh_l0.requires_grad and not ours(x)[0].equal(ours(x)[0])
    nn.init.orthogonal_(ours.weight_hh_l1)
    torch.testing.assert_close(theirs.state_dict(), before, rtol=0, atol=0)
    theirs.load_state_dict(ours.state_dict())
    torch.testing.assert_close(copy.deepcopy(ours).eval()(x), theirs.eval()(x))
    for module in ours, theirs:
        torch.manual_seed(1)
        module.reset_parameters()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_seed_drops_the_elements_that_the_original_drops(kind, batch_first):
    theirs, x = kind(3, 4, 2, dropout=0.5, batch_first=batch_first), torch.randn(4, 3, 3)
    for given in (x, x[0], rnn.pack_padded_sequence(x, [2, 4, 3], enforce_sorted=False)):
        results = []
        for module in from_module(theirs, backend="reference"), theirs:
            torch.manual_seed(1)
            results.append(leaves_of(module(given)))
        torch.testing.assert_close(*results)


def test_loading_a_part_of_a_deeper_model_is_refused():
    ours, theirs = nn.Sequential(lstm()), nn.Sequential(nn.LSTM(3, 5, 2))
    with pytest.raises(recir.UsageError, match="num_layers=2"):
        ours.load_state_dict(theirs.state_dict(), strict=False)


def test_a_stand_in_skips_padding_in_both_directions():
    theirs, x = nn.GRU(3, 4, bidirectional=True), torch.randn(4, 2, 3)
    ours = from_module(theirs, backend="reference")
    rows, final = theirs(rnn.pack_padded_sequence(x, [4, 2]))
    for options in ({"lengths": [4, 2]}, {"mask": torch.arange(4)[:, None] < torch.tensor([4, 2])}):
        torch.testing.assert_close(ours(x, **options), (rnn.pad_packed_sequence(rows)[0], final))


def changed(change):
    change(module := nn.GRU(2, 2))
    return module


class Doubling(nn.GRU):
    def forward(self, x):
        return super().forward(2 * x)


STAND_IN_REFUSALS = {
    "GRU has its own forward": lambda: from_module(changed(lambda m: setattr(m, "forward", abs))),
    "a forward hook": lambda: from_module(changed(lambda m: m.register_forward_hook(print))),
    "a forward pre": lambda: from_module(changed(lambda m: m.register_forward_pre_hook(print))),
    "module has a backward": lambda: from_module(
        changed(lambda m: m.register_full_backward_hook(print))
    ),
    "'bias_hh_l0' has a backward": lambda: from_module(
        changed(lambda m: m.bias_hh_l0.register_hook(abs))
    ),
    "not Linear": lambda: from_module(nn.Linear(2, 2)),
    "its own forward": lambda: from_module(Doubling(2, 2)),
    "weight_hh_l0_orig": lambda: from_module(prune.identity(nn.GRU(2, 2), "weight_hh_l0")),
    "torch.float64": lambda: from_module(nn.GRU(2, 2).double()),
    "the last of size 2": lambda: from_module(nn.GRU(2, 2))(torch.ones(1, 1, 3)),
    "the pair": lambda: from_module(nn.LSTM(2, 2))(torch.ones(1, 1, 2), torch.ones(2, 1, 1, 2)),
    r"shape \[1, 1, 2\]": lambda: from_module(nn.GRU(2, 2))(torch.ones(1, 1, 2), torch.ones(1, 2)),
}


@pytest.mark.parametrize("message", STAND_IN_REFUSALS)
def test_misuse_of_a_stand_in_is_named(message):
    with pytest.raises(recir.UsageError, match=message):
        STAND_IN_REFUSALS[message]()


@pytest.mark.parametrize("packed", [False, True])
def test_the_module_passes_on_the_keywords_of_a_run(packed):
    module, leading = lstm(), (6,) if packed else (2, 3)
    x = torch.randn(*leading, 3, requires_grad=True)
    options = {
        "mask": torch.tensor([1, 0, 1, 1, 1, 0]).reshape(leading),
        "reset": np.array([0, 0, 0, 1, 0, 0], bool).reshape(leading),
        "offsets": [0, 2, 6] if packed else None,
        "reverse": True,
    }
    layer, start = module.recurrence.bind(module.state_dict()), {"h": torch.randn(2, 5)}
    rows, final, pullback = layer.vjp(layer.init(start, 2), x, **options)
    expected = pullback(np.ones_like(rows))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    for call in (module, compiled) if packed else (module,):
        found, state = call(x, state=start, **options)
        assert np.array_equal(found.detach(), rows)
        assert np.array_equal(state["c"].detach(), final.to_dict()["c"])
        gradients = torch.autograd.grad(found.sum(), [x, module.weight_hh_l0])
        assert np.array_equal(gradients[0], expected.inputs[0])
        assert np.array_equal(gradients[1], expected.weights["weight_hh_l0"])


def test_a_signal_of_width_one_needs_no_last_axis():
    module = Recurrence(recir.compile(DECAY, "reference"), {"blk.0.a": [2]})
    rows, state = module(torch.ones(1, 3))
    assert rows.tolist() == [[[1], [3], [7]]]
    assert module.step(torch.ones(1), state=state)[0].tolist() == [[15]]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [prune.identity, nn.utils.weight_norm])
def test_step_sees_weights_that_a_hook_rebuilds(wrap):
    trained, served = (wrap(lstm(), "weight_hh_l0") for _ in range(2))
    served.load_state_dict(trained.state_dict())
    x, state = torch.randn(2, 3), {"h": torch.ones(2, 5)}
    with torch.no_grad():
        assert served.step(x, state=state)[0].equal(trained(x[:, None], state=state)[0][:, 0])


def test_hooks_on_a_submodule_and_on_the_result_count_too():
    module = Recurrence(recir.compile(DECAY, "reference"), {"blk.0.a": [2]})
    prune.identity(module.get_submodule("blk.0"), "a")
    module.get_parameter("blk.0.a_orig").data.fill_(3)
    x, state = torch.zeros(1, 1), {"s": torch.ones(1)}
    assert module.step(x, state=state)[0].item() == module(x, state=state)[0].item() == 3
    module.register_forward_hook(lambda _, __, result: (-result[0], result[1]))
    assert module.step(x, state=state)[0].item() == -3


def test_storage_may_be_freed_between_forward_and_backward_as_fsdp_does():
    module, x = Recurrence(LSTM), torch.randn(2, 4, 3, requires_grad=True)
    leaves = [x, *module.parameters()]
    expected = torch.autograd.grad(module(x)[0].sum(), leaves)
    loss = module(x)[0].sum()
    with torch.no_grad():
        module.step(x[:, 0], state={"h": torch.ones(5), "c": torch.ones(5)})
    values = [leaf.detach().clone() for leaf in leaves]
    for leaf in leaves:
        leaf.untyped_storage().resize_(0)
    clutter = [torch.full_like(value, torch.nan) for value in values]
    for leaf, value, _ in zip(leaves, values, clutter, strict=True):
        leaf.untyped_storage().resize_(4 * value.numel())
        leaf.data.copy_(value)
    torch.testing.assert_close(torch.autograd.grad(loss, leaves), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "make", [lstm, lambda: from_module(nn.GRU(3, 2, batch_first=True), backend="reference")]
)
def test_per_sample_gradients(make):
    module, xs, masks = make(), torch.randn(3, 4, 3), torch.rand(3, 4) < 0.8
    parameters = dict(module.named_parameters())

    def loss(parameters, x, mask):
        rows, _ = torch.func.functional_call(module, parameters, (x[None],), {"mask": mask})
        return rows.square().sum()

    detached = {name: parameter.detach() for name, parameter in parameters.items()}
    found = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(detached, xs, masks)
    for n, name in itertools.product(range(3), parameters):
        (expected,) = torch.autograd.grad(loss(parameters, xs[n], masks[n]), parameters[name])
        assert found[name][n].equal(expected)


def test_vmap_over_weights_and_under_autograd():
    modules, x = [lstm(), lstm()], torch.randn(2, 4, 3, requires_grad=True)
    stacked, _ = torch.func.stack_module_state(modules)
    rows = torch.func.vmap(lambda p: torch.func.functional_call(modules[0], p, (x,))[0])(stacked)
    assert rows.equal(torch.stack([module(x)[0] for module in modules]))
    frozen = modules[0].requires_grad_(False)
    stepped = torch.func.vmap(lambda row: frozen.step(row)[0], 1)(x)
    expected = frozen.step(x.flatten(0, 1))[0]
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (stepped, expected)))
    jacobian = torch.func.jacrev(lambda row: frozen.step(row)[0])(x[:1, 0])
    assert jacobian.equal(torch.autograd.functional.jacobian(lambda r: frozen.step(r)[0], x[:1, 0]))
    with pytest.raises(recir.UsageError, match="second derivative"):
        torch.func.grad(lambda a: torch.func.grad(lambda b: frozen(b)[0].sum())(a).sum())(x)


EXPORTERS = {
    "torch.jit.trace": lambda module, x: torch.jit.trace(module, (x,), strict=False),
    "torch.jit.script": lambda module, x: torch.jit.script(module),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", EXPORTERS)
def test_an_exporter_that_cannot_work_is_told_so(name):
    for module in lstm(), from_module(nn.GRU(3, 2)):
        with pytest.raises(recir.UsageError, match=f"recir does not support {name}"):
            EXPORTERS[name](module, torch.ones(1, 2, 3))


def test_loading_refuses_what_bind_does_and_changes_nothing():
    module = Recurrence(recir.compile(cells.biquad(channels=1), "reference"))
    stored = module.sos.clone()
    with pytest.raises(recir.UsageError, match="unstable"):
        module.load_state_dict({"sos": torch.tensor([1.0, 0, 0, 1, 0, -4])})
    assert module.sos.equal(stored)
