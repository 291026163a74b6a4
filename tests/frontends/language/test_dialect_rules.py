"""What the checker says of dialect nodes, and of dialect forms in strict ones."""

import gc
import json
import random

import numpy as np
import pytest
import test_frontend
from dialect_forms import FORMS, dialect_node, torch
from test_frontend import NODE

import recir
from recir import ir, reference
from recir.frontends import language
from recir.frontends.language import vocabulary

DIALECT = NODE | {"dialect": "recir-1"}
LOOP = {"over": "j", "init": ["a[i] = x[i]"], "let": ["t[i] = a[i]"], "update": ["a[i] = t[i] + j"]}
SPELLED = (
    "softplus logsigmoid mish silu softsign gelu elu selu relu6 hardtanh hardsigmoid hardswish "
    "sign square ceil trunc tan log2 log10 exp2 rsqrt reciprocal logit"
)


def errors(node, **options):
    return [found for found in language.diagnose(node, **options) if found.severity == "error"]


def reading(text):
    return {"readout": f"y[i] = {text}"}


def looping(**changes):
    return {"let": [LOOP | changes, "mixed[i] = x[i]"]}


@pytest.mark.parametrize(
    ("members", "rule"),
    [
        *((reading(f"x[{at}]"), 31) for at in ("2*i", "3 - i", "i / 2", "i % 2", "at(x[i])", "-1")),
        *((reading(f"{name}(x[i])"), 31) for name in ("sin", "cos", "floor", "log1p", "detach")),
        *((reading(f"{name}(j, x[j])"), 31) for name in ir.EXTREMES),
        (reading("size(i)"), 31),
        (reading("atleast(x[i], 0)"), 31),
        (reading("-inf"), 32),
        ({"readout": "y[] = 1"}, 31),
        ({"readout": ["y[i] = 1", "z[i] = 2"]}, 31),
        ({"update": [], "init": [], "let": [], **reading("x[i]")}, 31),
        (looping(), 31),
        ({"names": {"y": "out:0"}}, 4),
    ],
)
def test_a_strict_node_is_refused_a_form_and_told_of_the_dialect(members, rule):
    first = errors(NODE | members)[0]
    assert first.rule == rule and "the dialect has it" in first.message
    assert errors(DIALECT | members) == []


def test_a_slip_is_not_blamed_on_the_lack_of_the_dialect():
    for text in ("x[i", "x[i] % 2", "x[x[i]]", "sigmod(1)"):
        assert "dialect" not in errors(NODE | reading(text))[0].message


def test_the_words_of_the_dialect_are_free_in_a_strict_node():
    for name in vocabulary.EXTENDED.reserved - vocabulary.STRICT.reserved:
        members = {"let": [f"{name}[i] = 1", f"mixed[i] = {name}[i]"]}
        assert errors(NODE | members) == []
        assert "reserved" in errors(DIALECT | members)[0].message


def test_a_documents_nodes_are_strict():
    (found,) = errors(DIALECT, strict=True)
    assert found.rule == 4 and "always strict" in found.message


