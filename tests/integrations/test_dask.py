import os
import threading

import numpy as np
import pytest
from processes import in_another_process

import recir
from recir import cells

da = pytest.importorskip("dask.array")
dask = pytest.importorskip("dask")

SIZES = {"channels": 6, "state_size": 3}
STREAMS, TOKENS = 4, 24


@pytest.fixture(scope="module")
def case():
    weights, inputs = cells.example_data("mamba1", tokens=TOKENS, batch=STREAMS, **SIZES)
    layer = recir.compile(cells.mamba1(**SIZES)).bind(weights)
    return layer, inputs, layer.run(layer.init(batch=STREAMS), *inputs)


def chunked(inputs, streams=2, tokens=4):
    return [da.from_array(x, (streams, tokens, -1)) for x in inputs]


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view("u4"), expected.view("u4"), strict=True)


def test_the_result_is_lazy_and_chunked_like_the_inputs(case):
    layer, inputs, expected = case
    with dask.config.set(scheduler=lambda *_, **__: pytest.fail("computed")):
        rows = recir.dask.run(layer, *chunked(inputs, 3, 10))
    assert rows.chunks == ((3, 1), (10, 10, 4), (6,))
    assert_same_bits(rows.compute(), expected)
    assert_same_bits(rows[3, 15:].compute(), expected[3, 15:])


def test_inputs_may_differ_in_chunks_and_types(case):
    layer, (x, dt, b, c), expected = case
    x = da.from_array(x.astype(np.float64), (1, 5, 4))
    dt = da.from_array(dt, ((3, 1), (7, 0, 17), (6,)))
    rows = recir.dask.run(layer, x, dt, da.from_array(b, (4, 2, 1)), c)
    assert_same_bits(rows.compute(), expected)


def test_inputs_may_be_computed_from_shared_pieces(case):
    layer, (x, *rest), _ = case
    halves = da.concatenate([da.from_array(x, (2, 3, 6))] * 2, axis=2) / 2
    shifted = halves[..., :6] + halves[..., 6:] + (da.ones(6, dtype="f4") + 1) * 2
    expected = layer.run(layer.init(batch=STREAMS), x + 4, *rest)
    rows, alongside = dask.compute(recir.dask.run(layer, shifted, *chunked(rest)), shifted)
    assert_same_bits(rows, expected)
    assert_same_bits(alongside, x + 4)
    assert_same_bits(recir.dask.run(layer, shifted, *rest).compute(), expected)


def test_rows_may_come_in_their_declared_shape():
    node = cells.retention(heads=2, key_size=3, value_size=3)
    layer = recir.compile(node, "reference").bind()
    q = np.random.default_rng(0).normal(size=(2, 9, 2, 3))
    rows = recir.dask.run(layer, *[da.from_array(q, (1, 2, 1, 2))] * 3)
    assert_same_bits(rows.compute(), layer.run(layer.init(batch=2), q, q, q))


@pytest.mark.parametrize("batch", [None, STREAMS])
def test_a_state_and_lengths(case, batch):
    layer, inputs, _ = case
    values = {"s": np.random.default_rng(0).normal(size=(6, 3) if batch is None else (batch, 6, 3))}
    state, lengths = layer.init(values, batch), [24, 0, 5, 16]
    lazy = [
        recir.dask.run(layer, *chunked(inputs), state=start, lengths=lengths)
        for start in (state, values)
    ]
    expected = layer.run(layer.init(values, STREAMS), *inputs, lengths=lengths)
    layer.reset(state)
    values["s"][...] = 0
    for rows in (*lazy, *lazy):
        assert_same_bits(rows.compute(), expected)


def test_runs_that_differ_share_no_result(case):
    layer, inputs, _ = case
    other = layer.recurrence.bind({name: 2 * array for name, array in layer.weights.items()})
    variants = [(layer, None), (other, None), (layer, [1, 2, 3, 4])]
    lazy = [recir.dask.run(each, *chunked(inputs), lengths=n) for each, n in variants]
    for rows, (each, n) in zip(dask.compute(*lazy), variants, strict=True):
        assert_same_bits(rows, each.run(each.init(batch=STREAMS), *inputs, lengths=n))


@pytest.mark.parametrize("part", [np.s_[:0], np.s_[:, :0]])
def test_empty_inputs(case, part):
    layer, inputs, expected = case
    rows = recir.dask.run(layer, *(x[part] for x in chunked(inputs)))
    assert_same_bits(rows.compute(), expected[part])


