"""After `layer.warm`, a server's calls neither plan nor compile."""

import itertools

import numpy as np
import pytest
from agreement import by_run, same_results
from nodes import example

import recir
from recir.compiler import heuristics
from recir.runtime import jit, sequences, thread_pool
from recir.runtime.kernels import Kernels
from recir.runtime.masks import native


@pytest.mark.parametrize(
    ("cell", "sizes", "most", "threads"),
    [
        ("lstm", {"input_size": 8, "hidden_size": 64}, 6, 2),
        ("rls", {"taps": 2}, 17, 1),
        ("conv1d_causal", {"channels": 3, "kernel": 40}, None, 2),
    ],
)
def test_nothing_is_compiled_after_warm(cell, sizes, most, threads, monkeypatch):
    monkeypatch.setattr(sequences, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(heuristics, "DEFAULTS", heuristics.Heuristics(thread_work=8))
    thread_pool._work_address.cache_clear()
    native._driver_address.cache_clear()
    layer, _ = example(cell, sizes=sizes)
    layer.warm(batch=most, threads=threads)
    monkeypatch.setattr(jit, "code_for", lambda *given: pytest.fail(f"compiles {given[2]}"))
    monkeypatch.setattr(Kernels, "recall", lambda _, name, find: pytest.fail(f"plans {name}"))
    batches = dict.fromkeys([None, 1, *([2, most] if most else [])])
    for batch, tokens, count in itertools.product(batches, (2, 2000), range(1, threads + 1)):
        _, inputs = recir.cells.example_data(cell, tokens, batch=batch, **sizes)
        state, place = layer.init(batch=batch), np.arange(tokens)
        layer.step(state, *(x[..., 0, :] for x in inputs), threads=count)
        layer.advance(state, *inputs, threads=count)
        for options in (
            {},
            {"lengths": tokens - np.arange(batch or 1) % 2},
            {"mask": place != 1},
            {"mask": place % 2 == 0, "reset": place % 3 == 0},
            {"reset": place == 1},
            {"reset": place % 2 == 0},
            {"reverse": True},
        ):
            found = by_run(layer, inputs, batch, threads=count, **options)
            same_results(found, by_run(layer, inputs, batch, **options))
            layer.advance(state, *inputs, threads=count, **options)


def test_warm_checks_its_arguments_and_suits_the_reference_backend():
    layer, _ = example("ema", sizes={"channels": 1}, backend="reference")
    assert layer.warm(batch=4, threads=2) is None
    for arguments in ({"batch": -1}, {"batch": 2.0}, {"threads": 0}):
        with pytest.raises(recir.UsageError, match="must be an integer"):
            layer.warm(**arguments)
