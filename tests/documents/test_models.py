"""Whole models: their lowering, and what `Model` does with ids and states."""

import hashlib
import json
import pickle

import numpy as np
import pytest
from command_line import REFERENCE, cli, saved
from model_files import write_document
from mutate_documents import outcome
from plain_documents import run_document
from sample_documents import (
    CTX,
    DELETE,
    GRID,
    VOCAB,
    drawn,
    edited,
    every_op,
    node,
    per_layer,
    slot,
    small,
    whole,
)

import recir
from recir.api.internal import bound_of
from recir.codegen.numba.target import host
from recir.documents.digest import digest
from recir.documents.sampling import Sampler, Softmax
from recir.runtime.sequences import piece_tokens

IDS = [3, 10, 0, 7, 7, 1]


def load(document, tensors=None):
    return recir.load_model(document, tensors, backend="reference")


@pytest.fixture(scope="module")
def model():
    return load(*small())


def assert_agrees(document, tensors):
    model = load(document, tensors)
    state, (logits, slots) = model.init(), run_document(document, tensors, IDS)
    np.testing.assert_allclose(model.run(state, IDS), logits, atol=2e-5, rtol=2e-5)
    found = model.slots(state)
    assert {name: len(held) for name, held in found.items()} == {
        n: len(h) for n, h in slots.items()
    }
    for name, applications in slots.items():
        for ours, theirs in zip(found[name], applications, strict=True):
            assert ours.keys() == theirs.keys()
            for key, values in theirs.items():
                np.testing.assert_allclose(ours[key], values, atol=2e-5, strict=True)
    return model


def loops_of(model):
    lowered = model.layer.recurrence.node
    return [lowered["index"][let["over"]] for let in lowered["let"] if isinstance(let, dict)]


def contents(state):
    return {name: values.tobytes() for name, values in state.to_dict().items()}


def test_every_op_gives_the_logits_and_slots_of_a_plain_run():
    assert loops_of(assert_agrees(*every_op())) == [4]


def test_the_kernels_give_one_result_however_the_tokens_come():
    model = recir.load_model(*every_op())
    ran, stepped, filled = model.init(), model.init(), model.init()
    rows = model.run(ran, IDS)
    np.testing.assert_allclose(rows, run_document(*every_op(), IDS)[0], atol=2e-5, rtol=2e-5)
    assert np.array_equal([model.step(stepped, each, threads=2) for each in IDS], rows)
    assert np.array_equal(model.prefill(filled, IDS, threads=2), rows[-1])
    assert contents(ran) == contents(stepped) == contents(filled)
    assert model.position(stepped) == len(IDS)