def test_query_planning_and_a_masked_signal():
    in_another_process("""
import dask
dask.config.set({"array.query-planning": True})
import dask.array as da, numpy as np, recir.dask
layer = recir.compile(recir.cells.ema(channels=1), "reference").bind({"alpha": [0.5]})
x = np.ma.masked_equal(np.arange(24.0).reshape(2, 12), 20)
rows = recir.dask.run(layer, da.from_array(x, (1, 2), asarray=False) + 1)
expected = layer.run(layer.init(batch=2), x.filled(np.nan) + 1)
np.testing.assert_array_equal(rows.compute(), expected)
np.testing.assert_array_equal((2 * rows[0, 5:]).compute(), 2 * expected[0, 5:])
""")


class Recording:
    """An array on disk, as far as Dask can tell."""

    def __init__(self, array, on_read):
        self.array, self.on_read = array, on_read
        self.shape, self.dtype, self.ndim = array.shape, array.dtype, array.ndim

    def __getitem__(self, where):
        self.on_read(where[1].start)
        return self.array[where]


def from_store(recording):
    return da.from_array(recording, (-1, 1, -1), name=False, meta=np.empty((0, 0, 0), "f4"))


def from_files(recording):
    read, (streams, tokens, width) = dask.delayed(recording.__getitem__), recording.shape
    pieces = (read(np.s_[:, t : t + 1]) for t in range(tokens))
    return da.concatenate([da.from_delayed(p, (streams, 1, width), "f4") for p in pieces], 1)


@pytest.mark.parametrize("opened", [from_store, from_files])
def test_reading_stays_just_ahead_of_the_run(case, opened, monkeypatch):
    layer, inputs, expected = case
    leads, runs, run = [], [], recir.Layer.run

    def slow_run(*arguments, **options):
        threading.Event().wait(0.005)  # gives idle threads their chance to read on
        runs.append(None)
        return run(*arguments, **options)

    monkeypatch.setattr(recir.Layer, "run", slow_run)
    x = opened(Recording(inputs[0], lambda token: leads.append(token - len(runs))))
    assert_same_bits(recir.dask.run(layer, x * 1, *inputs[1:]).compute(num_workers=4), expected)
    assert len(leads) == TOKENS
    assert max(leads) < 3


REFUSALS = {
    "rule 34": lambda x, *rest: ((x[..., :5], *rest), {}),
    "unknown chunk sizes": lambda x, *rest: ((x[x[:, 0, 0] > 0], *rest), {}),
    r"pass x\[None\]": lambda *inputs: ([x[0] for x in inputs], {}),
    r"differ in \[B, T\]": lambda x, *rest: ((x[:, 1:], *rest), {}),
    "takes 4 inputs": lambda x, *rest: (rest, {}),
    "real numbers": lambda x, *rest: ((x * 1j, *rest), {}),
    "lengths has 1 entries": lambda *inputs: (inputs, {"lengths": [1]}),
    "must have the shape": lambda *inputs: (inputs, {"state": {"s": np.zeros((3, 6, 3))}}),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_misuse_is_refused_before_computing(case, message):
    layer, inputs, _ = case
    arrays, options = REFUSALS[message](*chunked(inputs))
    with pytest.raises(recir.RecirError, match=message):
        recir.dask.run(layer, *arrays, **options)


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def count_layers():
    """Makes a worker count the layers that it builds or receives."""
    build = recir.Layer.__init__
    recir.Layer.built = 0

    def counted(*arguments):
        recir.Layer.built += 1
        build(*arguments)

    recir.Layer.__init__ = counted


def test_a_cluster_gets_the_layer_once_and_gives_the_local_bits(case, client):
    layer, inputs, expected = case
    client.run(count_layers)
    rows = recir.dask.run(layer, *chunked(inputs, 1))
    assert_same_bits(rows.compute(), expected)
    assert max(client.run(lambda: recir.Layer.built).values()) == 1
    sent = dask.base.collections_to_expr([rows]).optimize()
    assert pytest.importorskip("cloudpickle").dumps(sent).count(layer.weights["A"].tobytes()) == 1


def test_persisted_and_shuffled_inputs(case, client):
    layer, inputs, expected = case
    x, *rest = client.persist(chunked(inputs))
    x = x.rechunk((1, 8, 6)).rechunk((4, 2, 6), method="p2p")
    assert_same_bits(recir.dask.run(layer, x, *rest).compute(), expected)


def test_a_worker_may_be_lost_in_mid_run(case, client, tmp_path):
    layer, inputs, expected = case
    marker = tmp_path / "lost"

    def lose_a_worker_once(block, block_id=None):
        if block_id[:2] == (0, 3) and not marker.exists():
            marker.write_text(str(os.getpid()))
            os._exit(1)
        return block

    before = set(client.run(os.getpid).values())
    rows = recir.dask.run(layer, *chunked(inputs))
    assert_same_bits(rows.map_blocks(lose_a_worker_once, meta=rows._meta).compute(), expected)
    assert int(marker.read_text()) in before
    client.wait_for_workers(2)
