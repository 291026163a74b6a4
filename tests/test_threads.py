import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from agreement import by_buffers, by_run, by_step, same_results
from nodes import example, node_of
from processes import in_another_process

import recir
from recir.engine import calls, sequences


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


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize(
    ("cell", "sizes", "batch"),
    [
        ("mamba1", {"channels": 333, "state_size": 4}, None),
        ("mamba2", {"heads": 5, "head_size": 20, "state_size": 33}, None),
        ("mlstm", {"heads": 4, "key_size": 24, "value_size": 40}, None),
        ("gla", {"heads": 3, "key_size": 8, "value_size": 16}, 5),
        ("lstm", {"input_size": 8, "hidden_size": 32}, 21),
        ("iir", {}, 50),
    ],
)
def test_threads_share_the_work_and_change_no_bit(cell, sizes, batch, threads, kernel_calls):
    layer, inputs = example(cell, 70, batch, sizes)
    threaded = by_run(layer, inputs, batch, threads=threads)
    assert len(set(kernel_calls)) == threads
    same_results(threaded, by_run(layer, inputs, batch))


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
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda way: way(), ways * 4))
    for result in results:
        same_results(result, by_run(layer, inputs))


def test_a_state_misused_from_two_threads_does_not_crash():
    layer, inputs = example("lstm", 20, 5)
    state = layer.init(batch=5)

    def misuse(number):
        for _ in range(50):
            layer.run(state, *inputs, threads=1 + number % 2)
            layer.step(state, *(x[:, 0] for x in inputs))
            layer.reset(state.take([0, 1]))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(misuse, range(4)))
    layer.reset(state)
    same_results((layer.run(state, *inputs), state.to_dict()), by_run(layer, inputs, 5))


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


def test_a_kernel_releases_the_gil():
    layer, inputs = example("mamba2", 200)
    out = np.full((200, layer.recurrence.out_width), np.nan, "f4")
    state, midway = layer.init(), False
    layer.run(state, *inputs)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(500):
            out[...] = np.nan
            running = pool.submit(layer.run, state, *inputs, out=out)
            while not running.done():
                midway |= not np.isnan(out[0, 0]) and np.isnan(out[-1, -1])
            if midway:
                break
    assert midway


@pytest.mark.parametrize(("threads", "lengths"), [(1, None), (2, None), (1, [900, 1000, 950])])
def test_ctrl_c_leaves_every_stream_at_the_same_token(threads, lengths, monkeypatch):
    node = node_of({"i": 256}, ["x[i]"], ["s[i] = s[i] + x[i]"], "y[i] = s[i]")
    layer, original = recir.compile(node).bind(), calls.SequenceCall.__call__

    def interrupted(*arguments):
        original(*arguments)
        if threading.current_thread() is threading.main_thread():
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(sequences, "_PIECE", 200_000)
    monkeypatch.setattr(calls.SequenceCall, "__call__", interrupted)
    state = layer.init(batch=3)
    with pytest.raises(KeyboardInterrupt):
        layer.run(state, np.ones((3, 1000, 256), "f4"), threads=threads, lengths=lengths)
    (tokens,) = np.unique(state.to_dict()["s"])
    assert 0 < tokens < 900
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
