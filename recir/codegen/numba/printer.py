"""A kernel as numba source. A value that is used once is written in place."""

from __future__ import annotations

import math
import struct
import textwrap
from collections import ChainMap, Counter
from collections.abc import Hashable, Mapping
from typing import Any

from recir.codegen.numba import spellings
from recir.codegen.numba.spellings import POINTERS, spelling
from recir.compiler.kernel.code import (
    PURE,
    Address,
    Block,
    For,
    Function,
    If,
    Instruction,
    Kernel,
    Routine,
    arrays_of,
    blocks_of,
    instructions,
    operands_of,
)
from recir.compiler.kernel.dump import linear
from recir.compiler.kernel.integers import Atom, Int, Term
from recir.compiler.kernel.names import Names
from recir.compiler.kernel.signature import Purpose
from recir.compiler.kernel.values import F32, F64, I32, I64, INTEGER, Array, Constant, Type, Value

# How tightly a piece of text binds.
ATOM, NEGATION, PRODUCT, SUM = range(4)
_OPERATORS = {"add": ("+", SUM), "sub": ("-", SUM), "mul": ("*", PRODUCT), "div": ("/", PRODUCT)}
_INTEGER_OPERATORS = {"mul": "*", "div": "//", "mod": "%"}
_PREFIXES = {
    Purpose.INPUT: "in_",
    Purpose.WEIGHT: "w_",
    Purpose.STATE: "s_",
    Purpose.OUTPUT: "out_",
}
_LONGEST_INLINE = 60
_MOST_ARGUMENTS = 24


def source_of(kernel: Kernel) -> str:
    """Source that runs after `spellings.HEADER`. It takes only letters and digits from the node."""
    names, function = Names(), kernel.function
    given: dict[Any, str] = {
        own: names.new(_PREFIXES[p.purpose], p.tensor) if p.name else p.purpose.value
        for p, own in zip(kernel.signature.parameters, function.parameters, strict=True)
    }
    given[function] = function.name
    routines: dict[Routine, str] = {}
    functions: dict[Function, str] = {}

    def add(function: Function, decorator: str) -> None:
        for item in instructions(function.body):
            if isinstance(item.detail, Routine):
                routines[item.detail] = _declaration(item.detail, item.result)
            elif isinstance(item.detail, Function) and item.detail not in functions:
                given[item.detail] = f"{kernel.function.name}_{item.detail.name}"
                add(item.detail, "shared_by_threads" if item.op == "share" else "part_of_kernel")
        functions[function] = f"@{decorator}\n{_Printer(function, given, names).text()}"

    add(function, "kernel")
    pieces = ["".join(routines.values())] * bool(routines) + [*functions.values()]
    return "\n\n".join(pieces)


def _routine_name(routine: Routine) -> str:
    words = ("any" if number is None else str(number) for number in routine.settings)
    return "_".join([routine.name, *words]).replace("-", "m")


def _declaration(routine: Routine, result: Value | None) -> str:
    kind = f", {_annotation(result)}" if result else ""
    return f'{_routine_name(routine)} = routine("{routine.name}", {routine.settings}{kind})\n'


def _annotation(thing: Array | Value) -> str:
    if isinstance(thing, Array):
        return POINTERS[thing.element]
    element, lanes = thing.type
    return "int" if thing.type == INTEGER else f'Vector("{element}", {lanes})'


