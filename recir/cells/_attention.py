"""Linear attention and its gated and delta-rule relatives, and windowed softmax attention."""

from __future__ import annotations

from typing import Any

from recir.cells._cell import Cell, Size, cell, expect, log_decay
from recir.cells._draws import LOG_DECAY, RATE, normal, uniform, unit

_QKV = {"q[h,d]": normal(), "k[h,d]": normal(), "v[h,e]": normal()}
_UNIT_QKV = {"q[h,d]": unit, "k[h,d]": unit, "v[h,e]": normal()}


def _rate() -> dict[str, Any]:
    return expect("beta", "within", "the cell takes beta after its sigmoid", low=0, high=2)


def _scale(key_size: int) -> str:
    return f"{key_size**-0.5:.9g}"  # nine digits single out an f32


def _query(key_size: int) -> str:
    return f"y[h,e] = sum(d, q[h,d] * {_scale(key_size)} * S[h,d,e])"


@cell
def linear_attention(*, heads: Size = 8, key_size: int = 64, value_size: Size = 64) -> Cell:
    """Normalised linear attention with a matrix state.

    q and k arrive after a positive feature map. The state's values grow with T by design.
    """
    advice = "apply a positive feature map first, such as elu(x) + 1"
    return Cell(
        index={"h": heads, "d": key_size, "e": value_size},
        inputs={"q[h,d]": uniform(0.05, 2), "k[h,d]": uniform(0.05, 2), "v[h,e]": normal()},
        let=[f"qs[h,d] = q[h,d] * {_scale(key_size)}"],
        update=["S[h,d,e] = S[h,d,e] + k[h,d] * v[h,e]", "z[h,d] = z[h,d] + k[h,d]"],
        readout="y[h,e] = sum(d, qs[h,d] * S[h,d,e]) / (sum(d, qs[h,d] * z[h,d]) + 1e-10)",
        preconditions=[expect(name, "within", advice, low=0) for name in "qk"],
    )


@cell
def retention(*, heads: Size = 8, key_size: int = 128, value_size: Size = 256) -> Cell:
    """RetNet retention; the decay of head h is 1 - 2^(-5-h), computed from the index."""
    return Cell(
        index={"h": heads, "d": key_size, "e": value_size},
        inputs=_QKV,
        update=["S[h,d,e] = (1 - 2^(-5 - h)) * S[h,d,e] + k[h,d] * v[h,e]"],
        readout=_query(key_size),
    )


@cell
def gla(*, heads: Size = 4, key_size: int = 128, value_size: Size = 256) -> Cell:
    """Gated linear attention; g is the log of the per-key gate."""
    return Cell(
        index={"h": heads, "d": key_size, "e": value_size},
        inputs={**_QKV, "g[h,d]": LOG_DECAY},
        update=["S[h,d,e] = exp(g[h,d]) * S[h,d,e] + k[h,d] * v[h,e]"],
        readout=_query(key_size),
        preconditions=[log_decay("g")],
    )


@cell
def delta_rule(*, heads: Size = 8, key_size: int = 128, value_size: Size = 128) -> Cell:
    """DeltaNet: writes the difference between v and what the state recalls for k."""
    return Cell(
        index={"h": heads, "d": key_size, "e": value_size},
        inputs={**_UNIT_QKV, "beta[h]": RATE},
        let=["u[h,e] = beta[h] * (v[h,e] - sum(d, S[h,d,e] * k[h,d]))"],
        update=["S[h,d,e] = S[h,d,e] + k[h,d] * u[h,e]"],
        readout=_query(key_size),
        preconditions=[_rate()],
    )


