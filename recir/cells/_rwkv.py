"""The RWKV family."""

from __future__ import annotations

from recir.cells._cell import Cell, Size, cell, expect, log_decay
from recir.cells._draws import LOG_DECAY, RATE, normal, uniform, unit


@cell
def rwkv4(*, channels: Size = 768) -> Cell:
    """RWKV-4's WKV with the running-maximum stabiliser.

    The output uses the state before the token, so it is a let.
    """
    advice = "the cell takes time_decay as trained, and not -exp(time_decay)"
    return Cell(
        index={"c": channels},
        inputs={"k[c]": normal(std=2), "v[c]": normal()},
        weights={"w[c]": ("time_decay", uniform(-5, 1)), "u[c]": ("time_first", normal(std=0.5))},
        init=["mx[c] = -1e38"],
        let=[
            "mo[c] = max(mx[c], k[c] + u[c])",
            "e1[c] = exp(mx[c] - mo[c])",
            "e2[c] = exp(k[c] + u[c] - mo[c])",
            "wkv[c] = (e1[c] * num[c] + e2[c] * v[c]) / (e1[c] * den[c] + e2[c])",
            "md[c] = mx[c] - exp(w[c])",
            "mn[c] = max(md[c], k[c])",
            "f1[c] = exp(md[c] - mn[c])",
            "f2[c] = exp(k[c] - mn[c])",
        ],
        update=[
            "num[c] = f1[c] * num[c] + f2[c] * v[c]",
            "den[c] = f1[c] * den[c] + f2[c]",
            "mx[c] = mn[c]",
        ],
        readout="y[c] = wkv[c]",
        # Most trained values are negative, so only many channels can tell.
        preconditions=[expect("w", "not_all_negative", advice, fewest=64)],
    )


@cell
def rwkv6(*, heads: Size = 32, key_size: Size = 64, value_size: Size = 64) -> Cell:
    """RWKV-6; w is the log decay, u the bonus of the current token.

    The output uses the state before the token, so it is a let.
    """
    return Cell(
        index={"h": heads, "d": key_size, "e": value_size},
        inputs={"r[h,d]": normal(), "k[h,d]": normal(), "v[h,e]": normal(), "w[h,d]": LOG_DECAY},
        weights={"u[h,d]": ("time_faaaa", normal(std=0.5))},
        let=["o[h,e] = sum(d, r[h,d] * (S[h,d,e] + u[h,d] * k[h,d] * v[h,e]))"],
        update=["S[h,d,e] = exp(w[h,d]) * S[h,d,e] + k[h,d] * v[h,e]"],
        readout="y[h,e] = o[h,e]",
        preconditions=[log_decay("w")],
    )


@cell
def rwkv7(*, heads: Size = 12, key_size: Size = 64, value_size: Size = 64) -> Cell:
    """RWKV-7; w is the log decay, kk the unit removal key, a the in-context rate.

    The state is stored value-major, so that both sums run over the last index.
    """
    return Cell(
        index={"h": heads, "d": key_size, "e": value_size},
        inputs={
            "r[h,d]": normal(),
            "w[h,d]": uniform(-0.606, -0.001),
            "k[h,d]": normal(),
            "v[h,e]": normal(),
            "kk[h,d]": unit,
            "a[h,d]": RATE,
        },
        let=["sa[h,e] = sum(d, S[h,e,d] * -kk[h,d])"],
        update=[
            "S[h,e,d] = S[h,e,d] * exp(w[h,d]) + sa[h,e] * (kk[h,d] * a[h,d]) + v[h,e] * k[h,d]"
        ],
        readout="y[h,e] = sum(d, S[h,e,d] * r[h,d])",
        preconditions=[log_decay("w")],
    )
