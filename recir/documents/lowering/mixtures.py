"""The ops that mix several results by a learned score: experts, and attention over depth."""

from __future__ import annotations

import functools
import math
import operator

from recir.documents.lowering.site import OpSite, Row
from recir.ir import Expr, Extreme, Index, IndexValue, Ref, Subscript, Sum
from recir.ir.functions import atleast, exp, maximum, sigmoid, sqrt, where


def moe_ffn(site: OpSite, c: Index) -> Row:
    """A mixture of experts. Only the chosen ones are computed, in the order of their numbers."""
    (x,) = site.inputs
    e, k = site.index("e", site["n_experts"]), site.index("k", site["top_k"])
    j = site.index("j", x.width)
    f = site.index("f", math.prod(site.stored_shape("experts.up")) // (e.size * x.width))
    logits = site.let("logits", [e], Sum(j, site.weight("router", e, j)(e, j) * x(j)))
    if site["scoring"] == "softmax":
        scores = _softmax(site, logits, e)
    else:
        scores = site.let("scores", [e], sigmoid(logits(e)))
    is_plain = site["scoring"] == "softmax" and not (site["selection_bias"] or site["groups.n"])
    chosen = _among_best(site, logits if is_plain else _merits(site, scores, e), e, k.size)
    other = site.index("other", e.size)
    so_far = site.let(
        "so_far", [e], Sum(other, atleast(*map(IndexValue, (e, other))) * chosen(other))
    )
    expert = site.let("expert", [k], Sum(e, atleast(IndexValue(k), so_far(e))))(k)
    gates = site.let("gates", [k], scores(expert))
    if site["gate_norm"] == "renorm":
        gates = site.let("renormed", [k], gates(k) / site.let("total", [], Sum(k, gates(k)))())
    gate, up = (
        site.let(role, [k, f], Sum(j, site.weight(f"experts.{role}", e, f, j)(expert, f, j) * x(j)))
        for role in ("gate", "up")
    )
    hidden = site.let("hidden", [k, f], gate(k, f) * sigmoid(gate(k, f)) * up(k, f))
    down = Sum(f, site.weight("experts.down", e, c, f)(expert, c, f) * hidden(k, f))
    return site.row(c, Sum(k, gates(k) * site.let("down", [k, c], down)(k, c)))


def _merits(site: OpSite, scores: Ref, e: Index) -> Ref:
    """What the experts are chosen by. It is -inf in a group that is out."""
    if site["selection_bias"]:
        scores = site.let("biased", [e], scores(e) + site.weight("selection_bias", e)(e))
    if not site["groups.n"]:
        return scores
    g, m = site.index("g", site["groups.n"]), site.index("m", e.size // site["groups.n"])
    member = scores(Subscript.linear([(g, m.size), (m, 1)]))
    worth: Expr = Extreme("maxof", m, member)
    if m.size > 1:
        best = site.let("best", [g], Extreme("argmax", m, member))(g)
        worth += Extreme("maxof", m, where(abs(IndexValue(m) - best), member, -math.inf))
    stays = _among_best(site, site.let("worth", [g], worth), g, site["groups.top"])
    return site.let("merits", [e], where(stays(Subscript(e).divided(m.size)), scores(e), -math.inf))


def _among_best(site: OpSite, values: Ref, i: Index, count: int) -> Ref:
    """1 for each of the `count` largest values, and 0 for the rest. The first wins a tie."""
    other = site.index("other", i.size)
    mine, theirs = values(i), values(other)
    beats = where(
        IndexValue(i) - IndexValue(other), atleast(theirs, mine), where(theirs - mine, 1, 0)
    )
    return site.let("chosen", [i], where(count - Sum(other, beats), 1, 0))


def _softmax(site: OpSite, logits: Ref, e: Index) -> Ref:
    top = site.let("top", [], Extreme("maxof", e, logits(e)))
    shares = site.let("shares", [e], exp(logits(e) - top()))
    return site.let("scores", [e], shares(e) / site.let("sum", [], Sum(e, shares(e)))())


def depth_attend(site: OpSite, c: Index) -> Row:
    sources = site.inputs
    if len(sources) == 1:
        return sources[0]
    j = site.index("j", c.size)
    logits = []
    for z in sources:
        scale = site.let("scale", [], 1 / sqrt(Sum(j, z(j) * z(j)) / j.size + site.number("eps")))
        logits.append(site.let("logit", [], Sum(j, z(j) * scale() * site.weight("weight", j)(j)))())
    top = logits[0]
    for logit in logits[1:]:  # a let each, since calls may nest only so deep
        top = site.let("top", [], maximum(top, logit))()
    shares = [site.let("share", [], exp(logit - top))() for logit in logits]
    total = site.let("total", [], functools.reduce(operator.add, shares))()
    terms = (z(c) * (share / total) for z, share in zip(sources, shares, strict=True))
    return site.row(c, functools.reduce(operator.add, terms))