@cell
def gated_delta_rule(*, heads: Size = 16, key_size: int = 128, value_size: Size = 128) -> Cell:
    """Gated DeltaNet; g is the log of the per-head decay."""
    return Cell(
        index={"h": heads, "d": key_size, "e": value_size},
        inputs={**_UNIT_QKV, "beta[h]": RATE, "g[h]": LOG_DECAY},
        let=[
            "Sd[h,d,e] = exp(g[h]) * S[h,d,e]",
            "u[h,e] = beta[h] * (v[h,e] - sum(d, Sd[h,d,e] * k[h,d]))",
        ],
        update=["S[h,d,e] = Sd[h,d,e] + k[h,d] * u[h,e]"],
        readout=_query(key_size),
        preconditions=[log_decay("g"), _rate()],
    )


@cell
def kda(*, heads: Size = 32, key_size: int = 128, value_size: Size = 128) -> Cell:
    """Kimi Delta Attention: the gated delta rule with one log decay per key channel."""
    return Cell(
        index={"h": heads, "d": key_size, "e": value_size},
        inputs={**_UNIT_QKV, "g[h,d]": LOG_DECAY, "beta[h]": RATE},
        let=["Sd[h,d,e] = exp(g[h,d]) * S[h,d,e]", "u[h,e] = v[h,e] - sum(d, k[h,d] * Sd[h,d,e])"],
        update=["S[h,d,e] = Sd[h,d,e] + beta[h] * k[h,d] * u[h,e]"],
        readout=_query(key_size),
        preconditions=[log_decay("g"), _rate()],
    )


@cell
def mlstm(*, heads: Size = 8, key_size: int = 256, value_size: Size = 512) -> Cell:
    """xLSTM's mLSTM cell, stabilised; ig and fg are the gates before activation."""
    return Cell(
        index={"h": heads, "d": key_size, "e": value_size},
        inputs={**_QKV, "ig[h]": normal(), "fg[h]": normal(3)},
        let=[
            "lf[h] = min(fg[h], 0) - log(1 + exp(-abs(fg[h])))",
            "mn[h] = max(lf[h] + m[h], ig[h])",
            "fa[h] = exp(lf[h] + m[h] - mn[h])",
            "ia[h] = exp(ig[h] - mn[h])",
            f"qs[h,d] = q[h,d] * {_scale(key_size)}",
        ],
        update=[
            "C[h,d,e] = fa[h] * C[h,d,e] + ia[h] * k[h,d] * v[h,e]",
            "n[h,d] = fa[h] * n[h,d] + ia[h] * k[h,d]",
            "m[h] = mn[h]",
        ],
        readout="y[h,e] = sum(d, qs[h,d] * C[h,d,e])"
        " / (max(abs(sum(d, qs[h,d] * n[h,d])), exp(-m[h])) + 1e-6)",
    )


@cell
def sliding_window_attention(
    *, heads: Size = 8, window: int = 128, key_size: int = 64, value_size: Size = 64
) -> Cell:
    """Softmax attention over the last tokens, newest first, through a shifted state.

    There is no max over an index, so the stabiliser is a chain of lets that each double its reach.
    A shifted flag masks the rows that are not filled yet.
    """
    doublings = (window - 1).bit_length()
    maxima = [
        f"m{n + 1}[h,w] = max(m{n}[h,w], m{n}[h,w + {min(2**n, window - 2**n)}])"
        for n in range(doublings)
    ]
    return Cell(
        index={"h": heads, "w": window, "d": key_size, "e": value_size},
        inputs=_QKV,
        let=[
            "Kn[h,w,d] = where(w, K[h,w - 1,d], k[h,d])",
            "okn[w] = where(w, ok[w - 1], 1)",
            f"m0[h,w] = where(okn[w], sum(d, q[h,d] * Kn[h,w,d]) * {_scale(key_size)}, -1e30)",
            *maxima,
            f"p[h,w] = exp(m0[h,w] - m{doublings}[h,0])",
        ],
        update=[
            "K[h,w,d] = Kn[h,w,d]",
            "V[h,w,e] = where(w, V[h,w - 1,e], v[h,e])",
            "ok[w] = okn[w]",
        ],
        readout="y[h,e] = sum(w, p[h,w] * V[h,w,e]) / sum(w, p[h,w])",
    )