@pytest.mark.parametrize(
    ("members", "rule", "where", "text"),
    [
        ({"dialect": "recir-3"}, 4, "dialect", '"recir-2"'),
        ({"dialect": None}, 4, "dialect", "not null"),
        (reading("x[i * i]"), 31, "readout", "only by constants"),
        (reading("x[(i - i) * i]"), 31, "readout", "only by constants"),
        (reading("x[4 / i]"), 31, "readout", "only by constants"),
        (reading("x[i % (size(i) - 4)]"), 31, "readout", "positive, not 0"),
        (reading("x[i / -2]"), 31, "readout", "positive, not -2"),
        (reading("x[i * 0.5]"), 31, "readout", "digits only"),
        (reading("x[floor(i)]"), 31, "readout", "at(floor(...))"),
        (reading("x[h[i]]"), 31, "readout", "at(value)"),
        (reading("x[i ^ 2]"), 31, "readout", "integer arithmetic"),
        (reading("x[2 * j]"), 32, "readout", "out of scope"),
        (reading("x[at(no[i])]"), 32, "readout", 'nothing declares "no"'),
        (reading("at(x[i])"), 31, "readout", "for subscripts"),
        (reading("i % 2"), 31, "readout", "floor"),
        (reading("size(2)"), 31, "readout", "name of an index"),
        (reading("size(x)"), 32, "readout", "not an index"),
        (reading("size(i, j)"), 31, "readout", "name of an index"),
        (reading("maxof(x[i], 0)"), 31, "readout", "maxof(j, ...)"),
        (reading("argmax(i, x[i])"), 32, "readout", "rebinds"),
        (reading("x[]"), 32, "readout", "takes 1 subscript, not 0"),
        (reading("inf[i]"), 31, "readout", "is a number"),
        (reading("x[" + "(" * 40 + "i" + ")" * 40 + "]"), 31, "readout", "depth"),
        ({"readout": []}, 31, "readout", "a list"),
        ({"readout": ["y[i] = 1", "z[i] = y[i]"]}, 32, "readout[1]", "no body may read"),
        ({"readout": ["y[i] = 1", "y[i] = 2"]}, 31, "readout[1]", "already"),
        ({"init": ["h[] = 1"]}, 33, "init[0]", "shape"),
        ({"names": {"y": 3}}, 31, "names", "an object"),
        ({"names": {"mixd": "a"}}, 32, "names", 'did you mean "mixed"'),
        ({"names": {"x": "a"}}, 32, "names", "an input"),
        (looping(over="k", update=["a[i] = t[i]"]), 32, "let[0].over", "not declared"),
        (looping(over=3), 31, "let[0].over", "name of an index"),
        (looping(reverse=1), 31, "let[0].reverse", "true or false"),
        (looping(revers=True), 4, "let[0]", 'did you mean "reverse"'),
        (looping(update=[]), 31, "let[0].update", "one or more"),
        (looping(init=["a[i] = j"]), 32, "let[0].init[0]", "out of scope"),
        (looping(init=["a[i] = a[0,i]"]), 32, "let[0].init[0]", "comes later"),
        (looping(init=["h[i] = 1"]), 33, "let[0].init[0]", "not a state"),
        (looping(init=["a[] = 1"]), 33, "let[0].init[0]", "shape"),
        (looping() | {"init": ["a[i] = 1"]}, 33, "init[0]", "not a state"),
        (looping(let=["t[i] = a[j,i]"]), 32, "let[0].let[0]", "here it is a[i]"),
        (looping(let=["t[i] = mixed[i]"]), 32, "let[0].let[0]", "comes later"),
        (looping(let=["t[i] = sum(j, 1)"]), 32, "let[0].let[0]", "rebinds"),
        (looping(let=["t[j] = 1"]), 32, "let[0].let[0]", "leaves out"),
        (looping() | reading("a[i]"), 32, "readout", "here it is a[j,i]"),
        ({"let": ["mixed[i] = a[0,i]", LOOP]}, 32, "let[0]", "comes later"),
        (
            looping(let=[{"over": "j", "update": ["u[] = 1"]}, "t[i] = 1"]),
            32,
            "let[0].let[0].over",
            "in use",
        ),
    ],
)
def test_refusals(members, rule, where, text):
    (found,) = errors(DIALECT | members)
    assert (found.rule, found.where) == (rule, where) and text in found.message


@pytest.mark.parametrize(
    "members",
    [
        {"out": "\ud800"},
        {"state": "a\udfff"},
        {"in": ["\udc80"]},
        {"names": {"y": "\ud800"}},
        {"weights": {"Mix[i,j]": "\ud800", "start[i]": "s"}},
    ],
)
def test_a_lone_surrogate_is_no_name(members):
    (found,) = errors(DIALECT | members)
    assert found.rule == 31 and found.message.isascii()
    assert errors(NODE | {"out": "\U0001f600", "_prose": "\ud800"}) == []


