"""A fault on a kernel's way into LLVM never reaches a result."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from fuzz.data import same_bits
from nodes import node_of, product_node

import recir
from recir.api.internal import bound_of
from recir.codegen.numba import compiler
from recir.formats.stored import of_rows
from recir.frontends.language import build
from recir.runtime import jit
from recir.runtime.calls import SequenceCall
from recir.runtime.canaries import JUNK
from recir.runtime.check import Checker, caches, expected
from recir.runtime.check.data import Data
from recir.runtime.check.harness import Harness
from recir.runtime.masks import gating, runner
from recir.runtime.weights import Weights

NODE = node_of(
    {"i": 24, "k": 40},
    ["x[i]"],
    ["h[k,i] = where(k, h[k - 1,i], x[i])", "s[i] = s[i] * w[i] + h[39,i]"],
    "y[i] = s[i] + x[i]",
    weights={"w[i]": "w"},
    init=["s[i] = w[i] + 2"],
)
SMALL = node_of({"i": 2}, ["x[i]"], ["s[i] = s[i] * w[i] + x[i]"], "y[i] = s[i]")
SMALL |= {"weights": {"w[i]": "w"}}
FALLS_BACK = "failed recir's own check.*please report it"


def draw(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def layer_of(node, **options):
    rec = recir.compile(node, **options)
    return rec.bind({weight.tensor: draw(*weight.shape) for weight in rec.weights})


@pytest.fixture
def spoil(monkeypatch, tmp_path):
    """Turns the additions of a kernel into products, the first so many times it compiles."""
    monkeypatch.setenv("RECIR_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(jit, "toolchain", lambda: str(tmp_path))

    def plant(kernel, times=1, marked="", of="", real=compiler.to_llvm):
        left = [None] * times

        def to_llvm(source, name, *others):
            text = real(source, name, *others)
            if name == kernel and marked in source and left:
                left.pop()
                return text.replace(f"= fadd {of}", f"= fmul {of}")
            return text

        monkeypatch.setattr(compiler, "to_llvm", to_llvm)

    return plant


def stepped(layer, x, **options):
    state = layer.init()
    return np.array([layer.step(state, row, **options) for row in x])


def advanced(layer, x):
    layer.advance(state := layer.init(), x)
    return state.to_dict()["s"]


def on_buffers(layer, x):
    state, out = [draw(*tensor.shape) for tensor in layer.recurrence.state], draw(24)
    return layer.recurrence.step([x[0]], [draw(24)], state, out)


def gradient(layer, x):
    rows, _, pullback = layer.vjp(layer.init(), x)
    return pullback(np.ones_like(rows)).inputs[0]


USES = {
    "init": (NODE, lambda layer, x: layer.init().to_dict()["s"]),
    "step": (NODE, stepped),
    "run": (NODE, lambda layer, x: layer.run(layer.init(), x)),
    "advance": (NODE, advanced),
    "trace": (NODE, lambda layer, x: layer.trace(layer.init(), x)["s"]),
    "indexed": (NODE, lambda layer, x: layer.run(layer.init(), x, reverse=True)),
    "buffers": (NODE, on_buffers),
    "batch": (SMALL, lambda layer, x: layer.run(layer.init(batch=40), np.stack([x] * 40))),
    "backward": (SMALL, gradient),
}


@pytest.mark.parametrize("kernel", USES)
def test_a_plainer_kernel_stands_in(spoil, kernel):
    node, use = USES[kernel]
    x = draw(90, node["index"]["i"])
    wanted = use(layer_of(node, backend="reference"), x)
    spoil(kernel)
    with pytest.warns(recir.RecirWarning, match=f"the {kernel} kernel {FALLS_BACK}"):
        found = use(layer_of(node), x)
    same_bits(found, wanted)


def test_a_traced_state_is_checked_apart_from_the_state(monkeypatch):
    layer = layer_of(SMALL, cache=False)
    state, call = layer.init(), Harness.call

    def with_wrong_rows(*args):
        return {name: rows + 1 for name, rows in call(*args).items()}

    monkeypatch.setattr(Harness, "call", with_wrong_rows)
    with pytest.warns(recir.RecirWarning), pytest.raises(recir.RecirError, match="its s differs"):
        layer.trace(state, draw(5, 2), names=["s"])


def test_weights_that_a_wrong_kernel_has_derived_are_not_kept(spoil):
    node, x = SMALL | {"update": ["s[i] = s[i] * (w[i] + 0.25) + x[i]"]}, draw(5, 2)
    spoil("prepare")
    with pytest.warns(recir.RecirWarning, match=FALLS_BACK):
        same_bits(stepped(layer_of(node), x), stepped(layer_of(node, backend="reference"), x))


def test_a_gate_that_ignores_the_init_bodies_is_refused(spoil, monkeypatch):
    def gated(node):
        return replace(gating.gated(replace(node, init=())), init=node.init)

    monkeypatch.setattr(runner, "gated", gated)
    layer, x = layer_of(SMALL | {"init": ["s[i] = w[i] + 2"]}), draw(4000, 2)
    state = layer.init()
    with warnings.catch_warnings(action="ignore"), pytest.raises(recir.RecirError, match="wrong"):
        layer.run(state, x, reset=x[:, 0] > 0)
    same_bits(state.to_dict()["s"], layer.init().to_dict()["s"])


def test_an_indexed_kernel_may_write_only_the_listed_rows(spoil, monkeypatch):
    def stray(self, rows, *others, real=SequenceCall.__call__):
        real(self, rows, *others)
        if self.kernel.plan.spec.indexed:
            rows[-1][rows[-1] == JUNK] = 0

    monkeypatch.setattr(SequenceCall, "__call__", stray)
    layer = layer_of(SMALL)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(recir.RecirError, match="its list"),
    ):
        layer.run(layer.init(), draw(9, 2), reverse=True)


def test_one_thread_stands_in_for_several(spoil):
    node, x = product_node(1024, 512), draw(2, 512)
    spoil("step", marked="shared_by_threads")
    with pytest.warns(recir.RecirWarning, match=f"for threads {FALLS_BACK}"):
        found = stepped(layer_of(node), x, threads=2)
    same_bits(found, stepped(layer_of(node, backend="reference"), x))


def test_the_last_resort_is_not_optimised(spoil):
    spoil("step", times=2)
    layer, x = layer_of(NODE), draw(50, 24)
    with pytest.warns(recir.RecirWarning, match=FALLS_BACK):
        same_bits(stepped(layer, x), stepped(layer_of(NODE, backend="reference"), x))
    assert bound_of(layer).passed(bound_of(layer).kernels.step).owner.target.speed_level == 0


def test_if_none_passes_nothing_runs(spoil):
    spoil("step", times=3)
    layer = layer_of(NODE)
    state = layer.init()
    before = state.to_dict()
    with warnings.catch_warnings(action="ignore"), pytest.raises(recir.RecirError, match="wrong"):
        layer.step(state, draw(24))
    same_bits(state.to_dict()["s"], before["s"])


def test_a_kernel_cannot_be_called_unchecked():
    with pytest.raises(AssertionError, match="has not been checked"):
        assert bound_of(layer_of(NODE)).kernels.run.address


def test_a_pass_is_cached_with_the_code_and_a_failure_is_not(spoil, monkeypatch):
    tried, real = [], Checker._try
    monkeypatch.setattr(Checker, "_try", lambda s, k: tried.append(k) or real(s, k))
    spoil("step")
    with pytest.warns(recir.RecirWarning, match=FALLS_BACK):
        stepped(layer_of(SMALL), draw(1, 2))
    for _ in range(2):
        stepped(layer_of(SMALL), draw(1, 2))
    assert [kernel.plan.spec.plain for kernel in tried] == [False, True, False]


def large_cache(term):
    return {
        "dialect": "recir-2",
        "in": ["x"],
        "index": {"t": 2**16, "d": 16},
        "inputs": ["x[d]"],
        "integers": ["n"],
        "update": ["n[] = n[] + 1", "K[t,d] = where(equal(t, n[]), x[d], K[t,d])"],
        "readout": f"y[d] = sum(t, {term})",
    }


@pytest.mark.parametrize(
    ("term", "needs_all"), [("where(less(t, n[]), K[t,d], 0)", False), ("K[t,d] + 1", True)]
)
def test_a_large_cache_is_interpreted_whole_only_if_its_unused_rows_matter(
    spoil, monkeypatch, term, needs_all
):
    rows, real = set(), expected.token
    spy = lambda node, *rest: rows.add(node.tensors["K"].shape[0]) or real(node, *rest)  # noqa: E731
    monkeypatch.setattr(expected, "token", spy)
    layer = layer_of(large_cache(term))
    with warnings.catch_warnings(action="error"):
        layer.step(layer.init(), draw(16))
    assert rows == {caches.ROWS, *[2**16] * needs_all}


def test_a_fault_shows_in_a_cache_that_is_cut_short(spoil):
    node, x = large_cache("where(less(t, n[]), K[t,d], 0)"), draw(3, 16)
    spoil("step", of="<16 x float>")
    with pytest.warns(recir.RecirWarning, match=FALLS_BACK):
        same_bits(stepped(layer_of(node), x), np.cumsum(x, 0))


def test_weights_of_zero_hide_nothing(spoil):
    rec = recir.compile(product_node(1100, 1000))
    layer = rec.bind({"W": np.zeros((1100, 1000), np.float32)})
    spoil("step")
    with pytest.warns(recir.RecirWarning, match=FALLS_BACK):
        layer.step(layer.init(), draw(1000))


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q5_0", "Q4_K", "Q6_KM"])
def test_large_weights_are_read_from_their_packs_box_by_box(kind):
    node = product_node(650, 512)
    (weight,) = build(node).weights
    stored = Data(build(node)).weight(np.random.default_rng(0), weight, kind, 1.0)
    if kind == "F16":
        raw = stored.rows().copy()
        raw[0, :3] = np.inf, np.nan, 1e-7
        stored = of_rows(stored.shape, kind, raw)
    kernels = bound_of(recir.compile(node).bind({"W": stored})).kernels
    sliceable = Weights({"W": stored}, kernels.step).sliceable()["W"]
    for box in np.s_[0:650, 0:512], np.s_[5:6, 31:297], np.s_[630:650, 511:512]:
        same_bits(sliceable[box], stored.values()[box])


def test_data_keeps_roots_real_and_lookups_in_range():
    node = build(
        {
            "dialect": "recir-1",
            "in": ["id"],
            "index": {"i": 64, "n": 5000},
            "inputs": ["id[]"],
            "weights": {"E[n,i]": "E", "variance[i]": "variance"},
            "let": ["place[] = 2 * id[] - 9000"],
            "readout": "y[i] = E[at(place[]), i] / sqrt(variance[i] + 1e-5)",
        }
    )
    data, rng = Data(node), np.random.default_rng(0)
    weights = {w.name: data.weight(rng, w, "F32", 1.0).values() for w in node.weights}
    for _ in range(20):
        row = expected.token(node, weights, {"id": data.values(rng, "id", 1, 0)})["y"]
        assert np.isfinite(row).all() and len(set(row)) > 60
