"""Filters and estimators."""

from __future__ import annotations

from typing import Any, Literal

from recir.cells._cell import Cell, Size, cell, expect
from recir.cells._draws import (
    fan_in,
    log_uniform,
    low_pass_polynomials,
    low_pass_sections,
    normal,
    orthogonal,
    positive_definite,
    uniform,
)
from recir.errors import LimitError

_MOST_SECTIONS = 64


@cell
def ema(*, channels: Size = 1024, missing: Literal["propagate", "skip"] = "propagate") -> Cell:
    """Exponential moving average with one smoothing factor per channel."""
    lets, readout = [], "y[c] = m[c]"
    updates = ["m[c] = (1 - alpha[c]) * m[c] + alpha[c] * x[c]"]
    if missing == "skip":
        # As in pandas, an infinity is missing too, and the average starts at the first value.
        # Until then the row is NaN, but the state never is, which keeps gradients finite.
        lets = ["ok[c] = where(x[c] - x[c] + 1, 1, 0)", "v[c] = where(ok[c], x[c], 0)"]
        updates = [
            "m[c] = where(ok[c], where(seen[c], (1 - alpha[c]) * m[c] + alpha[c] * v[c], v[c]), "
            "m[c])",
            "seen[c] = where(ok[c], 1, seen[c])",
        ]
        readout = "y[c] = where(seen[c], m[c], x[c] - x[c])"
    advice = "alpha is the share of a new value, such as 2 / (span + 1)"
    rounded = "rounding 1 - alpha can move the average by over 1%, so average blocks of tokens"
    return Cell(
        index={"c": channels},
        inputs={"x[c]": normal()},
        weights={"alpha[c]": ("alpha", log_uniform(0.01, 0.5))},
        let=lets,
        update=updates,
        readout=readout,
        preconditions=[
            expect("alpha", "within", advice, low=0, high=1),
            expect("alpha", "not_tiny", rounded, least=3e-6),
        ],
    )


@cell
def conv1d_causal(*, channels: Size = 1536, kernel: int = 4) -> Cell:
    """Depthwise causal convolution, Mamba's short one. Binds torch Conv1d(groups=C) tensors."""
    weights = {"W[c,k]": ("weight", fan_in(1)), "Bias[c]": ("bias", normal(std=0.1))}
    if kernel == 1:  # there is no history, but IR_SPEC wants a state, so it holds the token itself
        return Cell(
            index={"c": channels, "k": 1},
            inputs={"u[c]": normal()},
            weights=weights,
            update=["x[k,c] = u[c]"],
            readout="y[c] = sum(k, W[c,k] * x[k,c]) + Bias[c]",
        )
    return Cell(
        index={"c": channels, "k": kernel, "r": kernel - 1},
        inputs={"u[c]": normal()},
        weights=weights,
        let=[f"xx[k,c] = where(k - {kernel - 1.5}, u[c], x[k,c])"],
        update=["x[r,c] = xx[r + 1,c]"],
        readout="y[c] = sum(k, W[c,k] * xx[k,c]) + Bias[c]",
    )


def _section_preconditions() -> list[dict[str, Any]]:
    scale = "each row is (b0, b1, b2, a0, a1, a2), and the filter divides it by its a0"
    design = "check the signs of a1 and a2, or raise the cutoff's share of the sample rate"
    return [
        expect("K", "nonzero", scale, [(0, None), (3, 4)]),
        expect("K", "stable_denominators", design, [(0, None), (3, 6)], error=0.1),
    ]


def _section(row: object, x: str, suffix: str, first: str, second: str) -> tuple[str, list[str]]:
    """The output and the two delays of a biquad in transposed direct form II."""
    output = f"o{suffix}[c]"
    return f"{output} = Kn[{row},0] * {x} + {first}[c]", [
        f"{first}[c] = Kn[{row},1] * {x} - Kn[{row},4] * {output} + {second}[c]",
        f"{second}[c] = Kn[{row},2] * {x} - Kn[{row},5] * {output}",
    ]


