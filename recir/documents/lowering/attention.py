"""Rotary positions, and the two ops that attend to a `kv` slot."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from recir.documents.lowering.site import OpSite, Row
from recir.ir import Expr, Extreme, Index, IndexValue, Integer, Op, Ref, Subscript, Sum
from recir.ir.functions import cos, exp, floor, literal, maximum, minimum, ravel, sin, tanh, where


def rope(site: OpSite) -> list[Row]:
    """A column becomes `own * cos + partner * sin`, with the sign of the sine in its table."""
    size = site["head_dim"]
    rotated = site["n_rot"] or size
    d, pair = site.index("d", size), site.index("pair", rotated // 2)
    column = IndexValue(d)
    if site["pairing"] == "neox":
        apart, pair_of, is_first = pair.size, Subscript(d).modulo(pair.size), pair.size - column
    else:
        apart, pair_of, is_first = 1, Subscript(d).divided(2), 1 - (column - 2 * floor(column / 2))
    angle = site.once("angle", [pair], _angle(site, pair))(pair_of)
    gain = site.number("attn_factor")
    cosines = site.once("cos", [d], cos(angle) * gain)
    sines = site.once("sin", [d], sin(angle) * where(is_first, -gain, gain))
    rows = []
    for x, name in zip(site.inputs, site.step.node.outputs, strict=True):
        h = site.index("h", x.width // size)
        at = _flat(h, d)
        partner = where(is_first, x(at.plus(apart)), x(at.plus(-apart)))
        body = x(at) * cosines(d) + partner * sines(d)
        if rotated < size:
            body = where(rotated - column, body, x(at))
        if site["rope_heads"] == "first":
            body = where(IndexValue(h), x(at), body)
        rows.append(Row(site.let(name, [h, d], body), x.width, shape=(h.size, size)))
    return rows


def _angle(site: OpSite, pair: Index) -> Expr:
    rate = 1 / site.number("theta") ** (2 * IndexValue(pair) / (2 * pair.size))
    angle = (site.given["pos"] * site.number("freq_scale")) * rate
    if values := site["freq_factors.values"]:
        return angle / site.constants("factors", values, pair)(pair)
    key = "freq_factors"
    if original := site["freq_factors.original_ctx"]:
        key += ".long" if site.ctx > original else ".short"
    return angle if site[key] is None else angle / site.weight(key, pair)(pair)


def attention(site: OpSite, c: Index) -> Row:
    q, k, v = site.inputs
    g, d = site.index("g", site["kv_heads"]), site.index("d", site["head_dim"])
    r = site.index("r", site["heads"] // g.size)  # the query heads that share one key
    cache = _Cache(site)
    keys, values = (cache.of(name, [g, d], x(_flat(g, d))) for name, x in (("k", k), ("v", v)))
    query = site.let("q", [g, r, d], q(_flat(g, r, d)))(g, r, d)

    def relative(role: str, key: _Key) -> Expr:
        """The key's row of a table that all heads share, or that has a band for each."""
        rows, width = site.stored_shape(role)
        bands = (d,) if width == d.size else (g, r, d)
        table = site.weight(role, site.index("distance", rows), *bands)
        return table(minimum(key.distance(), rows - 1), *bands)

    def score(key: _Key) -> Expr:
        total: Expr = Sum(d, query * keys(key))
        if site["relative_kv.key"]:
            total += Sum(d, query * relative("relative_kv.key", key))
        total *= site.number("scale")
        if site["softcap"]:
            total = site.number("softcap") * tanh(total / site.number("softcap"))
        if buckets := site["position_bias.buckets"]:
            listed = site.constants("buckets", buckets, site.index("distance", len(buckets)))
            b = site.index("bucket", site.stored_shape("position_bias.weight")[0])
            bucket = listed(minimum(key.distance(), len(buckets) - 1))
            total += site.weight("position_bias.weight", b, g, r)(bucket, g, r)
        return total

    def value(key: _Key) -> Expr:
        if site["relative_kv.value"]:
            return values(key) + relative("relative_kv.value", key)
        return values(key)

    return site.flattened(c, cache.mean([g, r], d, score, value), (g.size, r.size, d.size))