def test_a_large_tied_head_is_packed_once_and_streamed_in_blocks():
    document, _ = whole([node("linear", "x", "x", weight="{i}.w")], layers=2)
    # A table is large if its floats overflow the second cache. Its last block is partly filled.
    vocab = 64 * (host().caches[1] // (4 * 192 * 64) + 5) + 40
    document["model"] |= {"vocab": vocab, "d": 192}
    shapes = {"tokens": (vocab, 192), "positions": (CTX, 192), "{i}.w": (192, 192)}
    tensors = {name: array.astype(np.float16) for name, array in drawn(shapes, 2).items()}
    model, ids = recir.load_model(document, tensors), [vocab - 1, 0, 64, vocab - 40]
    state = model.init()
    expected = run_document(document, {n: a.astype("f4") for n, a in tensors.items()}, ids)[0]
    np.testing.assert_allclose([model.step(state, each) for each in ids], expected, atol=1e-3)
    bound = bound_of(model.layer)
    step, *others = (getattr(bound.kernels, n) for n in ("step", "advance", "run", "batch"))
    held = bound.weights.packed_for(step)
    assert sum(array.nbytes for array in held.values()) < 1.1 * sum(
        array.nbytes for array in tensors.values()
    )
    assert step.plan.layouts["w_tokens@0"].blocked == 0
    for kernel in others:
        assert all(held.get(n) is array for n, array in bound.weights.packed_for(kernel).items())
        assert piece_tokens(kernel, streams=10**6) == kernel.plan.tokens.size


def test_the_node_does_not_grow_with_the_layers_and_holds_a_tied_head_once():
    two, many = (load(*small(layers)) for layers in (2, 48))
    texts = [json.dumps(each.layer.recurrence.node) for each in (two, many)]
    assert loops_of(many) == [48] and texts[0].count("=") == texts[1].count("=")
    held = sum(weight.numel for weight in many.layer.recurrence.weights)
    assert held == sum(tensor.size for tensor in small(48)[1].values())


@pytest.mark.parametrize(
    ("pattern", "loops"),
    [("1", []), ("10", []), ("10101010", [4]), ("1101101", [2]), ("0011100", [2, 3, 2])],
)
def test_applications_that_differ_become_runs(pattern, loops):
    document, tensors = small(len(pattern))
    applies = per_layer(*(digit == "1" for digit in pattern))
    document["block"]["nodes"] += [node("linear", "x", "x", weight="{i}.more", apply=applies)]
    tensors |= {f"{n}.more": np.eye(6)[::-1] / 2 for n, digit in enumerate(pattern) if digit == "1"}
    assert loops_of(assert_agrees(document, tensors)) == loops


def test_layers_may_differ_in_their_widths_and_their_choices():
    nodes = [
        node("linear", "x", "x", weight="{i}.w"),
        node("gelu", "x", "x", approx=per_layer("tanh", "none", "none", "none")),
        node("rmsnorm", "x", "x", weight="g", group=2, eps=per_layer(1, 0.1, 0.01, 2)),
    ]
    document, tensors = whole(nodes, layers=4, shapes={"g": 2, "{i}.w": (4, 4), "head": (VOCAB, 4)})
    tensors["0.w"] = np.linspace(-1, 1, 24).reshape(4, 6)
    assert loops_of(assert_agrees(document, tensors)) == [3]


def test_a_value_is_its_latest_write_across_applications():
    """The head reads a band of the last application's input, which that has overwritten."""
    nodes = [
        node("split", "x", ["old", "rest"], sizes=[2, 4]),
        node("add", "x e", "y"),
        node("sigmoid", "x", "e"),
        node("mul", "y y", "x"),
    ]
    document, tensors = whole(nodes, shapes={"head": (VOCAB, 4)})
    assert_agrees(edited(document, {"head/nodes/0/in": ["rest"]}), tensors)


@pytest.mark.parametrize(
    "nodes", [[], [node("relu", "x", "unread")], [node("embedding", "tokens", "x", weight="{i}.w")]]
)
def test_a_block_need_not_carry_anything(nodes):
    assert_agrees(*whole(nodes, shapes={"{i}.w": (VOCAB, 6)}))


def test_shared_layers_are_held_once():
    document, tensors = small(6)
    model = assert_agrees(
        edited(document, {"block/weight_index": per_layer(0, 1, 0, 1, 1, 0)}), tensors
    )
    assert (2, 12, 6) in [weight.shape for weight in model.layer.recurrence.weights]


def test_a_recurrence_reads_zero_beyond_its_band_and_may_nest_to_the_limit():
    deep = "(" * 39 + "-sin[size,at]" + ")" * 39
    nodes = [
        node("linear", "x", "wide", weight="wide"),
        node("split", "wide", ["left", "x", "right"], sizes=[2, 6, 2]),
        GRID | {"out": "x", "readout": f"y[size,at] = floor[size,at] + {deep}"},
    ]
    shapes = {"wide": (10, 6), "{i}.grid": (3, 3), "{i}.start": 6}
    assert_agrees(*whole(nodes, [slot("grid", "recurrence", "body", floor=[2, 3])], 2, shapes))


def of_cells(*cells):
    """A document whose block is these cells, one after another."""
    nodes, slots = [], []
    for number, cell in enumerate(cells):
        nodes.append(cell | {"in": ["x"], "out": "x", "state": f"s{number}"})
        shapes = {t.name: list(t.shape) for t in recir.compile(cell, "reference").state}
        slots.append(slot(f"s{number}", "recurrence", **shapes))
    return whole(nodes, slots, layers=1)


def test_a_cell_in_a_document_keeps_its_preconditions():
    document, tensors = of_cells(recir.cells.ema(channels=6))
    assert_agrees(document, tensors | {"alpha": np.full(6, 0.5, "f4")})
    with pytest.raises(recir.UsageError, match="span"):
        load(document, tensors | {"alpha": np.full(6, 3, "f4")})


def test_a_transposed_tensor_of_a_recurrence_is_refused():
    cell = recir.cells.conv1d_causal(channels=6, kernel=4)
    del cell["_preconditions"]
    document, tensors = of_cells(cell)
    with pytest.raises(recir.UsageError, match=r"stored as \[4, 6\], which does not fit"):
        load(document, tensors | {"weight": np.ones((4, 6), "f4"), "bias": np.ones(6, "f4")})


def test_a_tensor_that_another_node_reads_is_not_left_over():
    sizes = {"input_size": 6, "hidden_size": 6}
    weights, _ = recir.cells.example_data("elman", num_layers=2, **sizes)
    first = recir.cells.elman(**sizes)
    second = json.loads(json.dumps(first).replace("_l0", "_l1"))
    document, tensors = of_cells(first, second)
    model, both = load(document, tensors | weights), recir.cells.elman(num_layers=2, **sizes)
    expected = run_document(of_cells(both)[0], tensors | weights, IDS)[0]
    np.testing.assert_allclose(model.run(model.init(), IDS), expected, atol=1e-5)
    assert "weight_ih_l0" in recir.load(document, weights, backend="reference").bind("s0").weights
    document, _ = of_cells(first)
    for call in (load, lambda *given: recir.load(*given, backend="reference").bind("s0")):
        with pytest.raises(recir.UsageError, match="weight_ih_l1"):
            call(document, tensors | weights)


def test_the_streams_of_a_batch_are_independent(model):
    prompts = [IDS, IDS[3:], IDS[:1]]
    alone = [model.run(model.init(), ids) for ids in prompts]
    state = model.init(batch=3)
    assert np.array_equal(model.prefill(state, prompts), [rows[-1] for rows in alone])
    assert model.position(state).tolist() == [6, 3, 1]
    assert np.array_equal(model.step(state, [0, 0, 10])[2], alone[0][1])
    assert model.slots(state)["conv"][2]["x"].shape == (3, 2, 6)
    rows = model.run(model.init(batch=2), [IDS, [7, 7, 1, -100, -100, 99]], lengths=[6, 3])
    assert np.array_equal(rows[1, :3], alone[1]) and not rows[1, 3:].any()


@pytest.mark.parametrize(
    ("method", "ids", "words"),
    [
        ("step", VOCAB, "id 11 is out of range"),
        ("step", -1, "id -1 is out of range"),
        ("step", 1.0, "must be integers"),
        ("step", True, "must be integers"),
        ("step", [1], "takes one id"),
        ("run", [1, 2, 2**40], "out of range"),
        ("run", [1, 2**80], "must be integers"),
        ("run", "hello", "tokenizer"),
        ("run", [[1, 2]], r"shape \[T\]"),
        ("run", [1] * 7, "ctx is 12"),
        ("prefill", [1, 2, VOCAB], "out of range"),
        ("prefill", [1] * 7, "ctx is 12"),
        ("prefill", [], "at least one"),
    ],
)
def test_a_bad_call_changes_nothing(model, method, ids, words):
    state = model.init()
    model.prefill(state, IDS)
    before = contents(state)
    with pytest.raises(recir.UsageError, match=words):
        getattr(model, method)(state, ids)
    assert contents(state) == before


def test_the_position_travels_with_the_state(model, tmp_path):
    state, loaded = model.init(), model.init()
    model.run(state, [1] * (CTX - 1))
    state.save(tmp_path / "state.safetensors")
    loaded.load(tmp_path / "state.safetensors")
    expected = model.run(model.init(), [1] * CTX)[-1]
    for twin in (state.copy(), loaded, pickle.loads(pickle.dumps(state))):
        assert np.array_equal(pickle.loads(pickle.dumps(model)).step(twin, 1), expected)
        with pytest.raises(recir.UsageError, match="12 tokens cannot take 1 more"):
            model.step(twin, 1)
    assert model.position(state.take([0, 0])).tolist() == [CTX - 1] * 2
    with pytest.raises(recir.UsageError, match="another recurrence"):
        model.step(load(*small(2)).init(), 1)


def test_positions_count_exactly_beyond_float32():
    embed = [node("embedding", "tokens", "x", weight="tokens")]
    document, tensors = small()
    model = load(edited(document, {"embed/nodes": embed, "model/ctx": 2**25 + 1}), tensors)
    state = model.layer.init({"position": 2**25 - 2})
    for position in range(2**25 - 2, 2**25 + 1):
        assert model.position(state) == position
        model.step(state, 0)
    with pytest.raises(recir.UsageError, match="ctx"):
        model.step(state, 0)
    with pytest.raises(recir.UsageError, match="is full"):
        model.layer.step(state, 0)


def test_greedy_generation_follows_the_largest_logit_and_can_go_on(model):
    ids = IDS[:2]
    for _ in range(5):
        ids = [*ids, int(run_document(*small(), ids)[0][-1].argmax())]
    state = model.init()
    first = model.generate(state, ids[:2], 2)
    assert first + model.generate(state, first[-1:], 3) == ids[2:]
    with pytest.raises(recir.UsageError, match="ctx"):
        model.generate(state, [1], 7)
    assert model.position(state) == 6


def test_sampling_repeats_from_a_seed_and_each_stream_stops_alone(model):
    def sampled(seed, **more):
        return model.generate(model.init(), [1], 8, temperature=2, seed=seed, **more)

    made = sampled(0)
    assert made == sampled(0) != sampled(1)
    assert sampled(0, top_k=1) == model.generate(model.init(), [1], 8)
    state = model.init(batch=2)
    both = model.generate(state, [[1], [2, 3]], 8, temperature=2, seed=0, stop=made[1])
    assert both[0] == made[: made.index(made[1]) + 1] and len(both[1]) != len(both[0])
    assert model.position(state).tolist() == [len(both[0]), 1 + len(both[1])]


@pytest.mark.parametrize("batch", [None, 2])
def test_a_seed_gives_the_same_ids_however_the_calls_are_cut(model, batch):
    def sampled(*counts):
        state, made = model.init(batch), np.full((batch or 1, 1), 3)
        for count in counts:
            last = made[:, -1:] if batch else made[0, -1:]
            more = model.generate(state, last, count, temperature=20, seed=5)
            made = np.hstack([made, np.reshape(more, (-1, count))])
        return made.tolist()

    whole = sampled(10)
    assert whole == sampled(*[1] * 10) == sampled(3, 7)
    assert len(set(whole[0])) > 4 and len(set(map(tuple, whole))) == len(whole)


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_the_layer_refuses_a_bad_id_and_a_token_past_ctx(backend):
    document, tensors = whole([node("relu", "x", "x")])
    model = recir.load_model(document, tensors, backend=backend)
    layer, expected = model.layer, run_document(document, tensors, [VOCAB - 1] * CTX)[0]
    for bad in (VOCAB, -1, 1.5, -0.5, np.nan, np.inf, 2.0**31):
        with pytest.raises(recir.UsageError, match="not one from 0 to 10"):
            layer.run(state := layer.init(), [VOCAB - 1, bad, 0])
        assert model.position(state) == 0
    np.testing.assert_allclose(layer.run(state, [VOCAB - 1] * CTX), expected, atol=1e-5)
    with pytest.raises(recir.UsageError, match="ctx, 12, is full"):
        layer.step(state, 0)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "shares"),
    [
        (1, None, 1, [0.1, 0.6, 0, 0.3]),
        (0.5, None, 1, [1 / 46, 36 / 46, 0, 9 / 46]),
        (1, 2, 1, [0, 2 / 3, 0, 1 / 3]),
        (1, None, 0.7, [0, 2 / 3, 0, 1 / 3]),
        (1e-320, None, 1, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(temperature, top_k, top_p, shares):
    logits = np.float32([0, np.log(6), -np.inf, np.log(3)])
    document, tensors = whole([], shapes={"tokens": (4, 6)})
    layer = recir.load_model(edited(document, {"model/vocab": 4}), tensors).layer
    sampler = Sampler(Softmax(layer), temperature, top_k, top_p, seed=0)
    counts = np.bincount([sampler.pick(logits, place) for place in range(2000)], minlength=4)
    np.testing.assert_allclose(counts / 2000, shares, atol=0.03)
    assert not counts[np.equal(shares, 0)].any()


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        ({"block/nodes/5": node("depth_route", "x", "r")}, "needs: depth_route"),
        ({"embed/nodes/0/state_weight": "positions"}, "state tokens"),
        ({"block/nodes/5": small()[0]["block"]["nodes"][1]}, "share the slot"),
        ({"block/repeat": 10**9, "model/n_layers": 10**9}, "limit"),
    ],
)
def test_what_recir_lacks_is_declined_by_name(edits, words):
    with pytest.raises(recir.LimitError, match=words):
        load(edited(small()[0], edits), small()[1])


