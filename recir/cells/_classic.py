"""The classic recurrent networks, with the options and the tensor names of torch.nn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from recir.cells._cell import Cell, Count, OpenCount, Size, cell
from recir.cells._draws import Draw, fan_in, normal
from recir.errors import LimitError

_MOST_LAYERS = 16  # with more, a projected LSTM or a GRU is past the limit on a node's tensors


@dataclass(frozen=True)
class _Layer:
    """How one layer's formulas are spelt."""

    tag: str  # ends each of its names; a lone layer has none
    from_input: str  # the terms of its gates, each with its bias
    from_state: str


# A layer's lets, its updates but for h, and its new h.
_Formulas = tuple[list[str], list[str], str]


def _stacked(
    formulas: Callable[[_Layer], _Formulas],
    gates: int,
    input_size: Size,
    hidden_size: Size,
    num_layers: int,
    bias: bool,
    proj_size: Size = 0,
) -> Cell:
    if num_layers > _MOST_LAYERS:
        raise LimitError(f"num_layers is above the limit of {_MOST_LAYERS}")
    projects = proj_size != 0
    rows, out = "g,i" if gates > 1 else "i", "p" if projects else "i"
    index = {"g": gates} if gates > 1 else {}
    sizes = {"i": hidden_size, "j": proj_size if projects else hidden_size, "m": input_size}
    weights: dict[str, tuple[str, Draw]] = {}
    lets, updates, below = [], [], "x"
    for n in range(num_layers):
        tag, along = f"_l{n}" if num_layers > 1 else "", "j" if n else "m"
        weights[f"Wi{tag}[{rows},{along}]"] = f"weight_ih_l{n}", fan_in(-1)
        weights[f"Wh{tag}[{rows},j]"] = f"weight_hh_l{n}", fan_in(-1)
        from_input = f"sum({along}, Wi{tag}[{rows},{along}] * {below}[{along}])"
        from_state = f"sum(j, Wh{tag}[{rows},j] * h{tag}[j])"
        if bias:
            weights[f"bi{tag}[{rows}]"] = f"bias_ih_l{n}", normal(std=0.1)
            weights[f"bh{tag}[{rows}]"] = f"bias_hh_l{n}", normal(std=0.1)
            from_input += f" + bi{tag}[{rows}]"
            from_state += f" + bh{tag}[{rows}]"
        own_lets, own_updates, hidden = formulas(_Layer(tag, from_input, from_state))
        lets += own_lets
        if projects:
            weights[f"Wr{tag}[p,i]"] = f"weight_hr_l{n}", fan_in(-1)
            lets.append(f"o{tag}[i] = {hidden}")
            hidden = f"sum(i, Wr{tag}[p,i] * o{tag}[i])"
        if n < num_layers - 1:  # the next layer reads the new h, which only a let can give it
            below = f"hn{tag}"
            lets.append(f"{below}[{out}] = {hidden}")
            hidden = f"{below}[{out}]"
        updates += [*own_updates, f"h{tag}[{out}] = {hidden}"]
    return Cell(
        index={**index, **sizes, **({"p": proj_size} if projects else {})},
        inputs={"x[m]": normal()},
        weights=weights,
        let=lets,
        update=updates,
        readout=f"y[{out}] = h{tag}[{out}]",
    )


@cell
def elman(
    *,
    input_size: Size = 128,
    hidden_size: Size = 256,
    num_layers: Count = 1,
    bias: bool = True,
    nonlinearity: Literal["tanh", "relu"] = "tanh",
) -> Cell:
    """torch.nn.RNN; its state_dict binds unchanged."""

    def formulas(layer: _Layer) -> _Formulas:
        return [], [], f"{nonlinearity}({layer.from_input} + {layer.from_state})"

    return _stacked(formulas, 1, input_size, hidden_size, num_layers, bias)


@cell
def gru(
    *, input_size: Size = 256, hidden_size: Size = 256, num_layers: Count = 1, bias: bool = True
) -> Cell:
    """torch.nn.GRU, gates in the order r, z, n; its state_dict binds unchanged."""

    def formulas(layer: _Layer) -> _Formulas:
        a, b, r, z, n, h = (name + layer.tag for name in "abrznh")
        lets = [
            f"{a}[g,i] = {layer.from_input}",
            f"{b}[g,i] = {layer.from_state}",
            f"{r}[i] = sigmoid({a}[0,i] + {b}[0,i])",
            f"{z}[i] = sigmoid({a}[1,i] + {b}[1,i])",
            f"{n}[i] = tanh({a}[2,i] + {r}[i] * {b}[2,i])",
        ]
        return lets, [], f"(1 - {z}[i]) * {n}[i] + {z}[i] * {h}[i]"

    return _stacked(formulas, 3, input_size, hidden_size, num_layers, bias)


@cell
def lstm(
    *,
    input_size: Size = 128,
    hidden_size: Size = 128,
    num_layers: Count = 1,
    bias: bool = True,
    proj_size: OpenCount = 0,
) -> Cell:
    """torch.nn.LSTM, gates in the order i, f, g, o; its state_dict binds unchanged."""

    def formulas(layer: _Layer) -> _Formulas:
        z, cn, c = (name + layer.tag for name in ("z", "cn", "c"))
        lets = [
            f"{z}[g,i] = {layer.from_input} + {layer.from_state}",
            f"{cn}[i] = sigmoid({z}[1,i]) * {c}[i] + sigmoid({z}[0,i]) * tanh({z}[2,i])",
        ]
        return lets, [f"{c}[i] = {cn}[i]"], f"sigmoid({z}[3,i]) * tanh({cn}[i])"

    return _stacked(formulas, 4, input_size, hidden_size, num_layers, bias, proj_size)
