"""A state is never left wrong by a second thread, or by a call that is interrupted."""

import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numba
import numpy as np
import pytest
from nodes import node_of
from sample_documents import small

import recir
import recir.njit
from recir.api import state as state_module
from recir.documents.sampling import Sampler
from recir.runtime import calls, interpreted, sequences, workers
from recir.runtime.check import Checker
from recir.runtime.masks import native

recir.njit.register()

COUNTER = node_of({"c": 1}, ["x[c]"], ["n[c] = n[c] + x[c]"], "y[c] = n[c]")
ONE, ONES = np.ones(1, "f4"), np.ones((20_000, 1), "f4")


@numba.njit(nogil=True)
def compiled_step(layer, state, x):
    layer.step(state, x)


@numba.njit(nogil=True)
def compiled_run(layer, state, xs):
    layer.run(state, xs)


def uses(layer, state, path):
    """Every call that reads or changes a state of one stream."""
    return [
        lambda: layer.step(state, ONE),
        lambda: layer.step(state, ONE, threads=2),
        lambda: layer.run(state, ONES),
        lambda: layer.run(state, ONES[:2], mask=[True, False]),
        lambda: layer.advance(state, ONES),
        lambda: layer.trace(state, ONES),
        lambda: layer.vjp(state, ONES),
        lambda: layer.reset(state, rows=[]),
        lambda: layer.save(path, state),
        lambda: compiled_step(layer, state, ONE),
        lambda: compiled_run(layer, state, ONES),
        lambda: state.take([0]),
        lambda: state.save(path),
        lambda: pickle.dumps(state),
        state.copy,
        state.to_dict,
    ]


@pytest.fixture
def hooked(monkeypatch):
    """Calls a function after each piece of work that Python gives to either backend."""
    checking = []

    def check(*arguments, original=Checker._try):
        """The kernel check calls a kernel too, unless an earlier test has left its verdict."""
        checking.append(None)
        original(*arguments)
        checking.pop()

    monkeypatch.setattr(Checker, "_try", check)

    def hook(function):
        places = (
            (calls.SequenceCall, "__call__"),
            (native, "in_parallel"),
            (interpreted.InterpretedEngine, "packed"),
        )
        for owner, name in places:

            def wrapped(*arguments, original=getattr(owner, name)):  # noqa: B008
                result = original(*arguments)
                if not checking:
                    function()
                return result

            monkeypatch.setattr(owner, name, wrapped)

    return hook


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_every_use_is_refused_during_another_threads_call(backend, hooked, tmp_path):
    layer, path = recir.compile(COUNTER, backend).bind(), tmp_path / "state"
    state, meeting = layer.init(), threading.Barrier(2, timeout=60)
    state.save(path)
    compiled_step(layer, state, 0 * ONE)  # the next one stays in machine code
    hooked(lambda: (meeting.wait(), meeting.wait()))
    with ThreadPoolExecutor(1) as executor:
        first = executor.submit(layer.advance, state, ONES[:1])
        meeting.wait()
        try:
            replacing = lambda: layer.reset(state), lambda: state.load(path)
            for use in (*uses(layer, state, path), *replacing):
                with pytest.raises(recir.UsageError, match="another call is changing"):
                    use()
        finally:
            meeting.wait()
        first.result()
    assert state.to_dict()["n"].tolist() == [1]


def test_threads_that_race_lose_no_token_of_a_call_that_returned():
    layer = recir.compile(COUNTER).bind()
    state = layer.init()
    ways = [
        (1, lambda: layer.step(state, ONE)),
        (1, lambda: compiled_step(layer, state, ONE)),
        (len(ONES), lambda: layer.run(state, ONES)),
        (len(ONES), lambda: compiled_run(layer, state, ONES)),
        (len(ONES), lambda: layer.advance(state, ONES)),
    ]
    for _, way in ways:
        way()
    layer.reset(state)

    def taken(tokens, way):
        total = 0
        while total < min(250 * tokens, 10**7):
            with suppress(recir.UsageError):
                way()
                total += tokens
        return total

    with ThreadPoolExecutor(len(ways)) as executor:
        total = sum(executor.map(taken, *zip(*ways, strict=True)))
    assert state.to_dict()["n"].tolist() == [total]


def test_many_threads_may_fork_one_state():
    layer = recir.compile(node_of({"c": 1, "w": 10**5}, ["x[c]"], ["n[w] = x[0]"], "y[c] = n[0]"))
    state = layer.bind().init({"n": np.ones(10**5)})
    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(lambda _: state.copy().to_dict()["n"].all(), range(200)))


OPTIONS = [{}, {"threads": 2}, {"lengths": [900, 1000, 9]}, {"mask": np.arange(1000) != 5}]


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "".join(options))
@pytest.mark.parametrize("method", ["run", "advance"])
def test_ctrl_c_leaves_the_state_as_it_was(backend, options, method, hooked, monkeypatch):
    monkeypatch.setattr(sequences, "_PIECE", 200)
    monkeypatch.setattr(sequences, "_WORTH_A_THREAD", 1)
    layer = recir.compile(COUNTER, backend).bind()
    state, pieces = layer.init({"n": [1, 2, 3]}, batch=3), iter(range(10**6))
    main = threading.main_thread()
    # The reference backend has changed a stream by its second piece.
    first = backend == "reference"
    hooked(
        lambda: (
            threading.current_thread() is main
            and next(pieces) == first
            and signal.raise_signal(signal.SIGINT)
        )
    )
    with pytest.raises(KeyboardInterrupt):
        getattr(layer, method)(state, np.ones((3, 1000, 1), "f4"), **options)
    assert layer.step(state, np.zeros(3)).ravel().tolist() == [1, 2, 3]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("mend", ["reset", "load"])
def test_a_state_too_large_to_copy_is_refused_until_it_is_replaced(
    mend, hooked, monkeypatch, tmp_path
):
    layer, path = recir.compile(COUNTER).bind(), tmp_path / "state"
    state = layer.init({"n": 7})
    state.save(path)
    compiled_step(layer, state, ONE)
    monkeypatch.setattr(state_module, "_ALWAYS_KEPT", 0)
    hooked(interrupt)
    with pytest.raises(KeyboardInterrupt):
        layer.advance(state, ONES[:2])
    for use in uses(layer, state, path):
        with pytest.raises(recir.UsageError, match="was interrupted"):
            use()
    layer.reset(state) if mend == "reset" else state.load(path)
    assert layer.step(state, ONE).tolist() == [1 if mend == "reset" else 8]


def test_an_exception_from_a_signal_waits_for_the_workers(monkeypatch):
    begun, done = threading.Event(), []

    def job(number):
        begun.wait(60)
        done.append(number)

    def attempt(job, number, original=workers._attempt):
        if number == 0:
            threading.Timer(0.05, begun.set).start()
            raise TimeoutError
        return original(job, number)

    monkeypatch.setattr(workers, "_attempt", attempt)
    with pytest.raises(TimeoutError):
        workers.in_parallel(job, 2)
    assert done == [1]


def test_generating_is_one_change_of_the_state(monkeypatch):
    model = recir.load_model(*small(), backend="reference")
    state, expected = model.init(), model.generate(model.init(), [3, 1], 4)

    def pick(sampler, logits, position):
        with pytest.raises(recir.UsageError, match="another call is changing"):
            model.step(state, 0)
        return 0 if position < 4 else interrupt()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Sampler, "pick", pick)
        model.generate(state, [3, 1], 4)
    assert model.position(state) == 0
    assert model.generate(state, [3, 1], 4) == expected
