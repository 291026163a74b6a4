"""Random valid graphs, which lean on data movement, windows and cells."""

import contextlib
import math
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_graphs import noise

LENGTH = 7  # of time; no other size is drawn this large


class _Maker:
    """Each method adds nodes that read `x`, and returns the last one's result."""

    def __init__(self, seed):
        self.rng, self.values = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.stored, self.types, self.live = [], {}, {}, []

    def given(self, name, shape):
        self.types[name] = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)
        self.live.append(name)
        return name

    def shape(self, x):
        return [dim.dim_value for dim in self.types[x].tensor_type.shape.dim]

    def fixed(self, value):
        """A tuple is the shape of random weights."""
        array = noise(self.values, value) if isinstance(value, tuple) else np.asarray(value)
        name = f"_c{len(self.stored)}"
        self.stored[name] = tensor = numpy_helper.from_array(array, name)
        self.types[name] = helper.make_tensor_type_proto(tensor.data_type, array.shape)
        return name

    def add(self, op, *operands, **attributes):
        names = [o if isinstance(o, str) else self.fixed(o) for o in operands]
        node = helper.make_node(op, names, [name := f"/{op}.{len(self.nodes)}"], **attributes)
        types = {n: self.types[n] for n in names if n}
        data = {n: self.stored[n] for n in names if n in self.stored}
        schema = onnx.defs.get_schema(op, 17)
        self.types |= onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        shape = self.shape(name)
        if not shape or min(shape) < 1 or math.prod(shape) > 3000 or len(shape) > 5:
            raise ValueError("an empty or a large result")
        self.nodes.append(node)
        return name

    def axis(self, x):
        axis = self.rng.randrange(len(self.shape(x)))
        return axis, self.shape(x)[axis]

    def unary(self, x):
        return self.add(self.rng.choice(["Tanh", "Sigmoid", "Relu", "Neg", "Elu", "Softplus"]), x)

    def binary(self, x):
        alike = [y for y in self.live if self.shape(y) == self.shape(x)]
        weights = tuple(1 if n == LENGTH else self.rng.choice([n, 1]) for n in self.shape(x))
        other = self.rng.choice([*alike, weights])
        return self.add(self.rng.choice(["Add", "Sub", "Mul", "Max", "PRelu"]), x, other)

    def transpose(self, x):
        rank = len(self.shape(x))
        return self.add("Transpose", x, perm=self.rng.sample(range(rank), rank))

    def reshape(self, x):
        shape, (axis, size) = self.shape(x), self.axis(x)
        factor = self.rng.choice([n for n in range(1, size + 1) if size % n == 0])
        split = [*shape[:axis], factor, size // factor, *shape[axis + 1 :]]
        wanted = self.rng.choice([split, [*shape[:axis], -1, *shape[axis + 2 :]]])
        if -1 not in wanted and LENGTH in wanted:
            wanted[wanted.index(LENGTH)] = -1
        return self.add("Reshape", x, wanted)

    def slice(self, x):
        (axis, size), step = self.axis(x), self.rng.choice([1, 1, 1, 2, -1])
        start, end = self.rng.randrange(-size, size), self.rng.choice([step * 2**40, -1, -2, size])
        return self.add("Slice", x, [self.rng.choice([0, start])], [end], [axis], [step])

    def pad(self, x):
        (axis, size), pads = self.axis(x), [0] * 2 * len(self.shape(x))
        mode = self.rng.choice(["constant", "constant", "reflect", "edge"])
        amounts = [n for n in (0, 0, 1, 2) if n < size] + [-1] * (mode == "constant" and size > 2)
        pads[axis], pads[axis + len(pads) // 2] = self.rng.choices(amounts, k=2)
        return self.add("Pad", x, pads, np.float32(self.rng.choice([0, 0, 1.5])), mode=mode)

    def shift(self, x):
        (axis, _), shape, count = self.axis(x), self.shape(x), self.rng.randint(1, 3)
        shape[axis] = count
        longer = self.add("Concat", tuple(shape), x, axis=axis)
        return self.add("Slice", longer, [0], [-count], [axis])

    def concat(self, x):
        axis, _ = self.axis(x)
        rest = {y: [n for k, n in enumerate(self.shape(y)) if k != axis] for y in self.live}
        rank = len(self.shape(x))
        alike = [y for y in self.live if rest[y] == rest[x] and len(self.shape(y)) == rank]
        return self.add("Concat", x, *self.rng.choices(alike, k=self.rng.randint(1, 2)), axis=axis)

    def gather(self, x):
        axis, size = self.axis(x)
        picked = self.rng.choices(range(-size, size), k=self.rng.choice([1, 3, 30]))
        return self.add("Gather", x, self.rng.choice([picked, picked[0]]), axis=axis)

    def scatter(self, x):
        size = self.shape(x)[0]
        places = self.rng.sample(range(size), self.rng.randint(1, size))
        updates = self.unary(self.add("Gather", x, places[::-1]))
        return self.add("ScatterND", x, np.array(places)[:, None], updates)

    def tile(self, x):
        return self.add("Tile", x, [self.rng.choice([1, 1, 2]) for _ in self.shape(x)])

    def matmul(self, x):
        if len(self.shape(x)) == 2 and self.rng.random() < 0.3:
            return self.add("Gemm", x, x, transB=1, alpha=0.5)
        return self.add("MatMul", x, (self.shape(x)[-1], self.rng.choice([1, 2, 5, 17])))

    def reduce(self, x):
        op = self.rng.choice(["ReduceMean", "ReduceMax", "ReduceL2", "ReduceLogSumExp"])
        return self.add(op, x, axes=[self.axis(x)[0]], keepdims=self.rng.randrange(2))

    def normalise(self, x):
        (axis, _), shape = self.axis(x), self.shape(x)
        match self.rng.randrange(3):
            case 0:
                return self.add(self.rng.choice(["Softmax", "LogSoftmax"]), x, axis=axis)
            case 1:
                return self.add("LayerNormalization", x, (shape[-1],), epsilon=0.1)
        each = (shape[1],)
        return self.add("BatchNormalization", x, each, each, each, np.full(each, 2, np.float32))

    def cumsum(self, x):
        flags = {name: int(self.rng.random() < 0.3) for name in ("exclusive", "reverse")}
        return self.add("CumSum", x, self.axis(x)[0], **flags)

    def _geometry(self, x):
        pick, sizes = self.rng.choice, self.shape(x)[2:]
        kernels, dilations = ([pick([1, 1, 2, 3]) for _ in sizes] for _ in range(2))
        strides = [1 if size == LENGTH else pick([1, 1, 2, 3]) for size in sizes]
        reaches = [(k - 1) * d for k, d in zip(kernels, dilations, strict=True)]
        before = [pick([r, r, r, r // 2, 0]) for r in reaches]
        after = [pick([r - b, r - b, b]) for r, b in zip(reaches, before, strict=True)]
        if any(n + a + b <= r for n, a, b, r in zip(sizes, after, before, reaches, strict=True)):
            raise ValueError("no window fits")
        return kernels, {"dilations": dilations, "strides": strides, "pads": before + after}

    def conv(self, x):
        (kernels, geometry), channels = self._geometry(x), self.shape(x)[1]
        group, each = self.rng.choice([1, channels]), self.rng.randint(1, 3)
        op, filters = "Conv", (group * each, channels // group)
        if self.rng.random() < 0.3:
            op, filters = "ConvTranspose", (channels, each)
            geometry["pads"] = geometry["pads"][len(kernels) :] + geometry["pads"][: len(kernels)]
        return self.add(op, x, (*filters, *kernels), (group * each,), group=group, **geometry)

    def pool(self, x):
        kernels, geometry = self._geometry(x)
        pads = [min(pad, k - 1) for pad, k in zip(geometry["pads"], kernels * 2, strict=True)]
        shared = {"kernel_shape": kernels, "pads": pads, "strides": geometry["strides"]}
        if self.rng.randrange(2):
            return self.add("MaxPool", x, **shared)
        return self.add("AveragePool", x, count_include_pad=self.rng.randrange(2), **shared)

    def cell(self, x):
        op, gates = self.rng.choice([("RNN", 1), ("GRU", 3), ("LSTM", 4)])
        direction = self.rng.choice(["forward", "forward", "reverse", "bidirectional"])
        ways, units = 1 + (direction == "bidirectional"), self.rng.choice([2, 3, 16])
        (_, batch, width), rows = self.shape(x), gates * units
        weights = (ways, rows, width), (ways, rows, units), (ways, 2 * rows)
        start = ["", (ways, batch, units)] * self.rng.randrange(2)
        late = {"linear_before_reset": self.rng.randrange(2)} if op == "GRU" else {}
        return self.add(op, x, *weights, *start, direction=direction, hidden_size=units, **late)

    def grow(self, count):
        moves = "unary binary binary transpose reshape slice pad shift concat gather scatter tile"
        moves += " matmul reduce normalise cumsum conv conv conv pool cell cell"
        for _ in range(count):
            x = self.rng.choice([self.live[-1]] * 3 * len(self.live) + self.live)
            for move in self.rng.choices(moves.split(), k=10):
                with contextlib.suppress(
                    ValueError, IndexError, onnx.shape_inference.InferenceError
                ):
                    self.live.append(getattr(self, move)(x))
                    break
        return self.live[-1]

    def model(self, inputs, outputs):
        declared = [helper.make_tensor_value_info(n, 1, shape) for n, shape in inputs.items()]
        results = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        made = helper.make_graph(self.nodes, "random", declared, results, self.stored.values())
        return helper.make_model(made, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def step_graph(seed):
    """A graph with a cache that it shifts along one axis, and its `state=`."""
    maker = _Maker(seed)
    shape = [maker.rng.choice([1, 2, 3, 4, 6]) for _ in range(maker.rng.randint(2, 4))]
    axis, held = maker.rng.randrange(len(shape)), list(shape)
    held[axis] = maker.rng.randint(1, 5)
    fresh = maker.unary(maker.given("x", shape))
    joined = maker.add("Concat", maker.given("cache", held), fresh, axis=axis)
    kept = maker.add("Slice", joined, [shape[axis]], [2**31], [axis])
    maker.live.append(joined)
    y = maker.grow(maker.rng.randint(2, 8))
    return maker.model({"x": shape, "cache": held}, [y, kept]), {"cache": kept}


def sequence_graph(seed):
    """A graph that may or may not be causal, and its time axis."""
    maker = _Maker(seed)
    shape = [maker.rng.randint(1, 4) for _ in range(maker.rng.randint(3, 4))]
    axis = maker.rng.choice([0, 2, 2, 1])
    shape[axis] = LENGTH
    maker.given("x", shape)
    y = maker.grow(maker.rng.randint(1, 5))
    shape[axis] = maker.rng.choice([LENGTH, "time"])
    return maker.model({"x": shape}, [y]), axis