@cell
def biquad(*, channels: Size = 64) -> Cell:
    """One biquad per channel. Each row of sos is (b0, b1, b2, a0, a1, a2)."""
    output, delays = _section("c", "x[c]", "", "z1", "z2")
    return Cell(
        index={"c": channels, "p": 6},
        inputs={"x[c]": normal()},
        weights={"K[c,p]": ("sos", low_pass_sections)},
        let=["Kn[c,p] = K[c,p] / K[c,3]", output],
        update=delays,
        readout="y[c] = o[c]",
        preconditions=_section_preconditions(),
    )


@cell
def biquad_cascade(*, channels: Size = 2, sections: int = 4) -> Cell:
    """A cascade of biquads, as scipy.signal.sosfilt; all channels share the sos array.

    A let cannot read its own previous element, so the sections are written out one by one.
    """
    if sections > _MOST_SECTIONS:
        raise LimitError(f"sections of biquad_cascade is above the limit of {_MOST_SECTIONS}")
    spread = "spread the gain over the sections, order them otherwise, or lower the order"
    chain = [
        _section(n, f"o{n - 1}[c]" if n else "x[c]", str(n), f"za{n}", f"zb{n}")
        for n in range(sections)
    ]
    return Cell(
        index={"c": channels, "s": sections, "p": 6},
        inputs={"x[c]": normal()},
        weights={"K[s,p]": ("sos", low_pass_sections)},
        let=["Kn[s,p] = K[s,p] / K[s,3]", *(output for output, _ in chain)],
        update=[delay for _, delays in chain for delay in delays],
        readout=f"y[c] = o{sections - 1}[c]",
        preconditions=[*_section_preconditions(), expect("K", "quiet_cascade", spread, error=0.01)],
    )


@cell
def iir(*, channels: Size = 8, order: Size = 4) -> Cell:
    """scipy.signal.lfilter on each channel; ba stacks b over a.

    The last delay reads past the state on purpose.
    """
    scale = "ba stacks b over a, and the filter divides both by a[0]"
    design = 'design the filter with output="sos" and use the cell biquad_cascade'
    return Cell(
        index={"c": channels, "r": order, "k": None if order is None else order + 1, "p": 2},
        inputs={"x[c]": normal()},
        weights={"K[p,k]": ("ba", low_pass_polynomials)},
        let=["Kn[p,k] = K[p,k] / K[1,0]", "o[c] = z[0,c] + Kn[0,0] * x[c]"],
        update=["z[r,c] = z[r + 1,c] + x[c] * Kn[0,r + 1] - o[c] * Kn[1,r + 1]"],
        readout="y[c] = o[c]",
        quiet=["z"] if order in (None, 1) else [],  # the only delay is also the last
        preconditions=[
            expect("K", "nonzero", scale, [(1, 2), (0, 1)]),
            expect("K", "stable_denominators", design, [(1, 2)], error=0.01),
        ],
    )


