"""`mask`, `reset`, `offsets` and `reverse`, against a loop of steps over each stream alone."""

import copy
import itertools

import numpy as np
import pytest
from agreement import same_bits
from kernel_kinds import KINDS
from nodes import DECAY, DECAY_WEIGHTS, example, node_of

import recir
from recir.compiler import heuristics
from recir.runtime import sequences
from recir.runtime.masks import gathering, native
from recir.runtime.masks.ragged import Ragged
from recir.runtime.thread_pool import with_pool

MIXER = node_of(
    {"i": 4, "j": 4},
    ["x[i]", "g[i]"],
    ["h[i] = g[i] * mixed[i] + x[i]", "last[i] = h[i - 1] / x[i]"],
    "y[i] = h[i] + 0.125 * last[i]",
    let=["mixed[i] = sum(j, W[i,j] * h[j])"],
    weights={"W[i,j]": "W", "h0[i]": "h0"},
    init=["h[i] = 2 * h0[i]"],
)
OPTIONS = ("mask", "reset", "offsets", "reverse", "lengths")
COMBINATIONS = [c for n in range(1, 6) for c in itertools.combinations(OPTIONS, n)]


@pytest.fixture(scope="module", params=["numba", "reference"])
def mixer(request):
    random = np.random.default_rng(0)
    weights = {"W": random.uniform(-0.4, 0.4, (4, 4)), "h0": random.uniform(-1, 1, 4)}
    return recir.compile(MIXER, request.param).bind(weights)


class Case:
    """Random arguments, and the rows that each stream takes in its order."""

    def __init__(self, layer, used, streams, tokens, seed=0, rate=0.3):
        random, rec = np.random.default_rng(seed), layer.recurrence
        packed = "offsets" in used
        sizes = random.integers(0, tokens + 1, streams) if packed else np.full(streams, tokens)
        bounds = np.append(0, np.cumsum(sizes))
        self.leading = (int(bounds[-1]),) if packed else (streams, tokens)
        drawn = {
            "mask": random.random(self.leading) >= rate,
            "reset": random.random(self.leading) < rate,
            "offsets": bounds,
            "reverse": True,
            "lengths": random.integers(0, sizes + 1),
        }
        self.layer, self.options = layer, {name: drawn[name] for name in used}
        lengths = self.options.get("lengths", sizes)
        step = -1 if "reverse" in used else 1
        self.orders = [range(b, b + n)[::step] for b, n in zip(bounds, lengths, strict=False)]
        self.mask = self.options.get("mask", np.ones(self.leading, bool)).ravel()
        self.reset = self.options.get("reset", np.zeros(self.leading, bool)).ravel()
        self.taken = [row for order in self.orders for row in order if self.mask[row]]
        self.flat = [self.noise(random, width) for width in rec.input_widths]
        self.inputs = [x.reshape(*self.leading, x.shape[1]) for x in self.flat]
        self.start = {s.name: random.random((streams, *s.shape), "f4") for s in rec.state}

    def noise(self, random, width):
        """NaN wherever it must not be read."""
        rows = np.full((len(self.mask), width), np.nan, "f4")
        rows[self.taken] = random.uniform(0.5, 1, (len(self.taken), width))
        return rows

    def state(self):
        return self.layer.init(self.start, batch=len(self.orders))

    def episodes(self, stream):
        """The rows between its resets. All episodes but the first start from `init`."""
        found = [[]]
        for row in self.orders[stream]:
            found += [[]] * bool(self.reset[row])
            found[-1] += [row] * bool(self.mask[row])
        return found

    def stepped(self):
        layer, finals = self.layer, []
        rows = np.zeros((len(self.mask), layer.recurrence.out_width), "f4")
        for stream in range(len(self.orders)):
            for number, episode in enumerate(self.episodes(stream)):
                state = layer.init(
                    None if number else {n: v[stream] for n, v in self.start.items()}
                )
                for row in episode:
                    rows[row] = layer.step(state, *(x[row] for x in self.flat))
            finals.append(state.to_dict())
        final = {name: np.stack([one[name] for one in finals]) for name in self.start}
        return rows.reshape(*self.leading, rows.shape[1]), final

    def check_run(self, expected=None, **more):
        rows, final = expected or self.stepped()
        state, out = self.state(), np.full_like(rows, np.nan)
        same_bits(self.layer.run(state, *self.inputs, out=out, **self.options, **more), rows)
        same_states(state, final)


