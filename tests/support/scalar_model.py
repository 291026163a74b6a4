"""The spec's meaning of a node, one scalar at a time, with no code from recir.

Python parses the bodies, since its `**` binds as `^` does. The C library rounds the literals.
"""

import ast
import ctypes
import itertools
import math
import operator

import numpy as np

_C = ctypes.CDLL(None)
_C.strtof.restype = ctypes.c_float
for _name in ("exp", "log", "tanh", "erf", "pow"):
    getattr(_C, _name).restype = ctypes.c_double
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


def strtof(text):
    return _C.strtof(text.encode(), None)


class ScalarModel:
    def __init__(self, node, real=np.float32):
        self.node, self.real = node, real
        self.choices, self.replay = [], None

    def run(self, weights, inputs):
        """The rows and the final state, from weights by tensor name and inputs by value name."""
        node = self.node
        declared = {text: name for text, name in node.get("weights", {}).items() if text[0] != "_"}
        tensors = dict(self._given(text, weights[name]) for text, name in declared.items())
        states = dict(self._given(text.partition("=")[0]) for text in node["update"])
        rows = []
        with np.errstate(all="ignore"):
            tensors |= states | dict(self._assign(text, tensors) for text in node.get("init", []))
            for token in zip(*(inputs[value] for value in node["in"]), strict=True):
                tensors |= dict(map(self._given, node["inputs"], token))
                for text in node.get("let", []):
                    tensors.update([self._assign(text, tensors)])
                tensors |= dict([self._assign(text, tensors) for text in node["update"]])
                rows.append(self._assign(node["readout"], tensors)[1].ravel())
        return np.array(rows), {name: tensors[name] for name in states}

    def gradients(self, weights, inputs, out_grad):
        """Central differences of `sum(rows * out_grad)`, by value name and tensor name.

        Each selection keeps the side that it took at the centre, which is the spec's rule for ties.
        """
        data = {name: np.array(array, np.float64) for name, array in (weights | inputs).items()}
        self.run(data, data)
        grads = {name: np.zeros_like(array) for name, array in data.items()}
        for name, array in data.items():
            for at in np.ndindex(array.shape):
                centre = array[at]
                for side in (1e-6, -1e-6):
                    array[at], self.replay = centre + side, iter(self.choices)
                    grads[name][at] += np.sum(self.run(data, data)[0] * out_grad) / (2 * side)
                array[at] = centre
        return grads

    def _shape(self, declaration):
        name, _, rest = declaration.partition("[")
        indices = [index.strip() for index in rest.partition("]")[0].split(",")]
        return name.strip(), indices, [self.node["index"][index] for index in indices]

    def _given(self, declaration, values=None):
        name, _, shape = self._shape(declaration)
        values = np.zeros(shape) if values is None else np.reshape(values, shape)
        return name, values.astype(self.real)

    def _assign(self, text, tensors):
        target, _, body = text.partition("=")
        name, indices, shape = self._shape(target)
        self.source, self.tensors = body.strip().replace("^", "**"), tensors
        tree = ast.parse(self.source, mode="eval").body
        result = np.empty(shape, self.real)
        for at in itertools.product(*map(range, shape)):
            result[at] = self._value(tree, dict(zip(indices, at, strict=True)))
        return name, result

    def _value(self, tree, at):
        real = self.real
        match tree:
            case ast.Constant():
                return real(strtof(self.source[tree.col_offset : tree.end_col_offset]))
            case ast.Name(name):
                return real(np.float32(math.pi) if name == "pi" else at[name])
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand, at)
            case ast.BinOp(left, ast.Pow(), right):
                return self._libm("pow", self._value(left, at), self._value(right, at))
            case ast.BinOp(left, op, right):
                return _ARITHMETIC[type(op)](self._value(left, at), self._value(right, at))
            case ast.Subscript(ast.Name(name), subscripts):
                tensor = self.tensors[name]
                where = [
                    _coordinate(each, at) for each in getattr(subscripts, "elts", [subscripts])
                ]
                inside = all(0 <= k < size for k, size in zip(where, tensor.shape, strict=True))
                return tensor[tuple(where)] if inside else real(0)
            case ast.Call(ast.Name("sum"), [ast.Name(index), body]):
                total = real(0)
                for k in range(self.node["index"][index]):
                    total = total + self._value(body, at | {index: k})
                return total
        return self._call(tree.func.id, *(self._value(arg, at) for arg in tree.args))

    def _call(self, name, a, b=None, c=None):
        match name:
            case "where":
                return b if self._choose(a > 0) else c
            case "max":
                return a if self._choose(a >= b) else b
            case "min":
                return a if self._choose(a <= b) else b
            case "relu":
                return a if self._choose(a > 0) else self.real(0)
            case "abs":
                sign = self._choose(np.sign(a))
                return a * sign if self.replay else abs(a)
            case "sqrt":
                return np.sqrt(a)
            case "sigmoid":
                return 1 / (1 + self._libm("exp", -a))
        return self._libm(name, a)

    def _choose(self, outcome):
        if self.replay:
            return next(self.replay)
        self.choices.append(outcome)
        return outcome

    def _libm(self, name, *args):
        return self.real(getattr(_C, name)(*(ctypes.c_double(arg) for arg in args)))


def _coordinate(subscript, at):
    match subscript:
        case ast.Name(index):
            return at[index]
        case ast.BinOp(ast.Name(index), op, ast.Constant(offset)):
            return _ARITHMETIC[type(op)](at[index], offset)
    return subscript.value
