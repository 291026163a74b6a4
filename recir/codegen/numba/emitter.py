"""What each instruction of the kernel IR is in LLVM IR.

The primitives of generated source come here one instruction at a time. The math functions and the
routines are primitives too, so that numba need not type their bodies for every kernel.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir

from recir.codegen.numba import lanewise, memory, scalars, vectors
from recir.codegen.numba.target import Target
from recir.codegen.numba.vectors import INT, INT32, SplitVector, TypedPointer, filled, spans
from recir.compiler.kernel import math, routines
from recir.compiler.kernel.code import LOADS, STORES, Address, Block, For, Function, If, Instruction
from recir.compiler.kernel.integers import Atom, Int, Term
from recir.compiler.kernel.values import (
    BF16,
    F16,
    F32,
    I8,
    I32,
    I64,
    INTEGER,
    Constant,
    Element,
    Type,
)

_MOST_INLINED = 64  # calls of exp and its kin in a kernel; more would take long to compile


class Emitter:
    """Writes the kernel IR's instructions into one LLVM module."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._calls: Counter[str] = Counter()

    def instruction(
        self, builder: ir.IRBuilder, op: str, args: Sequence[Any], made: Type | None, detail: Any
    ) -> Any:
        """An argument is `SplitVector`, a `TypedPointer`, a `Constant`, or one int64 as it is."""
        if op in STORES:
            at, value, *bounds = args
            for (first, _), part in zip(
                spans(detail), parts_of(builder, value, detail), strict=True
            ):
                if bounds:
                    memory.store_part(builder, self.target, at, first, part, *bounds)
                else:
                    memory.store(builder, at, first, part)
            return None
        if op == "prefetch":
            memory.prefetch(builder, args[0], detail)
            return None
        if op == "call":
            return self._routine(builder, detail, args)
        if op == "clock":
            return vectors.call_intrinsic(builder, "llvm.readcyclecounter", INT)
        assert made is not None
        parts = self._parts(builder, op, args, made, detail)
        return (
            builder.extract_element(parts[0], INT32(0))
            if made == INTEGER
            else SplitVector(made, parts)
        )

    def _parts(
        self, builder: ir.IRBuilder, op: str, args: Sequence[Any], made: Type, detail: Any
    ) -> list[ir.Value]:
        pieces = spans(made.lanes)
        if op in LOADS:
            stored = self._loaded(builder, op, args, made.lanes)
            return [self._widened(builder, args[0].element, part) for part in stored]
        if op == "series":
            return [vectors.integers(detail[k : k + size], made.element) for k, size in pieces]
        if op in ("shuffle", "all"):
            sources = [part for x in args for part in parts_of(builder, x, _type_of(x).lanes)]
            if op == "all":
                return [lanewise.all_lanes(builder, sources)]
            return [vectors.picked(builder, sources, detail[k : k + size]) for k, size in pieces]
        each: Callable[..., ir.Value]
        if op == "math":
            each = partial(self._math, builder, detail)
        elif op == "dot":
            each = partial(lanewise.dot, builder, self.target)
        elif op == "lookup":
            each = partial(lanewise.look_up, builder, self.target, detail)
        else:
            each = partial(lanewise.apply, builder, op, _type_of(args[-1]).element, made.element)
        return list(map(each, *[parts_of(builder, x, made.lanes) for x in args]))

    def _loaded(
        self, builder: ir.IRBuilder, op: str, args: Sequence[Any], lanes: int
    ) -> list[ir.Value]:
        at, *rest = args
        if op == "gather":
            pairs = zip(*(parts_of(builder, x, lanes) for x in rest), strict=True)
            return [memory.gather(builder, at, offsets, mask) for offsets, mask in pairs]
        if rest:
            return [memory.load_part(builder, self.target, at, *s, *rest) for s in spans(lanes)]
        return [memory.load(builder, at, *span) for span in spans(lanes)]

    def _widened(self, builder: ir.IRBuilder, element: Element, stored: ir.Value) -> ir.Value:
        if element.loaded is element:
            return stored
        lanes = stored.type.count
        kind = vectors.vector_type(F32, lanes)
        if element is I8:
            return builder.sitofp(stored, kind)
        if element is F16 and self.target.widens_halves:
            return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), lanes)), kind)
        bits = builder.zext(stored, vectors.vector_type(I32, lanes))
        if element is BF16:
            return builder.bitcast(builder.shl(bits, filled(I32, lanes, 16)), kind)
        return self._math(builder, "widen_half", bits)

    def _math(self, builder: ir.IRBuilder, name: str, *parts: ir.Value) -> ir.Value:
        lanes = parts[0].type.count
        if name in math.OUT_OF_LINE and lanes > (width := self.target.vector_width):
            registers = (range(first, first + width) for first in range(0, lanes, width))
            operands = ([vectors.picked(builder, [x], r) for x in parts] for r in registers)
            return vectors.joined(builder, [self._math(builder, name, *xs) for xs in operands])
        function = math.define(name, lanes, self.target.vector_width)
        args = [
            SplitVector(kind, [x])
            for kind, x in zip(math.parameter_types(name, lanes), parts, strict=True)
        ]
        if name in math.OUT_OF_LINE:
            result = self._call(builder, f"{name}.{lanes}", function, args, inline=False)
        elif name in math.LONG:
            self._calls["math"] += 1
            inline = self._calls["math"] <= _MOST_INLINED
            result = self._call(builder, f"{name}.{lanes}.{inline}", function, args, inline)
        else:
            result = _Body(self, builder, function, args).result()
        return parts_of(builder, result, lanes)[0]

    def _routine(self, builder: ir.IRBuilder, routine: Any, args: Sequence[Any]) -> Any:
        function = routines.define(routine, self.target.vector_width)
        name = ".".join(map(str, (routine.name, *routine.settings)))
        return self._call(builder, name, function, args, function.inline)

    def _call(
        self,
        builder: ir.IRBuilder,
        name: str,
        function: Function,
        args: Sequence[Any],
        inline: bool,
    ) -> Any:
        """Calls a function of the module, which is written the first time."""
        given = [whole(builder, arg) for arg in args]
        made = None if function.result is None else function.result.type
        helper = builder.module.globals.get(name)
        if helper is None:
            result = vectors.VOID if made is None else vectors.whole_type(made)
            helper = ir.Function(
                builder.module, ir.FunctionType(result, [x.type for x in given]), name
            )
            helper.linkage = "internal"
            helper.attributes.add("alwaysinline" if inline else "noinline")
            entry, start = helper.append_basic_block(), helper.append_basic_block()
            ir.IRBuilder(entry).branch(start)
            inner = ir.IRBuilder(start)
            own = [_like(inner, arg, x) for arg, x in zip(args, helper.args, strict=True)]
            value = _Body(self, inner, function, own).result()
            inner.ret_void() if value is None else inner.ret(whole(inner, value))
        value = builder.call(helper, given)
        return None if made is None else vectors.unpacked(builder, made, value)


