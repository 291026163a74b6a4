"""Writes instructions in order. It leaves sharing and moving them to the clean-ups."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from recir.compiler.kernel.code import (
    COMPARISONS,
    Address,
    Block,
    For,
    Function,
    If,
    Instruction,
    Item,
    Operand,
    Routine,
    Shared,
)
from recir.compiler.kernel.integers import Int, greatest, least, less
from recir.compiler.kernel.values import (
    BOOL,
    F32,
    I32,
    I64,
    INTEGER,
    UNBOUNDED,
    Array,
    Constant,
    Element,
    Type,
    Value,
    Variable,
)

# In float64 and then rounded, these give float32's own result.
_FOLDED = {"add": operator.add, "sub": operator.sub, "neg": operator.neg, "abs": abs}
_ORDINARY = 2.0**24


def lanewise_type(op: str, args: Sequence[Type], detail: Any = None) -> Type:
    """The result's type, for an op whose operands decide it."""
    if op == "all":
        return Type(BOOL)
    element = BOOL if op in COMPARISONS else F32 if op == "lookup" else args[-1].element
    if op == "math":
        element = I32 if detail == "floor_index" else F32
    return Type(element, max(arg.lanes for arg in args))


def series_type(numbers: Sequence[int]) -> Type:
    return Type(narrowest(min(numbers), max(numbers)), len(numbers))


def narrowest(low: int, high: int) -> Element:
    """The narrower integer type that holds every number from `low` to `high`."""
    return I32 if low >= -(2**31) and high < 2**31 else I64


