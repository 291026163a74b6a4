"""The activations of Neural Amp Modeler's engine. Their parameters become weights."""

from __future__ import annotations

from collections.abc import Callable

from recir.frontends.amps.network import Network, Signal
from recir.frontends.amps.rational import tanh
from recir.frontends.amps.settings import Settings
from recir.ir import Expr
from recir.ir.functions import sigmoid, where


def rectified(x: Expr) -> Expr:
    """Unlike the primitive `relu`, it keeps a NaN."""
    return where(-x, 0, x)


def leaky(x: Expr, slope: Expr) -> Expr:
    return where(x, x, slope * x)


def _clipped(x: Expr, low: float, high: float) -> Expr:
    return where(low - x, low, where(x - high, high, x))


def _fast_tanh(x: Expr) -> Expr:
    """The engine's rational approximation."""
    size, square = abs(x), x * x
    above = 2.45550750702956 * (1 + size) + (0.893229853513558 + 0.821226666969744 * size) * square
    below = (2.44506634652299 + square) * abs(x + 0.814642734961073 * x * size)
    return x * above / (2.44506634652299 + below)


def _leaky_hard_tanh(x: Expr, low: Expr, high: Expr, below: Expr, above: Expr) -> Expr:
    return where(low - x, (x - low) * below + low, where(x - high, (x - high) * above + high, x))


_BOUNDS = {"min_val": -1.0, "max_val": 1.0}
_LEAKY_HARD_TANH = _leaky_hard_tanh, _BOUNDS | {"min_slope": 0.01, "max_slope": 0.01}
# Each formula, and the defaults of the parameters that it takes after the value.
_KINDS: dict[str, tuple[Callable[..., Expr], dict[str, float]]] = {
    "Fasttanh": (_fast_tanh, {}),
    "Hardswish": (lambda x: x * _clipped(x + 3, 0, 6) / 6, {}),
    "Hardtanh": (lambda x: _clipped(x, -1, 1), {}),
    "LeakyHardtanh": _LEAKY_HARD_TANH,
    "LeakyHardTanh": _LEAKY_HARD_TANH,
    "LeakyReLU": (leaky, {"negative_slope": 0.01}),
    "PReLU": (leaky, {"negative_slope": 0.01}),
    "ReLU": (rectified, {}),
    "Sigmoid": (sigmoid, {}),
    "SiLU": (lambda x: x * sigmoid(x), {}),
    "Softsigmoid": (lambda x: 0.5 * (1 + x / (1 + abs(x))), {}),
    "Softsign": (lambda x: x / (1 + abs(x)), {}),
    "Tanh": (tanh, {}),
}


def activated(network: Network, name: str, given: Settings, x: Signal) -> Signal:
    """Applies an activation, which is given by its name or as an object with a `type`."""
    if isinstance(given.value, str):
        given = given.replaced({"type": given.choice(_KINDS)})
    kind = given["type"].choice(_KINDS)
    formula, defaults = _KINDS[kind]
    others = {"PReLU": ["negative_slopes"], "Hardtanh": list(_BOUNDS)}.get(kind, [])
    given.only("type", *defaults, *others)
    values = {key: given.get(key, default).numbers(()) for key, default in defaults.items()}
    if "negative_slopes" in given and "negative_slope" not in given:
        values["negative_slope"] = given["negative_slopes"].numbers((x.size,), (1,))
    for key, bound in _BOUNDS.items() if kind == "Hardtanh" else ():
        if given.get(key, bound).value != bound:
            raise given[key].fault(f"is not {bound:g}, where the engine would clip regardless")
    readers = [network.slopes(f"{name}.{key}", value) for key, value in values.items()]
    return network.let(name, x.size, lambda c, read: formula(read(c), *(r(c) for r in readers)), x)
