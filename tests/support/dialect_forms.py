"""A node for each form of the dialect, beside the same function written with PyTorch.

A function takes one token's `x`, the weights by name and the state by name. It returns the row, or
the row and the new state.
"""

from typing import Any, NamedTuple

import numpy as np

try:
    import torch
    import torch.nn.functional as F
except ImportError:
    torch = None


class Form(NamedTuple):
    node: dict
    function: Any


def dialect_node(index, x, readout, weights=(), **sections):
    return {
        "dialect": "recir-1",
        "in": ["xs"],
        "index": index,
        "inputs": [x],
        "weights": {declared: declared.partition("[")[0] for declared in weights},
        "readout": readout,
        **sections,
    }


def data_for(rec, tokens=4, batch=()):
    rng = np.random.default_rng(3)
    weights = {w.tensor: rng.normal(size=w.shape).astype("f4") * 0.7 for w in rec.weights}
    return weights, rng.normal(size=(*batch, tokens, rec.input_widths[0])).astype("f4") * 2


def _form(function, *args, **sections):
    return Form(dialect_node(*args, **sections), function)


def _picked(table, places):
    """Rows of a table; 0 for a place outside it."""
    places = torch.floor(places).long()
    inside = (places >= 0) & (places < len(table))
    return table[places.clamp(0, len(table) - 1)] * inside.reshape(-1, *[1] * (table.ndim - 1))


def _delay(x, line):
    position = 2.5 + 2 * torch.sin(x)
    share = position - torch.floor(position)
    row = (1 - share) * _picked(line, position) + share * _picked(line, position + 1)
    line = torch.cat([x, line[:-1]])
    return row, {"line": line}


def _scan(step, start, steps):
    found = {}
    for k in steps:
        start = found[k] = step(start, k)
    return torch.stack([found[k] for k in sorted(found)])


def _both_ways(x, U, h0, s):
    ahead = _scan(lambda h, f: torch.tanh(U @ h + x[f]), h0 + s, range(5))
    back = _scan(lambda g, f: g * 0.5 + ahead[f] * f, torch.zeros_like(s), range(4, -1, -1))
    return torch.cat([ahead, back], 1), {"s": back[0]}


def _cascade(x, b, a, z):
    new = []
    for k in range(3):
        y = b[k] * x + z[k]
        new.append(x - a[k] * y)
        x = y
    return x, {"z": torch.stack(new)}


def _nested(x):
    def row(above, r):
        return _scan(lambda c, q: torch.tanh(c + above[q] * x[r, q]), above.sum(), range(3, -1, -1))

    return _scan(row, torch.ones(4, dtype=x.dtype), range(3))


def _attention(x, K):
    K = torch.cat([x.reshape(1, 4, 3)[:, ::2], K[:-1]])
    keys = K.repeat_interleave(2, 1)
    odds = torch.softmax(torch.einsum("hd,thd->ht", x, keys), 1)
    return torch.einsum("ht,thd->hd", odds, keys), {"K": K}


def _viterbi(x, A, score):
    best, origin = (score[:, None] + A).max(0)
    return torch.cat([best + x, origin.to(x.dtype)]), {"score": best + x}


def _spike(x, v):
    v = 0.5 * v + x
    soft = torch.sigmoid(v)
    fired = soft + ((v >= 1).to(x.dtype) - soft).detach()
    return fired, {"v": v - fired}