class KernelBuilder:
    def __init__(self) -> None:
        self._items: list[Item] = []

    def finished(self) -> Block:
        return tuple(self._items)

    def emit(self, op: str, *args: Any, detail: Any = None) -> None:
        """An instruction with no result."""
        self._items.append(Instruction(op, args, None, detail))

    def value(self, op: str, type: Type, *args: Any, detail: Any = None, hint: str = "v") -> Any:
        """An instruction's result, which is an `Int` if it is one int64."""
        result = Value(type, hint)
        self._items.append(Instruction(op, args, result, detail))
        return Int.of(result) if type == INTEGER else result

    def note(self, text: str) -> None:
        self.emit("note", detail=text)

    def apply(self, op: str, *args: Operand, hint: str = "v") -> Operand:
        """Arithmetic, bitwise operations, comparisons, "select" and "all"."""
        if op in _FOLDED and (numbers := _simple_numbers(args)):
            result = _FOLDED[op](*numbers)  # type: ignore[operator]
            if result and _is_simple(result):
                return Constant.of(result)
        return self.value(op, lanewise_type(op, [arg.type for arg in args]), *args, hint=hint)

    def compare(self, op: str, *args: Operand) -> Operand:
        """A comparison of a node's float32 values, for a select between them.

        Compilers turn such a pair into a minimum or maximum, and then simplify it by rules that
        lose a NaN or the sign of a zero. Behind fences, they cannot see that it is one.
        """
        fenced = (x if isinstance(x, Constant) else self.apply("fence", x) for x in args)
        return self.apply(op, *fenced)

    def math(self, name: str, *args: Operand, hint: str = "v") -> Operand:
        """A function of `math.FUNCTIONS`."""
        if name == "where" and isinstance(args[0], Constant):
            return args[1] if args[0].number > 0 else args[2]
        kind = lanewise_type("math", [arg.type for arg in args], name)
        return self.value("math", kind, *args, detail=name, hint=hint)

    def convert(self, x: Operand, element: Element) -> Operand:
        if x.type.element is element:
            return x
        if isinstance(x, Int) and x.known is not None and abs(x.known) < _ORDINARY:
            return Constant.of(bool(x.known) if element is BOOL else x.known, element)
        return self.value("convert", Type(element, x.type.lanes), x)

    def bitcast(self, x: Operand, element: Element) -> Operand:
        return self.value("bitcast", Type(element, x.type.lanes), x)

    def integer(
        self, x: Operand, low: int = -UNBOUNDED, high: int = UNBOUNDED, multiple: int = 1
    ) -> Int:
        """A scalar integer or bool as an `Int`. The caller vouches for the facts that it gives."""
        if x.type.element is BOOL:
            low, high = 0, 1
        result = Value(INTEGER, "n", low, high)
        self._items.append(
            Instruction("copy" if x.type.element is I64 else "convert", (x,), result)
        )
        return Int.of(result) // multiple * multiple

    def broadcast(self, x: Operand, lanes: int) -> Operand:
        if x.type.lanes == lanes:
            return x
        kind = Type(x.type.element, lanes)
        return Constant(kind, x.bits) if isinstance(x, Constant) else self.value("copy", kind, x)

    def series(self, numbers: Iterable[int]) -> Operand:
        lanes = tuple(numbers)
        return self.value("series", series_type(lanes), detail=lanes)

    def counting(self, start: Int, lanes: int, step: int = 1) -> Operand:
        """The i32 lanes `start`, `start + step` and so on."""
        if lanes == 1:
            return self.convert(start, I32)
        steps = self.series(start.constant + lane * step for lane in range(lanes))
        if not start.terms:
            return steps
        return self.apply("add", self.convert(start - start.constant, I32), steps)

    def shuffle(self, sources: Sequence[Operand], picks: Iterable[int]) -> Operand:
        chosen = tuple(picks)
        if chosen == tuple(range(sources[0].type.lanes)):
            return sources[0]
        kind = Type(sources[0].type.element, len(chosen))
        return self.value("shuffle", kind, *sources, detail=chosen)

    def joined(self, parts: Sequence[Operand]) -> Operand:
        return self.shuffle(parts, range(sum(part.type.lanes for part in parts)))

    def load(
        self,
        at: Address,
        lanes: int = 1,
        start: Int | int = 0,
        stop: Int | int | None = None,
        *,
        loose: bool = False,
        hint: str = "v",
    ) -> Operand:
        """The lanes outside `start <= lane < stop` are +0, or if `loose`, anything."""
        kind, bounds = Type(at.array.element.loaded, lanes), _bounds(lanes, start, stop)
        if bounds is None:
            return self.value("load", kind, at, hint=hint)
        if _is_empty(lanes, *bounds):
            return Int(0) if kind == INTEGER else Constant(kind, 0)
        return self.value("load_part", kind, at, *bounds, detail=loose, hint=hint)

    def gather(
        self, at: Address, offsets: Operand, mask: Operand | None = None, hint: str = "v"
    ) -> Operand:
        mask = Constant.of(1, BOOL) if mask is None else mask
        kind = Type(at.array.element.loaded, max(offsets.type.lanes, mask.type.lanes))
        return self.value("gather", kind, at, offsets, mask, hint=hint)

    def store(
        self,
        at: Address,
        x: Operand,
        lanes: int = 1,
        start: Int | int = 0,
        stop: Int | int | None = None,
    ) -> None:
        bounds = _bounds(lanes, start, stop)
        if bounds is None:
            self.emit("store", at, x, detail=lanes)
        elif not _is_empty(lanes, *bounds):
            self.emit("store_part", at, x, *bounds, detail=lanes)

    def load_integer(self, at: Address, low: int, high: int, multiple: int = 1) -> Int:
        """An int32 that an array of floats holds."""
        return self.integer(self.bitcast(self.load(at), I32), low, high, multiple)

    def store_integer(self, at: Address, number: Int) -> None:
        self.store(at, self.bitcast(self.convert(number, I32), F32))

    def call(
        self, callee: Routine | Function, *args: Any, type: Type | None = None, hint: str = "v"
    ) -> Any:
        if type is None:
            return self.emit("call", *args, detail=callee)
        return self.value("call", type, *args, detail=callee, hint=hint)

    def variable(self, initial: Operand, hint: str = "v") -> Variable:
        variable = Variable(initial.type, hint)
        self.emit("declare", variable, initial)
        return variable

    def assign(self, variable: Variable, x: Operand) -> None:
        self.emit("assign", variable, x)

    def accumulate(self, variable: Variable, x: Operand) -> None:
        self.emit("accumulate", variable, x)

    def read(self, variable: Variable) -> Any:
        return self.value("read", variable.type, variable, hint=variable.hint)

    @contextmanager
    def loop(
        self,
        start: Int | int,
        stop: Int | int,
        step: int = 1,
        *,
        reverse: bool = False,
        hint: str = "i",
    ) -> Iterator[Int]:
        """Goes through `range(start, stop, step)`, whose step is positive, from either end."""
        origin = Int.of(start)
        low = origin // step if origin.is_multiple_of(step) else Int(0)
        origin -= low * step
        high = (stop - origin + (step - 1)) // step
        if (high - low).known == 1:
            yield origin + low * step
            return
        counter = Value(INTEGER, hint, low.least, max(low.least, high.most - 1))
        trip = Int.of(counter)
        if reverse and (low.terms or high.terms):
            # A linear form would lose the range.
            with self._block() as body:
                yield (
                    origin + self.integer(low + high - 1 - trip, counter.least, counter.most) * step
                )
        else:
            with self._block() as body:
                yield origin + (low + high - 1 - trip if reverse else trip) * step
        self._items.append(For(counter, low, high, tuple(body)))

    @contextmanager
    def when(self, test: Int, likely: bool = False) -> Iterator[None]:
        with self._block() as body:
            yield
        self._items.append(If(test, tuple(body), (), likely))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Opens the other arm of the branch that `when` has just closed."""
        branch = self._items.pop()
        assert isinstance(branch, If)
        with self._block() as body:
            yield
        self._items.append(branch._replace(otherwise=tuple(body)))

    @contextmanager
    def shared(
        self, private: Array, pool: Int, trips: Int, parts: Int, backwards: Int, unbroken: bool
    ) -> Iterator[tuple[Int, Int]]:
        """Gives the first of one thread's trips and their end; see `Shared`."""
        first = Value(INTEGER, "first", 0, trips.most - 1)
        stop = Value(INTEGER, "stop", 1, trips.most)
        with self._block() as body:
            yield Int.of(first), Int.of(stop)
        operands = pool, trips, parts, backwards, Int.of(unbroken)
        self._items.append(Shared((first, stop, private), *operands, tuple(body)))

    @contextmanager
    def _block(self) -> Iterator[list[Item]]:
        outer, self._items = self._items, []
        yield self._items
        self._items = outer


def _bounds(lanes: int, start: Int | int, stop: Int | int | None) -> tuple[Int, Int] | None:
    """The first lane and the end of a partial access, or None if it takes every lane."""
    low, high = Int.of(start), Int.of(lanes if stop is None else stop)
    if low.most <= 0 and high.least >= lanes:
        return None
    low, high = Int(0) if low.most <= 0 else low, Int(lanes) if high.least >= lanes else high
    if narrowest(min(low.least, high.least), max(low.most, high.most)) is I32:
        return low, high
    return least(greatest(low, 0), lanes), least(greatest(high, 0), lanes)


def _is_empty(lanes: int, start: Int, stop: Int) -> bool:
    return stop.most <= 0 or start.least >= lanes or less(start, stop).known == 0


def _simple_numbers(args: Sequence[Operand]) -> list[float] | None:
    numbers = [a.number for a in args if isinstance(a, Constant) and a.type == Type(F32)]
    return numbers if len(numbers) == len(args) and all(map(_is_simple, numbers)) else None


def _is_simple(number: float) -> bool:
    """Whether it is a multiple of 1/2 that float32 holds, so that no rounding mode matters."""
    return abs(2 * number) < _ORDINARY and (2 * number).is_integer()
