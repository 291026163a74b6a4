"""Arithmetic as values. Each is made once, in the outermost block that has its operands."""

from __future__ import annotations

import operator
import struct

from recir.codegen.address import Position
from recir.codegen.code import ATOM, NEGATION, PRODUCT, SUM, Block, Value, deepest
from recir.ir import Const

_OPERATORS = {
    "add": ("{} + {}", SUM),
    "sub": ("{} - {}", SUM),
    "mul": ("{} * {}", PRODUCT),
    "div": ("{} / {}", PRODUCT),
    "neg": ("-{}", NEGATION),
}
_RENAMED = {"abs": "absolute", "max": "maximum", "min": "minimum", "pow": "power"}
# In float64 and then rounded, these give float32's own result.
_FOLDED = {"add": operator.add, "sub": operator.sub, "neg": operator.neg, "abs": abs}
_ORDINARY = 2.0**24


class Expressions:
    def __init__(self, root: Block) -> None:
        self._root = root

    def constant(self, number: float) -> Value:
        text = f"f32({_shortest(number)})"
        if text not in self._root.known:
            self._root.known[text] = self._root.value(text, constant=number)
        return self._root.known[text]

    def index(self, position: Position) -> Value:
        if position.variable is None and not position.lanes:
            return self.constant(float(position.offset))
        text = f"index({position.text}, {position.lanes or 1})"
        if text not in position.block.known:
            position.block.known[text] = position.block.value(text, hint="index")
        return position.block.known[text]

    def apply(self, name: str, *args: Value, hint: str) -> Value:
        if name == "where" and args[0].constant is not None:
            return args[1] if args[0].constant > 0 else args[2]
        numbers = [arg.constant for arg in args]
        if name in _FOLDED and all(map(_is_simple, numbers)):
            result = _FOLDED[name](*numbers)  # type: ignore[operator]
            if result and _is_simple(result):
                return self.constant(result)
        block, key = deepest(*(arg.block for arg in args)), (name, *args)
        if key not in block.known:
            call = f"{_RENAMED.get(name, name)}({', '.join(['{}'] * len(args))})"
            template, binding = _OPERATORS.get(name, (call, ATOM))
            block.known[key] = block.value(template, *args, binding=binding, hint=hint)
        return block.known[key]


def _is_simple(number: float | None) -> bool:
    """Whether it is a multiple of 1/2 that float32 holds, so that no rounding mode matters."""
    return number is not None and abs(2 * number) < _ORDINARY and (2 * number).is_integer()


def _shortest(number: float) -> str:
    """Few digits that a float64 carries to this float32. A subnormal gets all of its digits."""
    if abs(number) >= 2.0**-126:
        for digits in range(1, 10):
            short = float(f"{number:.{digits}g}")
            try:
                if Const.of(short).value == number:
                    return repr(short)
            except (OverflowError, struct.error):
                continue
    return repr(number)
