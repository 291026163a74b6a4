"""Gated elementwise scans."""

from __future__ import annotations

from recir.cells._cell import Cell, Size, cell, log_decay
from recir.cells._draws import LOG_DECAY, fan_in, normal, uniform


@cell
def hgrn(*, channels: Size = 2048) -> Cell:
    """HGRN: an elementwise gated scan; g is the log forget gate."""
    return Cell(
        index={"c": channels},
        inputs={"x[c]": normal(), "g[c]": LOG_DECAY},
        update=["h[c] = exp(g[c]) * h[c] + x[c]"],
        readout="y[c] = h[c]",
        preconditions=[log_decay("g")],
    )


@cell
def min_gru(*, channels: Size = 1024) -> Cell:
    """minGRU with the positive candidate activation; both inputs are projections made outside."""
    return Cell(
        index={"c": channels},
        inputs={"cand[c]": normal(), "gate[c]": normal()},
        let=["z[c] = sigmoid(gate[c])"],
        update=[
            "h[c] = (1 - z[c]) * h[c] + z[c] * where(cand[c], cand[c] + 0.5, sigmoid(cand[c]))"
        ],
        readout="y[c] = h[c]",
    )


@cell
def rg_lru(*, blocks: Size = 10, block_size: Size = 256) -> Cell:
    """Griffin's RG-LRU with its block-diagonal gates.

    The first token skips the input normaliser. No position is readable, so a one-element state
    marks it. A closed gate takes the root of 0, and the relu keeps that infinite slope out of the
    gradient.
    """
    normaliser = "where(seen[0], sqrt(relu(1 - exp(2 * la[b,i]))), 1)"
    return Cell(
        index={"b": blocks, "i": block_size, "j": block_size, "o": 1},
        inputs={"x[b,i]": normal()},
        weights={
            "L[b,i]": ("recurrent_param", uniform(-6, -2)),
            "Wx[b,j,i]": ("input_gate_weight", fan_in(1)),
            "bx[b,i]": ("input_gate_bias", normal(std=0.1)),
            "Wa[b,j,i]": ("recurrent_gate_weight", fan_in(1)),
            "ba[b,i]": ("recurrent_gate_bias", normal(std=0.1)),
        },
        let=[
            "gx[b,i] = sigmoid(sum(j, x[b,j] * Wx[b,j,i]) + bx[b,i])",
            "la[b,i] = -8 * sigmoid(sum(j, x[b,j] * Wa[b,j,i]) + ba[b,i]) * log(1 + exp(L[b,i]))",
        ],
        update=[f"h[b,i] = exp(la[b,i]) * h[b,i] + {normaliser} * gx[b,i] * x[b,i]", "seen[o] = 1"],
        readout="y[b,i] = h[b,i]",
    )