def same_states(state, expected):
    for name, value in state.to_dict().items():
        same_bits(value, expected[name])


def variants(monkeypatch, layer):
    """The layer, and copies that the driver treats as it would larger or smaller ones."""
    yield layer
    if layer.recurrence.backend == "reference":
        return
    monkeypatch.setattr(native, "_GATHERED", 0)
    monkeypatch.setattr(native, "piece_tokens", lambda *_: 50)
    monkeypatch.setattr(sequences, "_WORTH_A_THREAD", 1)
    for gate, indexed, call in [(False, True, 0), (True, False, 60), (False, False, 10**6)]:
        monkeypatch.setattr(native, "_GATING", -(10**9) if gate else 10**12)
        monkeypatch.setattr(native, "_CALL", call)
        monkeypatch.setattr(Ragged, "is_scattered", indexed)
        yield copy.copy(layer)


def test_each_stream_gets_the_bits_that_it_would_get_alone(mixer, monkeypatch):
    cases = [Case(mixer, used, streams=3, tokens=6) for used in COMBINATIONS]
    expected = [case.stepped() for case in cases]
    for layer in variants(monkeypatch, mixer):
        for case, result in zip(cases, expected, strict=True):
            case.layer = layer
            case.check_run(result)


def test_trace_and_advance_take_the_same_tokens(mixer, monkeypatch):
    for layer in variants(monkeypatch, mixer):
        for used in [("mask", "reset"), ("reset",), ("reverse", "lengths"), OPTIONS]:
            case = Case(layer, used, streams=3, tokens=6, seed=1)
            (rows, final), state = case.stepped(), case.state()
            traced = layer.trace(state, *case.inputs, **case.options)
            assert list(traced) == ["mixed", "h", "last", "y"]
            same_bits(traced["y"], rows)
            same_bits(traced["h"] + np.float32(0.125) * traced["last"], rows)
            assert not np.delete(traced["mixed"].reshape(-1, 4), case.taken, 0).any()
            same_states(state, final)
            layer.advance(state := case.state(), *case.inputs, **case.options)
            same_states(state, final)


# One shares weights, one takes its lanes from the streams, and one has wide rows and no group.
@pytest.mark.parametrize(
    ("cell", "sizes"),
    [
        ("elman", {"input_size": 9, "hidden_size": 40}),
        ("ema", {"channels": 1}),
        ("ema", {"channels": 70}),
    ],
)
def test_groups_and_threads(cell, sizes, monkeypatch):
    layer, _ = example(cell, sizes=sizes)
    cases = [
        Case(layer, used, streams, tokens, rate=rate)
        for used in [
            ("mask", "reset"),
            ("reset", "lengths"),
            ("offsets",),
            ("reverse", "lengths"),
            OPTIONS,
        ]
        for streams, tokens, rate in [(37, 20, 0.4), (5, 200, 0.01), (1, 300, 0.1)]
    ]
    expected = [case.stepped() for case in cases]
    for twin, threads in ((twin, n) for twin in variants(monkeypatch, layer) for n in (1, 3)):
        for case, result in zip(cases, expected, strict=True):
            case.layer = twin
            case.check_run(result, threads=threads)


@pytest.mark.parametrize("kind", ["fir", "comb", "window", "Q8_0", "dialect"])
def test_histories_narrow_weights_and_rows_in_parts(kind):
    layer, _ = KINDS[kind]()
    for used, streams, tokens in [(("lengths",), 19, 5), (OPTIONS, 19, 9), (OPTIONS[:2], 1, 400)]:
        case = Case(layer, used, streams, tokens, rate=1 / tokens)
        case.check_run(expected := case.stepped())
        layer.advance(state := case.state(), *case.inputs, **case.options)
        same_states(state, expected[1])


