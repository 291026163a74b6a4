"""The generated source and the machine code."""

import ast
import ctypes
import hashlib
import re
import sys
import tracemalloc

import numpy as np
import pytest
from agreement import by_buffers, by_run, by_step, same_bits, same_results
from nodes import example, node_of
from processes import in_another_process

import recir
from recir import fpmode
from recir.codegen.numba.target import host
from recir.runtime import jit, sequences

on_x86 = pytest.mark.skipif(not host().is_x86, reason="reads x86 assembly or sets its mode")

ROUNDING_CELLS = {
    "mamba1": {"channels": 70, "state_size": 5},
    "lstm": {"input_size": 9, "hidden_size": 35},
    "retention": {"heads": 3, "key_size": 4, "value_size": 21},
    "rwkv4": {"channels": 100},
    "gated_delta_rule": {"heads": 2, "key_size": 20, "value_size": 72},
}
TINY = np.uint32([1, 0x12345, 0x80000400, 0x00800000]).view("f4")
HALVING = node_of({"i": 4}, ["x[i]"], ["s[i] = x[i] * 0.5 + 1e-42"], "y[i] = s[i] * 1e30")


def digest_of_rounding_cells():
    digest = hashlib.sha256()
    for cell, sizes in ROUNDING_CELLS.items():
        layer, inputs = example(cell, sizes=sizes)
        rows, _, pullback = layer.vjp(None, *inputs)
        gradients = pullback(rows)
        for array in (
            by_step(layer, inputs)[0],
            rows,
            *gradients.inputs,
            *gradients.weights.values(),
        ):
            digest.update(array.tobytes())
    return digest.hexdigest()


@pytest.fixture
def flush_to_zero():
    """Turns it on, as a library built with fast-math would."""
    if sys.platform != "linux":
        pytest.skip("writes glibc's fenv_t")
    library, saved, changed = ctypes.CDLL(None), *((ctypes.c_uint32 * 8)() for _ in range(2))
    library.fegetenv(saved)
    changed[:] = saved[:]
    changed[7] |= 0x8040
    library.fesetenv(changed)
    assert not fpmode.is_ieee()
    yield
    library.fesetenv(saved)


@on_x86
@pytest.mark.parametrize("kernel", ["step", "run", "buffers", "backward"])
@pytest.mark.parametrize("cell", ["mamba1", "gated_delta_rule", "lstm"])
def test_assembly_has_packed_multiplies_and_no_fma_or_float64(cell, kernel):
    text = jit.assembly(recir.compile(recir.cells.get(cell)).source(kernel), kernel, host())
    assert re.search(r"\bv?mulps\b", text)
    assert not re.search(r"\bvfn?m(add|sub)|\bv?(mul|add|sub|div)[sp]d\b|\bv?cvt[sp]s2[sp]d", text)
    assert "malloc" not in text


@on_x86
@pytest.mark.parametrize("features", ["", "+avx2,+fma,+avx"])
def test_other_cpus_give_the_same_bits(features):
    if features and "avx2" not in host().features:
        pytest.skip("this CPU cannot run AVX2")
    code = "import test_kernels as t; print(t.digest_of_rounding_cells(), t.host().vector_width)"
    printed = in_another_process(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)
    assert printed.split() == [digest_of_rounding_cells(), "8" if features else "4"]


@on_x86
def test_flush_to_zero_left_on_by_the_caller_changes_nothing(request):
    expected = digest_of_rounding_cells()
    halved = by_run(recir.compile(HALVING, "reference").bind(), [TINY[None]])
    doubles = TINY.astype("f8")[None]
    request.getfixturevalue("flush_to_zero")
    layer = recir.compile(HALVING | {"_": "compiled in this mode"}, cache=False).bind()
    results = [by_step(layer, [TINY[None]]), by_run(layer, [doubles])]
    assert not fpmode.is_ieee()
    with fpmode.ieee_mode():
        data = {cell: example(cell, sizes=sizes) for cell, sizes in ROUNDING_CELLS.items()}
        plain = {cell: by_run(*pair) for cell, pair in data.items()}
        assert digest_of_rounding_cells() == expected
    for result in results:
        same_results(result, halved)
    for cell, pair in data.items():
        same_results(by_run(*pair), plain[cell])


def test_flush_subnormals_is_opt_in_and_restores_the_mode():
    rec = recir.compile(HALVING, flush_subnormals=True)
    assert not rec.exact and recir.compile(HALVING).exact
    for rows, _ in (by_step(rec.bind(), [TINY[None]]), by_run(rec.bind(), [TINY[None]])):
        assert not rows.any()
    assert fpmode.is_ieee()
    assert by_run(recir.compile(HALVING).bind(), [TINY[None]])[0].all()