class _Body:
    """Writes a function of the library where the builder stands."""

    def __init__(
        self, emitter: Emitter, builder: ir.IRBuilder, function: Function, args: Sequence[Any]
    ) -> None:
        self._emitter, self._builder, self._function = emitter, builder, function
        self._values: dict[Any, Any] = dict(zip(function.parameters, args, strict=True))

    def result(self) -> Any:
        self._block(self._function.body)
        return None if self._function.result is None else self._argument(self._function.result)

    def _block(self, block: Block) -> None:
        for item in block:
            if isinstance(item, For):
                self._loop(item)
            elif isinstance(item, If):
                test = scalars.is_true(self._builder, self._integer(item.test))
                with self._builder.if_else(test, likely=item.likely or None) as arms:
                    for arm, body in zip(arms, (item.body, item.otherwise), strict=True):
                        with arm:
                            self._block(body)
            else:
                assert isinstance(item, Instruction)
                self._values[item.result] = self._instruction(item)

    def _instruction(self, item: Instruction) -> Any:
        builder, args = self._builder, item.args
        if item.op == "declare":
            self._values[args[0]] = vectors.on_stack(builder, vectors.whole_type(args[0].type))
        if item.op in ("declare", "assign"):
            return builder.store(whole(builder, self._argument(args[1])), self._values[args[0]])
        if item.op == "read":
            return vectors.unpacked(builder, args[0].type, builder.load(self._values[args[0]]))
        made, given = item.result.type if item.result else None, [*map(self._argument, args)]
        return self._emitter.instruction(builder, item.op, given, made, item.detail)

    def _loop(self, loop: For) -> None:
        builder, start, stop = self._builder, self._integer(loop.start), self._integer(loop.stop)
        before = builder.block
        head, body, after = (builder.append_basic_block() for _ in range(3))
        builder.branch(head)
        builder.position_at_end(head)
        counter = self._values[loop.counter] = builder.phi(INT)
        counter.add_incoming(start, before)
        builder.cbranch(builder.icmp_signed("<", counter, stop), body, after)
        builder.position_at_end(body)
        self._block(loop.body)
        counter.add_incoming(builder.add(counter, INT(1)), builder.block)
        builder.branch(head)
        builder.position_at_end(after)

    def _argument(self, arg: Any) -> Any:
        if isinstance(arg, Address):
            pointer, element = self._values[arg.array]
            return TypedPointer(
                vectors.advance(self._builder, pointer, self._integer(arg.at)), element
            )
        if isinstance(arg, Int):
            return self._integer(arg)
        return arg if isinstance(arg, Constant) else self._values[arg]

    def _integer(self, number: Int) -> ir.Value:
        builder, total = self._builder, INT(number.constant)
        for atom, factor in number.terms:
            value = self._atom(atom)
            total = builder.add(total, value if factor == 1 else builder.mul(value, INT(factor)))
        return total

    def _atom(self, atom: Atom) -> ir.Value:
        if isinstance(atom, Term):
            return scalars.TERMS[atom.op](self._builder, *map(self._integer, atom.args))
        return self._values[atom]


def parts_of(builder: ir.IRBuilder, value: Any, lanes: int) -> list[ir.Value]:
    """The pieces of a vector of `lanes` lanes, or of a scalar spread over that many."""
    if isinstance(value, Constant):
        return [filled(value.type.element, size, value.bits) for _, size in spans(lanes)]
    if not isinstance(value, SplitVector):
        value = SplitVector(Type(I64), [vectors.single(builder, value)])
    if value.type.lanes == lanes:
        return value.parts
    return [vectors.broadcast(builder, value.parts[0], size) for _, size in spans(lanes)]


def whole(builder: ir.IRBuilder, arg: Any) -> ir.Value:
    """An argument as one LLVM value, with all the pieces of a vector."""
    if isinstance(arg, Constant):
        arg = SplitVector(arg.type, parts_of(builder, arg, arg.type.lanes))
    if isinstance(arg, SplitVector):
        return vectors.packed(builder, arg)
    return arg.pointer if isinstance(arg, TypedPointer) else arg


def _like(builder: ir.IRBuilder, model: Any, value: ir.Value) -> Any:
    """One LLVM value as the kind of argument that `model` is."""
    if isinstance(model, Constant | SplitVector):
        return vectors.unpacked(builder, model.type, value)
    return TypedPointer(value, model.element) if isinstance(model, TypedPointer) else value


def _type_of(arg: Any) -> Type:
    return arg.type if isinstance(arg, Constant | SplitVector) else INTEGER