def test_a_fault_names_its_rule_its_place_and_its_column():
    with pytest.raises(recir.SpecError) as caught:
        load(edited(small()[0], {"block/nodes/4/expr": "x + * a"}))
    assert str(caught.value).startswith("IR_SPEC 5.19 (rule 9): block.nodes[4].expr, column 5: ")
    with pytest.raises(recir.SpecError, match=r"rule 37.*application 2.*'2.mix' is \[6, 12\]"):
        load(small()[0], small()[1] | {"2.mix": np.zeros((6, 12))})
    with pytest.raises(recir.UsageError, match="pass them as weights"):
        load(small()[0])
    with pytest.raises(recir.SpecError, match="rule 4"):
        load(edited(every_op()[0], {"block/nodes/9/dialect": "recir-1"}))


@pytest.mark.parametrize(
    ("keys", "rule"),
    [
        ({"ir_version": None}, 24),
        ({"ir_version": 1.0}, 24),
        ({"ir_version": 0}, 24),
        ({"block_count": 5}, 27),
        ({"ir_sha256": "0" * 64}, 30),
        ({"architecture": "mamba"}, 27),
    ],
)
def test_a_gguf_file_has_rules_of_its_own(tmp_path, keys, rule):
    with pytest.raises(recir.SpecError, match=f"rule {rule}"):
        load(write_document(tmp_path / "m.gguf", *every_op(), **keys))


