"""The classic recurrent networks, and gated elementwise scans."""

from __future__ import annotations

from recir.cells._cell import Cell, Size, cell
from recir.cells._draws import LOG_DECAY, Draw, fan_in, normal, uniform


def _torch_weights(rows: str) -> dict[str, tuple[str, Draw]]:
    """The first layer of a torch.nn.RNN, GRU or LSTM."""
    return {
        f"Wi[{rows},m]": ("weight_ih_l0", fan_in(-1)),
        f"Wh[{rows},j]": ("weight_hh_l0", fan_in(-1)),
        f"bi[{rows}]": ("bias_ih_l0", normal(std=0.1)),
        f"bh[{rows}]": ("bias_hh_l0", normal(std=0.1)),
    }


@cell
def elman(*, input_size: Size = 128, hidden_size: Size = 256) -> Cell:
    """torch.nn.RNN with tanh, one layer; its state_dict binds unchanged."""
    return Cell(
        index={"i": hidden_size, "j": hidden_size, "m": input_size},
        inputs={"x[m]": normal()},
        weights=_torch_weights("i"),
        update=["h[i] = tanh(sum(m, Wi[i,m] * x[m]) + bi[i] + sum(j, Wh[i,j] * h[j]) + bh[i])"],
        readout="y[i] = h[i]",
    )


@cell
def gru(*, input_size: Size = 256, hidden_size: Size = 256) -> Cell:
    """torch.nn.GRU, one layer, gates in the order r, z, n; its state_dict binds unchanged."""
    return Cell(
        index={"g": 3, "i": hidden_size, "j": hidden_size, "m": input_size},
        inputs={"x[m]": normal()},
        weights=_torch_weights("g,i"),
        let=[
            "a[g,i] = sum(m, Wi[g,i,m] * x[m]) + bi[g,i]",
            "b[g,i] = sum(j, Wh[g,i,j] * h[j]) + bh[g,i]",
            "r[i] = sigmoid(a[0,i] + b[0,i])",
            "z[i] = sigmoid(a[1,i] + b[1,i])",
            "n[i] = tanh(a[2,i] + r[i] * b[2,i])",
        ],
        update=["h[i] = (1 - z[i]) * n[i] + z[i] * h[i]"],
        readout="y[i] = h[i]",
    )


@cell
def lstm(*, input_size: Size = 128, hidden_size: Size = 128) -> Cell:
    """torch.nn.LSTM, one layer, gates in the order i, f, g, o; its state_dict binds unchanged."""
    return Cell(
        index={"g": 4, "i": hidden_size, "j": hidden_size, "m": input_size},
        inputs={"x[m]": normal()},
        weights=_torch_weights("g,i"),
        let=[
            "z[g,i] = sum(m, Wi[g,i,m] * x[m]) + bi[g,i] + sum(j, Wh[g,i,j] * h[j]) + bh[g,i]",
            "cn[i] = sigmoid(z[1,i]) * c[i] + sigmoid(z[0,i]) * tanh(z[2,i])",
        ],
        update=["c[i] = cn[i]", "h[i] = sigmoid(z[3,i]) * tanh(cn[i])"],
        readout="y[i] = h[i]",
    )


@cell
def hgrn(*, channels: Size = 2048) -> Cell:
    """HGRN: an elementwise gated scan; g is the log forget gate."""
    return Cell(
        index={"c": channels},
        inputs={"x[c]": normal(), "g[c]": LOG_DECAY},
        update=["h[c] = exp(g[c]) * h[c] + x[c]"],
        readout="y[c] = h[c]",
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
    marks it.
    """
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
        update=[
            "h[b,i] = exp(la[b,i]) * h[b,i]"
            " + where(seen[0], sqrt(1 - exp(2 * la[b,i])), 1) * gx[b,i] * x[b,i]",
            "seen[o] = 1",
        ],
        readout="y[b,i] = h[b,i]",
    )
