"""The documents of the Mamba and Mamba-2 language models."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from recir.documents.signatures import slot_shapes
from recir.errors import UsageError

Json = dict[str, Any]


@dataclass(frozen=True)
class Mamba:
    family: str  # "mamba" or "mamba2"
    vocab: int
    width: int
    layers: int
    ctx: int
    inner: int
    state: int
    taps: int
    rank: int  # the width of dt as it is projected: in Mamba-2, the number of heads
    eps: float
    tensors: Mapping[str, str | None]  # by role; None for a bias or a tie that the model lacks
    stores_log_of_a: bool  # A is -exp(stored), and not the stored value itself
    groups: int = 1
    normalises_selection: bool = False  # Falcon Mamba's RMS norm of dt, B and C
    dt_limits: tuple[float, float] = (0, math.inf)

    def document(self) -> Json:
        mixer, scan_shape = _mamba2(self) if self.family == "mamba2" else _mamba(self)
        conv = next(node for node in mixer if node["op"] == "conv1d_causal")
        return {
            "ir_version": 1,
            "family_hint": self.family,
            "model": {
                "vocab": self.vocab,
                "d": self.width,
                "n_layers": self.layers,
                "ctx": self.ctx,
            },
            "embed": {
                "nodes": [_node("embedding", "tokens", "x", weight=self.tensors["embedding"])]
            },
            "block": {
                "repeat": self.layers,
                "state": [
                    _slot("conv", conv["op"], slot_shapes(conv["op"], conv)),
                    _slot("ssm", "recurrence", {"s": scan_shape}),
                ],
                "nodes": [
                    _node("rmsnorm", "x", "h", weight=self.tensors["norm"], eps=self.eps),
                    self.linear("in", "h", "projected"),
                    *mixer,
                    self.linear("out", "y", "mixed"),
                    _node("add", "x mixed", "x"),
                ],
            },
            "head": {
                "nodes": [
                    _node("rmsnorm", "x", "h", weight=self.tensors["final_norm"], eps=self.eps),
                    self.linear("head", "h", "logits") | _given(tied_to=self.tensors["tie"]),
                ]
            },
        }

    def linear(self, role: str, source: str, out: str) -> Json:
        weight, bias = self.tensors[role], self.tensors.get(f"{role}_bias")
        return _node("linear", source, out, weight=weight, bias=bias)

    def convolved(self, value: str, channels: int) -> list[Json]:
        tensors = {"weight": self.tensors["conv"], "bias": self.tensors["conv_bias"]}
        sizes = {"channels": channels, "kernel": self.taps}
        return [
            _node("conv1d_causal", value, value, state="conv", **sizes, **tensors),
            _node("silu", value, value),
        ]

    def decay_rate(self, read: str) -> str:
        """The kernel takes the exponential, so that the bits do not depend on NumPy's."""
        return f"-exp({read})" if self.stores_log_of_a else read


def _mamba(model: Mamba) -> tuple[list[Json], list[int]]:
    selection = ("dt", "B", "C")
    normalised = f"x / sqrt(rowmean(x * x) + {model.eps!r})"
    scan = _node(
        "recurrence",
        "u dt B C",
        "y",
        state="ssm",
        index={"c": model.inner, "n": model.state},
        inputs=["u[c]", "dt[c]", "B[n]", "C[n]"],
        weights={"A[c,n]": model.tensors["a"], "D[c]": model.tensors["d"]},
        let=[*_softplus("dt[c]", "c"), "fed[c] = u[c] * delta[c]"],
        update=[f"s[c,n] = s[c,n] * exp(delta[c] * {model.decay_rate('A[c,n]')}) + B[n] * fed[c]"],
        readout="y[c] = sum(n, s[c,n] * C[n]) + D[c] * u[c]",
    )
    return [
        _split("projected", u=model.inner, z=model.inner),
        *model.convolved("u", model.inner),
        model.linear("x", "u", "selection"),
        _split("selection", dt=model.rank, B=model.state, C=model.state),
        *(_node("expr", v, v, expr=normalised) for v in selection if model.normalises_selection),
        model.linear("dt", "dt", "dt"),
        scan,
        _node("silu", "z", "z"),
        _node("mul", "y z", "y"),
    ], [model.inner, model.state]


