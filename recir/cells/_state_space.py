"""State-space models."""

from __future__ import annotations

from collections.abc import Mapping

from recir.cells._cell import Cell, Size, cell, expect
from recir.cells._draws import fan_in, normal, orthogonal, stable_poles, uniform

_DISCRETE = "the cell takes the discretised system, such as exp(dt * A)"


def _softplus(x: str) -> str:
    return f"where({x} - 20, {x}, log(1 + exp(min(20, {x}))))"


@cell
def ssm_scan(*, state_size: Size = 256) -> Cell:
    """Dense time-invariant state-space scan, the form of the IR's own ssm_scan op."""
    return Cell(
        index={"r": state_size, "j": state_size, "o": 1},
        inputs={"u[r]": normal()},
        weights={
            "A[r,j]": ("a", orthogonal(0.9)),
            "B[r]": ("b", normal()),
            "C[r]": ("c", normal()),
            "D[o]": ("d", normal()),
        },
        update=["s[r] = sum(j, A[r,j] * s[j]) + B[r] * u[r]"],
        readout="y[r] = C[r] * s[r] + D[0] * u[r]",
        preconditions=[expect("A", "stable_matrix", _DISCRETE)],
    )


@cell
def mamba1(*, channels: Size = 1536, state_size: Size = 16) -> Cell:
    """Mamba-1's selective scan.

    A is -exp(A_log); dt arrives with its bias added, before softplus.
    """
    advice = "the cell takes -exp(A_log), as llama.cpp stores it, and not A_log"
    return Cell(
        index={"c": channels, "n": state_size},
        inputs={"x[c]": normal(), "dt[c]": uniform(-6, -1), "B[n]": normal(), "C[n]": normal()},
        weights={"A[c,n]": ("A", uniform(-16, -1)), "D[c]": ("D", normal(1, 0.1))},
        let=[f"delta[c] = {_softplus('dt[c]')}"],
        update=["s[c,n] = exp(delta[c] * A[c,n]) * s[c,n] + delta[c] * B[n] * x[c]"],
        readout="y[c] = sum(n, s[c,n] * C[n]) + D[c] * x[c]",
        preconditions=[expect("A", "within", advice, high=0)],
    )


def _ssd(index: Mapping[str, Size], h: str, n: str) -> Cell:
    """Mamba-2, given the subscripts `h` of a head and `n` of B and C."""
    advice = "the cell takes A_log, which is log(-A) of the A that llama.cpp stores"
    return Cell(
        index=index,
        inputs={
            f"x[{h},p]": normal(),
            f"dt[{h}]": normal(),
            f"B[{n}]": normal(),
            f"C[{n}]": normal(),
        },
        weights={
            f"A_log[{h}]": ("A_log", uniform(0, 2.7)),
            f"dt_bias[{h}]": ("dt_bias", uniform(-5, -2)),
            f"D[{h}]": ("D", normal(1, 0.1)),
        },
        let=[f"z[{h}] = dt[{h}] + dt_bias[{h}]", f"delta[{h}] = {_softplus(f'z[{h}]')}"],
        update=[
            f"S[{h},p,n] = exp(-exp(A_log[{h}]) * delta[{h}]) * S[{h},p,n]"
            f" + delta[{h}] * x[{h},p] * B[{n}]"
        ],
        readout=f"y[{h},p] = sum(n, S[{h},p,n] * C[{n}]) + D[{h}] * x[{h},p]",
        preconditions=[expect("A_log", "not_all_negative", advice)],
    )


@cell
def mamba2(*, heads: Size = 24, head_size: Size = 64, state_size: Size = 128) -> Cell:
    """Mamba-2 (SSD): one decay per head, one B/C group.

    Binds A_log, dt_bias and D as checkpoints store them.
    """
    return _ssd({"h": heads, "p": head_size, "n": state_size}, "h", "n")


@cell
def mamba2_grouped(
    *, groups: Size = 8, heads_per_group: Size = 16, head_size: Size = 64, state_size: Size = 128
) -> Cell:
    """Mamba-2 with one B and C for each group of heads.

    Indices cannot be divided, so a head is group g and member r.
    """
    return _ssd({"g": groups, "r": heads_per_group, "p": head_size, "n": state_size}, "g,r", "g,n")


@cell
def lru(*, channels: Size = 256, state_size: Size = 192) -> Cell:
    """LRU / S5: a complex diagonal state with dense complex B and C, already discretised.

    The last index z is (re, im), as torch.view_as_real lays it out.
    """
    return Cell(
        index={"c": channels, "n": state_size, "z": 2},
        inputs={"u[c]": normal()},
        weights={
            "L[n,z]": ("Lambda", stable_poles),
            "B[n,c,z]": ("B", fan_in(1)),
            "C[c,n,z]": ("C", fan_in(1)),
            "D[c]": ("D", normal()),
        },
        update=[
            "re[n] = L[n,0] * re[n] - L[n,1] * im[n] + sum(c, B[n,c,0] * u[c])",
            "im[n] = L[n,0] * im[n] + L[n,1] * re[n] + sum(c, B[n,c,1] * u[c])",
        ],
        readout="y[c] = sum(n, C[c,n,0] * re[n] - C[c,n,1] * im[n]) + D[c] * u[c]",
        preconditions=[expect("L", "stable_poles", _DISCRETE)],
    )


@cell
def s4d(*, channels: Size = 512, state_size: Size = 32) -> Cell:
    """S4D: a bank of complex one-pole filters per channel, already discretised.

    The conjugate halves are implied, and the last index z is (re, im).
    """
    return Cell(
        index={"c": channels, "n": state_size, "z": 2},
        inputs={"u[c]": normal()},
        weights={
            "A[c,n,z]": ("dA", stable_poles),
            "B[c,n,z]": ("dB", normal(std=0.1)),
            "C[c,n,z]": ("C", fan_in(1)),
            "D[c]": ("D", normal()),
        },
        update=[
            "re[c,n] = A[c,n,0] * re[c,n] - A[c,n,1] * im[c,n] + B[c,n,0] * u[c]",
            "im[c,n] = A[c,n,0] * im[c,n] + A[c,n,1] * re[c,n] + B[c,n,1] * u[c]",
        ],
        readout="y[c] = 2 * sum(n, C[c,n,0] * re[c,n] - C[c,n,1] * im[c,n]) + D[c] * u[c]",
        preconditions=[expect("A", "stable_poles", _DISCRETE)],
    )
