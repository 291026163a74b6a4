"""Checks a function against the table in `code`: scopes, operands, types and bounds."""

from __future__ import annotations

from typing import Any

from recir.compiler.kernel import math, routines
from recir.compiler.kernel.builder import lanewise_type, narrowest, series_type
from recir.compiler.kernel.code import (
    COMPARISONS,
    LOADS,
    SHARE_SHIFT,
    STORES,
    Address,
    Block,
    For,
    Function,
    Instruction,
    Kernel,
    Routine,
    Shared,
    operands_of,
    values_of,
    written_by,
)
from recir.compiler.kernel.integers import Int
from recir.compiler.kernel.values import BOOL, F32, I32, I64, Array, Constant, Type, Value, Variable
from recir.errors import CompilerError

# A letter for each argument: an Address, an Int, a Variable, or an operand that is anything (x),
# a number (n), a float (f), an integer or bool (b), a mask (m) or an i32 (w).
_FORMS = {
    **dict.fromkeys(["add", "sub", "mul", "div", *COMPARISONS], "nn"),
    **dict.fromkeys(["neg", "abs", "sqrt", "fence"], "f"),
    **dict.fromkeys(["and", "or", "xor"], "bb"),
    **dict.fromkeys(["shl", "shr"], "bb"),
    **dict.fromkeys(["convert", "bitcast", "copy"], "x"),
    **dict.fromkeys(["load", "prefetch"], "A"),
    **dict.fromkeys(["declare", "assign", "accumulate"], "Vx"),
    **dict.fromkeys(["series", "note", "clock"], ""),
    "not": "b",
    "select": "mxx",
    "all": "m",
    "lookup": "w",
    "dot": "www",
    "load_part": "AII",
    "gather": "Awm",
    "store_part": "AxII",
    "store": "Ax",
    "read": "V",
}


def check_kernel(kernel: Kernel) -> None:
    described, function = kernel.signature.parameters, kernel.function
    elements = [p.element if isinstance(p, Array) else None for p in function.parameters]
    written = tuple(position for position, p in enumerate(described) if p.is_written)
    if elements != [p.element for p in described] or written != function.written:
        raise CompilerError(f"{function.name}: the signature does not describe the parameters")
    check(function)


def check(function: Function) -> None:
    _Checker(function).run()


