"""Expressions. They are interned, so equal ones are one object and compare by identity.

A chain of `+` may be thousands of nodes deep: walk with `postorder`, never by recursion.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Self

from recir.ir.base import Expr, Index
from recir.ir.subscript import Lookup, Subscript

ARITY = {
    **dict.fromkeys(["neg", "exp", "log", "sqrt", "tanh", "erf", "abs", "sigmoid", "relu"], 1),
    **dict.fromkeys(["add", "sub", "mul", "div", "pow", "max", "min"], 2),
    "where": 3,
    # The dialect's. `atleast(a, b)` is 1 if a >= b, else 0.
    **dict.fromkeys(["sin", "cos", "floor", "log1p", "detach"], 1),
    "atleast": 2,
    # The second dialect's. The predicates take two floats or two integers, and give 0 or 1.
    **dict.fromkeys(["int", "float"], 1),
    **dict.fromkeys(["less", "equal", "mod", "bitand", "bitor", "bitxor"], 2),
    # For gradients: `gate(g, e)` is +0 if g is 0, else e.
    "gate": 2,
}
ROUNDING_OPS = frozenset(["exp", "log", "tanh", "erf", "sigmoid", "pow", "sin", "cos", "log1p"])
INTEGER_OPS = frozenset(["int", "less", "equal", "mod", "bitand", "bitor", "bitxor"])  # by result
EXTREMES = ("maxof", "minof", "argmax")


def float_of(bits: int) -> float:
    """The exact value of a float32, even while the processor flushes subnormals."""
    if bits & 0x7F800000:
        return struct.unpack("<f", struct.pack("<I", bits))[0]
    magnitude = (bits & 0x7FFFFF) * 2.0**-149
    return -magnitude if bits >> 31 else magnitude


class Const(Expr):
    """A float32, held as its bits so that -0 is not 0 and no floating-point mode can change it."""

    __slots__ = ("bits",)
    bits: int

    def __new__(cls, bits: int) -> Self:
        return cls._intern((), (), bits=bits)

    @classmethod
    def of(cls, value: float) -> Self:
        """The constant for a number in float32's normal range, or zero."""
        return cls(struct.unpack("<I", struct.pack("<f", value))[0])

    @property
    def value(self) -> float:
        return float_of(self.bits)


class Integer(Expr):
    """An int64."""

    __slots__ = ("value",)
    value: int

    def __new__(cls, value: int) -> Self:
        return cls._intern((), (), value=value)


class IndexValue(Expr):
    """A bare index: its value as a float32."""

    __slots__ = ("index",)
    index: Index

    def __new__(cls, index: Index) -> Self:
        return cls._intern((), (index,), index=index)


class Read(Expr):
    """An element of the tensor called `tensor`, or +0 when out of range in any dimension.

    Its `args` are the values that its subscripts look up.
    """

    __slots__ = ("subscripts", "tensor")
    tensor: str
    subscripts: tuple[Subscript, ...]

    def __new__(cls, tensor: str, subscripts: tuple[Subscript, ...]) -> Self:
        free = [s.along for s in subscripts if s.along]
        values: dict[Expr, None] = {}
        for leaf in (leaf for s in subscripts if s.terms for leaf in s.leaves()):
            if isinstance(leaf, Lookup):
                values[leaf.value] = None
                free += leaf.value.free
            else:
                free.append(leaf)
        return cls._intern(tuple(values), free, tensor=tensor, subscripts=subscripts)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        if args == self.args:
            return self
        pairs = zip(self.args, args, strict=True)
        new: dict[Index | Lookup, Subscript] = {Lookup(a): Subscript.looked_up(b) for a, b in pairs}
        return Read(self.tensor, tuple(s.replaced(new.get) for s in self.subscripts))


class Op(Expr):
    """A primitive from `ARITY`. On floats it rounds to float32, and on integers it wraps round."""

    __slots__ = ("name",)
    name: str

    def __new__(cls, name: str, *args: Expr) -> Self:
        return cls._intern(args, frozenset().union(*(arg.free for arg in args)), name=name)

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return Op(self.name, *args)


class Reduction(Expr):
    """Takes `body` for each value of `index` in ascending order."""

    __slots__ = ("index", "name")
    index: Index
    name: str

    @property
    def body(self) -> Expr:
        return self.args[0]

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return self._intern(args, args[0].free - {self.index}, name=self.name, index=self.index)


class Sum(Reduction):
    """Starts from +0 and adds each term."""

    __slots__ = ()

    def __new__(cls, index: Index, body: Expr) -> Self:
        return cls._intern((body,), body.free - {index}, name="sum", index=index)


class Extreme(Reduction):
    """One of `EXTREMES`. A term beats those before it only if strictly greater, or less."""

    __slots__ = ()

    def __new__(cls, name: str, index: Index, body: Expr) -> Self:
        return cls._intern((body,), body.free - {index}, name=name, index=index)


def postorder(*roots: Expr, stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each distinct node once, operands first. It does not look inside a node that `stop` picks."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            stack.append((expr, True))
            if stop is None or not stop(expr):
                stack.extend((arg, False) for arg in reversed(expr.args))


def reads_of(*roots: Expr) -> list[Read]:
    return [expr for expr in postorder(*roots) if isinstance(expr, Read)]


def rewrite(root: Expr, rule: Callable[[Expr], Expr]) -> Expr:
    """Applies `rule` to every node, after its operands have been rewritten."""
    done: dict[Expr, Expr] = {}
    for expr in postorder(root):
        done[expr] = rule(expr.with_args(tuple(done[arg] for arg in expr.args)))
    return done[root]
