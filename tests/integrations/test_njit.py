import gc
import tomllib
import weakref
from pathlib import Path

import numba
import numpy as np
import pytest
from kernel_kinds import KINDS
from processes import in_another_process

import recir
import recir.njit
from recir.njit import _types

recir.njit.register()  # for a checkout that is not installed

NODE = {
    "in": ["x", "g"],
    "index": {"c": 3},
    "inputs": ["x[c]", "g[c]"],
    "weights": {"w[c]": "w"},
    "update": ["m[c] = w[c] * m[c] + x[c] * g[c]"],
    "readout": "y[c] = m[c] - m[c - 1]",
}
SUM = {
    "in": ["x"],
    "index": {"c": 1},
    "inputs": ["x[c]"],
    "update": ["m[c] = 0.5 * m[c] + x[c]"],
    "readout": "y[c] = m[c]",
}
RNG = np.random.default_rng(0)
WEIGHTS = {"w": RNG.random(3, "f4")}


def bound(backend="numba"):
    return recir.compile(NODE, backend).bind(WEIGHTS)


def expected(xs, gs, batch=None):
    layer = bound("reference")
    return layer.run(layer.init(batch=batch), xs, gs)


@numba.njit(nogil=True)
def step(layer, state, x, g):
    return layer.step(state, x, g)


@numba.njit
def step_into(layer, state, inputs, out):
    return layer.step(state, inputs[0], inputs[1], out=out)


@numba.njit
def run(layer, state, xs, gs):
    return layer.run(state, xs, gs)


@pytest.fixture
def python_calls(monkeypatch):
    calls, original = [], recir.njit._bindings.call
    monkeypatch.setattr(
        recir.njit._bindings, "call", lambda *args: (calls.append(args[0]), original(*args))
    )
    return calls


@pytest.mark.parametrize("batch", [None, 2, 19])
def test_steps_and_runs_give_the_bits_and_enter_python_once(batch, python_calls):
    xs, gs = RNG.random((2, *([batch] if batch else []), 9, 3), "f4")
    layer = bound()
    state = layer.init(batch=batch)

    def tokens(which):
        return xs[..., which, :].copy(), gs[..., which, :].copy()

    rows = [step(layer, state, *tokens(t))[..., None, :] for t in range(3)]
    rows += [layer.run(state, *tokens(slice(3, 4)))]
    rows += [run(layer, state, *tokens(slice(*span))) for span in [(4, 6), (6, 9)]]
    assert np.array_equal(np.concatenate(rows, axis=-2), expected(xs, gs, batch))
    assert python_calls == [0, 1]


@numba.njit
def in_pieces(layer, state, xs):
    first = layer.step(state, xs[..., 0, :].copy())
    return first, layer.run(state, xs[..., 1:3, :].copy()), layer.run(state, xs[..., 3:, :].copy())


@pytest.mark.parametrize(("kinds", "batch"), [(["comb", "fir"], None), (["Q8_0"], 2)])
def test_a_chain_with_histories_and_a_batch_with_narrow_weights(kinds, batch, python_calls):
    layers, inputs = zip(*(KINDS[kind]() for kind in kinds), strict=True)
    layer, (xs,) = recir.chain(layers), inputs[0]
    wanted = xs = np.stack([xs, -xs]) if batch else xs
    for link in (KINDS[kind](backend="reference")[0] for kind in kinds):
        wanted = link.run(link.init(batch=batch), wanted)
    first, *rest = in_pieces(layer, layer.init(batch=batch), xs)
    assert np.array_equal(np.concatenate([first[..., None, :], *rest], axis=-2), wanted)
    assert python_calls == [0, 1]


def test_what_python_converts_is_converted():
    xs, gs = RNG.random((2, 4, 3), "f4")
    for backend in ("numba", "reference"):
        layer = bound(backend)
        state = layer.init()
        rows = [step(layer, state, xs[0], gs[0])]
        rows += [step(layer, state, np.repeat(xs[1], 2)[::2], gs[1])]
        rows += [step(layer, state, xs[2].astype("f8"), gs[2])]
        shared = xs[3].copy()
        rows += [step_into(layer, state, (shared, gs[3]), shared)]
        assert np.array_equal(rows, expected(xs, gs))
        assert run(layer, state, xs[:0], gs[:0]).shape == (0, 3)


@numba.njit
def step_one(layer, state, x):
    return layer.step(state, x)


def test_numbers_and_bare_signals_stay_in_machine_code(python_calls):
    layer, reference = recir.compile(SUM).bind(), recir.compile(SUM, "reference").bind()
    state, numbers = layer.init(), [0.1, 0.7, -3, True, np.float32(0.3), np.array(2, "f4")]
    rows = [step_one(layer, state, x) for x in numbers]
    assert np.array_equal(rows, reference.run(reference.init(), numbers))

    signal, out = RNG.random(8, "f4"), np.empty(8, "f4")
    run_into, state = numba.njit(lambda m, s, x, y: m.run(s, x, out=y)), layer.init()
    for half in (slice(4), slice(4, 8)):
        run_into(layer, state, signal[half], out[half])
    assert np.array_equal(out, reference.run(reference.init(), signal)[:, 0])
    assert python_calls == [0, 1]

    step_one(layer, state, 0)
    for x, words in ((2**24 + 1, "cannot hold"), (-1e300, "too large")):
        with pytest.raises(recir.UsageError, match=words):
            step_one(layer, state, x)
    wide = bound()
    state = wide.init()
    run(wide, state, *RNG.random((2, 3, 3), "f4"))
    with pytest.raises(recir.RecirError, match="width 3"):
        run(wide, state, signal[:3], signal[:3])