def test_the_source_of_a_small_node():
    node = node_of(
        {"c": 64, "n": 8},
        ["x[c]", "b[n]"],
        ["s[c,n] = s[c,n] * 0.9 + b[n] * x[c]"],
        "y[c] = sum(n, s[c,n]) - x[c + 1]",
    )
    schedule = recir.Schedule(vector_width=8, alternate=False)
    body = recir.compile(node, schedule=schedule).source("step").split("):\n", 1)[1]
    assert body == (
        "    # update[0], readout\n"
        "    for i_c in range(2):\n"
        "        sum_1 = zeros(32)\n"
        "        at_1 = i_c * 32\n"
        "        x_1 = load(in_x, at_1, 32)\n"
        "        for i_n in range(8):\n"
        "            at_2 = i_c * 256 + i_n * 32\n"
        "            s_1 = load(s_s, at_2, 32)\n"
        "            b_1 = load(in_b, i_n, 1)\n"
        "            s_2 = s_1 * f32(0.9) + b_1 * x_1\n"
        "            store(s_s, at_2, s_2, 32)\n"
        "            sum_1 += s_2\n"
        "        sum_2 = sum_1\n"
        "        x_2 = load_part(in_x, at_1 + 1, 0, -i_c * 32 + 63, 32)\n"
        "        store(out_y, at_1, sum_2 - x_2, 32)\n"
    )


def test_index_tests_and_range_checks_fold_in_unrolled_loops():
    source = recir.compile(recir.cells.conv1d_causal()).source("step")
    assert "where" not in source and "inside" not in source and "load_part" not in source


def test_no_text_of_the_node_becomes_code():
    hostile = "\nimport os; os.abort() # '''\""
    node = node_of(
        {"for": 3}, ["load[for]"], ["__debug__[for] = load[for] * scratch[for]"], "y[for] = 1"
    )
    node |= {
        "in": [hostile],
        "weights": {"scratch[for]": hostile},
        "_about": hostile,
        "state": hostile,
    }
    source = recir.compile(node).source()
    assert "abort" not in source
    assert [item.name for item in ast.parse(source).body[1:]] == ["init", "step", "run"]


def test_names_that_the_generator_uses_can_be_a_nodes_own():
    names = ["s_s", "in_x", "x_1", "i_i", "tmp", "token", "count", "s", "sum_1", "v", "i_i_2"]
    node = node_of(
        {"i": 130, "i_2": 5},
        [f"{name}[i]" for name in names[:2]],
        [
            f"{a}[i] = {b}[i + 1] + sum(i_2, {a}[i_2])"
            for a, b in zip(names[2:], names[1:], strict=False)
        ],
        "y[i] = s_s[i] * i_i_2[i]",
    )
    inputs = list(np.random.default_rng(0).normal(size=(2, 12, 130)).astype("f4"))
    expected = by_run(recir.compile(node, "reference").bind(), inputs)
    same_results(by_run(recir.compile(node).bind(), inputs), expected)


@pytest.mark.parametrize("shape", ["rank", "sums"])
def test_more_nested_loops_than_python_compiles(shape):
    names = [f"a{number}" for number in range(21)]
    forwards, backwards = ",".join(names), ",".join(reversed(names))
    if shape == "rank":
        update = f"s[{forwards}] = x[{backwards}] + a3"
        node = node_of(dict.fromkeys(names, 2), [f"x[{forwards}]"], [update], "y[a0] = a0")
    else:
        body = "".join(f"sum({name}, " for name in names) + f"x[i] * ({'+'.join(names)})" + ")" * 21
        node = node_of(
            {"i": 2, **dict.fromkeys(names, 2)}, ["x[i]"], [f"s[i] = {body}"], "y[i] = s[i]"
        )
    rec = recir.compile(node, schedule=recir.Schedule(unroll=1))
    if shape == "rank":
        x = np.arange(2**21, dtype="f4")
        expected = x.reshape([2] * 21).T + np.float32([0, 1]).reshape(2, *[1] * 17)
    else:
        x = np.float32([1, 2])
        expected = x * 21 * 2**20
    same_bits(by_run(rec.bind(), [x[None]])[1]["s"], expected)


@pytest.mark.parametrize("width", [2, 3, 4, 7])
@pytest.mark.parametrize("channels", [5, 67, 200])
def test_interleaved_rows(channels, width):
    node = node_of(
        {"c": channels, "z": width, "n": 9},
        ["x[c,z]", "g[c,z]"],
        ["s[c,z] = sum(n, s[c,z] * x[c,z] + g[c,1] * n) - g[c,0]"],
        "y[c,z] = s[c,z]",
    )
    inputs = list(np.random.default_rng(0).normal(size=(2, 3, channels * width)).astype("f4"))
    expected = by_run(recir.compile(node, "reference").bind(), inputs)
    rec = recir.compile(node, schedule=recir.Schedule(lane="c"))
    assert "load_every" in rec.source("step")
    same_results(by_step(rec.bind(), inputs), expected)
    same_results(by_buffers(rec, [], inputs), expected)


