"""The math functions on NumPy arrays, by interpreting their kernel IR. No compiler takes part."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from recir.compiler.kernel.code import Block, Function, If, Instruction
from recir.compiler.kernel.integers import Int
from recir.compiler.kernel.math import define
from recir.compiler.kernel.values import BOOL, F32, F64, I32, I64, Constant


def _dot(codes: Any, even: Any, odd: Any) -> Any:
    halves = even << 16 >> 16, odd << 16 >> 16, even >> 16, odd >> 16
    return sum((codes >> 8 * place & 255) * half for place, half in enumerate(halves))


_DTYPES = {F32: np.float32, F64: np.float64, I32: np.int32, I64: np.int64, BOOL: np.bool_}
_LANEWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "dot": _dot,
    "select": np.where,
    "all": np.all,
    **dict.fromkeys(["read", "fence"], lambda x: x),
}
_RUN = 2**13  # elements at a time, so that a function's many values stay in the cache


def evaluate(name: str, *args: Any) -> np.ndarray:
    """The function `name` of float32 operands, which broadcast. The caller sets the IEEE mode."""
    return interpret(define(name, 1, 1), *args)


def interpret(function: Function, *args: Any) -> np.ndarray:
    """Applies a function of single float32 values to each element."""
    operands = np.broadcast_arrays(*args)
    flat, result = [x.ravel() for x in operands], np.empty(operands[0].size, np.float32)
    for start in range(0, result.size, _RUN):
        runs = (x[start : start + _RUN] for x in flat)
        values: dict[Any, Any] = dict(zip(function.parameters, runs, strict=True))
        _run(function.body, values)
        result[start : start + _RUN] = values[function.result]
    return result.reshape(operands[0].shape)


def _run(block: Block, values: dict[Any, Any]) -> None:
    for item in block:
        if isinstance(item, If):
            _run(item.body if _operand(item.test, values) else item.otherwise, values)
            continue
        assert isinstance(item, Instruction)
        if item.result is None:
            variable, value = item.args
            values[variable] = _operand(value, values)
        else:
            args = [_operand(arg, values) for arg in item.args]
            values[item.result] = _result(item, _DTYPES[item.result.type.element], *args)


def _result(item: Instruction, dtype: type, *args: Any) -> Any:
    if item.op == "convert":
        return args[0].astype(dtype)
    if item.op == "bitcast":
        return args[0].view(dtype)
    if item.op == "lookup":
        return np.array(item.detail, dtype).take(args[0] & 15)
    return evaluate(item.detail, *args) if item.op == "math" else _LANEWISE[item.op](*args)


def _operand(arg: Any, values: dict[Any, Any]) -> Any:
    if isinstance(arg, Constant):
        return _DTYPES[arg.type.element](arg.number)
    return values[arg.values[0] if isinstance(arg, Int) else arg]
