"""Graphs of one op, with a random opset, type, shape and attributes. Some are not valid.

Each operand that holds data is at random an input, an initializer or the result of a `Constant`,
since the importer lowers the first two, and folds the last two.
"""

import math
import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

TYPES = ["float"] * 6 + ["int64", "int32", "int32", "uint8", "int8", "bool"]
UNARY = """Abs Ceil Celu Elu Erf Floor Gelu HardSigmoid HardSwish IsInf LeakyRelu Mish Neg Not Relu
    Round Selu Shrink Sign Softsign ThresholdedRelu BitwiseNot"""
BINARY = """Add And BitwiseAnd BitwiseXor Div Equal Greater LessOrEqual Max Mean Min Mod Mul Or
    PRelu Sub Sum Xor"""
ALONG_AN_AXIS = "ArgMax ArgMin Flatten Hardmax LogSoftmax LpNormalization Softmax"
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"
FLAGS = """ceil_mode count_include_pad detect_negative exclude_outside exclusive fmod input_forget
    keepdims largest linear_before_reset noop_with_empty_axes reverse select_last_index transA
    transB upper"""
FACTORS = "alpha beta bias clip epsilon gamma lambd"
WORDS = {
    "approximate": ["none", "tanh"],
    "nearest_mode": ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"],
    "p": [1, 2],
    "reduction": ["none", "add", "mul", "max", "min"],
    **{name: [0, 1] for name in FLAGS.split()},
    **{name: [0.25, 2.0] for name in FACTORS.split()},
}
PADDINGS = ["NOTSET", "NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]
PLACEMENTS = "asymmetric half_pixel pytorch_half_pixel align_corners half_pixel_symmetric"


class Data(np.ndarray):
    """An operand that need not be a constant."""


class _Maker:
    """Each method gives the operands and the attributes of an op, by the names in its schema."""

    def __init__(self, seed):
        self.rng, self.values = random.Random(seed), np.random.default_rng(seed)
        self.pick, self.results = self.rng.choice, 1
        self.op = self.pick(self.pick(FAMILIES)[1])
        opsets = [
            n for n in (7, 9, 10, 11, 12, 13, 17, 18, 19, 21, 23) if onnx.defs.has(self.op, n)
        ]
        self.opset = self.pick(opsets)
        self.schema = onnx.defs.get_schema(self.op, self.opset)
        kind = self.pick([t for t in TYPES if f"tensor({t})" in self.schema.inputs[0].types])
        self.dtype = np.dtype("float32" if kind == "float" else kind)

    def sizes(self, least=1, most=4):
        return [self.pick([1, 2, 3, 3, 4, 5]) for _ in range(self.rng.randint(least, most))]

    def data(self, shape, dtype=None):
        """Never 0 for integers, and often with ties for floats."""
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind == "f":
            found = self.values.standard_normal(shape) * 2
            found = np.round(found * 2) / 2 if self.rng.random() < 0.2 else found
        elif dtype.kind == "b":
            found = self.values.integers(0, 2, shape)
        else:
            found = self.values.choice([-100, -7, -3, -2, 1, 2, 3, 5, 90], shape)
        return np.asarray(found).astype(dtype).view(Data)

    def spread(self, shape):
        """A shape that broadcasts to this one."""
        return [self.pick([n, n, 1]) for n in shape[self.rng.randint(0, len(shape)) :]]

    def axis(self, shape):
        return self.rng.randrange(-len(shape), len(shape))

    def axes(self, rank, count=None):
        found = self.rng.sample(range(rank), count or self.rng.randint(1, rank))
        return [axis - rank * self.pick([0, 1]) for axis in found]

    def places(self, size, shape):
        return self.values.integers(-size, size, shape).view(Data)

    def unary(self):
        return [self.data(self.sizes(0))], {}

    def binary(self):
        shape = self.sizes(0)
        return [
            self.data(self.pick([shape, self.spread(shape)])),
            self.data(self.spread(shape)),
        ], {}

    def mixed(self):
        shape = self.sizes(0)
        x, other = self.data(shape), self.spread(shape)
        if self.op == "Cast":
            return [abs(x)], {"to": self.pick([1, 2, 3, 5, 6, 7, 9, 10])}
        if self.op == "Pow":
            exponent = self.values.integers(0, 4, other).astype(self.pick(["f4", "i8"]))
            return [x, exponent.view(Data)], {}
        if self.op == "Where":
            dtype = self.pick(["f4", "i8", "i4"])
            return [x, self.data(other, dtype), self.data(self.spread(shape), dtype)], {}
        bounds = {name: self.data([]) for name in ("min", "max") if self.pick([0, 1, 1])}
        return [x], bounds

    def along(self):
        shape = self.sizes()
        x, axis = self.data(shape), self.axis(shape)
        if self.op == "TopK":
            self.results = 2
            count = self.rng.randint(1, shape[axis])
            return [x], {"axis": axis, **({"k": count} if self.opset < 10 else {"K": [count]})}
        return [x], {"axis": axis}

    def reduce(self):
        shape = self.sizes()
        x = self.data(shape, "f4" if self.op == "ReduceLogSumExp" else None)
        if self.op == "ReduceProd":  # ONNX Runtime multiplies integers as doubles
            x = np.sign(x)
        return [x], {"axes": self.axes(len(shape))} if self.pick([0, 1, 1]) else {}

    def reshape(self):
        shape = self.sizes()
        x, rank = self.data(shape), len(shape)
        match self.op:
            case "Squeeze":
                axes = self.axes(rank + 2, 2)
                return [np.expand_dims(x, axes)], self.pick([{"axes": axes}] * 3 + [{}])
            case "Unsqueeze":
                return [x], {"axes": self.axes(rank + 2, 2)}
            case "Reshape":
                return [x], {"shape": self.pick([[0, -1], [-1], shape[::-1], [-1, shape[0], 1]])}
            case "Transpose":
                return [x], self.pick([{}, {"perm": self.rng.sample(range(rank), rank)}])
            case "Expand":
                return [self.data(self.spread(shape))], {"shape": self.spread(shape) or [1]}
            case "Tile":
                return [x], {"repeats": self.sizes(rank, rank)}
            case "Trilu":
                return [x], {"k": self.rng.randint(-3, 3)}
        depth = self.op == "DepthToSpace"
        mode = {"mode": self.pick(["DCR", "CRD"])} if depth and self.opset >= 11 else {}
        return [self.data([2, 8, 2, 4])], {"blocksize": 2, **mode}

    def cut(self):
        shape = self.sizes()
        x, axis, axes = self.data(shape), self.axis(shape), self.axes(len(shape))
        if self.op == "Concat":
            shape[axis] = self.pick([0, 1, 2])
            return [x, self.data(shape), x], {"axis": axis}
        if self.op == "Split":
            self.results, first = 2, self.rng.randint(0, shape[axis])
            equal = {"num_outputs": 2} if self.opset >= 18 else {}
            return [x], {
                "axis": axis,
                **self.pick([equal, {"split": [first, shape[axis] - first]}]),
            }
        if self.op == "Slice":
            ends = [[self.pick([-99, -2, -1, 0, 1, 3, 99]) for _ in axes] for _ in range(2)]
            steps = {"steps": [self.pick([1, 2, -1, -2]) for _ in axes]} if self.opset > 9 else {}
            return [x], {"starts": ends[0], "ends": ends[1], "axes": axes, **steps}
        mode = self.pick(["constant", "edge", "reflect", "wrap"][: 3 + (self.opset >= 19)])
        named = {"axes": axes} if self.opset >= 18 and self.pick([0, 1]) else {}
        pads = [self.pick([0, 0, 1, 2, -1]) for _ in range(2 * len(named.get("axes", shape)))]
        fill = {"constant_value" if self.opset >= 11 else "value": self.data([])}
        return [x], {"pads": pads, "mode": mode, **named, **self.pick([{}, fill])}

    def index(self):
        shape = self.sizes()
        x, axis = self.data(shape), self.axis(shape)
        match self.op:
            case "Gather":
                return [x, self.places(shape[axis], self.sizes(0, 2))], {"axis": axis}
            case "GatherElements":
                fewer = [self.rng.randint(1, n) for n in shape]
                return [x, self.places(shape[axis], fewer)], {"axis": axis}
            case "GatherND":
                skip = self.rng.randrange(len(shape)) if self.opset >= 12 else 0
                at = self.places(shape[skip], [*shape[:skip], *self.sizes(0, 2), 1])
                return [x, np.asarray(at)], {"batch_dims": skip} if skip else {}
            case "ScatterElements":
                one = [1 if k == axis % len(shape) else n for k, n in enumerate(shape)]
                return [x, np.asarray(self.places(shape[axis], one)), self.data(one)], {
                    "axis": axis
                }
            case "ScatterND":
                return [
                    x,
                    np.asarray(self.places(shape[0], [1, 1])),
                    self.data([1, *shape[1:]]),
                ], {}
            case "Compress":
                return [x, self.values.random(shape[axis]) < 0.7], self.pick([{}, {"axis": axis}])
        return [x, np.array(4, self.pick(["i8", "f4"])), self.data([2], "f4")], {"axis": axis}

    def product(self):
        (n, k, m), batch = self.sizes(3, 3), self.sizes(0, 2)
        if self.op == "Gemm":
            return [self.data([n, n]), self.data([n, n]), self.data(self.spread([n, n]))], {}
        if self.op == "Einsum":
            forms = ["...ij,...jk->...ki", "...ij,...jk", "...Ba,...aA", "...ij,...jk->..."]
            operands = [self.data([*batch, n, k]), self.data([*batch, k, m])]
            return operands, {"equation": self.pick(forms)}
        left, right = (
            self.pick([[k], [*batch, n, k]]),
            self.pick([[k], [*self.spread(batch), k, m]]),
        )
        zeros = [self.data([]), self.data(self.pick([[], [m]]))] * (self.op == "MatMulInteger")
        return [self.data(left), self.data(right), *zeros], {}

    def window(self):
        sizes, group = [n + 3 for n in self.sizes(1, 2)], self.pick([1, 2])
        x = self.data([self.pick([1, 2]), 2, *sizes])
        kernel, strides, gaps = ([self.pick([1, 2, 3]) for _ in sizes] for _ in range(3))
        given = {"kernel_shape": kernel, "strides": strides}
        given |= (
            {"dilations": gaps} if "dilations" in self.schema.attributes and gaps[0] < 3 else {}
        )
        given["auto_pad"] = self.pick(PADDINGS)
        if given["auto_pad"].startswith("SAME"):  # where ONNX Runtime follows the standard
            given |= {"kernel_shape": (kernel := [3] * len(sizes))}
            given.pop("dilations", None)
        if given["auto_pad"] in ("NOTSET", ""):
            given["pads"] = [self.rng.randrange(k) for k in kernel * 2]
        if self.op.endswith("Pool"):
            return [x], given
        if self.op == "ConvTranspose":
            longer = {"output_padding": [self.rng.randrange(n) for n in strides]}
            shaped = {"output_shape": [n * step for n, step in zip(sizes, strides, strict=True)]}
            given |= self.pick([{}, longer, shaped])
        filters = self.data([2, 2 // group, *kernel])
        last = [self.data([]), self.data([])] if self.op == "ConvInteger" else [self.data([2])]
        return [x, filters, *last], given | {"group": group}

    def normalise(self):
        shape = [self.pick([1, 2]), 4, *self.sizes(1, 2)]
        x, axis = self.data(shape), self.axis(shape)
        match self.op:
            case "BatchNormalization":
                return [x, *(self.data([4]) for _ in range(3)), abs(self.data([4])) + 1], {}
            case "InstanceNormalization" | "GroupNormalization":
                groups = {"num_groups": 2} if self.op[0] == "G" else {}
                size = 2 if groups and self.opset < 21 else 4
                return [x, self.data([size]), self.data([size])], groups
            case "LRN":
                return [self.data([1, 4, 2, 3])], {"size": self.pick([1, 3, 5])}
            case "LayerNormalization" | "RMSNormalization":
                return [x, self.data(self.spread(shape[axis:]))], {"axis": axis}
        x = self.values.standard_normal([5, 6, 5, 7], np.float32).view(Data)  # with no ties
        return [x], {"axes": self.axes(4)}

    def cell(self):
        gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[self.op]
        direction = self.pick(["forward", "reverse", "bidirectional"])
        ways, (length, batch, width, units) = 1 + (direction[0] == "b"), self.sizes(4, 4)
        self.results, rows = 2 + (gates == 4), gates * units
        extra = {"B": self.data([ways, 2 * rows]), "initial_h": self.data([ways, batch, units])}
        extra["sequence_lens"] = self.values.integers(1, length + 1, batch, np.int32).view(Data)
        if gates == 4:
            extra |= {"initial_c": extra["initial_h"] / 2, "P": self.data([ways, 3 * units])}
        names = ["Tanh", "Sigmoid", "Softsign", "HardSigmoid", "ScaledTanh"]
        extra["activations"] = self.rng.choices(names, k=ways * max(gates - 1, 1))
        given = {name: value for name, value in extra.items() if self.pick([0, 1])}
        if "activations" in given:
            given |= {"activation_alpha": [0.5, 0.25] * 3, "activation_beta": [0.75, 0.5] * 3}
        shapes = [length, batch, width], [ways, rows, width], [ways, rows, units]
        operands = [self.data(shape) / 4 for shape in shapes]
        return operands, given | {"direction": direction, "hidden_size": units}

    def resize(self):
        shape = [1, 2, *(n + 1 for n in self.sizes(2, 2))]
        given = {"mode": self.pick(["nearest", "linear", "cubic"][: 2 + (self.opset >= 11)])}
        if self.dtype.kind != "f":  # the standard does not say how to round an interpolation
            given["mode"] = "nearest"
        given["scales"] = np.float32([1, 1, *self.rng.choices([1, 1, 0.5, 1.5, 2, 4], k=2)])
        if self.opset >= 11:
            given["coordinate_transformation_mode"] = self.pick(PLACEMENTS.split())
            given["roi"] = np.float32([])
            if self.pick([0, 1]):
                given["sizes"] = [1, 2, *(n * self.pick([1, 2]) for n in shape[2:])]
                given["scales"] = np.float32([])
        return [self.data(shape)], given

    def transform(self):
        if self.op == "STFT":
            window = self.pick([{"frame_length": 6}, {"window": self.data([6])}])
            return [self.data([2, 14, 1])], {"frame_step": self.pick([1, 4]), **window}
        shape = [*(n + 1 for n in self.sizes(2, 3)), self.pick([1, 2])]
        given = {"axis": self.pick([1, -2]), "dft_length": self.pick([2, 5, 8])}
        given[self.pick(["inverse", "onesided"])] = 1
        return [self.data(shape)], {k: v for k, v in given.items() if self.pick([0, 1])}

    def quantise(self):
        shape = self.sizes()
        x, axis = self.data(shape), self.axis(shape)
        if self.op == "DynamicQuantizeLinear":
            self.results = 3
            return [x], {}
        each = [shape[axis]] * (self.opset >= 13 and self.pick([0, 1]))
        codes = self.dtype if self.op[0] == "D" else self.pick(["i1", "u1"])
        zero = [self.data(each, codes)] * (codes != np.int32 and self.pick([0, 1]))
        return [x, abs(self.data(each, "f4")) / 8 + 0.125, *zero], {"axis": axis} if each else {}


FAMILIES = [
    (family, ops.split())
    for family, ops in (
        (_Maker.unary, UNARY),
        (_Maker.binary, BINARY),
        (_Maker.mixed, "Cast Clip Pow Where"),
        (_Maker.along, f"{ALONG_AN_AXIS} CumSum TopK"),
        (_Maker.reduce, " ".join(f"Reduce{name}" for name in REDUCTIONS.split())),
        (_Maker.reshape, "Squeeze Unsqueeze Reshape Transpose Expand Tile Trilu DepthToSpace"),
        (_Maker.cut, "Concat Split Slice Pad Pad"),
        (_Maker.index, "Gather GatherElements GatherND ScatterElements ScatterND Compress OneHot"),
        (_Maker.product, "Einsum Gemm MatMul MatMulInteger"),
        (_Maker.window, "AveragePool Conv ConvInteger ConvTranspose LpPool MaxPool"),
        (_Maker.normalise, " ".join(f"{n}Normalization" for n in ("Batch", "Instance", "Group"))),
        (_Maker.normalise, "LayerNormalization RMSNormalization MeanVarianceNormalization LRN"),
        (_Maker.cell, "RNN GRU LSTM"),
        (_Maker.resize, "Resize"),
        (_Maker.transform, "DFT STFT"),
        (_Maker.quantise, "QuantizeLinear DequantizeLinear DynamicQuantizeLinear"),
    )
]


def op_graph(seed):
    """A graph, and values for its inputs. The last input is also the last output."""
    maker = _Maker(seed)
    schema, rng = maker.schema, maker.rng
    operands, given = next(family for family, ops in FAMILIES if maker.op in ops)(maker)
    attributes = {n: rng.choice(WORDS[n]) for n in WORDS if n in schema.attributes}
    attributes = {name: value for name, value in attributes.items() if rng.randrange(2)}
    for name in given.keys() & schema.attributes.keys():
        attributes[name] = np.asarray(given.pop(name)).tolist()
    operands += [given.get(formal.name) for formal in schema.inputs[len(operands) :]]
    nodes, stored, feeds, names = [], [], {}, []
    usual = rng.choice(["input", "input", "initializer", "Constant"])
    for place, operand in enumerate(operands):
        names.append(name := "" if operand is None else f"x{place}")
        ways = [usual] * 4 + ["input", "initializer", "Constant"]
        way = rng.choice(ways if isinstance(operand, Data) else ways[-2:])
        if name and way == "input" and math.prod(operand.shape):
            feeds[name] = np.asarray(operand)
        elif name:
            tensor = numpy_helper.from_array(np.asarray(operand), name)
            stored += [tensor] * (way != "Constant")
            nodes += [helper.make_node("Constant", [], [name], value=tensor)] * (way == "Constant")
    while not names[-1]:
        names.pop()
    results, feeds["other"] = [f"y{k}" for k in range(maker.results)], np.float32([1])
    nodes.append(helper.make_node(maker.op, names, results, **attributes))
    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feeds.items()}
    inputs = [helper.make_tensor_value_info(n, types[n], x.shape) for n, x in feeds.items()]
    outputs = [*(onnx.ValueInfoProto(name=name) for name in results), inputs[-1]]
    made = helper.make_graph(nodes, "op", inputs, outputs, stored)
    opsets = [helper.make_opsetid("", maker.opset)]
    return helper.make_model(made, ir_version=10, opset_imports=opsets), feeds
