import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from agreement import by_buffers, by_run, by_step, same_results
from nodes import example, node_of
from processes import in_another_process

import recir
from recir.api.internal import bound_of
from recir.codegen.numba import work_queue
from recir.compiler import heuristics
from recir.compiler.memory.planning import place_scratch
from recir.compiler.plan import Sharing
from recir.compiler.verify import verify
from recir.errors import CompilerError
from recir.runtime import calls, sequences
from recir.runtime import thread_pool as team_pool


@pytest.fixture(autouse=True)
def threads_for_any_work(monkeypatch):
    monkeypatch.setattr(sequences, "_WORTH_A_THREAD", 1)


@pytest.fixture
def kernel_calls(monkeypatch):
    """The thread of each kernel call that the general path makes."""
    seen, original = [], calls.SequenceCall.__call__

    def recorded(*arguments):
        seen.append(threading.get_ident())
        original(*arguments)

    monkeypatch.setattr(calls.SequenceCall, "__call__", recorded)
    return seen


@pytest.fixture
def pools(monkeypatch):
    """The pools that the test makes. They share nests of any size."""
    monkeypatch.setattr(heuristics, "DEFAULTS", heuristics.Heuristics(thread_work=8))
    monkeypatch.setattr(team_pool, "_idle", [])
    return team_pool._idle


@pytest.mark.parametrize(
    ("cell", "sizes", "batch"),
    [("lstm", {"input_size": 8, "hidden_size": 32}, 21), ("iir", {}, 50)],
)
def test_threads_share_the_streams_and_change_no_bit(cell, sizes, batch, kernel_calls):
    layer, inputs = example(cell, 70, batch, sizes)
    threaded = by_run(layer, inputs, batch, threads=3)
    assert len(set(kernel_calls)) == 3
    same_results(threaded, by_run(layer, inputs, batch))


@pytest.mark.parametrize(
    ("cell", "sizes", "batch"),
    [
        ("mamba1", {"channels": 333, "state_size": 4}, None),
        ("mlstm", {"heads": 4, "key_size": 24, "value_size": 40}, None),
        ("lstm", {"input_size": 8, "hidden_size": 200}, None),
        ("lstm", {"input_size": 8, "hidden_size": 200}, 6),
        ("gla", {"heads": 7, "key_size": 32, "value_size": 64}, 5),
    ],
)
def test_a_team_shares_one_stream_and_changes_no_bit(cell, sizes, batch, pools):
    layer, inputs = example(cell, 70, batch, sizes)
    expected = by_run(layer, inputs, batch)
    for threads in (2, 3, 2):
        same_results(by_run(layer, inputs, batch, threads=threads), expected)
        assert [pool.ready_for[0] for pool in pools] == [threads]


@pytest.fixture(scope="module")
def product():
    """Half of its sums are subnormal, and flushed."""
    node = node_of(
        {"i": 1024, "j": 512},
        ["x[j]"],
        ["h[i] = 0.5 * h[i] + u[i]"],
        "y[i] = h[i]",
        weights={"W[i,j]": "W"},
        let=["u[i] = sum(j, W[i,j] * x[j])"],
    )
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((1024, 512), "f4")
    matrix[::2] *= 1e-42
    layer = recir.compile(node, flush_subnormals=True).bind({"W": matrix})
    inputs = [rng.standard_normal((4, 512), "f4")]
    return layer, inputs, by_step(layer, inputs)


def by_threaded_steps(layer, inputs, threads=2):
    state = layer.init()
    return np.array([layer.step(state, x, threads=threads) for x in inputs[0]]), state.to_dict()


def test_a_parked_helper_wakes_and_works_in_the_callers_floating_point_mode(product, pools):
    layer, inputs, expected = product
    assert not expected[0][:, ::2].any()
    by_threaded_steps(layer, inputs)
    (pool,) = pools
    seat = pool._words[work_queue.WORKERS + work_queue.WORKER_WORDS :]
    while not seat[work_queue.PARKED]:
        time.sleep(0.001)
    before = seat[work_queue.TAKEN]
    for _ in range(10_000):
        same_results(by_threaded_steps(layer, inputs), expected)
        if seat[work_queue.TAKEN] > before:
            return
    pytest.fail("the helper took no trip")


@pytest.mark.parametrize("fault", ["it never comes", "it cannot start"])
def test_a_step_does_not_wait_for_a_helper(fault, product, pools, monkeypatch):
    def start(thread):
        if fault == "it cannot start":
            raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", start)
    layer, inputs, expected = product
    same_results(by_threaded_steps(layer, inputs, 5), expected)
    assert len(pools) == 1


def test_calls_at_the_same_time_have_a_team_each(product):
    layer, inputs, expected = product
    with ThreadPoolExecutor(3) as workers:
        for result in workers.map(lambda n: by_threaded_steps(layer, inputs, 2 + n % 3), range(60)):
            same_results(result, expected)