class _Printer:
    def __init__(self, function: Function, given: Mapping[Any, str], names: Names) -> None:
        self._function, self._given, self._names = function, given, names
        self._text: dict[Any, tuple[str, int]] = {
            p: (given.get(p) or names.new("", p.hint), ATOM) for p in function.parameters
        }
        self._uses: Counter[Hashable] = Counter()
        self._integers: ChainMap[Hashable, str] = ChainMap()  # the parts of `Int`s that have names
        self._waiting: dict[Value, None] = {}  # sums that are still to be written in place
        self._lines: list[str] = []
        self._indent = "    "

    def text(self) -> str:
        function = self._function
        for array in arrays_of(function.body):
            if array not in self._text:
                self._assign(array, self._view(array), "tmp_")
        self._count(function.body)
        self._block(function.body)
        typed = [f"{self._text[p][0]}:\0{_annotation(p)}" for p in function.parameters]
        indents = {"initial_indent": "    ", "subsequent_indent": "    "}
        head = textwrap.fill(", ".join(typed), 96, **indents).replace("\0", " ")  # type: ignore[arg-type]
        return "\n".join([f"def {self._given[function]}(", head, "):", *self._lines, ""])

    def _view(self, array: Array) -> str:
        if array.within is None:
            return f'local({array.size}, "{array.element}")'
        start = f"shifted({self._text[array.within][0]}, {array.start})"
        is_same = array.element is array.within.element
        return start if is_same else f'view({start}, "{array.element}")'

    def _count(self, block: Block) -> None:
        own = {item.result for item in block if isinstance(item, Instruction)}
        for item in block:
            for arg in operands_of(item):
                if isinstance(arg, Value):
                    self._uses[arg] += 1 if arg in own else 2
                elif isinstance(arg, Address | Int):
                    self._count_integer(arg.at if isinstance(arg, Address) else arg)
            for inner in () if isinstance(item, Instruction) else blocks_of(item):
                self._count(inner)

    def _count_integer(self, number: Int) -> None:
        self._uses[number.terms] += 1
        if self._uses[number.terms] == 1:
            for term in (atom for atom, _ in number.terms if isinstance(atom, Term)):
                self._uses[term] += 1
                for arg in term.args if self._uses[term] == 1 else ():
                    self._count_integer(arg)

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    def _assign(self, thing: Any, text: str, prefix: str = "") -> None:
        self._text[thing] = self._names.new(prefix, thing.hint), ATOM
        self._line(f"{self._text[thing][0]} = {text}")

    def _block(self, block: Block) -> None:
        start = len(self._lines)
        for item in block:
            if isinstance(item, Instruction):
                self._instruction(item)
            elif isinstance(item, For):
                ends = [item.stop] if item.start.known == 0 else [item.start, item.stop]
                bounds = ", ".join(map(self._integer, ends))
                self._text[item.counter] = self._names.new("i_", item.counter.hint), ATOM
                self._nested(f"for {self._text[item.counter][0]} in range({bounds}):", item.body)
            else:
                assert isinstance(item, If)
                self._nested(f"if {self._integer(item.test)}:", item.body)
                if item.otherwise:
                    self._nested("else:", item.otherwise)
        if all(line.lstrip().startswith("#") for line in self._lines[start:]):
            self._line("pass")

    def _nested(self, header: str, block: Block) -> None:
        self._line(header)
        self._waiting.clear()
        outer = self._indent, self._integers
        self._indent, self._integers = self._indent + "    ", self._integers.new_child()
        self._block(block)
        self._indent, self._integers = outer
        self._waiting.clear()

    def _instruction(self, item: Instruction) -> None:
        op, args, result = item.op, item.args, item.result
        if op == "note":
            self._line(f"# {textwrap.shorten(ascii(item.detail)[1:-1], 80, placeholder=' ...')}")
        elif op == "declare":
            self._assign(args[0], self._filling(args[1], args[0].type))
        elif op == "assign":
            self._line(f"{self._text[args[0]][0]} = {self._filling(args[1], args[0].type)}")
        elif op == "accumulate":
            self._line(f"{self._text[args[0]][0]} += {self._operand(args[1])[0]}")
        elif result is None:
            self._line(self._expression(item)[0])
        else:
            text, binding = self._expression(item)
            if op in PURE and self._uses[result] == 1 and len(text) <= _LONGEST_INLINE:
                self._text[result] = text, binding
                if binding == SUM:
                    self._waiting[result] = None
                return
            # What a sum needs should not have to stay in registers while more is loaded.
            while op == "load" and self._waiting:
                waiting, _ = self._waiting.popitem()
                self._assign(waiting, self._text[waiting][0])
            self._assign(result, text)

    def _filling(self, value: Any, kind: Type) -> str:
        text = self._operand(value)[0]
        return text if value.type == kind else f"copy({text}, {kind.lanes})"

    def _expression(self, item: Instruction) -> tuple[str, int]:
        if isinstance(item.detail, Function):
            texts = [
                self._pointer(x) if isinstance(x, Address) else self._operand(x)[0]
                for x in item.args
            ]
            while len(texts) > _MOST_ARGUMENTS:
                texts = [
                    f"bundle({', '.join(texts[at : at + _MOST_ARGUMENTS])})"
                    for at in range(0, len(texts), _MOST_ARGUMENTS)
                ]
            return f"{self._given[item.detail]}({', '.join(texts)})", ATOM
        op, operands = item.op, [self._operand(arg) for arg in item.args]
        made = item.result.type if item.result else INTEGER
        if op == "read" or (op == "copy" and made == item.args[0].type):
            return operands[0]
        if op == "neg":
            return f"-{_bound(operands[0], ATOM)}", NEGATION
        if op in _OPERATORS and made.element.is_float:
            # Equal operators need parentheses on the right: nothing here is associative.
            sign, binding = _OPERATORS[op]
            left, right = _bound(operands[0], binding), _bound(operands[1], binding - 1)
            return f"{left} {sign} {right}", binding
        texts = [text for text, _ in operands]
        name = spelling(item.detail if op == "math" else op)
        if op == "call":
            name = _routine_name(item.detail)
        elif op in spellings.LANES or op in spellings.COUNT:
            texts.append(str(made.lanes if op in spellings.LANES else item.detail))
        elif op in spellings.ELEMENT:
            texts.append(f'"{made.element}"')
        elif op in spellings.NUMBERS:
            texts.append(f'"{" ".join(map(repr, item.detail))}"')
        return f"{name}({', '.join(texts)})", ATOM

    def _pointer(self, address: Address) -> str:
        is_start = address.at.known == 0
        return self._text[address.array][0] if is_start else f"shifted({self._operand(address)[0]})"

    def _operand(self, arg: Any) -> tuple[str, int]:
        if isinstance(arg, Address):
            return f"{self._text[arg.array][0]}, {self._integer(arg.at)}", SUM
        if isinstance(arg, Int):
            return self._integer(arg), SUM
        self._waiting.pop(arg, None)
        return (_constant(arg), ATOM) if isinstance(arg, Constant) else self._text[arg]

    def _integer(self, number: Int) -> str:
        terms = number.terms
        if terms not in self._integers:
            parts = [(self._atom(atom), n) for atom, n in sorted(terms, key=lambda t: -t[1])]
            is_plain = len(parts) < 2 and all(n == 1 and text.isidentifier() for text, n in parts)
            if is_plain or self._uses[terms] == 1:
                return linear(parts, number.constant)
            self._name_integer(terms, linear(parts, 0))
        return linear([(self._integers[terms], 1)], number.constant)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Value):
            return self._text[atom][0]
        if atom not in self._integers:
            texts = [self._integer(arg) for arg in atom.args]
            if atom.op in _INTEGER_OPERATORS:
                sides = (text if text.replace("_", "").isalnum() else f"({text})" for text in texts)
                text = f"({f' {_INTEGER_OPERATORS[atom.op]} '.join(sides)})"
            else:
                text = f"{spellings.TERMS.get(atom.op, atom.op)}({', '.join(texts)})"
            if self._uses[atom] == 1:
                return text
            self._name_integer(atom, text)
        return self._integers[atom]

    def _name_integer(self, key: Hashable, text: str) -> None:
        self._integers[key] = self._names.new("", "at")
        self._line(f"{self._integers[key]} = {text}")


def _bound(operand: tuple[str, int], loosest: int) -> str:
    text, binding = operand
    return f"({text})" if binding > loosest else text


def _constant(constant: Constant) -> str:
    (element, lanes), number = constant.type, constant.number
    if element is F32 and lanes > 1 and not constant.bits:
        return f"zeros({lanes})"
    if element is I64:
        text = str(number)
    elif not element.is_float:
        text = f"{'i32' if element is I32 else 'truth'}({number})"
    elif math.isfinite(number):
        text = f"{element}({repr(number) if element is F64 else _shortest(number)})"
    else:
        size = 8 * element.bytes
        signed = constant.bits - (constant.bits >> (size - 1) << size)
        text = f'bitcast({signed if element is F64 else f"i32({signed})"}, "{element}")'
    return text if lanes == 1 else f"copy({text}, {lanes})"


def _shortest(number: float) -> str:
    """Few digits that a float64 carries to this float32. A subnormal gets all of its digits."""
    if abs(number) >= 2.0**-126:
        for digits in range(1, 10):
            short = float(f"{number:.{digits}g}")
            try:
                if Constant.of(short).number == number:
                    return repr(short)
            except (OverflowError, struct.error):
                continue
    return repr(number)
