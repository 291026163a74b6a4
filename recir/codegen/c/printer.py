"""A function of the kernel IR as C.

A vector is an array of registers, whose width the preprocessor picks, and it repeats a statement
for each: compilers make poor code of vectors that are wider than a register. For the scalar target
a register is one element.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from recir.codegen.c import spelling
from recir.codegen.c.library import SCALAR, by_width, most_lanes
from recir.codegen.c.shuffles import Lane, gathered
from recir.codegen.c.spelling import Register
from recir.codegen.c.text import comment
from recir.compiler.kernel import code
from recir.compiler.kernel.code import Address, Block, For, Function, If, Instruction, Routine
from recir.compiler.kernel.integers import Int
from recir.compiler.kernel.names import Names
from recir.compiler.kernel.values import F16, INTEGER, Array, Constant, Type, Value, Variable

_LONGEST_INLINE = 70
_TWO = Constant.of(2.0)


class Definitions(Protocol):
    """The rest of the C file. Each method defines something once, and returns its name."""

    widths: Sequence[int]  # of the registers that the file may be compiled for

    def function(self, called: Function | Routine) -> str: ...

    def math(self, name: str, lanes: int) -> str:
        """The math function for one register."""

    def long_math(self, name: str, lanes: int) -> Function | None:
        """A long math function's form for a whole vector, in which the registers' work overlaps."""

    def table(self, numbers: Sequence[Constant]) -> str: ...


class Printer:
    """Prints for the file's widths, or for `width`. With `single`, every vector is one register."""

    def __init__(
        self,
        function: Function,
        definitions: Definitions,
        width: int | None = None,
        single: bool = False,
    ) -> None:
        self._function, self._definitions = function, definitions
        self._widths, self._single = [width] if width else definitions.widths, single
        self._is_scalar = definitions.widths == SCALAR
        self._identifiers = Names()
        self._names: dict[Value | Variable | Array, str] = {}
        self._inlined: dict[Value, str] = {}
        self._uses = Counter(v for item in code.walk(function.body) for v in code.values_of(item))
        self._uses[function.result] += 2  # type: ignore[index]

    def text(self, name: str, qualifiers: str) -> str:
        function, result = self._function, self._function.result
        parameters = [self._parameter(*pair) for pair in enumerate(function.parameters)]
        lines = [*self._arrays(), *self._block(function.body)]
        returned = "void"
        if result is not None and self._is_array(result.type):
            parameters.append(f"{self._register(result.type)} *result")
            lines += self._each(result.type, f"result[r] = {self._operand(result, result.type)}")
        elif result is not None:
            returned = str(self._register(result.type))
            lines.append(f"return {self._operand(result, result.type)};")
        head = f"{qualifiers} {returned} {name}({', '.join(parameters) or 'void'}) {{"
        return "\n".join([head, *_indented(lines), "}\n"])

    def _parameter(self, position: int, parameter: Array | Value) -> str:
        name = self._name(parameter)
        if isinstance(parameter, Array):
            const = "const " * (position not in self._function.written)
            return f"{const}rc_{parameter.element} *RC_RESTRICT {name}"
        if self._is_array(parameter.type):
            return f"const {self._register(parameter.type)} *{name}"
        return self._declaration(parameter)

    def _arrays(self) -> Iterator[str]:
        parameters, written = self._function.parameters, self._function.written
        for array in code.arrays_of(self._function.body):
            if array.within is not None:
                const = "const " * (parameters.index(array.within) not in written)
                kind, base = f"{const}rc_{array.element} *", self._name(array.within)
                yield f"{kind}{self._name(array)} = ({kind})({base} + {array.start});"
            elif array not in parameters:
                yield f"rc_{array.element} {self._name(array)}[{array.size}];"

    def _block(self, block: Block) -> Iterator[str]:
        # A value's expression is inlined at its use only where that repeats no work.
        local = {
            arg
            for item in block
            if isinstance(item, Instruction) and item.op not in ("shuffle", "call", "all")
            for arg in item.args
            if isinstance(arg, Value) and arg.type.lanes == _lanes(item)
        }
        for item in block:
            if isinstance(item, Instruction):
                yield from self._instruction(item, item.result in local)
                continue
            assert isinstance(item, For | If), "only the JIT has threads"
            yield from self._opening(item)
            yield from _indented(self._block(item.body))
            if isinstance(item, If) and item.otherwise:
                yield "} else {"
                yield from _indented(self._block(item.otherwise))
            yield "}"

    def _opening(self, item: For | If) -> Iterator[str]:
        if isinstance(item, If):
            test = f"({self._integer(item.test)}) != 0"
            yield f"if (RC_LIKELY({test})) {{" if item.likely else f"if ({test}) {{"
        else:
            i, start, stop = self._name(item.counter), *map(self._integer, item[1:3])
            if item.stop.terms:  # GCC loses the pragma of a loop whose test branches
                start, stop = f"{start}, {i}_stop = {stop}", f"{i}_stop"
            kind = spelling.integer_type(Int.of(item.counter), item.start, item.stop)
            yield f"RC_NO_UNROLL for (rc_{kind} {i} = {start}; {i} < {stop}; {i}++) {{"

    def _instruction(self, item: Instruction, is_local: bool) -> Iterator[str]:
        op, args, result = item.op, item.args, item.result
        if op == "note":
            yield f"/* {comment(item.detail)} */"
        elif op == "prefetch":
            lines = range(0, item.detail, 64 // args[0].array.element.bytes)
            for start in () if self._is_scalar else lines:
                yield f"__builtin_prefetch({self._address(args[0].after(start))});"
        elif op in code.STORES:
            kind = Type(args[0].array.element, item.detail)
            yield from self._each(kind, self._access(op, args, kind))
        elif op == "declare":
            yield from self._define(args[0], self._operand(args[1], args[0].type))
        elif op in code.ASSIGNMENTS:
            kind = args[0].type
            now, value = (self._operand(arg, kind) for arg in args)
            if op == "accumulate":
                value = spelling.operation("add", [now, value], *[self._register(kind)] * 2)
            yield from self._each(kind, f"{now} = {value}")
        elif op == "call":
            yield from self._call(item, item.detail)
        else:
            assert result is not None, f"C has no {op}"
            yield from self._value(item, result, is_local)

    def _value(self, item: Instruction, result: Value, is_local: bool) -> Iterator[str]:
        if item.op == "shuffle":
            yield from self._shuffle(item, result)
        elif item.op == "all":
            yield from self._all(item.args[0], result)
        elif item.op == "math" and (
            whole := self._definitions.long_math(item.detail, result.type.lanes)
        ):
            yield from self._call(item, whole)
        else:
            text = self._expression(item, result.type)
            movable = item.op in spelling.OPERATIONS and is_local and self._uses[result] == 1
            if movable and len(text) <= _LONGEST_INLINE:
                self._inlined[result] = text
            else:
                yield from self._define(result, text)

    def _expression(self, item: Instruction, kind: Type) -> str:
        """The text for one register of the result."""
        op, register = item.op, self._register(kind)
        if op in code.LOADS:
            return self._access(op, item.args, kind)
        if op == "series":
            table = self._definitions.table([Constant.of(n, kind.element) for n in item.detail])
            return f"rc_load_{register.suffix}({table}{self._offset('+', kind)})"
        args = [self._operand(arg, kind) for arg in item.args]
        if op == "read":
            return args[0]
        if op == "math" and item.detail == "pow" and item.args[1] == _TWO:
            return f"({args[0]} * {args[0]})"
        if op == "math":
            return f"{self._definitions.math(item.detail, register.lanes)}({', '.join(args)})"
        if op == "lookup":
            table = self._definitions.table([Constant.of(number) for number in item.detail])
            return f"rc_lookup_x{register.lanes}({table}, {args[0]})"
        if op == "dot":
            return f"rc_dot_x{register.lanes}({', '.join(args)})"
        if op in ("shl", "shr"):
            args[1] = self._operand(item.args[1], INTEGER)
        given = register._replace(element=item.args[-1 if op == "select" else 0].type.element)
        if op == "convert" and isinstance(first := item.args[0], Int):
            args[0] = f"(rc_{spelling.integer_type(first)})({self._integer(first)})"
        helper = self._is_scalar and spelling.scalar_helper(op, args, given.element, kind.element)
        return helper or spelling.operation(op, args, given, register)

    def _access(self, op: str, args: Sequence[Any], kind: Type) -> str:
        at, *others = args
        register = self._register(kind)._replace(element=at.array.element)
        if register.element is F16:
            for lanes in (1, register.lanes):
                self._definitions.math("widen_half", lanes)
        values, bounds = (others[:-2], others[-2:]) if op.endswith("_part") else (others, [])
        texts = [self._address(at) + self._offset("+", kind) * (op != "gather")]
        texts += (self._operand(value, kind) for value in values)
        texts += (self._integer(bound) + self._offset("-", kind) for bound in bounds)
        return f"rc_{op}_{register.suffix}({', '.join(texts)})"

    def _call(self, item: Instruction, called: Function | Routine) -> Iterator[str]:
        args, result = [], item.result
        for arg in item.args:
            if isinstance(arg, Address):
                args.append(self._address(arg))
                continue
            kind = Type(arg.type.element, _lanes(item)) if item.op == "math" else arg.type
            if not self._is_array(kind):
                args.append(self._operand(arg, kind))
            elif isinstance(arg, Value) and arg.type == kind and arg not in self._inlined:
                args.append(self._name(arg))
            else:
                yield from self._define(copy := Value(kind), self._operand(arg, kind))
                args.append(self._name(copy))
        name = self._definitions.function(called)
        if result is None:
            yield f"{name}({', '.join(args)});"
        elif self._is_array(result.type):
            yield f"{self._declaration(result)};"
            yield f"{name}({', '.join([*args, self._name(result)])});"
        else:
            yield f"{self._declaration(result)} = {name}({', '.join(args)});"

    def _all(self, mask: Any, result: Value) -> Iterator[str]:
        register, text = self._register(mask.type), self._operand(mask, mask.type)
        if self._is_array(mask.type):
            both = self._identifiers.new("", "both")
            yield f"{register} {both} = {spelling.splat('1', register)};"
            yield from self._each(mask.type, f"{both} &= {text}")
            text = both
        yield from self._define(
            result, f"rc_all_x{register.lanes}({text})" if register.lanes > 1 else text
        )

    def _shuffle(self, item: Instruction, result: Value) -> Iterator[str]:
        register = self._register(result.type)

        def lines(width: int) -> Iterator[str]:
            lanes = [lane for arg in item.args for lane in self._lanes_of(arg, width)]
            picked = [lanes[pick] for pick in item.detail]
            size = min(register.lanes, width)
            for target in self._lanes_of(result, width)[::size]:
                value = gathered(picked[:size], str(register), str(register.integers))
                yield f"{target.register} = {value};"
                del picked[:size]

        yield f"{self._declaration(result)};"
        yield from by_width(self._widths, lines)

    def _lanes_of(self, operand: Any, width: int) -> list[Lane]:
        kind = operand.type
        size = min(most_lanes(kind.lanes), width)
        if not (isinstance(operand, Value) and self._is_array(kind)):
            return [Lane(self._operand(operand, kind), size, k % size) for k in range(kind.lanes)]
        name = self._name(operand)
        return [Lane(f"{name}[{k // size}]", size, k % size) for k in range(kind.lanes)]

    def _define(self, target: Value | Variable, text: str) -> Iterator[str]:
        if self._is_array(target.type):
            (each,) = self._each(target.type, f"{self._name(target)}[r] = {text}")
            yield f"{self._declaration(target)}; {each}"
        else:
            yield f"{self._declaration(target)} = {text};"

    def _declaration(self, target: Value | Variable) -> str:
        if isinstance(target, Value) and target.type == INTEGER:
            return f"rc_{spelling.integer_type(Int.of(target))} {self._name(target)}"
        count = f"[RC_COUNT({target.type.lanes})]" * self._is_array(target.type)
        return f"{self._register(target.type)} {self._name(target)}{count}"

    def _each(self, kind: Type, statement: str) -> list[str]:
        return [f"RC_EACH{kind.lanes}({statement})" if self._is_array(kind) else f"{statement};"]

    def _offset(self, sign: str, kind: Type) -> str:
        return f" {sign} r * RC_LANES({kind.lanes})" * self._is_array(kind)

    def _operand(self, operand: Value | Variable | Constant | Int, wanted: Type) -> str:
        """The operand as one register of a vector that has the lanes of `wanted`."""
        if isinstance(operand, Constant):
            text = spelling.number(operand)
        elif isinstance(operand, Int):
            text = f"(rc_i64)({self._integer(operand)})"
        elif isinstance(operand, Value) and operand in self._inlined:
            return self._inlined[operand]
        elif operand.type.lanes > 1:
            return self._name(operand) + "[r]" * self._is_array(operand.type)
        else:
            text = self._name(operand)
        return spelling.splat(text, self._register(Type(operand.type.element, wanted.lanes)))

    def _address(self, address: Address) -> str:
        name, at = self._name(address.array), self._integer(address.at)
        return name if at == "0" else f"{name} + ({at})"

    def _integer(self, form: Int) -> str:
        return spelling.integer(form, self._name)

    def _register(self, kind: Type) -> Register:
        return Register(kind.element, 1 if self._is_scalar else most_lanes(kind.lanes))

    def _is_array(self, kind: Type) -> bool:
        return kind.lanes > 1 and not self._single

    def _name(self, thing: Value | Variable | Array) -> str:
        """A local name. It is in lower case and ends in a number, so no macro can replace it."""
        if thing not in self._names:
            self._names[thing] = self._identifiers.new("", thing.hint.lower())
        return self._names[thing]


def _lanes(item: Instruction) -> int:
    if item.op in code.STORES:
        return item.detail
    holder = item.result or item.args[0]
    return holder.type.lanes if isinstance(holder, Value | Variable) else 0


def _indented(lines: Iterator[str] | list[str]) -> Iterator[str]:
    return (line if line.startswith("#") else f"  {line}" for line in lines)
