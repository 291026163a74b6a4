"""Streaming, scoring, the slots of a batch, and saving a model."""

import pickle
import tracemalloc

import numpy as np
import pytest
from plain_documents import run_document
from sample_documents import attending, edited, small, whole

import recir
from recir.documents.sampling import Sampler, Softmax

IDS = [3, 10, 0, 7, 7, 1]
WARM = {"temperature": 3, "top_p": 0.95}


@pytest.fixture(scope="module")
def model():
    return recir.load_model(*attending(2), backend="reference")


def test_a_stream_gives_the_ids_of_generate_and_computes_none_ahead(model):
    expected, state = model.generate(model.init(), IDS[:3], 7, **WARM, seed=2), model.init()
    stream = model.stream(state, IDS[:3], 7, **WARM, seed=2)
    assert model.position(state) == 0
    assert [next(stream), next(stream)] == expected[:2] and model.position(state) == 4
    assert model.generate(state.copy(), expected[1:2], 5, **WARM, seed=2) == expected[2:]
    assert list(stream) == expected[2:]
    with pytest.raises(recir.UsageError, match="ctx"):
        model.stream(state, [1], 9)
    with pytest.raises(TypeError, match="temprature"):
        model.stream(state, [1], 1, temprature=1)


def test_generation_stops_at_the_models_own_end_by_default(model):
    free = model.generate(model.init(), [1], 6, **WARM, seed=1)
    document = attending(2)[0] | {"tokenizer": {"specials": {"eos": free[2]}}}
    ending = recir.load_model(document, attending(2)[1], backend="reference")
    assert ending.end_ids == (free[2],)
    assert ending.generate(ending.init(), [1], 6, **WARM, seed=1) == free[: free.index(free[2]) + 1]
    assert ending.generate(ending.init(), [1], 6, **WARM, seed=1, stop=()) == free


def test_a_stream_enters_a_running_batch_with_its_own_seed_and_a_slot_sits_idle(model):
    def alone(prompt, seed, temperature=3):
        return model.generate(model.init(), prompt, 6, temperature=temperature, seed=seed)

    state, heat = model.init(batch=3), [3, 3, 0.5]
    first = model.generate(state, [[1, 2], None, [4]], 3, temperature=heat, seed=[7, None, 8])
    assert first == [alone([1, 2], 7)[:3], [], alone([4], 8, 0.5)[:3]]
    model.prefill(entering := model.init(), IDS[:-1])
    state.put(1, entering)
    model.reset(state, 2)
    steps = model.stream(state, [first[0][-1:], IDS[-1:], None], 3, temperature=3, seed=[7, 9, 0])
    expected = alone([1, 2], 7)[3:], alone(IDS, 9)[:3], [None] * 3
    assert list(zip(*steps, strict=True)) == list(map(tuple, expected))
    out = np.ones((3, model.vocab), np.float32)
    assert model.step(state, [None, None, 5], out=out) is out and not out[:2].any()
    assert np.array_equal(out[2], model.step(model.init(), 5))
    assert model.position(state).tolist() == [7, 8, 1]
    with pytest.raises(recir.UsageError, match="seed lists 2 values for 3 streams"):
        model.generate(state, [[1]] * 3, 1, seed=[1, 2])


def test_a_stream_may_sit_idle_in_a_run(model):
    rows = model.run(state := model.init(2), [None, IDS])
    assert not rows[0].any() and np.array_equal(rows[1], model.run(model.init(), IDS))
    assert model.position(state).tolist() == [0, len(IDS)]


def test_put_refuses_what_does_not_fit(model):
    state, other = model.init(batch=2), recir.load_model(*small(), backend="reference")
    for rows, given, words in [(0, other.init(), "same"), ([0, 1], model.init(), "2 rows")]:
        with pytest.raises(recir.UsageError, match=words):
            state.put(rows, given)
    model.prefill(state, [[1], [2, 3]])
    state.put([1, 0], state)
    assert model.position(state).tolist() == [2, 1]


def test_scores_are_log_probabilities_and_can_go_on(model):
    logits = run_document(*attending(2), IDS)[0].astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(5), IDS[1:]]
    scores = model.score(state := model.init(), IDS)
    np.testing.assert_allclose(scores, expected, atol=2e-5)
    assert model.position(state) == 5
    state = model.init()
    pieces = [model.score(state, ids) for ids in (IDS[:1], IDS[:3], IDS[2:])]
    assert np.array_equal(np.concatenate(pieces), scores)
    both = model.score(model.init(3), [IDS[:3], None, IDS])
    assert np.array_equal(both, [[*scores[:2], 0, 0, 0], [0] * 5, scores])


@pytest.fixture(scope="module")
def wide():
    document, tensors = whole([], shapes={"tokens": (5000, 6), "positions": (2000, 6)})
    return recir.load_model(edited(document, {"model/vocab": 5000, "model/ctx": 2000}), tensors)


def test_scoring_takes_memory_that_does_not_grow_with_the_text(wide):
    ids = np.arange(2000) * 7 % 5000
    logits = wide.run(wide.init(), ids[:199]).astype(np.float64)
    expected = logits[range(199), ids[1:200]] - np.log(np.exp(logits).sum(1))
    np.testing.assert_allclose(wide.score(wide.init(), ids[:200]), expected, atol=3e-6)
    tracemalloc.start()
    wide.score(wide.init(), ids)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ids.size * wide.vocab * 4 / 8


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1), (None, 0.8), (40, 1), (900, 0.5)])
def test_a_draw_is_that_of_a_stable_sort_in_float64(wide, top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 2, 5000).round(1).astype(np.float32)  # with ties
    order = np.argsort(-logits, kind="stable")[:top_k] if top_k or top_p < 1 else np.arange(5000)
    totals = np.cumsum(np.exp(logits[order].astype(np.float64) / 0.9))
    totals = totals[: np.searchsorted(totals, top_p * totals[-1]) + 1]
    sampler = Sampler(Softmax(wide.layer), 0.9, top_k, top_p, seed=3)
    for position in range(50):
        drawn = np.random.default_rng(np.random.SeedSequence(3, spawn_key=(0, position))).random()
        assert sampler.pick(logits, position) == order[np.searchsorted(totals, drawn * totals[-1])]


@pytest.mark.parametrize("sample", [small(), attending(2)])
def test_a_saved_model_opens_with_its_state(tmp_path, sample):
    document = sample[0] | {"tokenizer": {"specials": {"eos": 4}}}
    model, path = recir.load_model(document, sample[1], ctx=9, backend="reference"), tmp_path / "m"
    model.prefill(state := model.init(), IDS)
    model.save(path, state)
    for twin in recir.load_model(path, backend="reference"), pickle.loads(pickle.dumps(model)):
        assert (twin.ctx, twin.end_ids, twin.document) == (9, (4,), document)
        (loaded := twin.init()).load(path)
        np.testing.assert_equal(twin.slots(loaded), model.slots(state))
        assert np.array_equal(twin.step(loaded, 2), model.step(state.copy(), 2))
    with pytest.raises(recir.UsageError, match="ctx of 9"):
        recir.load_model(path, ctx=10, backend="reference")
    model.layer.save(path)
    with pytest.raises(recir.UsageError, match="load_checkpoint"):
        recir.load_model(path)