def test_threads_share_the_loops_of_one_masked_stream(monkeypatch):
    monkeypatch.setattr(sequences, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(heuristics, "DEFAULTS", heuristics.Heuristics(thread_work=8))
    pools = []
    monkeypatch.setattr(native, "with_pool", lambda *given: pools.append(1) or with_pool(*given))
    layer, _ = example("elman", sizes={"input_size": 9, "hidden_size": 200}, cache=False)
    for used in [("mask", "reset"), ("reverse",)]:
        Case(layer, used, streams=1, tokens=150, rate=0.05).check_run(threads=2)
    assert len(pools) == 2


@pytest.mark.parametrize("used", COMBINATIONS, ids="+".join)
def test_gradients_are_those_of_each_episode_alone(mixer, used, monkeypatch):
    case, random = Case(mixer, used, streams=3, tokens=5, seed=len(used)), np.random.default_rng(2)
    if "reverse" in used:
        monkeypatch.setattr(gathering, "_MOST_PADDING", 0.5)
    dy = case.noise(random, 4)
    dstate = {name: random.random(value.shape, "f4") for name, value in case.start.items()}
    rows, final, pullback = mixer.vjp(case.state(), *case.inputs, **case.options)
    found = pullback(dy.reshape(rows.shape), dstate)
    expected = case.stepped()
    same_bits(rows, expected[0])
    same_states(final, expected[1])

    inputs = [np.zeros_like(x) for x in case.flat]
    weights = {name: np.zeros_like(w) for name, w in mixer.weights.items()}
    for stream in range(3):
        episodes = case.episodes(stream)
        for number, episode in enumerate(episodes):
            start = None if number else mixer.init({n: v[stream] for n, v in case.start.items()})
            _, _, alone = mixer.vjp(start, *(x[episode] for x in case.flat))
            is_last = number == len(episodes) - 1
            part = alone(dy[episode], {n: v[stream] for n, v in dstate.items() if is_last})
            for total, gradient in zip(inputs, part.inputs, strict=True):
                total[episode] = gradient
            for name, gradient in part.weights.items():
                weights[name] += gradient
            for name, gradient in part.state.items() if not number else ():
                np.testing.assert_array_equal(found.state[name][stream], gradient)
    for gradient, total in zip(found.inputs, inputs, strict=True):
        np.testing.assert_array_equal(gradient, total.reshape(rows.shape))
    for name, total in weights.items():
        np.testing.assert_allclose(found.weights[name], total, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("used", [("offsets",), ("offsets", "reset", "lengths")], ids="+".join)
def test_no_gradient_depends_on_whether_the_rows_were_copied(mixer, used, monkeypatch):
    case, results = Case(mixer, used, streams=5, tokens=7), []
    dy = case.noise(np.random.default_rng(0), 4)
    for least in (10**6, -(10**6)):
        monkeypatch.setattr(gathering, "_WORTH_A_CALL", least)
        rows, final, pullback = mixer.vjp(case.state(), *case.inputs, **case.options)
        inputs, weights, state = pullback(dy, case.start)
        results.append(
            [rows, *final.to_dict().values(), *inputs, *weights.values(), *state.values()]
        )
    for copied, in_place in zip(*results, strict=True):
        same_bits(in_place, copied)


def test_a_reset_stops_nan_in_both_directions(mixer):
    xs, gs = np.ones((2, 4, 4), "f4")
    xs[0] = np.nan
    rows, _, pullback = mixer.vjp(None, xs, gs, reset=[0, 0, 1, 0], wrt="inputs")
    same_bits(rows[2:], mixer.run(mixer.init(), xs[2:], gs[2:]))
    dy = np.ones((4, 4), "f4")
    assert np.isfinite(pullback(dy).inputs[0][2:]).all()
    xs[0], dy[3] = 1, np.nan
    assert np.isfinite(mixer.vjp(None, xs, gs, reset=[0, 0, 1, 0])[2](dy).inputs[0][:2]).all()


@pytest.fixture(scope="module", params=["numba", "reference"])
def total(request):
    node = node_of({"i": 1}, ["x[i]"], ["s[i] = s[i] + x[i]"], "y[i] = s[i]")
    return recir.compile(node, request.param).bind()


@pytest.mark.parametrize(
    ("options", "batch", "rows"),
    [
        ({"mask": [False, True, False, True]}, None, [0, 2, 0, 10]),
        ({"mask": np.float32([1, 1, 0, 0])}, None, [1, 3, 0, 0]),
        ({"mask": [False] * 4, "reverse": True}, None, [0, 0, 0, 0]),
        ({"reset": [0, 0, 1, 0]}, None, [1, 3, 4, 12]),
        ({"reset": [0, 1, 0, 0], "mask": [1, 0, 1, 1]}, None, [1, 0, 4, 12]),
        ({"reverse": True, "lengths": 3}, None, [7, 6, 4, 0]),
        ({"reverse": True, "reset": [0, 1, 0, 0]}, None, [3, 2, 12, 8]),
        ({"offsets": [0, 1, 1, 4]}, 3, [1, 2, 6, 14]),
        ({"offsets": [0, 4]}, None, [1, 3, 7, 15]),
        ({"offsets": [0, 2, 4], "reverse": True}, 2, [3, 2, 12, 8]),
    ],
)
def test_a_running_total(total, options, batch, rows):
    x = np.float32([1, 2, 4, 8])
    assert total.run(total.init(batch=batch), x, **options).ravel().tolist() == rows
    assert total.vjp(None, x, **options)[0].ravel().tolist() == rows
    assert total.run(total.init(batch=batch), x, out=x, **options).tolist() == rows


def test_tensors_may_have_the_names_of_a_kernels_other_arguments():
    node = node_of(
        {"i": 1}, ["tokens[i]"], ["streams[i] = streams[i] + tokens[i]"], "y[i] = streams[i]"
    )
    layer, x = recir.compile(node).bind(), np.tile(np.float32([1, 2, 4]), (40, 1))
    assert (layer.run(layer.init(batch=40), x, mask=[1, 0, 1])[..., 0] == [1, 0, 5]).all()


def test_one_row_of_flags_serves_every_stream(total):
    rows = total.run(total.init(batch=2), [[1, 2, 4], [8, 16, 32]], mask=[1, 0, 1], reset=[0, 0, 0])
    assert rows[..., 0].tolist() == [[1, 0, 5], [8, 0, 40]]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 0, 1), {"mask": [], "reset": [], "reverse": True}),
        ((0, 1), {"offsets": [0, 0, 0], "reverse": True}),
        ((0, 1), {"offsets": [0]}),
    ],
)
def test_no_tokens(total, shape, options):
    rows, final, pullback = total.vjp(None, np.ones(shape), **options)
    assert rows.shape == pullback(rows).inputs[0].shape == shape
    assert total.run(final, np.ones(shape), **options).shape == shape
    assert total.trace(final, np.ones(shape), **options)["s"].shape == shape


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"mask": [True] * 2}, r"must be \[2, 3\] or \[3\], not \[2\]"),
        ({"mask": True}, "one flag for each token"),
        ({"mask": [0, -np.inf, 0]}, "only True and False"),
        ({"reset": [0, 2, 1]}, "only True and False"),
        ({"reset": ["a", "b", ""]}, "only True and False"),
        ({"mask": np.ma.masked_equal([1, 0, 1], 0)}, "masked elements"),
        ({"reverse": "no"}, "True or False"),
        ({"reverse": np.ones(2, bool)}, "True or False"),
        ({"offsets": [0, 1, 2]}, r"must be \[N, 6\]"),
        ({"offsets": [0, 6]}, "batch=1"),
        ({"offsets": [1, 2, 6]}, "start at 0"),
        ({"offsets": [0, 7, 6]}, "never fall"),
        ({"offsets": [0, 2, 5]}, "ends at 5, but there are 6 rows"),
        ({"offsets": [0.0, 2.0, 6.0]}, "integers"),
        ({"offsets": [0, 2, 6], "lengths": [3, 1]}, "pieces' sizes"),
    ],
)
def test_a_refusal_changes_nothing(options, says):
    layer = recir.compile(DECAY, "reference").bind(DECAY_WEIGHTS)
    state = layer.init(batch=2)
    leading = (6,) if "offsets" in options and "N" not in says else (2, 3)
    with pytest.raises(recir.UsageError, match=says):
        layer.run(state, np.ones((*leading, 6)), np.ones((*leading, 3)), **options)
    assert (state.to_dict()["s"] == 4).all()
