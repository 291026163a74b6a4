"""Each fixed op as lets, in the order of arithmetic that IR_SPEC gives."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from recir.documents.lowering.recurrences import TOKEN, recurrence
from recir.documents.lowering.site import Site
from recir.documents.lowering.writer import Tensor, Value, literal
from recir.documents.signatures import EXPR_LETTERS

# In the letters of `expr`.
_ELEMENTWISE = {
    "add": "x + a",
    "sub": "x - a",
    "mul": "x * a",
    "relu": "relu(x)",
    "sigmoid": "sigmoid(x)",
    "silu": "x * sigmoid(x)",
}
_ROOT_2, _ROOT_2_OVER_PI = literal(math.sqrt(2)), literal(math.sqrt(2 / math.pi))
_GELU = {
    "tanh": f"0.5 * x * (1 + tanh({_ROOT_2_OVER_PI} * (x + 0.044715 * (x * x * x))))",
    "none": f"0.5 * x * (1 + erf(x / {_ROOT_2}))",
}
_ROW_FUNCTIONS = {
    "rowsum": "sum({j}, {body})",
    "rowmean": "sum({j}, {body}) / {width}",
    "rowmax": "maxof({j}, {body})",
}


def outputs_of(site: Site) -> list[Value]:
    op = site.step.node.raw["op"]
    if op == "split":
        return _split(site)
    if op in _ELEMENTWISE:
        return [_expression(site, _ELEMENTWISE[op])]
    return [_OPS[op](site, site.index("c", site.width))]


def _expression(site: Site, text: str) -> Value:
    """Each row function becomes a let of its own."""
    c, j = site.index("c", site.width), site.index("j", site.width)
    values = dict(zip(EXPR_LETTERS, site.inputs, strict=False))
    pieces: list[str] = []
    opened: list[tuple[int, str | None]] = []  # where each "(" is, and its row function
    rows = 0  # how many row functions are open
    for token in re.findall(rf"{TOKEN}|.", re.sub(r"(?<=\w)\s+\(", "(", text)):
        if token == "(":
            function = pieces.pop() if pieces and pieces[-1] in _ROW_FUNCTIONS else None
            opened.append((len(pieces), function))
            rows += function is not None
        pieces.append(values[token](j if rows else c) if token in values else token)
        if token == ")":
            start, function = opened.pop()
            if function is not None:
                body = "".join(pieces[start + 1 : -1])
                reduced = _ROW_FUNCTIONS[function].format(j=j, body=body, width=site.width)
                pieces[start:] = [site.let(function, [], reduced)()]
                rows -= 1
    return site.row(c, "".join(pieces))


def _split(site: Site) -> list[Value]:
    (x,), groups, sizes = site.inputs, site["groups"], site["sizes"]
    parts, start, total = [], 0, sum(sizes)
    for output, size in enumerate(sizes):
        if groups == 1:
            parts.append(Value(x.tensor, size, x.offset + start))
        else:
            c = site.index("c", groups * size)
            parts.append(
                site.row(c, x(f"{total} * ({c} / {size}) + {c} % {size} + {start}"), output)
            )
        start += size
    return parts


def _table_row(site: Site, key: str, row: str, c: str) -> tuple[str, int]:
    """A read of the row at a float position, and how many rows there are."""
    count = math.prod(site.stored_shape(key)) // site.width
    return site.weight(key, site.index("r", count), c)(f"at({row})", c), count


def _embedding(site: Site, c: str) -> Value:
    token = site.given["tokens"]
    read, count = _table_row(site, "weight", token, c)
    if site["state_weight"] is not None:  # the ids after the vocabulary's
        later = _table_row(site, "state_weight", f"{token} - {count}", c)[0]
        read = f"where({count} - {token}, {read}, {later})"
    return site.row(c, read)


def _pos_embedding(site: Site, c: str) -> Value:
    return site.row(
        c, f"{site.inputs[0](c)} + {_table_row(site, 'weight', site.given['pos'], c)[0]}"
    )


def _linear(site: Site, c: str) -> Value:
    (x,) = site.inputs
    j = site.index("j", x.width)
    return site.row(c, site.plus_bias(f"sum({j}, {site.weight('weight', c, j)(c, j)} * {x(j)})", c))


def _scale(site: Site, c: str) -> Value:
    return site.row(c, site.plus_bias(f"{site.inputs[0](c)} * {site.weight('weight', c)(c)}", c))


def _affine(site: Site, c: str) -> Value:
    return site.row(c, f"{site.inputs[0](c)} * {site.number('scale')} + {site.number('shift')}")


def _mul_col(site: Site, c: str) -> Value:
    x, column = site.inputs
    return site.row(c, f"{x(c)} * {column(0)}")


def _root_mean_square(site: Site, count: int, term: Value | Tensor | Callable[[str], str]) -> str:
    j = site.index("j", count)
    return f"sqrt(sum({j}, {term(j)} * {term(j)}) / {count} + {site.number('eps')})"


def _rms_row(site: Site, c: str) -> Value:
    (x,) = site.inputs
    return site.row(c, _root_mean_square(site, x.width, x))


def _rmsnorm(site: Site, c: str) -> Value:
    (x,) = site.inputs
    group = site["group"] or x.width
    weight = site.weight("weight", site.index("c", group))
    if group == x.width:
        rms, gain = site.let("rms", [], _root_mean_square(site, group, x))(), weight(c)
    else:
        g = site.index("g", x.width // group)
        body = _root_mean_square(site, group, lambda j: x(f"{group} * {g} + {j}"))
        rms, gain = site.let("rms", [g], body)(f"{c} / {group}"), weight(f"{c} % {group}")
    if not site.is_zero("weight_offset"):
        gain = f"({gain} + {site.number('weight_offset')})"
    return site.row(c, f"{x(c)} / {rms} * {gain}")


def _layernorm(site: Site, c: str) -> Value:
    (x,) = site.inputs
    j = site.index("j", x.width)
    mean = site.let("mean", [], f"sum({j}, {x(j)}) / {x.width}")
    centred = site.let("centred", [c], f"{x(c)} - {mean()}")
    rms = site.let("rms", [], _root_mean_square(site, x.width, centred))
    return site.row(c, site.plus_bias(f"{centred(c)} / {rms()} * {site.weight('weight', c)(c)}", c))


def _linear_attention(site: Site, c: str) -> Value:
    def features(name: str, z: str) -> str:
        return site.let(name, [c], f"where({z}, {z} + 1, (exp(min(0, {z})) - 1) + 1)")(c)

    q, k, v = (value(c) for value in site.inputs)
    q, k = features("q", q), features("k", k)
    num, den = (site.state(name, (site["heads"], site["head_dim"])) for name in ("num", "den"))
    num = site.update(num, [c], f"{num(c)} + {k} * {v}")
    den = site.update(den, [c], f"{den(c)} + {k}")
    return site.row(c, f"({q} * {num(c)}) / max({den(c)}, {site.number('den_floor')})")


def _ssm_scan(site: Site, c: str) -> Value:
    u, j, s = site.inputs[0](c), site.index("j", site.width), site.state("s", [site.width])
    mixed = f"sum({j}, {site.weight('a', c, j)(c, j)} * {s(j)})"
    s = site.update(s, [c], f"{mixed} + {site.weight('b', c)(c)} * {u}")
    return site.row(c, f"{site.weight('c', c)(c)} * {s(c)} + {site.weight('d')()} * {u}")


def _conv1d_causal(site: Site, c: str) -> Value:
    taps = site["kernel"]
    k, r = site.index("k", taps), site.index("q", taps - 1)
    past = site.state("x", (taps - 1, site.width))
    newest = f"where({k} - {taps - 2}, {site.inputs[0](c)}, {past(k, c)})"
    window = site.let("window", [k, c], newest)
    site.update(past, [r, c], window(f"{r} + 1", c))
    total = f"sum({k}, {site.weight('weight', c, k)(c, k)} * {window(k, c)})"
    return site.row(c, site.plus_bias(total, c))


def _selective_scan(site: Site, c: str) -> Value:
    x, dt, into, out_of = site.inputs
    n, e = site.index("n", into.width), dt(c)
    if site["dt_softplus"]:
        e = site.let("delta", [c], f"where({e} - 20, {e}, log1p(exp(min(20, {e}))))")(c)
    fed = site.let("fed", [c], f"{x(c)} * {e}")
    s, a = site.state("s", (x.width, into.width)), site.weight("a", c, n)
    s = site.update(s, [c, n], f"{s(c, n)} * exp({e} * {a(c, n)}) + {into(n)} * {fed(c)}")
    skip = "" if site["d"] is None else f" + {site.weight('d', c)(c)} * {x(c)}"
    return site.row(c, f"sum({n}, {s(c, n)} * {out_of(n)}){skip}")


# Each takes the index that runs along its output.
_OPS: dict[str, Callable[[Site, str], Value]] = {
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
}
