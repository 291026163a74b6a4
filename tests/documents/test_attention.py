"""Attention, experts and lists in whole documents, their rules, and the size of a cache."""

import numpy as np
import pytest
from command_line import saved
from model_files import write_document
from plain_documents import attended, run_document, run_node
from sample_documents import CTX, DELETE, attending, edited, mixtures, node, per_layer

import recir
from recir.api.internal import memory_of
from recir.documents.sampling import Sampler
from recir.tools.conformance.hex_tensors import encode_all
from recir.tools.conformance.session import Session
from recir.tools.conformance.suite import verdicts

IDS = [3, 10, 0, 7, 7, 1, 5, 9, 2, 2, 8, 4]
RELATIVE = {"key": "{i}.rk", "value": "{i}.rv", "max_distance": 2}
BIAS = {"weight": "{i}.bias", "buckets": [0, 1, 1, 1, 2]}
TWO_SETS = {"freq_factors": {"short": "f", "long": "{i}.f", "original_ctx": 5}}


def load(document, tensors, **options):
    return recir.load_model(document, tensors, **{"backend": "reference"} | options)


def contents(state):
    return {name: values.tobytes() for name, values in state.to_dict().items()}


@pytest.mark.parametrize(
    "sample",
    [
        attending(relative_kv=RELATIVE, rope={"freq_factors": "{i}.f", "pairing": "interleaved"}),
        attending(position_bias=BIAS, softcap=0.8, rope={"n_rot": 2, "attn_factor": 1.5}),
        attending(window=1, sinks=0, rope={"rope_heads": "first", "freq_scale": 0.5}),
        attending(window=1, sinks=2, scale=per_layer(1, 2, 3, 4)),
        attending(window=CTX + 5, rope={"theta": per_layer(9, 9, 50, 50)}),
        mixtures(),
        mixtures(grows=True),
    ],
)
def test_a_document_gives_the_logits_of_a_plain_run(sample):
    model = load(*sample)
    expected = run_document(*sample, IDS)[0]
    np.testing.assert_allclose(model.run(model.init(), IDS), expected, atol=3e-5, rtol=3e-5)


def test_the_kernels_give_one_result_however_the_tokens_come():
    model = load(*attending(), backend="numba")
    ran, stepped, filled = model.init(), model.init(), model.init()
    rows = model.run(ran, IDS)
    np.testing.assert_allclose(rows, run_document(*attending(), IDS)[0], atol=3e-5, rtol=3e-5)
    assert np.array_equal([model.step(stepped, each) for each in IDS], rows)
    assert np.array_equal(model.prefill(filled, IDS), rows[-1])
    assert contents(ran) == contents(stepped) == contents(filled)
    assert model.layer.recurrence.explain().count("is written one row at a time") == 4


def test_ctx_sets_the_capacity_and_a_full_cache_changes_nothing():
    model, roomy = load(*attending(), ctx=5), load(*attending())
    assert (model.ctx, roomy.ctx) == (5, CTX)
    rows = {tensor.shape[1] for tensor in model.layer.recurrence.state if tensor.shape}
    assert rows == {3, 5}  # a sink and two of the window's three, or all
    state = model.init()
    assert np.array_equal(model.run(state, IDS[:5]), roomy.run(roomy.init(), IDS[:5]))
    before = contents(state)
    with pytest.raises(recir.UsageError, match="ctx is 5, and ctx= may be up to 12"):
        model.step(state, 1)
    assert contents(state) == before
    for ctx in (0, 2.5, CTX + 1):
        with pytest.raises(recir.UsageError, match="ctx"):
            load(*attending(), ctx=ctx)


def test_a_long_context_is_cut_to_a_usual_one_unless_a_window_bounds_the_cache():
    def with_ctx(sample, own, **options):
        edits = {"model/ctx": own, "block/state/0/max_len": own, "embed/nodes/1": DELETE}
        return load(edited(sample[0], edits | {"embed/nodes/0/out": "x"}), sample[1], **options)

    assert with_ctx(attending(), 10**6).ctx == 8192
    assert with_ctx(attending(), 10**6, ctx=10**4).ctx == 10**4
    assert with_ctx(attending(window=4), 10**12).ctx == 10**12
    with pytest.raises(recir.LimitError, match="ctx of 100000000"):
        with_ctx(attending(), 10**8, ctx=10**8)
    assert load(edited(attending()[0], {"block/state/0/max_len": 7}), attending()[1]).ctx == 7