def test_a_small_step_stays_on_one_thread(monkeypatch):
    monkeypatch.setattr(team_pool, "_idle", [])
    layer, inputs = example("lstm", 3, sizes={"input_size": 8, "hidden_size": 32})
    same_results(by_threaded_steps(layer, inputs), by_step(layer, inputs))
    assert not team_pool._idle


def test_the_verifier_finds_races(pools):
    layer, _ = example("mamba1", sizes={"channels": 333, "state_size": 4})
    plan = bound_of(layer).kernels.run.threaded.plan
    with pytest.raises(CompilerError, match="in the same place"):
        verify(place_scratch(replace(plan, private=frozenset())), "threads")
    node = node_of({"i": 256}, ["x[i]"], ["s[i] = tanh(s[i] + x[i])"], "y[i] = s[i]")
    plan = bound_of(recir.compile(node).bind()).kernels.run.plan
    nests = tuple(replace(nest, sharing=Sharing(plan.tokens, 2)) for nest in plan.nests)
    with pytest.raises(CompilerError, match=r"in the same place|while another writes"):
        verify(replace(plan, nests=nests, parts=2), "threads")


def test_a_batched_step_takes_threads(kernel_calls):
    layer, inputs = example("gru", 1, 9, {"input_size": 8, "hidden_size": 32})
    state = layer.init(batch=9)
    rows = layer.step(state, *(x[:, 0] for x in inputs), threads=2)
    assert len(set(kernel_calls)) == 2
    same_results((rows[:, None], state.to_dict()), by_run(layer, inputs, 9))


def test_one_layer_serves_many_threads():
    layer, inputs = example("gated_delta_rule", 40, sizes={"heads": 3}, cache=False)
    rec = layer.recurrence
    ways = [
        lambda: by_step(layer, inputs),
        lambda: by_run(layer, inputs, threads=2),
        lambda: by_buffers(rec, [], inputs),
    ]
    with ThreadPoolExecutor(6) as workers:
        results = list(workers.map(lambda way: way(), ways * 4))
    for result in results:
        same_results(result, by_run(layer, inputs))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_threads_and_compiles():
    in_another_process("""
import os
from agreement import by_run, by_step, same_results
from nodes import example
layer, inputs = example("mamba1", 64)
expected = by_run(layer, inputs, threads=2)
if (child := os.fork()) == 0:
    same_results(by_run(layer, inputs, threads=2), expected)
    same_results(by_step(layer, inputs), expected)
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
""")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_a_compile_collects_garbage():
    in_another_process("""
import gc, os, threading
from recir.garbage import without_collection

def collects_in_a_child():
    if (child := os.fork()) == 0:
        os._exit(gc.isenabled())
    return bool(os.waitpid(child, 0)[1])

meeting = threading.Barrier(2)
compiling = threading.Thread(target=without_collection()(lambda: (meeting.wait(), meeting.wait())))
compiling.start()
meeting.wait()
during = gc.isenabled(), collects_in_a_child()
meeting.wait()
compiling.join()
assert during == (False, True) and gc.isenabled()
gc.disable()
assert not collects_in_a_child()
""")


@pytest.mark.parametrize("first", ["", "import recir.runtime.compiled"])
def test_threads_work_under_gevent(first):
    pytest.importorskip("gevent")
    in_another_process(f"""
{first}
from gevent import monkey
monkey.patch_all()
import gevent, numpy as np
from agreement import by_run, same_results
from nodes import example
from recir.runtime import workers
from recir.runtime import thread_pool

def check(batch, mask):
    layer, inputs = example("mamba1", 200, batch, cache=False)
    threaded = by_run(layer, inputs, batch, mask=mask, threads=2)
    same_results(threaded, by_run(layer, inputs, batch, mask=mask))

cases = (4, np.arange(200) != 5), (4, None), (None, None)
gevent.joinall([gevent.spawn(check, *case) for case in cases], raise_error=True)
assert workers._idle and thread_pool._idle

def gradient(threads):
    layer, (x,) = example("ema", 2000, 4, dict(channels=3), cache=False)
    return layer.vjp(None, x, threads=threads)[2](x).weights["alpha"].tolist()

first, second = (gevent.spawn(gradient, threads) for threads in (2, 1))
assert first.get() == second.get()
""")


def test_a_kernel_releases_the_gil():
    layer, inputs = example("mamba2", 200)
    out = np.full((200, layer.recurrence.out_width), np.nan, "f4")
    state, midway = layer.init(), False
    layer.run(state, *inputs)
    with ThreadPoolExecutor(1) as workers:
        for _ in range(500):
            out[...] = np.nan
            running = workers.submit(layer.run, state, *inputs, out=out)
            while not running.done():
                midway |= not np.isnan(out[0, 0]) and np.isnan(out[-1, -1])
            if midway:
                break
    assert midway
