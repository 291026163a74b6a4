"""The layers that amp models are made of, written as the lets and states of one node.

No number of a file becomes a literal, so two captures of one architecture give the same node.

A network that starts warmed up knows each signal's value at rest, which is after endless silence,
as a formula of the weights. A convolution's history holds the differences from that value. So a
state of zeros is at rest, whatever weights are bound, and the compiler computes the rest once.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from recir import ir
from recir.formats import frames, sample_rates, warm_up
from recir.frontends.language.warnings import QUIET_KEY
from recir.ir import Expr, Index, IndexValue, Ref, Subscript, Sum
from recir.ir.builder import subscript
from recir.ir.functions import literal, sqrt, unravel, where

_USUAL_RATE = 48000  # which Neural Amp Modeler assumes where a file states none

Reader = Callable[..., Expr]  # of the channel at a subscript


class Signal(NamedTuple):
    size: int  # channels
    now: Reader
    rest: Reader | None  # None in a network that starts from zeros

    def part(self, start: int, size: int) -> Signal:
        def moved(read: Reader) -> Reader:
            return lambda at: read(subscript(at).plus(start))

        return Signal(size, moved(self.now), self.rest and moved(self.rest))


class Network:
    def __init__(self, warms_up: bool) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self.starts: dict[str, str] = {}  # the file's tensor for each recurrent state
        self.rate: int | None = None
        self.builder, self.warms_up = ir.Builder(), warms_up

    def input(self, size: int) -> Signal:
        x = self.builder.input(self.builder.name("x"), [self.index("c", size)], "x")
        return Signal(size, lambda at: x(at), (lambda _: literal(0)) if self.warms_up else None)

    def output(self, signal: Signal) -> None:
        c = self.index("c", signal.size)
        self.builder.output(self.builder.name("y"), [c], signal.now(c))

    def node(self) -> ir.Node:
        prose: dict[str, object] = {QUIET_KEY: True, frames.KEY: [1, 1]}
        if self.rate:
            prose[sample_rates.KEY] = self.rate
        if self.starts:
            prose[warm_up.KEY] = [self.silence, self.starts]
        # The file's own tensors come first, in its order.
        self.builder.weights.sort(key=lambda weight: weight.tensor.startswith(warm_up.PREFIX))
        return self.builder.node(prose=prose)

    @property
    def silence(self) -> int:
        """The samples in the half second that Neural Amp Modeler plays to warm a model up."""
        return (self.rate or _USUAL_RATE) // 2

    def start(self, state: str, c: Index, tensor: str) -> Ref:
        """Starts the state from a new weight, which is to hold the file's tensor once warmed up."""
        warmed = self.weight(warm_up.PREFIX + tensor, self.weights[tensor])
        self.builder.init(state, [c], warmed(c))
        self.starts[state] = tensor
        return warmed

    def weight(self, name: str, values: np.ndarray) -> Ref:
        self.weights[name] = values
        indices = [self.index(letter, n) for letter, n in zip("cjkp", values.shape, strict=False)]
        return self.builder.weight(self.builder.name(name), indices, name)

    def slopes(self, name: str, values: np.ndarray) -> Reader:
        """A number for each channel, or one for all."""
        weight = self.weight(name, values.reshape(-1))
        return lambda c: weight(c if values.size > 1 else 0)

    def let(self, name: str, size: int, body: Callable[..., Expr], *signals: Signal) -> Signal:
        """Adds a signal. `body` takes the channel's index, and a reader for each of `signals`."""
        now = self.vector(name, size, lambda c: body(c, *(each.now for each in signals)))
        if not self.warms_up:
            return Signal(size, now, None)
        rests = [each.rest for each in signals]
        return Signal(size, now, self.vector(f"{name}.rest", size, lambda c: body(c, *rests)))

    def map(self, name: str, formula: Callable[..., Expr], *signals: Signal) -> Signal:
        """Channel by channel."""
        return self.let(name, signals[0].size, lambda c, *x: formula(*(r(c) for r in x)), *signals)

    def conv(
        self,
        name: str,
        x: Signal,
        kernel: Callable[[Index, Index, Subscript], Expr],
        shape: Sequence[int],
        bias: Reader | None,
        dilation: int = 1,
    ) -> Signal:
        """A causal convolution. The kernel is `[out, in / groups, taps]`, oldest tap first."""
        size, width, taps = shape
        j, per_group = self.index("j", width), size * width // x.size

        def product(c: Index, tap: Subscript, read: Reader) -> Expr:
            channel = Subscript(c).divided(per_group).times(width).plus(Subscript(j))
            return Sum(j, kernel(c, j, tap) * read(channel))

        def biased(c: Index, total: Expr) -> Expr:
            return total if bias is None else total + bias(c)

        newest = Subscript(None, taps - 1)
        if taps == 1:
            return self.let(name, size, lambda c, read: biased(c, product(c, newest, read)), x)
        now, rest, offset = x.now, x.rest, bias
        if rest is not None:
            k = self.index("k", taps)
            now = self.vector(f"{name}.change", x.size, lambda c: x.now(c) - rest(c))
            offset = self.vector(
                f"{name}.rest", size, lambda c: biased(c, Sum(k, product(c, Subscript(k), rest)))
            )
        older, past = self._history(name, now, x.size, taps, dilation)

        def body(c: Index) -> Expr:
            total = Sum(older, product(c, Subscript(older), past)) + product(c, newest, now)
            return total if offset is None else total + offset(c)

        return Signal(size, self.vector(name, size, body), rest and offset)

    def conv_of(
        self, name: str, weight: np.ndarray, bias: np.ndarray | None, dilation: int = 1
    ) -> Callable[[Signal], Signal]:
        """Declares the tensors `name.weight` and `name.bias`, and returns their convolution."""
        kernel = self.weight(f"{name}.weight", weight)
        added = None if bias is None else self.weight(f"{name}.bias", bias).__call__
        return lambda x: self.conv(name, x, kernel.__call__, weight.shape, added, dilation)

    def conv2d(
        self, name: str, x: Signal, weight: np.ndarray, bias: np.ndarray, *steps: int
    ) -> Signal:
        """Causal in time, and strided along the features, each of which holds its filters in turn.

        The weight is `[out, in, time, features]`. `steps` are the dilation, the stride, the padding
        before the first feature, and the features of the result.
        """
        assert not self.warms_up
        (size, width, taps, span), (dilation, stride, padding, features) = weight.shape, steps
        kernel, added = self.weight(f"{name}.weight", weight), self.weight(f"{name}.bias", bias)
        c, j, p, f = map(self.index, "cjpf", (size, width, span, features))
        feature = Subscript(f).times(stride).plus(Subscript(p, -padding))

        def product(tap: Index | int, read: Reader) -> Expr:
            term = kernel(c, j, tap, p) * read(feature.times(width).plus(Subscript(j)))
            return Sum(p, Sum(j, term))

        total = product(taps - 1, x.now) + added(c)
        if taps > 1:
            older, past = self._history(name, x.now, x.size, taps, dilation)
            total = Sum(older, product(older, past)) + total
        made = self.builder.let(self.builder.name(name), [f, c], total)
        flat = f"{name}.flat", features * size
        return self.let(*flat, lambda n: made(*unravel(Subscript(n), (features, size))))

    def normalised(self, name: str, x: Signal, tensors: dict[str, np.ndarray]) -> Signal:
        """Batch normalisation. Tensors that are shorter than the signal repeat."""
        read = {key: self.weight(f"{name}.{key}", values) for key, values in tensors.items()}

        def body(c: Index, value: Reader) -> Expr:
            at = Subscript(c).modulo(len(tensors["mean"]))
            gain = read["weight"](at) if "weight" in read else literal(1)
            scale = gain / sqrt(read["variance"](at) + read["epsilon"]())
            scaled = (value(c) - read["mean"](at)) * scale
            return scaled + read["bias"](at) if "bias" in read else scaled

        return self.let(name, x.size, body, x)

    def reduced(self, name: str, x: Signal, reducer: str) -> Signal:
        """The sum or the `maxof` of all channels, in every channel."""
        j = self.index("j", x.size)

        def body(_: Index, read: Reader) -> Expr:
            return Sum(j, read(j)) if reducer == "sum" else ir.Extreme(reducer, j, read(j))

        return self.let(name, x.size, body, x)

    def state(self, name: str) -> Ref:
        return self.builder.state(self.builder.name(name))

    def vector(self, name: str, size: int, body: Callable[[Index], Expr]) -> Reader:
        c = self.index("c", size)
        return self.builder.let(self.builder.name(name), [c], body(c)).__call__

    def index(self, letter: str, size: int) -> Index:
        return self.builder.index(letter, size)

    def _history(
        self, name: str, now: Reader, size: int, taps: int, dilation: int
    ) -> tuple[Index, Reader]:
        """The index of the taps before the newest, and a reader of what that tap meets."""
        length = (taps - 1) * dilation
        r, c, k = self.index("r", length), self.index("c", size), self.index("k", taps - 1)
        past = self.state(f"{name}.past")
        moved = where(IndexValue(r), past(Subscript(r, -1), c), now(c))
        self.builder.update(past.name, [r, c], moved)
        return k, lambda at: past(Subscript(k).times(-dilation).plus(length - 1), at)