def _mamba2(model: Mamba) -> tuple[list[Json], list[int]]:
    """The gate and its norm are in the scan: `rmsnorm` has one weight for all of its groups."""
    heads, groups, tensors = model.rank, model.groups, model.tensors
    if model.inner % heads or heads % groups:
        raise UsageError(
            f"the model's {model.inner} channels do not divide into {heads} heads "
            f"in {groups} groups"
        )
    sizes = {"g": groups, "h": heads // groups, "p": model.inner // heads, "n": model.state}
    step = "delta[g,h]"
    for function, limit, idle in zip(("max", "min"), model.dt_limits, (0, math.inf), strict=True):
        step = step if limit == idle else f"{function}({limit!r}, {step})"
    squares = "sum(h, sum(p, gated[g,h,p] * gated[g,h,p]))"
    scan = _node(
        "recurrence",
        "u dt B C z",
        "y",
        state="ssm",
        index=sizes,
        inputs=["u[g,h,p]", "dt[g,h]", "B[g,n]", "C[g,n]", "z[g,h,p]"],
        weights={
            "A[g,h]": tensors["a"],
            "D[g,h]": tensors["d"],
            "bias[g,h]": tensors["dt_bias"],
            "gain[g,h,p]": tensors["gate_norm"],
        },
        let=[
            "biased[g,h] = dt[g,h] + bias[g,h]",
            *_softplus("biased[g,h]", "g,h"),
            f"kept[g,h] = exp({step} * {model.decay_rate('A[g,h]')})",
            f"fed[g,h,p] = u[g,h,p] * {step}",
            "next[g,h,p,n] = s[g,h,p,n] * kept[g,h] + B[g,n] * fed[g,h,p]",
            "gated[g,h,p] = (sum(n, next[g,h,p,n] * C[g,n]) + D[g,h] * u[g,h,p]) "
            "* (z[g,h,p] * sigmoid(z[g,h,p]))",
            f"rms[g] = sqrt({squares} / {model.inner // groups} + {model.eps!r})",
        ],
        update=["s[g,h,p,n] = next[g,h,p,n]"],
        readout="y[g,h,p] = gated[g,h,p] / rms[g] * gain[g,h,p]",
    )
    shared = groups * model.state
    return [
        _split("projected", z=model.inner, uBC=model.inner + 2 * shared, dt=heads),
        *model.convolved("uBC", model.inner + 2 * shared),
        _split("uBC", u=model.inner, B=shared, C=shared),
        scan,
    ], list(sizes.values())


def _softplus(read: str, at: str) -> list[str]:
    """The lets of `delta`. A document has no log1p, and log(1 + e) alone loses the digits of a
    small step, so the last factor makes up for the rounding of the sum.
    """
    e, lost = f"e[{at}]", f"(w[{at}] - 1)"
    log1p = f"where({lost}, log(w[{at}]) * ({e} / {lost}), {e})"
    return [
        f"{e} = exp(min(20, {read}))",
        f"w[{at}] = 1 + {e}",
        f"delta[{at}] = where({read} - 20, {read}, {log1p})",
    ]


def _node(op: str, values: str, out: str | list[str], **attributes: Any) -> Json:
    return {"op": op, "in": values.split(), "out": out, **attributes}


def _split(value: str, **sizes: int) -> Json:
    return _node("split", value, list(sizes), sizes=list(sizes.values()))


def _given(**attributes: Any) -> Json:
    return {key: value for key, value in attributes.items() if value is not None}


def _slot(name: str, op: str, shapes: Mapping[str, list[int]]) -> Json:
    tensors = [{"name": tensor, "shape": shape, "init": 0} for tensor, shape in shapes.items()]
    return {"name": name, "kind": "recurrent", "op": op, "dtype": "f32", "tensors": tensors}
