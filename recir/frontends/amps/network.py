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
from recir.formats import frames, sample_rates
from recir.frontends.amps.rational import tanh
from recir.frontends.language.warnings import QUIET_KEY
from recir.ir import Expr, Index, IndexValue, Ref, Subscript, Sum
from recir.ir.builder import subscript
from recir.ir.functions import literal, sigmoid, sqrt, unravel, where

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
        self.starts: dict[str, str] = {}  # the tensor that each recurrent state starts from
        self.rate: int | None = None
        self._builder, self._warms_up = ir.Builder(), warms_up

    def input(self, size: int) -> Signal:
        x = self._builder.input(self._builder.name("x"), [self._index("c", size)], "x")
        return Signal(size, lambda at: x(at), (lambda _: literal(0)) if self._warms_up else None)

    def output(self, signal: Signal) -> None:
        c = self._index("c", signal.size)
        self._builder.output(self._builder.name("y"), [c], signal.now(c))

    def node(self) -> ir.Node:
        rate = {sample_rates.KEY: self.rate} if self.rate else {}
        return self._builder.node(prose={QUIET_KEY: True, frames.KEY: [1, 1], **rate})

    def weight(self, name: str, values: np.ndarray) -> Ref:
        self.weights[name] = values
        indices = [self._index(letter, n) for letter, n in zip("cjkp", values.shape, strict=False)]
        return self._builder.weight(self._builder.name(name), indices, name)

    def slopes(self, name: str, values: np.ndarray) -> Reader:
        """A number for each channel, or one for all."""
        weight = self.weight(name, values.reshape(-1))
        return lambda c: weight(c if values.size > 1 else 0)

    def let(self, name: str, size: int, body: Callable[..., Expr], *signals: Signal) -> Signal:
        """`body` takes the channel's index, and a reader for each signal."""
        now = self._vector(name, size, lambda c: body(c, *(each.now for each in signals)))
        if not self._warms_up:
            return Signal(size, now, None)
        rests = [each.rest for each in signals]
        return Signal(size, now, self._vector(f"{name}.rest", size, lambda c: body(c, *rests)))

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
        j, per_group = self._index("j", width), size * width // x.size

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
            k = self._index("k", taps)
            now = self._vector(f"{name}.change", x.size, lambda c: x.now(c) - rest(c))
            offset = self._vector(
                f"{name}.rest", size, lambda c: biased(c, Sum(k, product(c, Subscript(k), rest)))
            )
        older, past = self._history(name, now, x.size, taps, dilation)

        def body(c: Index) -> Expr:
            total = Sum(older, product(c, Subscript(older), past)) + product(c, newest, now)
            return total if offset is None else total + offset(c)

        return Signal(size, self._vector(name, size, body), rest and offset)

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
        assert not self._warms_up
        (size, width, taps, span), (dilation, stride, padding, features) = weight.shape, steps
        kernel, added = self.weight(f"{name}.weight", weight), self.weight(f"{name}.bias", bias)
        c, j, p, f = map(self._index, "cjpf", (size, width, span, features))
        feature = Subscript(f).times(stride).plus(Subscript(p, -padding))

        def product(tap: Index | int, read: Reader) -> Expr:
            term = kernel(c, j, tap, p) * read(feature.times(width).plus(Subscript(j)))
            return Sum(p, Sum(j, term))

        total = product(taps - 1, x.now) + added(c)
        if taps > 1:
            older, past = self._history(name, x.now, x.size, taps, dilation)
            total = Sum(older, product(older, past)) + total
        made = self._builder.let(self._builder.name(name), [f, c], total)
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

    def lstm(self, name: str, x: Signal, tensors: dict[str, np.ndarray]) -> Signal:
        """`weight` is `[4 * size, in + size]`, for the gates i, f, g, o. `h` and `c` start it."""
        read = {key: self.weight(f"{name}.{key}", values) for key, values in tensors.items()}
        size = len(tensors["bias"]) // 4
        c, hidden, cell = self._index("c", size), *(self._state(f"{name}.{key}") for key in "hc")
        fed, back = self._gates(name, x, hidden, size, read["weight"], read["bias"].__call__)
        i, f, g, o = (
            fed.part(n * size, size).now(c) + back.part(n * size, size).now(c) for n in range(4)
        )
        new_cell = self._vector(
            f"{name}.cell", size, lambda _: sigmoid(f) * cell(c) + sigmoid(i) * tanh(g)
        )
        new_hidden = self._vector(name, size, lambda _: sigmoid(o) * tanh(new_cell(c)))
        for key, state, new in ("h", hidden, new_hidden), ("c", cell, new_cell):
            self._builder.update(state.name, [c], new(c))
            if key in read:
                self._builder.init(state.name, [c], read[key](c))
                self.starts[state.name] = f"{name}.{key}"
        return Signal(size, new_hidden, read["h"].__call__ if self._warms_up else None)

    def gru(self, name: str, x: Signal, weight: np.ndarray, bias: np.ndarray) -> Signal:
        """Keras's. `weight` is `[3 * size, in + size]` and `bias` is `[2, 3 * size]`."""
        assert not self._warms_up
        matrix, added = self.weight(f"{name}.weight", weight), self.weight(f"{name}.bias", bias)
        size = len(weight) // 3
        c, hidden = self._index("c", size), self._state(f"{name}.h")
        fed, back = self._gates(name, x, hidden, size, matrix, lambda at: added(0, at))
        (xz, xr, xn), (hz, hr, hn) = (
            [each.part(n * size, size).now(c) for n in range(3)] for each in (fed, back)
        )
        bz, br, bn = (added(1, Subscript(c, n * size)) for n in range(3))
        keep, fresh = sigmoid(xz + bz + hz), tanh(xn + sigmoid(xr + br + hr) * (hn + bn))
        new = self._vector(name, size, lambda _: (1 - keep) * fresh + keep * hidden(c))
        self._builder.update(hidden.name, [c], new(c))
        return Signal(size, new, None)

    def reduced(self, name: str, x: Signal, reducer: str) -> Signal:
        """The sum or the `maxof` of all channels, in every channel."""
        j = self._index("j", x.size)

        def body(_: Index, read: Reader) -> Expr:
            return Sum(j, read(j)) if reducer == "sum" else ir.Extreme(reducer, j, read(j))

        return self.let(name, x.size, body, x)

    def _gates(
        self, name: str, x: Signal, hidden: Ref, size: int, weight: Ref, bias: Reader
    ) -> tuple[Signal, Signal]:
        """What the input and what the state add to the gates."""
        count = self.weights[f"{name}.weight"].shape[0]
        j, m = self._index("j", x.size), self._index("j", size)
        fed = self._vector(
            f"{name}.fed", count, lambda g: Sum(j, weight(g, j) * x.now(j)) + bias(g)
        )
        back = self._vector(
            f"{name}.back", count, lambda g: Sum(m, weight(g, Subscript(m, x.size)) * hidden(m))
        )
        return Signal(count, fed, None), Signal(count, back, None)

    def _history(
        self, name: str, now: Reader, size: int, taps: int, dilation: int
    ) -> tuple[Index, Reader]:
        """The index of the taps before the newest, and a reader of what that tap meets."""
        length = (taps - 1) * dilation
        r, c, k = self._index("r", length), self._index("c", size), self._index("k", taps - 1)
        past = self._state(f"{name}.past")
        moved = where(IndexValue(r), past(Subscript(r, -1), c), now(c))
        self._builder.update(past.name, [r, c], moved)
        return k, lambda at: past(Subscript(k).times(-dilation).plus(length - 1), at)

    def _state(self, name: str) -> Ref:
        return self._builder.state(self._builder.name(name))

    def _vector(self, name: str, size: int, body: Callable[[Index], Expr]) -> Reader:
        c = self._index("c", size)
        return self._builder.let(self._builder.name(name), [c], body(c)).__call__

    def _index(self, letter: str, size: int) -> Index:
        return self._builder.index(letter, size)
