"""Streams random graphs with several rates and with look-ahead, and holds them to ONNX Runtime.

python tests/support/random_rates.py FIRST LAST [--backend numba]

Each graph has to match from its first row, at the latency that its refusal names.
"""

import math
import random
import re
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper
from onnx_graphs import is_close, noise, session_of

import recir
import recir.onnx

END = 2**62
LONGEST_PERIOD, HIGHEST_RATE = 24, 6
STEP = """step (h, row) => (float{0} g, float{0} out) {{
    s = Add(h, row)  g = Tanh(s)  out = Sub(g, h)
}}"""
PASS = """pass (int64 i, bool going, old) => (more, new, out) {{
    row = Gather({}, i)  s = Add(old, row)  new = Tanh(s)  out = Neg(new)  more = Identity(going)
}}"""


class Signal(NamedTuple):
    """A tensor `[batch, channels, time]`."""

    name: str
    channels: int
    rate: Fraction  # positions for each one of the input


class _Maker:
    """Each move takes a signal and returns another. No node knows the length of the sequence."""

    def __init__(self, seed):
        self.rng, self.values = random.Random(seed), np.random.default_rng(seed)
        self.batch, self.nodes, self.stored = self.rng.choice([1, 1, 2]), [], []
        self.signals = [Signal("x", self.rng.randint(1, 3), Fraction(1))]
        self.period = 1
        self.span = 0  # input positions, more than all moves together can take off

    def add(self, op, *operands, results=1, **attributes):
        names = [o if isinstance(o, str) else self.fixed(o) for o in operands]
        outputs = [f"{op}.{len(self.nodes)}.{k}" for k in range(results)]
        self.nodes.append(helper.make_node(op, names, outputs, **attributes))
        return outputs[-1]

    def fixed(self, value):
        """A tuple is the shape of random weights."""
        array = noise(self.values, value) if isinstance(value, tuple) else np.asarray(value)
        self.stored.append(numpy_helper.from_array(array, name := f"c{len(self.stored)}"))
        return name

    def length(self, name):
        return self.add("Shape", name, start=2)

    def factor(self, x, is_down):
        """By which the rate may change."""
        if not is_down:
            return self.rng.choice([n for n in (1, 2, 2, 3, 4) if x.rate * n <= HIGHEST_RATE])
        periods = {n: math.lcm(self.period, (x.rate / n).denominator) for n in (1, 2, 3, 4)}
        return self.rng.choice([n for n in (1, 2, 2, 3, 4) if periods[n] <= LONGEST_PERIOD])

    def window(self, x):
        kernel, dilation = self.rng.randint(1, 5), self.rng.choice([1, 1, 2, 3])
        reach = (kernel - 1) * dilation
        pads = [self.rng.choice([0, reach, reach // 2, self.rng.randint(0, reach)]) for _ in "ab"]
        return kernel, {"dilations": [dilation], "pads": pads}

    def conv(self, x):
        (kernel, geometry), stride = self.window(x), self.factor(x, True)
        if self.rng.random() < 0.15:
            geometry = {"auto_pad": self.rng.choice(["SAME_UPPER", "SAME_LOWER"])}
            kernel = max(kernel, stride)
        group, each = self.rng.choice([1, x.channels]), self.rng.randint(1, 2)
        weights = (group * each, x.channels // group, kernel), (group * each,)
        name = self.add("Conv", x.name, *weights, group=group, strides=[stride], **geometry)
        return Signal(name, group * each, x.rate / stride)

    def transposed(self, x):
        (kernel, geometry), stride = self.window(x), self.factor(x, False)
        channels, extra = self.rng.randint(1, 3), [self.rng.randrange(stride)]
        operands = x.name, (x.channels, channels, kernel), (channels,)
        name = self.add(
            "ConvTranspose", *operands, strides=[stride], output_padding=extra, **geometry
        )
        return Signal(name, channels, x.rate * stride)

    def pool(self, x):
        kernel, stride = self.rng.randint(1, 4), self.factor(x, True)
        op, more = self.rng.choice(
            [("MaxPool", {"ceil_mode": int(kernel >= stride)}), ("MaxPool", {}), ("LpPool", {})]
            + [("AveragePool", {"count_include_pad": n}) for n in (0, 1)]
        )
        pads = [self.rng.randrange(kernel), 0 if more.get("ceil_mode") else kernel // 2]
        name = self.add(op, x.name, kernel_shape=[kernel], strides=[stride], pads=pads, **more)
        return x._replace(name=name, rate=x.rate / stride)

    def resize(self, x):
        # Powers of two, since ONNX Runtime rounds any other coordinate.
        up, down = self.factor(x, False), self.rng.choice([1, 1, self.factor(x, True)])
        down, mode = 1 if down == 3 else down, self.rng.choice(["nearest", "linear"])
        coordinates = self.rng.choice(["asymmetric", "half_pixel", "pytorch_half_pixel"])
        rounding = self.rng.choice(["floor", "ceil", "round_prefer_floor"])
        given = {"mode": mode, "coordinate_transformation_mode": coordinates}
        if up == 3:
            coordinates, rounding, down = "asymmetric", "floor", 1
            given["coordinate_transformation_mode"] = coordinates
        operands = ["", np.float32([1, 1, up / down])]
        if down == 1 and self.rng.randrange(2):
            operands = ["", "", self.add("Mul", self.add("Shape", x.name), [1, 1, up])]
        name = self.add("Resize", x.name, *operands, nearest_mode=rounding, **given)
        return x._replace(name=name, rate=x.rate * up / down)

    def interpolate(self, x):
        """Linearly, as PyTorch's dynamo exporter spells it out."""
        up, count = self.factor(x, False), self.add("Squeeze", self.length(x.name))
        results = self.add("Cast", self.add("Range", 0, self.add("Mul", count, up), 1), to=1)
        half, rows = np.float32(0.5), self.add("Transpose", x.name, perm=[2, 0, 1])
        scaled = self.add("Mul", self.add("Add", results, half), np.float32(1 / up))
        at = self.add("Clip", self.add("Sub", scaled, half), np.float32(0))
        below = self.add("Cast", at, to=7)
        above = self.add("Clip", self.add("Add", below, 1), "", self.add("Sub", count, 1))
        picks = (self.add("GatherND", rows, self.add("Unsqueeze", k, [1])) for k in (below, above))
        low, high = (self.add("Transpose", each, perm=[1, 2, 0]) for each in picks)
        share = self.add("Sub", at, self.add("Cast", below, to=1))
        name = self.add("Add", low, self.add("Mul", self.add("Sub", high, low), share))
        return x._replace(name=name, rate=x.rate * up)

    def windows(self, x):
        """The mean of windows that are gathered, as `unfold` is spelt out."""
        size, step = self.rng.randint(1, 4), self.factor(x, True)
        limit = self.add("Sub", self.add("Squeeze", self.length(x.name)), size - 1)
        starts = self.add("Unsqueeze", self.add("Range", 0, limit, step), [1])
        at, axis = self.add("Add", starts, np.arange(size)), self.rng.choice([2, 3])
        at = self.add("Transpose", at) if axis == 2 else at
        name = self.add("ReduceMean", self.add("Gather", x.name, at, axis=2), [axis], keepdims=0)
        return x._replace(name=name, rate=x.rate / step)

    def stft(self, x):
        size, step = self.rng.choice([2, 4, 6]), self.factor(x, True)
        mono = self.add("Transpose", self.add("Conv", x.name, (1, x.channels, 1)), perm=[0, 2, 1])
        frames = self.add("Reshape", self.add("STFT", mono, step, (size,), size), [0, 0, -1])
        return Signal(self.add("Transpose", frames, perm=[0, 2, 1]), size + 2, x.rate / step)

    def fold(self, x):
        """Time into channels, after a cut or a pad to a multiple."""
        group, length = self.factor(x, True), self.length(x.name)
        if x.channels * group > 12:
            return x
        more, way = self.add("Mod", self.add("Neg", length), [group]), self.rng.randrange(3)
        if way == 0:
            end = self.add("Mul", self.add("Div", length, [group]), [group])
            whole = self.add("Slice", x.name, [0], end, [2])
        elif way == 1:
            shape = self.add("Concat", [self.batch, x.channels], more, axis=0)
            whole = self.add("Concat", x.name, self.add("ConstantOfShape", shape), axis=2)
        else:
            whole = self.add("Pad", x.name, self.add("Concat", [0] * 5, more, axis=0))
        count = self.rng.choice([[-1], self.add("Div", self.length(whole), [group])])
        shape = self.add("Concat", [0, 0], count, [group], axis=0)
        apart = self.add("Transpose", self.add("Reshape", whole, shape), perm=[0, 1, 3, 2])
        name = self.add("Reshape", apart, [0, x.channels * group, -1])
        return Signal(name, x.channels * group, x.rate / group)

    def unfold(self, x):
        group = self.factor(x, False)
        wide = self.add("Conv", x.name, (x.channels * group, x.channels, 1))
        apart = self.add("Reshape", wide, [0, x.channels, group, -1])
        name = self.add("Reshape", self.add("Transpose", apart, perm=[0, 1, 3, 2]), [0, 0, -1])
        return x._replace(name=name, rate=x.rate * group)

    def pad(self, x):
        mode = self.rng.choice(["constant", "constant", "edge", "edge", "reflect"])
        before, after = self.rng.choices([0, 1, 2, 5] + [-1] * (mode == "constant"), k=2)
        fill = np.float32(self.rng.choice([0, 1.5]))
        return x._replace(
            name=self.add("Pad", x.name, [0, 0, before, 0, 0, after], fill, mode=mode)
        )

    def slice(self, x):
        step, start, end = self.factor(x, True), self.rng.randint(0, 3), self.rng.choice([END, -2])
        name = self.add("Slice", x.name, [start], [end], [2], [step])
        return x._replace(name=name, rate=x.rate / step)

    def unary(self, x):
        return x._replace(name=self.add(self.rng.choice(["Tanh", "Sigmoid", "Cos"]), x.name))

    def merge(self, x):
        """With an earlier signal of that rate. The longer one loses its end."""
        y = self.rng.choice([y for y in self.signals if y.rate == x.rate])
        end = self.add("Min", self.length(x.name), self.length(y.name))
        names = [self.add("Slice", each.name, [0], end, [2]) for each in (x, y)]
        if x.channels == y.channels:
            return x._replace(name=self.add(self.rng.choice(["Add", "Mul"]), *names))
        return Signal(self.add("Concat", *names, axis=1), x.channels + y.channels, x.rate)

    def mean(self, x):
        """The mean so far."""
        total = self.add("CumSum", x.name, 2, exclusive=self.rng.randrange(2))
        limit = self.add("Add", self.add("Squeeze", self.length(x.name)), 1)
        counts = self.add("Cast", self.add("Range", 1, limit, 1), to=1)
        return x._replace(name=self.add("Div", total, counts))

    def recurrence(self, x):
        rows, start = self.add("Transpose", x.name, perm=[2, 0, 1]), (self.batch, x.channels)
        op, gates = self.rng.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4), ("Scan", 0), ("Loop", 0)])
        if op == "Scan":
            body = onnx.parser.parse_graph(STEP.format(list(start)))
            rows = self.add(op, start, rows, results=2, num_scan_inputs=1, body=body)
        elif op == "Loop":
            body = onnx.parser.parse_graph(PASS.format(f'"{rows}"'))
            count = self.add("Squeeze", self.length(x.name))
            rows = self.add(op, count, True, start, results=2, body=body)
        else:
            size = gates * x.channels
            weights = (1, size, x.channels), (1, size, x.channels), (1, 2 * size)
            ends = self.rng.choice(["", "", np.int32([self.rng.randint(2, 9)] * self.batch)])
            rows = self.add(op, rows, *weights, ends, (1, *start), hidden_size=x.channels)
            rows = self.add("Squeeze", rows, [1])
        return x._replace(name=self.add("Transpose", rows, perm=[1, 2, 0]))

    def grow(self):
        moves = "conv conv conv transposed transposed pool resize stft fold unfold pad pad slice"
        moves += " unary merge merge merge mean recurrence recurrence interpolate windows"
        for move in self.rng.choices(moves.split(), k=self.rng.randint(1, 7)):
            x = self.rng.choice([self.signals[-1]] * 5 * len(self.signals) + self.signals)
            self.signals.append(y := getattr(self, move)(x))
            self.period = math.lcm(self.period, y.rate.denominator)
            self.span += math.ceil(14 / min(x.rate, y.rate))


def random_graph(seed):
    """The model, an input for it, and the rate of each output."""
    (maker := _Maker(seed)).grow()
    outputs = dict.fromkeys([maker.signals[-1], *maker.rng.choices(maker.signals[1:], k=seed % 2)])
    length = maker.period * (maker.span // maker.period + 6)
    is_fixed = maker.rng.random() < 0.3
    length += maker.rng.choice([0, maker.rng.randrange(maker.period)]) * is_fixed
    shape = [maker.batch, maker.signals[0].channels]
    declared = helper.make_tensor_value_info("x", 1, [*shape, length if is_fixed else "time"])
    results = [helper.make_tensor_value_info(y.name, 1, None) for y in outputs]
    made = helper.make_graph(maker.nodes, "random", [declared], results, maker.stored)
    model = helper.make_model(made, ir_version=8, opset_imports=[helper.make_opsetid("", 19)])
    return model, noise(maker.values, (*shape, length)), [y.rate for y in outputs]


def least_latency(model, time):
    """What the refusal names, or 0."""
    try:
        recir.onnx.load(model, time=time, state={}, backend="reference")
    except recir.UsageError as error:
        if found := re.search(r"give latency=(\d+)", str(error)):
            return int(found[1])
        raise
    return 0


def by_token(signal, positions):
    """`[batch, channels, time]` as time-major rows of that many positions."""
    whole = signal[..., : signal.shape[2] // positions * positions]
    return whole.transpose(2, 0, 1).reshape(-1, positions * signal.shape[0] * signal.shape[1])


def outcome(seed, backend="reference"):
    model, x, rates = random_graph(seed)
    try:
        least = least_latency(model, {"x": 2})
    except recir.UsageError as error:
        assert "exactly one row for each token" in str(error), error
        least = 1  # with a latency, an output may be longer than its rows
    latency = least + (seed % 5 == 0)
    layer = recir.onnx.load(model, time={"x": 2}, latency=latency, state={}, backend=backend)
    period = layer.recurrence.input_widths[0] // x[..., 0].size
    rows = layer.run(layer.init(), by_token(x, period))
    offline = session_of(model).run(None, {"x": x})
    parts = [by_token(y, int(rate * period)) for y, rate in zip(offline, rates, strict=True)]
    assert len(rows) > latency == layer.latency and not rows[:latency].any()
    assert is_close(rows[latency:], np.hstack([part[: len(rows) - latency] for part in parts]))
    return f"{'several rates' if {period, *rates} != {1} else 'one rate'}{', late' * bool(least)}"


if __name__ == "__main__":
    from capped import run_seeds

    raise SystemExit(run_seeds(outcome, __doc__))
