import numpy as np
import pytest

from recir import reference
from recir.errors import LimitError, SpecError
from recir.frontends import language
from recir.frontends.language import limits


def node(body="x[i]", target="s[i]", let=(), **sizes):
    raw = {"in": ["x"], "index": {"i": 1, **sizes}, "inputs": ["x[i]"], "readout": "y[i] = x[i]"}
    return raw | {"let": let, "update": [f"{target} = {body}"]}


def of_rank(rank):
    sizes = {f"a{axis}": 2 if axis % 10 == 0 else 1 for axis in range(rank)}
    return node("x[0]", f"s[{','.join(sizes)}]", **sizes)


def with_lets(count, target="[i]", **sizes):
    return node(let=[f"t{k}{target} = 1" for k in range(count)], **sizes)


def padded(length):
    return node("x[i]" + " " * (length - len("i" + "x[i]" + "s[i] = x[i]" + "y[i] = x[i]")))


BOUNDS = {
    "index j": (lambda size: node("sum(j, 1)", j=size), 2**24),
    "tensor s": (lambda size: node("1", "s[j,k]", j=2**14, k=size), 2**14),
    "dimensions": (of_rank, limits.MAX_RANK),
    "tensors": (lambda count: with_lets(count - 3), limits.STRICT.tensors),
    "all its tensors": (lambda count: with_lets(count, "[j]", j=2**24), 127),
    "operations": (lambda count: node("x[i-1]" + "+1e-1" * count), limits.STRICT.operations),
    "characters": (padded, limits.STRICT.text),
    "per token": (lambda size: node("sum(j, sum(k, 1))", j=size, k=2**17 - 1), 2**17 - 1),
    "init": (lambda size: node(j=size, k=2**17 - 1) | {"init": ["s[i]=sum(j,sum(k,1))"]}, 2**17),
}


@pytest.mark.parametrize("subject", BOUNDS)
def test_a_limit_is_accepted_and_one_more_is_refused(subject):
    make, most = BOUNDS[subject]
    language.build(make(most))
    with pytest.raises(LimitError, match=subject):
        language.build(make(most + 1))
    (found,) = language.diagnose(make(most + 1))
    assert (found.severity, found.rule) == ("error", None)


def test_only_a_used_index_is_limited():
    assert language.build(node(j=10**30)).indices[1].size == 10**30
    with pytest.raises(LimitError, match="index j"):
        language.build(node(target="s[j]", body="1", j=10**5000))


def test_a_broken_rule_comes_before_a_limit_on_size():
    assert [found.rule for found in language.diagnose(node("no[i]", i=2**40))] == [32]


@pytest.mark.parametrize(
    "body", ["(" * 20_000 + "1" + ")" * 20_000, "-" * 9000 + "1", "(" * 20_000]
)
def test_deep_nesting_is_rule_31(body):
    with pytest.raises(SpecError, match="rule 31"):
        language.build(node(body))


def test_the_highest_rank_runs_under_the_deepest_sums():
    raw = of_rank(limits.MAX_RANK)
    raw["index"] |= {f"j{depth}": 2 if depth % 4 == 0 else 1 for depth in range(39)}
    sums = "".join(f"sum(j{depth}, " for depth in range(39)) + "x[0]" + ")" * 39
    built = language.build(raw | {"update": [raw["update"][0].replace("x[0]", sums)]})
    _, state = reference.run(built, {}, reference.init(built, {}), [np.ones((1, 1))])
    assert state["s"].ndim == limits.MAX_RANK and np.all(state["s"] == 2**10)


def test_json_that_is_too_deep_long_or_branching():
    deep = wide = []
    for _ in range(5000):
        deep = [deep]
    for _ in range(40):
        wide = [wide, wide]
    for source in "[" * 100_000, b" " * (limits.MAX_JSON_BYTES + 1), {"_": deep}, {"_": wide}:
        with pytest.raises(LimitError):
            language.read_json(source)