@cell
def kalman(
    *,
    trackers: Size = 64,
    state_size: Size = 4,
    missing: Literal["propagate", "skip"] = "propagate",
) -> Cell:
    """A bank of Kalman trackers with two measurements each.

    The 2x2 inverse is written out, and the covariance update is in Joseph form.
    """
    crossed, residual = "sum(j, Pp[t,i,j] * H[a,j])", "z[t,a] - sum(i, H[a,i] * xp[t,i])"
    spread, present = "sum(i, H[a,i] * PH[t,i,b]) + R[a,b]", []
    if missing == "skip":
        # A missing measurement gets a row of the identity in S and no gain, so its partner counts.
        present = ["ok[t,a] = where(abs(z[t,a]) + 1, 1, 0)"]
        crossed, residual = (f"where(ok[t,a], {each}, 0)" for each in (crossed, residual))
        spread = f"where(ok[t,a] * ok[t,b], {spread}, where(abs(a - b), 0, 1))"
    advice = "the cell takes a covariance, and not its square root"
    inverse = "the filter inverts H P H' + R in float32"
    return Cell(
        index={"t": trackers, "i": state_size, "j": state_size, "l": state_size, "a": 2, "b": 2},
        inputs={"z[t,a]": normal()},
        weights={
            "F[i,j]": ("F", orthogonal(0.98)),
            "H[a,i]": ("H", normal()),
            "Q[i,j]": ("Q", positive_definite(0.1)),
            "R[a,b]": ("R", positive_definite(1.0)),
            "x0[i]": ("x0", normal()),
            "P0[i,j]": ("P0", positive_definite(1.0)),
        },
        init=["x[t,i] = x0[i]", "P[t,i,j] = P0[i,j]"],
        let=[
            *present,
            "xp[t,i] = sum(j, F[i,j] * x[t,j])",
            "FP[t,i,j] = sum(l, F[i,l] * P[t,l,j])",
            "Pp[t,i,j] = sum(l, FP[t,i,l] * F[j,l]) + Q[i,j]",
            f"PH[t,i,a] = {crossed}",
            f"S[t,a,b] = {spread}",
            "det[t] = S[t,0,0] * S[t,1,1] - S[t,0,1] * S[t,1,0]",
            "Si[t,a,b] = where(abs(a - b), -S[t,a,b], where(a, S[t,0,0], S[t,1,1])) / det[t]",
            "K[t,i,a] = sum(b, PH[t,i,b] * Si[t,b,a])",
            f"res[t,a] = {residual}",
            "M[t,i,j] = where(abs(i - j), 0, 1) - sum(a, K[t,i,a] * H[a,j])",
            "MP[t,i,j] = sum(l, M[t,i,l] * Pp[t,l,j])",
        ],
        update=[
            "x[t,i] = xp[t,i] + sum(a, K[t,i,a] * res[t,a])",
            "P[t,i,j] = sum(l, MP[t,i,l] * M[t,j,l])"
            " + sum(a, sum(b, K[t,i,a] * R[a,b] * K[t,j,b]))",
        ],
        readout="y[t,i] = x[t,i]",
        preconditions=[
            *(expect(name, "covariance", advice) for name in ("Q", "R", "P0")),
            expect("P0", "innovation", inverse, beside=["H", "Q", "R"], error=0.05),
        ],
    )


@cell
def rls(*, taps: Size = 32) -> Cell:
    """Recursive least squares with forgetting; the output is the error before the update.

    P is updated with Px[i] * Px[j], which keeps it symmetric to the bit. Where the input leaves
    a direction unexcited, as silence does, P grows without bound. Once it is too large for float32
    to update, a token restarts P at the input's scale and leaves w alone.
    """
    # The filter's memory, 1 / (1 - lambda), has to outlast its taps.
    stretch = max(1, (taps or 0) / 32)
    # Below this, the oldest of `taps` tokens counts for less than float32 resolves.
    shortest = round(1e-6 ** (1 / taps), 6) if taps else 0
    forgetting = "lambda is the forgetting factor, a little below 1"
    # The rounding error of den has reached 1, or has already made P indefinite.
    drowned = f"max(spread[0] * power[0] - {2**24}, lam[0] / 2 - den[0])"
    # A large start is the caller's choice, so P must also be 64 times what it was then.
    grown = "sum(i, abs(P[i,i]) * eps[0] - 64)"
    return Cell(
        index={"i": taps, "j": taps, "o": 1},
        inputs={"x[i]": normal(), "d[o]": normal()},
        weights={
            "lam[o]": ("lambda", uniform(1 - 0.02 / stretch, 1 - 0.001 / stretch)),
            "eps[o]": ("eps", uniform(0.5, 1)),
        },
        init=["P[i,j] = where(abs(i - j), 0, 1 / eps[0])"],
        let=[
            "Px[i] = sum(j, P[i,j] * x[j])",
            "den[o] = lam[0] + sum(i, x[i] * Px[i])",
            "err[o] = d[0] - sum(i, w[i] * x[i])",
            # The floor bounds P in silence too, well below where Px[i] * Px[j] would overflow.
            "power[o] = sum(i, x[i] * x[i]) + 1e-12",
            "spread[o] = sum(i, abs(P[i,i]))",
            f"lost[o] = min({drowned}, {grown})",
        ],
        update=[
            "w[i] = where(lost[0], w[i], w[i] + Px[i] / den[0] * err[0])",
            "P[i,j] = where(lost[0], where(abs(i - j), 0, 1024 / power[0]),"
            " (P[i,j] - Px[i] * Px[j] / den[0]) / lam[0])",
        ],
        readout="y[o] = err[0]",
        preconditions=[
            expect("lam", "positive", forgetting),
            expect("lam", "within", forgetting, low=shortest, high=1),
            expect("eps", "positive", "P starts as the identity divided by eps"),
        ],
    )