def test_an_unseen_infinity_in_the_cache_adds_nothing():
    model = load(*attending())
    poisoned = {n: np.full_like(x, np.inf) for n, x in model.init().to_dict().items() if x.ndim}
    assert np.array_equal(model.run(model.layer.init(poisoned), IDS), model.run(model.init(), IDS))


def test_the_first_expert_wins_a_tie():
    document, tensors = mixtures()
    tensors |= {name: 0 * t for name, t in tensors.items() if name.endswith(("router", "prior"))}
    model = load(document, tensors)
    expected = run_document(document, tensors, IDS)[0]
    np.testing.assert_allclose(model.run(model.init(), IDS), expected, atol=3e-5)


def test_a_sequence_reports_its_cache_and_changes_its_factors_with_its_length(tmp_path):
    sample = attending(rope=TWO_SETS)
    assert load(*sample).ctx == 5
    sequence = Session(
        write_document(tmp_path / "m.gguf", *sample), None, 0, {"backend": "reference"}
    )

    def assert_goes_on(start, stop):
        found = sequence.step("forward", {"ids": IDS[start:stop], "report": ["logits"]})["logits"]
        np.testing.assert_allclose(found, run_document(*sample, IDS[:stop])[0][start:], atol=3e-5)

    assert_goes_on(0, 5), assert_goes_on(5, 7), assert_goes_on(7, 9)
    reports = ["kv_positions", "kv_rows", "recurrent"]
    assert sequence.step("truncate", {"n": 4, "report": reports}) == {
        "len": 4,
        "kv_positions": {"kv": [[0, 2, 3], [0, 1, 2, 3]] * 2},
        "kv_rows": {"kv": [3, 4] * 2},
        "recurrent": {},
    }
    assert_goes_on(4, 5)


ROPE, READER, EXPERTS, SLOT = "block/nodes/2/", "block/nodes/3/", "block/nodes/5/", "block/state/0/"


@pytest.mark.parametrize(
    ("sample", "edits", "rule"),
    [
        (attending, {ROPE + "out": ["q"]}, 7),
        (attending, {ROPE + "n_rot": 6}, 10),
        (attending, {ROPE + "n_rot": per_layer(2, 2, 3, 2)}, 10),
        (attending, {ROPE + "heads": 2}, 37),
        (attending, {ROPE + "freq_factors": "{i}.rk"}, 41),
        (attending, {ROPE + "freq_factors": TWO_SETS["freq_factors"] | {"long": "absent"}}, 25),
        (attending, {ROPE + "tensor_index": "application"}, 4),
        (attending, {READER + "softcap": 0}, 10),
        (attending, {READER + "sinks": -1}, 10),
        (attending, {READER + "position_bias": BIAS | {"buckets": [3]}}, 39),
        (attending, {READER + "position_bias": BIAS | {"weight": "{i}.rv"}}, 39),
        (attending, {READER + "relative_kv": RELATIVE | {"max_distance": 3}}, 40),
        (attending, {SLOT + "window": per_layer(3, 0, 3, 1)}, 12),
        (attending, {SLOT + "max_len": DELETE}, 12),
        (attending, {SLOT + "dtype": "f16"}, 5),
        (attending, {"block/nodes/6": attending()[0]["block"]["nodes"][3]}, "17a"),
        (mixtures, {"block/nodes/4/kv_rank": 0}, 1),
        (mixtures, {"block/nodes/4/k_b": "{i}.v_b"}, 42),
        (mixtures, {EXPERTS + "top_k": 5}, 10),
        (mixtures, {EXPERTS + "selection_bias": "{i}.router"}, 44),
        (mixtures, {EXPERTS + "experts/down": "{i}.up"}, 37),
        (mixtures, {"block/nodes/6/in": ["h", "L"]}, 37),
        (mixtures, {"block/nodes/7": node("append", "x x", "L")}, 37),
        (mixtures, {"block/nodes/7/in": []}, 7),
        (mixtures, {"embed/nodes/2/in": ["x", "e"]}, 25),
    ],
)
def test_a_fault_has_its_rule(sample, edits, rule):
    document, tensors = sample()
    with pytest.raises(recir.SpecError) as caught:
        load(edited(document, edits), tensors)
    assert caught.value.rule == rule


@pytest.mark.parametrize("edits", [{READER + "mask": "turn_state"}, {SLOT + "kv_rows": "active"}])
def test_the_other_profiles_are_declined(edits):
    with pytest.raises(recir.LimitError, match=r"turn_state|kv_rows"):
        load(edited(attending()[0], edits), attending()[1])