class _Checker:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._parameters = set(function.parameters)
        self._written = {function.parameters[position] for position in function.written}
        self._visible: set[Value | Variable | Array] = set(function.parameters)
        self._made = set(self._visible)

    def run(self) -> None:
        result = self._function.result
        self._block((*self._function.body, *([_use(result)] if result is not None else [])))

    def _require(self, holds: object, item: Any, fault: str) -> None:
        if not holds:
            what = item.op if isinstance(item, Instruction) else type(item).__name__
            raise CompilerError(f"{self._function.name}: {what}: {fault}")

    def _block(self, block: Block, *given: Value) -> None:
        own: list[Value | Variable] = []

        def define(thing: Value | Variable, item: Any) -> None:
            self._require(thing not in self._made, item, f"{thing.hint} is made twice")
            self._made.add(thing)
            self._visible.add(thing)
            own.append(thing)

        for counter in given:
            define(counter, block)
        for item in block:
            if isinstance(item, Instruction) and item.op == "declare":
                define(item.args[0], item)
            variables: list[Any] = [arg for arg in operands_of(item) if isinstance(arg, Variable)]
            for used in variables + values_of(item):
                self._require(used in self._visible, item, f"{used.hint} is out of scope")
            if isinstance(item, Instruction):
                self._instruction(item)
                if item.result is not None:
                    define(item.result, item)
            elif isinstance(item, For):
                self._block(item.body, item.counter)
            elif isinstance(item, Shared):
                self._shared(item)
            else:
                self._block(item.body)
                self._block(item.otherwise)
        self._visible.difference_update(own)

    def _shared(self, item: Shared) -> None:
        first, stop, private = item.given
        outer = self._visible, self._parameters, self._written
        self._visible = {x for x in self._visible if isinstance(x, Value) and x.type == Type(I64)}
        self._parameters, self._written = self._parameters | {private}, self._written | {private}
        self._block(item.body, first, stop)
        self._visible, self._parameters, self._written = outer

    def _instruction(self, item: Instruction) -> None:
        op, args = item.op, item.args
        form = "x" * len(args) if op in ("math", "shuffle") else _FORMS.get(op)
        if op not in ("call", "share"):
            self._require(form is not None, item, "there is no such op")
            fits = len(form or "") == len(args) and all(map(_fits, form or "", args))
            self._require(fits, item, "its arguments are of the wrong kind")
        for array in (arg.array for arg in args if isinstance(arg, Address)):
            whole = array.within or array
            is_local = whole not in self._parameters and array.within is None and array.size
            self._require(whole in self._parameters or is_local, item, f"{array.hint} is unknown")
            if array in written_by(item):
                is_writable = (is_local or whole in self._written) and (
                    array.element.loaded is array.element
                )
                self._require(is_writable, item, f"{array.hint} is read-only")
        made = item.result.type if item.result else None
        self._require(self._is_well_typed(item, made), item, "its types do not agree")
        if op in ("load", "store") and (size := args[0].array.size) is not None:
            lanes = made.lanes if op == "load" and made else item.detail or 1
            is_inside = args[0].at.least >= 0 and args[0].at.most + lanes <= size
            self._require(is_inside, item, f"it may reach outside {args[0].array.hint}")
        if op in ("load_part", "store_part"):
            fits = all(narrowest(bound.least, bound.most) is I32 for bound in args[-2:])
            self._require(fits, item, "its bounds may not fit an int32")

    def _is_well_typed(self, item: Instruction, made: Type | None) -> bool:
        op, args, detail = item.op, item.args, item.detail
        if op == "call":
            return self._is_call_right(detail, args, made)
        if op == "share":
            given = (Int(), Int(), Address(detail.parameters[2], Int()), *args[3 + SHARE_SHIFT :])
            return self._is_call_right(detail, given, made)
        types = [arg.type for arg in args if not isinstance(arg, Address)]
        element = args[0].array.element.loaded if args and isinstance(args[0], Address) else None
        if op in STORES:
            return made is None and types[0] in (Type(element or F32), Type(element or F32, detail))
        if op in ("declare", "assign", "accumulate"):
            return made is None and types[1] in (types[0], Type(types[0].element))
        if made is None:
            return op in ("note", "prefetch")
        if op == "shuffle":
            lanes = range(sum(kind.lanes for kind in types))
            same = all(kind.element is made.element for kind in types)
            return same and made.lanes == len(detail) and all(pick in lanes for pick in detail)
        if op != "all" and any(kind.lanes not in (1, made.lanes) for kind in types):
            return False
        if op in LOADS:
            return made.element is element
        if op == "series":
            return made == series_type(detail)
        if op in ("clock", "read"):
            return made == [*types, Type(I64)][0]
        if op == "copy":
            return made.element is types[0].element
        if op in ("convert", "bitcast"):
            same_size = made.element.bytes == types[0].element.bytes
            return made.lanes == types[0].lanes and (op == "convert" or same_size)
        elements = [kind.element for kind in types[op == "select" :]]
        if op == "math":
            wanted = math.parameter_types(detail, 1) if detail in math.FUNCTIONS else []
            if elements != [kind.element for kind in wanted]:
                return False
        return len(set(elements)) == 1 and made == lanewise_type(op, types, detail)

    def _is_call_right(self, callee: Routine | Function, args: Any, made: Type | None) -> bool:
        function = routines.define(callee, 4) if isinstance(callee, Routine) else callee
        if isinstance(callee, Function):
            check(callee)
        given = [arg.array.element if isinstance(arg, Address) else arg.type for arg in args]
        wanted = [p.element if isinstance(p, Array) else p.type for p in function.parameters]
        result = None if function.result is None else function.result.type
        return given == wanted and made == result and callee.written == function.written


def _use(result: Any) -> Instruction:
    return Instruction("copy", (result,), Value(result.type))


def _fits(letter: str, arg: Any) -> bool:
    if letter.isupper():
        return isinstance(arg, {"A": Address, "I": Int, "V": Variable}[letter])
    if not isinstance(arg, Value | Constant | Int):
        return False
    element = arg.type.element
    return {
        "x": True,
        "n": element is not BOOL,
        "f": element.is_float,
        "b": not element.is_float,
        "m": element is BOOL,
        "w": element is I32,
    }[letter]