def test_a_number_is_rounded_to_nearest_in_any_mode():
    torch, layer = pytest.importorskip("torch"), recir.compile(SUM).bind()
    state = layer.init()
    step_one(layer, state, 0.0)
    torch.set_flush_denormal(True)
    try:
        row = step_one(layer, state, 2.0**-130)
    finally:
        torch.set_flush_denormal(False)
    assert row[0] == 2.0**-130


def test_a_global_layer_is_refused_in_words():
    layer = recir.compile(SUM).bind()
    with pytest.raises(numba.TypingError, match="pass it as an argument"):
        numba.njit(lambda state: layer.step(state, 1.0))(layer.init())


def test_bad_arguments_raise_as_in_python_and_change_nothing():
    layer, x = bound(), np.ones(3, "f4")
    state, frozen = layer.init(), np.ones(3, "f4")
    frozen.flags.writeable = False
    step_into(layer, state, (x, x), x.copy())
    before, other = state.to_dict()["m"], recir.compile(SUM).bind().init()
    for held, inputs, out in [
        (state, (x, x[:2]), x.copy()),
        (state, (x, x), np.ones(4, "f4")),
        (state, (x, x), frozen),
        (other, (x, x), x.copy()),
    ]:
        with pytest.raises(recir.RecirError) as in_python:
            layer.step(held, *inputs, out=out)
        with pytest.raises(type(in_python.value)) as compiled:
            step_into(layer, held, inputs, out)
        assert str(compiled.value) == str(in_python.value)
    with pytest.raises(recir.UsageError, match="2 inputs"):
        numba.njit(lambda layer, state, xs: layer.step(state, *xs))(layer, state, (x,))
    assert np.array_equal(state.to_dict()["m"], before)
    with pytest.raises(numba.TypingError, match="no `threads=`"):
        numba.njit(lambda layer, state, x: layer.step(state, x, threads=2))(layer, state, x)


@pytest.mark.parametrize("flush", [False, True])
def test_the_floating_point_mode_is_the_layers_own(flush):
    layer, tiny = recir.compile(SUM, flush_subnormals=flush).bind(), np.float32([2.0**-130])
    twice = numba.njit(lambda layer, s, x: (layer.step(s, x), layer.step(s, x), x[0] + x[0]))
    _, second, own = twice(layer, layer.init(), tiny)
    assert (second[0], own) == (0 if flush else 1.5 * 2.0**-130, 2.0**-129)


def test_many_layers_share_a_state_and_nothing_leaks():
    rec, x = recir.compile(NODE), np.ones(3, "f4")
    layers = [rec.bind({"w": np.full(3, n, "f4")}) for n in range(10)]
    ours, pythons = layers[0].init(), layers[0].init()
    for layer in layers * 2:
        assert np.array_equal(step(layer, ours, x, x), layer.step(pythons, x, x))
    assert numba.njit(lambda state: state)(ours) is ours
    held = [weakref.ref(ours), weakref.ref(layer)]
    del ours, pythons, layers, layer
    gc.collect()
    assert [reference() for reference in held] == [None, None]


def test_the_entry_point_a_cached_function_and_no_allocation(tmp_path):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    entry = project["project"]["entry-points"]["numba_extensions"]["init"]
    (metadata := tmp_path / "probe-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: probe\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(f"[numba_extensions]\ninit = {entry}\n")
    (tmp_path / "user.py").write_text(
        "import numba\n"
        "@numba.njit(cache=True)\n"
        "def loop(layer, state, xs, out):\n"
        "    for t in range(len(xs)):\n"
        "        layer.step(state, xs[t], out=out[t])\n"
    )
    code = f"""
import sys; sys.path.insert(0, {str(tmp_path)!r})
import numpy as np, recir, user
from numba.core.runtime import rtsys
layer, counts = recir.compile({SUM!r}).bind(), []
for length in (2, 2, 200):
    out, before = np.empty((length, 1), "f4"), counts and rtsys.get_allocation_stats().alloc
    user.loop(layer, layer.init(), np.ones(length, "f4"), out)
    counts.append(rtsys.get_allocation_stats().alloc - (before or 0))
print(out[:3, 0].tolist(), counts[2] - counts[1], len(user.loop.stats.cache_hits))
"""
    for hits in (0, 1):
        assert in_another_process(code, NUMBA_NRT_STATS="1") == f"[1.0, 1.5, 1.75] 0 {hits}\n"


def test_a_function_cached_for_another_recir_has_other_types(monkeypatch):
    ours = _types.LayerType(), _types.StateType(False)
    monkeypatch.setattr(_types, "toolchain", lambda: "another")
    assert _types.LayerType() != ours[0] and _types.StateType(False) != ours[1]


def test_a_loop_of_steps_counts_no_references():
    @numba.njit
    def loop(layer, state, xs, out):
        for t in range(len(xs)):
            layer.step(state, xs[t], out=out[t])

    layer, xs = recir.compile(SUM).bind(), np.ones((2, 1), "f4")
    loop(layer, layer.init(), xs, out := np.empty_like(xs))
    own = loop.inspect_llvm(loop.signatures[0]).split("\ndefine ")[1].split("\n}")[0]
    assert out.tolist() == [[1], [1.5]] and "loop" in own and "NRT_" not in own