def mla_attention(site: OpSite, c: Index) -> Row:
    """The heads attend in the latent space, so that the cache is never expanded."""
    plain, rotated, latent, rotated_key = site.inputs
    h, m = site.index("h", site["heads"]), site.index("m", site["kv_rank"])
    n, d = site.index("n", site["qk_nope"]), site.index("d", site["qk_rope"])
    e = site.index("e", site["v_head_dim"])
    cache = _Cache(site)
    latents, keys = cache.of("c", [m], latent(m)), cache.of("kr", [d], rotated_key(d))
    absorbed = Sum(n, site.weight("k_b", h, m, n)(h, m, n) * plain(_flat(h, n)))
    query = site.let("q", [h, m], absorbed)(h, m)

    def score(key: _Key) -> Expr:
        total = Sum(m, query * latents(key)) + Sum(d, rotated(_flat(h, d)) * keys(key))
        return total * site.number("scale")

    mean = cache.mean([h], m, score, latents)
    expanded = site.let("heads", [h, e], Sum(m, site.weight("v_b", h, e, m)(h, e, m) * mean(h, m)))
    return site.flattened(c, expanded, (h.size, e.size))


def cache_rows(window: int, sinks: int, ctx: int) -> int:
    """How many earlier tokens a query can see."""
    return min(ctx, sinks + window - 1) if window else ctx


class _Key(NamedTuple):
    is_cached: bool  # or else it is the token's own
    distance: Callable[[], Expr]  # from the query


class _Cache:
    """The earlier tokens of a `kv` slot: the sinks, and then the window in a ring.

    It holds exactly the keys that the query sees, so no mask is needed but the count of its rows.
    """

    def __init__(self, site: OpSite) -> None:
        self._site, position = site, site.position
        rows = cache_rows(site["window"], site["sinks"], site.ctx)
        self._t = t = site.index("t", max(rows, 1))
        row = Op("int", IndexValue(t))
        count = Op("max", Op("min", position, Integer(rows)), Integer(0))
        self._is_held = Op("less", row, site.once("held", [], count, is_integer=True)())
        place: Expr = position
        self._age = position - row
        if rows < site.ctx:
            sinks, ring = Integer(site["sinks"]), Integer(site["window"] - 1)
            wrapped = sinks + Op("mod", position - sinks, ring)
            place = where(Op("less", position, sinks), position, wrapped)
            latest = Op("mod", self._age - Integer(1), ring) + Integer(1)
            self._age = where(Op("less", row, sinks), self._age, latest)
        self._is_next = Op("equal", row, site.once("place", [], place, is_integer=True)())

    def of(self, name: str, indices: Sequence[Index], body: Expr) -> Callable[[_Key], Expr]:
        """A tensor of the slot, to which each token adds `body`."""
        site, every = self._site, (self._t, *indices)
        own = site.let(name, indices, body)(*indices)
        state = site.cache(name)
        site.assign(state, every, where(self._is_next, own, state(*every)))
        return lambda key: state(*every) if key.is_cached else own

    def mean(
        self,
        heads: list[Index],
        d: Index,
        score: Callable[[_Key], Expr],
        value: Callable[[_Key], Expr],
    ) -> Ref:
        """The values, weighted by the softmax of the scores. The token's own is the last term."""
        site, t, held = self._site, self._t, self._is_held
        cached = _Key(True, lambda: site.once("distance", [t], Op("float", self._age))(t))
        own = _Key(False, lambda: literal(0))

        def let(about: str, body: Expr, *more: Index) -> Expr:
            return site.let(about, [*heads, *more], body)(*heads, *more)

        scores, last = let("scores", score(cached), t), let("own_score", score(own))
        top = let("top", maximum(last, Extreme("maxof", t, where(held, scores, -math.inf))))
        shares, share = let("shares", exp(scores - top), t), let("own_share", exp(last - top))
        total = let("total", Sum(t, where(held, shares, 0)) + share)
        mixed = Sum(t, where(held, shares * value(cached), 0)) + share * value(own)
        return site.let("mean", [*heads, d], mixed / total)


def _flat(*indices: Index) -> Subscript:
    return ravel([Subscript(index) for index in indices], [index.size for index in indices])
