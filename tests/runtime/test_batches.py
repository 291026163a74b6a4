import numpy as np
import pytest
from agreement import by_run, by_step, same_bits, same_results
from nodes import DECAY, DECAY_WEIGHTS, example, product_node

import recir
from recir.runtime.calls import SequenceCall

# One runs stream by stream, one shares weights, and one takes its lanes from the streams.
CELLS = {
    "mamba1": {"channels": 70, "state_size": 5},
    "gru": {"input_size": 20, "hidden_size": 40},
    "biquad_cascade": {},
}


def stream_of(result, stream, length=None):
    return result[0][stream, :length], {name: v[stream] for name, v in result[1].items()}


@pytest.mark.parametrize("streams", [1, 2, 7, 35])
@pytest.mark.parametrize("cell", CELLS)
def test_each_stream_has_the_bits_that_it_has_alone(cell, streams):
    layer, inputs = example(cell, 37, streams, CELLS[cell])
    ran, state = by_run(layer, inputs, streams), layer.init(batch=streams)
    rows = [layer.step(state, *(np.ascontiguousarray(x[:, t]) for x in inputs)) for t in range(37)]
    same_results((np.stack(rows, 1), state.to_dict()), ran)
    for stream in range(streams):
        same_results(stream_of(ran, stream), by_step(layer, [x[stream] for x in inputs]))


@pytest.mark.parametrize("backend", ["numba", "reference"])
@pytest.mark.parametrize("cell", CELLS)
def test_padding_is_not_read_and_its_rows_are_zero(cell, backend):
    lengths = [9, 0, 4, 9, 1, *[5] * 14, 7]
    layer, inputs = example(cell, 9, len(lengths), CELLS[cell], backend=backend)
    padding = np.arange(9) >= np.array(lengths)[:, None]
    for rows in inputs:
        rows[padding] = np.nan
    out = np.full((len(lengths), 9, layer.recurrence.out_width), np.nan, "f4")
    ran = by_run(layer, inputs, len(lengths), lengths=lengths, out=out)
    assert not out[padding].any()
    for stream, length in enumerate(lengths):
        same_results(
            stream_of(ran, stream, length), by_run(layer, [x[stream, :length] for x in inputs])
        )


@pytest.fixture(params=["numba", "reference"])
def layer(request):
    return recir.compile(DECAY, request.param).bind(DECAY_WEIGHTS)


@pytest.mark.parametrize("lengths", [[1], [1, 3], [-1, 1], [1.0, 2.0], [[1, 1]], "ab"])
def test_bad_lengths(layer, lengths):
    with pytest.raises(recir.UsageError, match="lengths"):
        layer.run(layer.init(batch=2), np.ones((2, 2, 6)), np.ones((2, 2, 3)), lengths=lengths)


def test_the_batch_must_match_the_state(layer):
    with pytest.raises(recir.UsageError, match=r"must be \[3, 6\], not \[2, 6\]"):
        layer.step(layer.init(batch=3), np.ones((2, 6), "f4"), np.ones((2, 3), "f4"))


def test_an_empty_batch(layer):
    state = layer.init(batch=2).take([])
    assert layer.step(state, np.ones((0, 6), "f4"), np.ones((0, 3), "f4")).shape == (0, 6)
    assert layer.run(state, np.ones((0, 4, 6)), np.ones((0, 4, 3)), threads=2).shape == (0, 4, 6)
    assert state.to_dict()["s"].shape == (0, 2, 3)


def test_take_reorders_and_forks(layer):
    values = np.arange(18, dtype="f4").reshape(3, 2, 3)
    state = layer.init(values={"s": values}, batch=3)
    taken = state.take([2, 2, 0, -2])
    same_bits(taken.to_dict()["s"], values[[2, 2, 0, 1]])
    layer.reset(taken)
    same_bits(state.to_dict()["s"], values)
    assert layer.init().take([0, 0]).batch == 2
    with pytest.raises(recir.UsageError, match="row 3 is out of range"):
        state.take([0, 3])


@pytest.mark.parametrize("rows", [[0, 2], np.array([True, False, True]), range(0, 3, 2)])
def test_reset_clears_nan_in_the_rows_given(layer, rows):
    state = layer.init(values={"s": np.full((2, 3), np.nan)}, batch=3)
    layer.reset(state, rows)
    same_bits(state.to_dict()["s"][:, 0, 0], np.float32([4, np.nan, 4]))


def test_a_batch_that_is_too_large_is_refused(layer):
    with pytest.raises(recir.LimitError):
        layer.init(batch=10**12)


def test_a_batch_whose_best_kernel_depends_on_the_length_needs_no_conversion(monkeypatch):
    node, rng = product_node(128, 128), np.random.default_rng(0)
    weights, xs = {"W": rng.standard_normal((128, 128))}, rng.standard_normal((4, 70, 128), "f4")
    expected = by_run(recir.compile(node, "reference").bind(weights), [xs], 4)
    layer = recir.compile(node).bind(weights)
    monkeypatch.setattr(recir.Layer, "_run", None)
    state = layer.init(batch=4)
    rows = [layer.run(state, part.copy()) for part in np.split(xs, [3, 65], 1)]
    same_results((np.concatenate(rows, 1), state.to_dict()), expected)


def test_a_stream_that_is_idle_or_ends_leaves_its_neighbours_in_groups(monkeypatch):
    lengths = [3, 3, 3, 3, 0, 2, 2, 2, 1, 3]
    layer, inputs = example("gru", 3, len(lengths), {"input_size": 128, "hidden_size": 256})
    layer.run(layer.init(batch=len(lengths)), *inputs, lengths=lengths)  # the check makes calls too
    calls, call = [], SequenceCall.__call__

    def recorded(self, rows, blocks, scratch, streams, tokens, threads):
        name = self.kernel.signature.name
        calls.append((name, streams.start, streams.stop, tokens.start, tokens.stop))
        call(self, rows, blocks, scratch, streams, tokens, threads)

    monkeypatch.setattr(SequenceCall, "__call__", recorded)
    ran = by_run(layer, inputs, len(lengths), lengths=lengths)
    monkeypatch.undo()
    groups = [("batch", 0, 4, 0, 3), ("batch", 5, 10, 0, 1), ("batch", 5, 8, 1, 2)]
    assert calls == [*groups, ("run", 9, 10, 1, 3)]
    for stream, length in enumerate(lengths):
        alone = by_run(layer, [x[stream, :length] for x in inputs])
        same_results(stream_of(ran, stream, length), alone)