FORMS = {
    "convolution": _form(
        lambda x, W: F.conv1d(x[None], W, stride=2, padding=1),
        {"c": 2, "n": 37, "o": 3, "t": 19, "k": 3},
        "x[c,n]",
        "y[o,t] = sum(c, sum(k, W[o,c,k] * x[c, 2*t + k - 1]))",
        ["W[o,c,k]"],
    ),
    "transposed_convolution": _form(
        lambda x, W: F.conv_transpose1d(x[None, None], W[None, None], stride=2),
        {"n": 9, "t": 19, "k": 3},
        "x[n]",
        "y[t] = sum(k, where(t - k - 2*floor((t - k) / 2), 0, W[k] * x[(t - k) / 2]))",
        ["W[k]"],
    ),
    "reversal": _form(
        lambda x: x.flip(0) * 2 + x,
        {"q": 21},
        "x[q]",
        "y[q] = x[size(q) - 1 - q] * 2 + x[-(-q)]",
    ),
    "tiles_and_repeats": _form(
        lambda x: x.repeat(3) * x.repeat_interleave(3) + x.roll(2).repeat(3),
        {"n": 7, "i": 21},
        "x[n]",
        "y[i] = x[i % 7] * x[i / 3] + x[(i - 2) % size(n)]",
    ),
    "rounding_down": _form(
        lambda x: torch.cat([x[:1] * 0, x[:1] * 0, x.repeat_interleave(3)[:-2]]),
        {"n": 4, "i": 12},
        "x[n]",
        "y[i] = x[(i - 2) / 3]",
    ),
    "reshape": _form(
        lambda x: x.T.reshape(6, 4),
        {"a": 3, "b": 8, "r": 6, "c": 4},
        "x[a,b]",
        "y[r,c] = x[(4*r + c) % 3, (r*4 + c) / 3]",
    ),
    "softmax": _form(
        lambda x: torch.softmax(x, 1),
        {"r": 3, "i": 20, "j": 20},
        "x[r,i]",
        "y[r,i] = e[r,i] / sum(j, e[r,j])",
        let=["e[r,i] = exp(x[r,i] - detach(maxof(j, x[r,j])))"],
    ),
    "pooling": _form(
        lambda x: F.max_pool1d(x[None], 3, 2)[0] - F.max_pool1d(-x[None], 3, 2)[0] * 3,
        {"n": 41, "t": 20, "k": 3},
        "x[n]",
        "y[t] = maxof(k, x[2*t + k]) + 3 * minof(k, x[2*t + k])",
    ),
    "padded_pooling": _form(
        lambda x: F.max_pool1d(x[None], 3, 1, 1),
        {"t": 9, "k": 3},
        "x[t]",
        "y[t] = maxof(k, where(min(t + k, size(t) + 1 - t - k), x[t + k - 1], -inf))",
    ),
    "viterbi": _form(
        _viterbi,
        {"i": 5, "j": 5},
        "x[i]",
        ["now[i] = score[i]", "back[i] = origin[i]"],
        ["A[j,i]"],
        let=["origin[i] = argmax(j, score[j] + A[j,i])"],
        update=["score[i] = maxof(j, score[j] + A[j,i]) + x[i]"],
    ),
    "embedding": _form(
        lambda x, E: _picked(E, x + 2) * x[:, None],
        {"n": 3, "v": 4, "d": 18},
        "x[n]",
        "y[n,d] = E[at(x[n] + 2), d] * x[n]",
        ["E[v,d]"],
    ),
    "gather_by_argmax": _form(
        lambda x, W: W[x.argmax()] * x.max() + _picked(x, W[0] * 3),
        {"i": 6, "j": 6},
        "x[i]",
        "y[i] = W[at(top[]), i] * x[at(argmax(j, x[j]))] + x[at(3 * W[0,i])]",
        ["W[j,i]"],
        let=["top[] = argmax(j, x[j])"],
    ),
    "modulated_delay": _form(
        _delay,
        {"o": 1, "k": 5},
        "x[o]",
        "y[o] = heard[o]",
        let=[
            "d[o] = 2.5 + 2 * sin(x[o])",
            "share[] = d[0] - floor(d[0])",
            "heard[o] = (1 - share[]) * line[at(d[0])] + share[] * line[at(d[0]) + 1]",
        ],
        update=["line[k] = where(k, line[k - 1], x[0])"],
    ),
    "functions": _form(
        lambda x: torch.sin(x) * torch.cos(x * 3) + torch.log1p(x * x) + x.floor() * x / 19,
        {"i": 19},
        "x[i]",
        "y[i] = sin(x[i]) * cos(x[i] * 3) + log1p(x[i] * x[i]) + floor(x[i]) * x[i] / size(i)",
    ),
    "surrogate_gradient": _form(
        _spike,
        {"i": 7},
        "x[i]",
        "y[i] = fired[i]",
        let=[
            "u[i] = 0.5 * v[i] + x[i]",
            "fired[i] = sigmoid(u[i]) + detach(atleast(u[i], 1) - sigmoid(u[i]))",
        ],
        update=["v[i] = u[i] - fired[i]"],
    ),
    "scalars": _form(
        lambda x, a, s: (a * s + x, {"s": a * s + x}),
        {},
        "x[]",
        "y[] = s[]",
        ["a[]"],
        update=["s[] = a[] * s[] + x[]"],
    ),
    "both_ways": _form(
        _both_ways,
        {"f": 5, "i": 3, "j": 3, "w": 6},
        "x[f,i]",
        "y[f,w] = where(w - 2.5, g[f,w - 3], h[f,w])",
        ["U[i,j]", "h0[i]"],
        let=[
            {
                "over": "f",
                "init": ["h[j] = h0[j] + s[j]"],
                "let": ["z[i] = sum(j, U[i,j] * h[j]) + x[f,i]"],
                "update": ["h[i] = tanh(z[i])"],
            },
            {"over": "f", "reverse": True, "update": ["g[i] = g[i] * 0.5 + h[f,i] * f"]},
        ],
        update=["s[i] = g[0,i]"],
    ),
    "cascade": _form(
        _cascade,
        {"k": 3, "c": 4},
        "x[c]",
        "y[c] = v[size(k) - 1, c]",
        ["b[k]", "a[k]"],
        let=[
            {
                "over": "k",
                "init": ["v[c] = x[c]"],
                "let": ["out[c] = b[k] * v[c] + z[k,c]", "kept[c] = v[c] - a[k] * out[c]"],
                "update": ["v[c] = out[c]"],
            }
        ],
        update=["z[k,c] = kept[k,c]"],
    ),
    "simultaneous_inner_updates": _form(
        lambda x: _scan(lambda s, n: torch.stack([s[1], s[0] + s[1]]), x, range(6))[:, 0],
        {"i": 2, "n": 6},
        "x[i]",
        "y[n] = a[n]",
        let=[
            {
                "over": "n",
                "init": ["a[] = x[0]", "b[] = x[1]"],
                "update": ["a[] = b[]", "b[] = a[] + b[]"],
            }
        ],
    ),
    "nested": _form(
        _nested,
        {"r": 3, "q": 4},
        "x[r,q]",
        "y[r,q] = c[r,q]",
        let=[
            {
                "over": "r",
                "init": ["above[q] = 1"],
                "let": [
                    {
                        "over": "q",
                        "reverse": True,
                        "init": ["c[] = sum(q, above[q])"],
                        "update": ["c[] = tanh(c[] + above[q] * x[r,q])"],
                    }
                ],
                "update": ["above[q] = c[q]"],
            }
        ],
    ),
    "grouped_attention": _form(
        _attention,
        {"h": 4, "g": 2, "d": 3, "t": 3, "u": 3},
        "x[h,d]",
        "y[h,d] = sum(t, e[h,t] * K[t, h / 2, d]) / sum(t, e[h,t])",
        let=[
            "keys[t,g,d] = where(t, K[t - 1,g,d], x[2*g, d])",
            "s[h,t] = sum(d, x[h,d] * keys[t, h / 2, d])",
            "e[h,t] = exp(s[h,t] - maxof(u, s[h,u]))",
        ],
        update=["K[t,g,d] = keys[t,g,d]"],
    ),
    "several_outputs": _form(
        lambda x, s: (torch.cat([(s + x).T.flatten(), x.sum()[None], x[1]]), {"s": s + x}),
        {"r": 2, "c": 3},
        "x[r,c]",
        ["a[c,r] = s[r,c]", "total[] = sum(r, sum(c, x[r,c]))", "b[c] = x[1,c]"],
        update=["s[r,c] = s[r,c] + x[r,c]"],
    ),
}