def test_names_label_outputs_and_assignments_and_leave_the_fingerprint():
    plain = DIALECT | looping() | {"readout": ["y[i] = a[0,i]", "z[] = 1"]}
    node = language.build(plain | {"names": {"y": "out:0", "a": "/gru/GRU", "h": "h_in"}})
    assert node.outputs == (ir.Output("out:0", (4,)), ir.Output("z", ()))
    assert [let.label for let in node.lets] == ["/gru/GRU", "/gru/GRU", None, "/gru/GRU", None]
    assert node.updates[0].label == "h_in"
    assert language.fingerprint(node) == language.fingerprint(language.build(plain))


def test_a_strict_nodes_fingerprint_is_the_released_one_with_the_key_or_without():
    released = "47efc04d79185ab9316ee30a9aad0c45540a1ad65127e7154d75b2a5cf90dac4"
    assert [language.fingerprint(language.build(n)) for n in (NODE, DIALECT)] == [released] * 2


def test_the_fingerprint_tells_forms_apart():
    subscripts = ["i", "2*i", "3*i", "i/2", "i%2", "(i+1)/2", "at(x[i])", "at(h[i])", "at(x[i])+i"]
    changes = [
        *(reading(f"x[{subscript}]") for subscript in subscripts),
        *(reading(f"{name}(j, x[j])") for name in ("sum", *ir.EXTREMES)),
        reading("Mix[at(x[i]) + at(h[i]), at(x[i])]"),
        reading("Mix[at(x[i]) + at(h[i]), at(h[i])]"),
        {"readout": ["y[i] = 1", "z[i] = 2"]},
        {"readout": ["y[i] = 1", "z[i] = 3"]},
        {"readout": ["z[i] = 2", "y[i] = 1"]},
        looping(),
        looping(reverse=True),
        looping(init=[]),
    ]
    assert len({language.fingerprint(language.build(DIALECT | c)) for c in changes}) == len(changes)


def random_subscript(rng, depth):
    if not depth:
        return rng.choice(["i", "j", "k", str(rng.randrange(7))])
    left, sign = random_subscript(rng, depth - 1), rng.choice("++-*//%%~")
    if sign in "+-":
        return f"({left} {sign} {random_subscript(rng, rng.randrange(depth))})"
    return f"-{left}" if sign == "~" else f"({left} {sign} {rng.choice([1, 2, 3, 4, 6, 8, 12])})"


def test_subscripts_follow_pythons_integers():
    rng, table = random.Random(0), np.arange(1, 41, dtype="f4")
    points = dict(zip("ijk", np.indices((6, 4, 3)), strict=True))
    for _ in range(300):
        text = random_subscript(rng, rng.randint(1, 6)) + " + 9"
        raw = dialect_node({"i": 6, "j": 4, "k": 3, "n": 40}, "x[n]", f"y[i,j,k] = x[{text}]")
        places = np.broadcast_to(eval(text.replace("/", "//"), dict(points)), (6, 4, 3))
        expected = np.where((places >= 0) & (places < 40), places + 1, 0)
        found = reference.step(language.build(raw), {}, {}, [table])["y"]
        assert np.array_equal(found, expected), text


def test_open_sizes_are_inferred_before_subscripts_are_judged():
    raw = dialect_node(
        {"i": None, "n": None}, "x[n]", "y[i] = a[] * W[i] * x[i % (size(n) - 1)]", ["W[i]", "a[]"]
    )
    sizes = recir.infer_sizes(raw, {"W": (9,), "a": (), "xs": (7, 5)})
    assert sizes == {"i": 9, "n": 5} and recir.check(raw, sizes=sizes) == []


def test_too_many_open_sizes_are_refused():
    index = DIALECT["index"] | {f"n{k}": None for k in range(257)}
    with pytest.raises(recir.LimitError, match="open sizes"):
        recir.infer_sizes(DIALECT | {"index": index}, {})