def test_an_interrupted_call_is_undone_without_touching_the_unused_rows(monkeypatch):
    document, tensors = attending(2, window=0)
    edits = {
        "model/ctx": 900,
        SLOT + "max_len": 900,
        "embed/nodes/1": DELETE,
        "embed/nodes/0/out": "x",
    }
    model = load(edited(document, edits), tensors, backend="numba")
    expected, state = model.generate(model.init(), [3, 1], 5), model.init()
    model.step(state, 3)
    before, block = contents(state), memory_of(state).block
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):

        def pick(sampler, logits, position):
            if position == 4:
                block[0, block.size // 4] = 7  # in the middle of the keys or the values
                raise KeyboardInterrupt
            return 0

        patch.setattr(Sampler, "pick", pick)
        model.generate(state, [1], 200)
    assert contents(state) == before and block[0, block.size // 4] == 7
    assert model.generate(state, [1], 5) == expected


def verdict_on(tmp_path, case):
    path = saved(tmp_path / "case.json", {"cases": [case]})
    (found,) = verdicts({path: "case"}, {"backend": "reference"})
    return found.status


@pytest.mark.parametrize("number", [0, 3, 4, 5, 7])
def test_an_op_runs_as_a_case(tmp_path, number):
    document, tensors = mixtures(grows=True)
    raw, rng = document["block"]["nodes"][number], np.random.default_rng(0)
    widths = {"qn": 4, "qr": 4, "c": 3, "kr": 2, "a": 6, "x": 6}
    values = {name: rng.uniform(-1, 1, (5, width)).astype("f4") for name, width in widths.items()}
    values |= {"L": [values["a"], values["x"]], "pos": np.array([0, 1, 5, 9, 40])}
    tensors = {f"0.{name[2:]}": each for name, each in tensors.items() if name[:2] == "1."}
    inputs = encode_all(values | {"pos": values["pos"].tolist()})
    run_node(raw, values, tensors)
    outputs = {name: values[name] for name in np.ravel(raw["out"])}
    case = {"node": raw, "inputs": inputs, "weights": encode_all(tensors)}
    assert verdict_on(tmp_path, case | {"expect": encode_all(outputs)}) == "PASS"
    wrong = {name: each[::-1] for name, each in outputs.items()}
    assert verdict_on(tmp_path, case | {"expect": encode_all(wrong)}) == "FAIL"


def test_the_gradient_of_attention_as_a_case(tmp_path):
    document, tensors = attending(relative_kv=RELATIVE, window=0)
    raw, rng = document["block"]["nodes"][3], np.random.default_rng(0)
    given = {name: rng.uniform(-1, 1, (4, w)) for name, w in {"q": 16, "k": 8, "v": 8}.items()}
    tables = {name: tensors[name].astype(float) for name in ("0.rk", "0.rv")}
    out_grad = rng.uniform(-1, 1, (4, 16))

    def slopes(array):
        def loss(place, step):
            array[place] += step
            node = raw | {
                "relative_kv": RELATIVE | {"key": tables["0.rk"], "value": tables["0.rv"]}
            }
            found = (attended("attention", node, list(given.values())) * out_grad).sum()
            array[place] -= step
            return found

        found = [(loss(at, 1e-5) - loss(at, -1e-5)) / 2e-5 for at in np.ndindex(array.shape)]
        return np.reshape(found, array.shape)

    expected = {name: slopes(array) for name, array in (given | tables).items()}
    data = {"inputs": given, "weights": tables, "out_grad": out_grad, "expect": expected}
    assert verdict_on(tmp_path, {"node": raw, **encode_all(data)}) == "PASS"


@pytest.mark.parametrize(("rows", "status"), [([[3], [2, 3]], "PASS"), ([[3], [2]], "FAIL")])
def test_a_trace_allows_several_counts_of_rows(tmp_path, rows, status):
    (folder := tmp_path / "m").mkdir()
    write_document(folder / "m.gguf", *attending(2, window=0))
    steps = [{"method": "forward", "ids": IDS[:3]}]
    expect = [{"len": 3, "kv_rows": {"kv": rows}, "kv_positions": {"kv": [[[0, 1, 2]]] * 2}}]
    assert verdict_on(tmp_path, {"model": "m", "steps": steps, "expect": expect}) == status