def test_the_digest_is_that_of_the_canonical_form(tmp_path):
    value = {"b": [1e-5, 1e-7, 1e21, 1e20, 100.0, 0.0], "_": 1, "\uffff": "é\n", "😀": None}
    text = '{"b":[0.00001,1e-7,1e+21,100000000000000000000,100,0],"😀":null,"\uffff":"é\\n"}'
    assert digest(value) == hashlib.sha256(text.encode()).hexdigest()
    assert [digest({"_": bad}) for bad in (-0.0, 2**53 + 1, np.inf, "\ud800")] == [None] * 4
    path = write_document(tmp_path / "m.gguf", *small(), ir_sha256=digest(small()[0]))
    assert load(edited(small()[0], {"family_hint": "other"}), path).vocab == VOCAB


@pytest.mark.parametrize("architecture", ["llama", "other"])
def test_the_architecture_must_be_the_documents(tmp_path, architecture):
    with pytest.raises(recir.SpecError, match=f"rule 38.*{architecture}"):
        load(small()[0], write_document(tmp_path / "m.gguf", *small(), architecture))


def test_check_refuses_what_a_whole_model_lacks(tmp_path):
    assert cli("check", saved(tmp_path / "a.json", small()[0]), "--strict").code == 0
    partial = saved(tmp_path / "b.json", edited(every_op()[0], {"model/ctx": DELETE}))
    result = cli("check", partial)
    assert result.code == 1 and "error: IR_SPEC 3.3 (rule 3)" in result.err
    assert cli("check", partial, "--recurrences").code == 0
    assert list(recir.load(partial, backend="reference")) == ["grid"]


def test_the_command_prints_the_new_ids(model, tmp_path):
    command = ("generate", write_document(tmp_path / "m.gguf", *small()), *REFERENCE, "-n", 4)
    greedy = model.generate(model.init(), [3, 10, 0], 4)
    for spelling in (["3,10,0"], [3, 10, 0], ["[3, 10, 0]"]):
        assert cli(*command, "--ids", *spelling).out == " ".join(map(str, greedy)) + "\n"
    sampled = model.generate(model.init(), [3], 4, temperature=3, seed=5)
    assert (
        cli(*command, "--ids", 3, "--temperature", 3, "--seed", 5, "--json").json()["ids"]
        == sampled
    )
    result = cli(*command, "--ids", VOCAB)
    assert (result.code, result.out) == (1, "") and "out of range" in result.err


def test_a_mutated_document_gives_a_result_or_a_recir_error():
    assert {outcome(seed) for seed in range(60)} >= {"ran", "SpecError"}