def test_warnings_speak_in_the_nodes_own_names():
    members = looping(let=["t[i] = a[4] + x[2*i + 4]", "idle[] = 1"]) | reading("a[0,i] + Mix[i,i]")
    found = language.diagnose(DIALECT | members)
    assert [(each.where, each.column) for each in found] == [
        ("let[0].let[0]", 8),
        ("let[0].let[0]", 15),
        ("let[0].let[1]", None),
        ("update[0]", None),
    ]
    assert not any(ir.HIDDEN in each.message for each in found)


def test_a_whole_model_fits_the_limits():
    lets = [f"t{k + 1}[i] = t{k}[i] + sum(j, W[{k},i,j] * t{k}[j])" for k in range(300)]
    sizes = {"l": 300, "i": 4096, "j": 4096}
    raw = dialect_node(sizes, "t0[i]", "y[i] = t300[i]", ["W[l,i,j]"], let=lets)
    assert language.build(raw).weights[0].numel > 2**32 and gc.isenabled()
    del raw["dialect"]
    with pytest.raises(recir.LimitError, match="tensors"):
        language.build(raw)


@pytest.mark.parametrize(
    ("members", "text"),
    [
        (reading("x[i * 2000000000 * 2000000000]"), "2\\^60"),
        (reading(f"x[i + {'9' * 30} - {'9' * 29}8]"), "2\\^60"),
        (reading("x[at(x[i])" + " * 5 / 3" * 13 + "]"), "divisions"),
        (reading(f"x[{' + '.join(f'at({k})' for k in range(65))}]"), "terms"),
        ({"let": ["mixed[i] = 1"] * 70_000}, "tensors"),
        ({"index": {"i": 2**19, "j": 2**18}}, "elements"),
    ],
)
def test_limits(members, text):
    with pytest.raises(recir.LimitError, match=text):
        language.build(DIALECT | members)


def test_mutated_nodes_give_a_result_or_a_recir_error(monkeypatch):
    pieces = [*test_frontend.PIECES, "%", "[]", "at(", "size(i)", "inf", "'", "maxof(", "f"]
    monkeypatch.setattr(test_frontend, "PIECES", pieces)
    texts, accepted = [json.dumps(form.node) for form in FORMS.values()], 0
    for seed in range(700):
        raw = json.loads(texts[seed % len(texts)])
        test_frontend.mutate(random.Random(seed), raw)
        try:
            test_frontend.exercise(raw, {}, {})
            accepted += 1
        except recir.RecirError as error:
            str(error).encode()
    assert 30 < accepted < 400


@pytest.mark.parametrize("name", ["sin", "gelu", "GELU", "sinh", "cosh", "tan", "erfc", "expm1"])
def test_a_known_function_is_not_taken_for_a_misspelling(name):
    assert "did you mean" not in errors(NODE | reading(f"{name}(x[i])"))[0].message


@pytest.mark.skipif(torch is None, reason="torch is not installed")
@pytest.mark.parametrize("name", SPELLED.split())
def test_a_suggested_spelling_is_the_function_even_far_out(name):
    (found,) = errors(DIALECT | reading(f"{name}(x[i])"))
    spelling = found.message.partition("; write ")[2].partition("\n")[0]
    body = spelling.replace("exp", "E").replace("max", "M").replace("x", "x[i]")
    raw = dialect_node({"i": 1}, "x[i]", "y[i] = " + body.replace("E", "exp").replace("M", "max"))
    points = [-200, -30, -2.5, -0.3, 0.4, 0.9, 2.5, 30, 100]
    x = torch.tensor(points, dtype=torch.float64)[:, None].requires_grad_()
    y = (getattr(torch.nn.functional, name, None) or getattr(torch, name))(x)
    y.sum().backward()
    defined = torch.isfinite(y[:, 0]).numpy()
    rows, _, pullback = recir.compile(raw, "reference").bind().vjp(None, x.detach().float().numpy())
    for ours, theirs in ((rows, y.detach()), (pullback(np.ones_like(rows)).inputs[0], x.grad)):
        np.testing.assert_allclose(ours[defined], theirs.numpy()[defined], rtol=1e-4, atol=1e-6)


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    (tmp_path / "node.json").write_text(json.dumps(NODE))
    assert language.read_json("~/node.json") == NODE
