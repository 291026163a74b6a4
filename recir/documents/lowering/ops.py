"""Each fixed op as lets, in the order of arithmetic that IR_SPEC gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from recir.documents.checks.expressions import parsed
from recir.documents.lowering.attention import attention, mla_attention, rope
from recir.documents.lowering.mixtures import depth_attend, moe_ffn
from recir.documents.lowering.recurrences import recurrence
from recir.documents.lowering.site import OpSite, Row, Value
from recir.documents.signatures import EXPR_LETTERS
from recir.frontends.language.literals import float32_bits
from recir.frontends.language.syntax import Term
from recir.frontends.language.vocabulary import STRICT
from recir.ir import Const, Expr, Extreme, Index, IndexValue, Op, Ref, Subscript, Sum
from recir.ir.functions import exp, log1p, maximum, minimum, sqrt, where

# These ops are abbreviations of an `expr`.
_ELEMENTWISE = {
    "add": "x + a",
    "sub": "x - a",
    "mul": "x * a",
    "relu": "relu(x)",
    "sigmoid": "sigmoid(x)",
    "silu": "x * sigmoid(x)",
}
_GELU = {
    "tanh": f"0.5 * x * (1 + tanh({math.sqrt(2 / math.pi)} * (x + 0.044715 * (x * x * x))))",
    "none": f"0.5 * x * (1 + erf(x / {math.sqrt(2)}))",
}
_ROW_FUNCTIONS: dict[str, Callable[[Index, Expr], Expr]] = {
    "rowsum": Sum,
    "rowmean": lambda j, body: Sum(j, body) / j.size,
    "rowmax": lambda j, body: Extreme("maxof", j, body),
}


def outputs_of(site: OpSite) -> Sequence[Value]:
    """Among the site's inputs, a list's entries stand in its place."""
    op = site.step.node.raw["op"]
    if op in ("list", "append"):
        return [list(site.inputs)]
    if op == "split":
        return _split(site)
    if op == "rope":
        return rope(site)
    if op in _ELEMENTWISE:
        return [_expression(site, _ELEMENTWISE[op])]
    return [_OPS[op](site, site.index("c", site.width))]


def _expression(site: OpSite, text: str) -> Row:
    """Each row function becomes a let of its own."""
    c, j = site.index("c", site.width), site.index("j", site.width)
    rows = dict(zip(EXPR_LETTERS, site.inputs, strict=False))

    def lowered(term: Term, at: Index) -> Expr:
        first, steps = term.chain()
        word = first.word.text
        if first.kind == "number":
            expr: Expr = Const(float32_bits(word))
        elif first.kind == "name":
            expr = rows[word](at) if word in rows else Const(STRICT.constants[word])
        elif word in _ROW_FUNCTIONS:
            expr = site.let(word, [], _ROW_FUNCTIONS[word](j, lowered(first.args[0], j)))()
        else:
            expr = Op(word, *(lowered(arg, at) for arg in first.args))
        for step in steps:
            expr = Op(step.word.text, expr, lowered(step.args[1], at))
        return expr

    return site.row(c, lowered(parsed(text), c))


def _split(site: OpSite) -> list[Row]:
    (x,), groups, sizes = site.inputs, site["groups"], site["sizes"]
    parts, start = [], 0
    for output, size in enumerate(sizes):
        if groups == 1:
            parts.append(x._replace(width=size, offset=x.offset + start))
        else:
            at = Subscript(c := site.index("c", groups * size))
            position = at.divided(size).times(sum(sizes)).plus(at.modulo(size)).plus(start)
            parts.append(site.row(c, x(position), output))
        start += size
    return parts


def _table_row(site: OpSite, key: str, row: Expr, c: Index) -> tuple[Expr, int]:
    """A read of the row at a float position, and how many rows there are."""
    count = math.prod(site.stored_shape(key)) // site.width
    return site.weight(key, site.index("r", count), c)(row, c), count


def _embedding(site: OpSite, c: Index) -> Row:
    token = site.given["tokens"]
    read, count = _table_row(site, "weight", token, c)
    if site["state_weight"] is not None:  # the ids after the vocabulary's
        read = where(count - token, read, _table_row(site, "state_weight", token - count, c)[0])
    return site.row(c, read)


def _pos_embedding(site: OpSite, c: Index) -> Row:
    return site.row(c, site.inputs[0](c) + _table_row(site, "weight", site.given["pos"], c)[0])


def _linear(site: OpSite, c: Index) -> Row:
    (x,) = site.inputs
    j = site.index("j", x.width)
    return site.row(c, site.plus_bias(Sum(j, site.weight("weight", c, j)(c, j) * x(j)), c))


def _scale(site: OpSite, c: Index) -> Row:
    return site.row(c, site.plus_bias(site.inputs[0](c) * site.weight("weight", c)(c), c))


def _affine(site: OpSite, c: Index) -> Row:
    return site.row(c, site.inputs[0](c) * site.number("scale") + site.number("shift"))


def _mul_col(site: OpSite, c: Index) -> Row:
    x, column = site.inputs
    return site.row(c, x(c) * column(0))


def _root_mean_square(site: OpSite, count: int, term: Row | Ref | Callable[[Index], Expr]) -> Expr:
    j = site.index("j", count)
    return sqrt(Sum(j, term(j) * term(j)) / count + site.number("eps"))


def _rms_row(site: OpSite, c: Index) -> Row:
    (x,) = site.inputs
    return site.row(c, _root_mean_square(site, x.width, x))


def _rmsnorm(site: OpSite, c: Index) -> Row:
    (x,) = site.inputs
    group = site["group"] or x.width
    weight = site.weight("weight", site.index("c", group))
    gain: Expr
    if group == x.width:
        rms, gain = site.let("rms", [], _root_mean_square(site, group, x))(), weight(c)
    else:
        g, at = site.index("g", x.width // group), Subscript(c)
        body = _root_mean_square(site, group, lambda j: x(Subscript.linear([(g, group), (j, 1)])))
        rms, gain = site.let("rms", [g], body)(at.divided(group)), weight(at.modulo(group))
    if not site.is_zero("weight_offset"):
        gain += site.number("weight_offset")
    return site.row(c, x(c) / rms * gain)


def _layernorm(site: OpSite, c: Index) -> Row:
    (x,) = site.inputs
    j = site.index("j", x.width)
    mean = site.let("mean", [], Sum(j, x(j)) / x.width)
    centred = site.let("centred", [c], x(c) - mean())
    rms = site.let("rms", [], _root_mean_square(site, x.width, centred))
    return site.row(c, site.plus_bias(centred(c) / rms() * site.weight("weight", c)(c), c))


def _linear_attention(site: OpSite, c: Index) -> Row:
    def features(name: str, z: Expr) -> Expr:
        return site.let(name, [c], where(z, z + 1, (exp(minimum(0, z)) - 1) + 1))(c)

    q, k, v = site.inputs
    query, key = features("q", q(c)), features("k", k(c))
    num, den = (site.state(name, (site["heads"], site["head_dim"])) for name in ("num", "den"))
    num = site.update(num, [c], num(c) + key * v(c))
    den = site.update(den, [c], den(c) + key)
    return site.row(c, (query * num(c)) / maximum(den(c), site.number("den_floor")))


def _ssm_scan(site: OpSite, c: Index) -> Row:
    u, j, s = site.inputs[0](c), site.index("j", site.width), site.state("s", [site.width])
    mixed = Sum(j, site.weight("a", c, j)(c, j) * s(j))
    s = site.update(s, [c], mixed + site.weight("b", c)(c) * u)
    return site.row(c, site.weight("c", c)(c) * s(c) + site.weight("d")() * u)


def _conv1d_causal(site: OpSite, c: Index) -> Row:
    taps = site["kernel"]
    k, r = site.index("k", taps), site.index("q", taps - 1)
    past = site.state("x", (taps - 1, site.width))
    newest = where(IndexValue(k) - (taps - 2), site.inputs[0](c), past(k, c))
    window = site.let("window", [k, c], newest)
    site.update(past, [r, c], window(Subscript(r, 1), c))
    total = Sum(k, site.weight("weight", c, k)(c, k) * window(k, c))
    return site.row(c, site.plus_bias(total, c))


def _selective_scan(site: OpSite, c: Index) -> Row:
    x, dt, into, out_of = site.inputs
    n, e = site.index("n", into.width), dt(c)
    if site["dt_softplus"]:
        e = site.let("delta", [c], where(e - 20, e, log1p(exp(minimum(20, e)))))(c)
    fed = site.let("fed", [c], x(c) * e)
    s, a = site.state("s", (x.width, into.width)), site.weight("a", c, n)
    s = site.update(s, [c, n], s(c, n) * exp(e * a(c, n)) + into(n) * fed(c))
    y = Sum(n, s(c, n) * out_of(n))
    return site.row(c, y if site["d"] is None else y + site.weight("d", c)(c) * x(c))


# Each takes the index that runs along its output.
_OPS: dict[str, Callable[[OpSite, Index], Row]] = {
    "embedding": _embedding,
    "pos_embedding": _pos_embedding,
    "linear": _linear,
    "scale": _scale,
    "affine": _affine,
    "mul_col": _mul_col,
    "rms_row": _rms_row,
    "rmsnorm": _rmsnorm,
    "layernorm": _layernorm,
    "gelu": lambda site, c: _expression(site, _GELU[site["approx"]]),
    "expr": lambda site, c: _expression(site, site["expr"]),
    "linear_attention": _linear_attention,
    "ssm_scan": _ssm_scan,
    "conv1d_causal": _conv1d_causal,
    "selective_scan": _selective_scan,
    "recurrence": recurrence,
    "attention": attention,
    "mla_attention": mla_attention,
    "moe_ffn": moe_ffn,
    "depth_attend": depth_attend,
}