@pytest.mark.parametrize("lane", ["c", "k"])
@pytest.mark.parametrize(
    "shifted", ["s[c,k - 1]", "s[c,k + 2]", "s[c - 1,k + 1] + s[c - 70,k]", "s[c + 1,k - 3]"]
)
@pytest.mark.parametrize("sizes", [{"c": 150, "k": 3}, {"c": 131, "k": 170}], ids=str)
def test_states_that_shift_in_place(sizes, shifted, lane, monkeypatch):
    monkeypatch.setattr(sequences, "_WORTH_A_THREAD", 1)
    node = node_of(
        sizes,
        ["x[c,k]"],
        [f"s[c,k] = {shifted} + x[c,k]", "t[c,k] = t[c,k + 1] - s[c,k]"],
        "y[c] = sum(k, s[c,k] * t[c,k])",
    )
    inputs = [np.random.default_rng(0).normal(size=(5, sizes["c"] * sizes["k"])).astype("f4")]
    expected = by_run(recir.compile(node, "reference").bind(), inputs)
    rec = recir.compile(node, schedule=recir.Schedule(lane=lane))
    assert "s is updated in place" in rec.explain()
    same_results(by_step(rec.bind(), inputs), expected)
    same_results(by_run(rec.bind(), inputs, threads=2), expected)


def test_a_step_with_out_allocates_nothing():
    layer, inputs = example("gated_delta_rule")
    state, out, row = (
        layer.init(),
        np.empty(layer.recurrence.out_width, "f4"),
        [x[0] for x in inputs],
    )
    layer.step(state, *row, out=out)
    tracemalloc.start()
    layer.step(state, *row, out=out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 512  # the tuple of arguments


def test_a_run_needs_no_scratch_that_grows_with_the_tokens():
    peaks = []
    for tokens in (1, 100, 3000):
        layer, inputs = example("lstm", tokens)
        out = np.empty((tokens, 128), "f4")
        layer.run(layer.init(), *inputs, out=out)
        tracemalloc.start()
        layer.run(layer.init(), *inputs, out=out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert max(peaks) < 1.1 * min(peaks)


def test_a_node_with_too_many_invariants_is_refused(monkeypatch):
    monkeypatch.setattr("recir.compiler.pipeline.MAX_STATEMENTS", 50)
    terms = "".join(f" + x[i] * {number}" for number in range(60))
    node = node_of({"i": 4, "j": 4}, ["x[i]"], [f"s[i,j] = s[i,j]{terms}"], "y[i] = s[i,0]")
    with pytest.raises(recir.LimitError, match="limit is 50"):
        recir.compile(node)


def test_disabling_numbas_jit_selects_the_reference_backend(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    with pytest.warns(recir.RecirWarning, match="NUMBA_DISABLE_JIT"):
        assert recir.compile(HALVING).backend == "reference"
    with pytest.raises(recir.UsageError, match="NUMBA_DISABLE_JIT"):
        recir.compile(HALVING, flush_subnormals=True)


def test_recir_and_other_users_of_numba_leave_each_other_alone():
    code = """
import numba, numpy as np
from nodes import example
total = numba.njit(lambda x: x.sum() + 1)
assert total(np.ones(3)) == 4
layer, inputs = example("ema", cache=False)
layer.run(layer.init(), *inputs)
assert numba.njit(lambda x: (x * 2).max() - len(x))(np.ones(3)) == -1
"""
    in_another_process(code)


@on_x86
def test_without_avx512_the_rest_of_a_vector_is_stored_with_no_mask():
    code = (
        "import re, recir; from recir.codegen.numba import target; from recir.runtime import jit\n"
        "source = recir.compile(recir.cells.rls(taps=13)).source('buffers')\n"
        "text = jit.assembly(source, 'buffers', target.host())\n"
        r"print(source.count('store_part('), len(re.findall(r'maskmov\w+\s+%', text)))"
    )
    printed = in_another_process(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2")
    parts, masked = map(int, printed.split())
    assert parts > 0 == masked


def test_one_last_lane_of_a_choice_is_stored():
    update = ["s[a,b] = sum(d, 1)", "z[d] = 1"]
    index = {"a": 2, "b": 49, "c": 33, "d": 2}
    node = node_of(index, ["x[a,b,d]"], update, "y[a,c] = z[a] + max(s[a,c], 1)")
    layer = recir.compile(node | {"_quiet": ["s"]}).bind({})
    assert layer.step(layer.init(), np.zeros(196)).tolist() == [3] * 66
