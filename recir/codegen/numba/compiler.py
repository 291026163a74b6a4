"""Source to LLVM IR, through numba's bytecode reader, type inference and lowering.

Generated source needs none of numba's rewrites, array support or Python wrappers. Leaving them out
makes compiling several times quicker, and leaves code that needs nothing of numba to run.
"""

from __future__ import annotations

import copy
import importlib
import operator
from collections.abc import Sequence
from functools import cache
from types import BuiltinFunctionType
from typing import Any

from llvmlite import ir
from numba.core import (
    bytecode,
    callconv,
    compiler,
    cpu,
    funcdesc,
    interpreter,
    lowering,
    typed_passes,
    types,
    typing,
)
from numba.core import ir as numba_ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.targetconfig import ConfigStack
from numba.core.typing import templates

from recir.codegen.numba import scalars
from recir.codegen.numba.emitter import Emitter
from recir.codegen.numba.extension import Primitive, Site, Vector
from recir.codegen.numba.primitives import TABLE, counting
from recir.codegen.numba.target import Target
from recir.codegen.numba.vectors import INT, Literal, advance, on_stack
from recir.garbage import without_collection

ENTRY = "entry"
_TOLD_BY_TYPE = (Primitive, types.IntegerLiteral, types.StringLiteral)  # so they are never stored


def _on_integers(lower: Any) -> Primitive:
    return Primitive("int", lambda *kinds: types.int64, lambda site, *x: lower(site.builder, *x))


# numba would search every overload of `+`, twice, for each of thousands of additions.
_ADD = _on_integers(lambda builder, a, b: builder.add(a, b, flags=["nsw"]))
_OPERATORS = {
    operator.add: (_ADD, TABLE["add"]),
    operator.iadd: (_ADD, TABLE["add"]),
    operator.sub: (
        _on_integers(lambda builder, a, b: builder.sub(a, b, flags=["nsw"])),
        TABLE["sub"],
    ),
    operator.mul: (_on_integers(scalars.TERMS["mul"]), TABLE["mul"]),
    operator.neg: (_on_integers(ir.IRBuilder.neg), TABLE["neg"]),
    operator.truediv: (None, TABLE["div"]),
    operator.floordiv: (_on_integers(scalars.TERMS["div"]), None),  # by positive numbers only
    operator.mod: (_on_integers(scalars.TERMS["mod"]), None),
}


def _operator(function: Any, kinds: Sequence[Any]) -> Primitive | None:
    on_integers, on_vectors = _OPERATORS.get(function, (None, None))
    if any(isinstance(kind, Vector) for kind in kinds):
        return on_vectors
    return on_integers if all(isinstance(kind, types.Integer) for kind in kinds) else None


class _Interpreter(interpreter.Interpreter):
    def post_process(self, peepholes: Any, code: Any) -> Any:
        """Skips numba's rewrites of `with`, `try`, dicts and long calls, which no kernel has."""
        return code


class _TypingContext(typing.BaseContext):
    def __init__(self) -> None:
        self._resolved: dict[Any, Any] = {}
        self._functions_only = copy.copy(templates.builtin_registry)
        self._functions_only.attributes = []
        super().__init__()

    def install_registry(self, registry: Any) -> None:
        # Kernels use no attributes, and setting those up would import the whole of numba.
        super().install_registry(self._functions_only)

    def resolve_value_type(self, value: Any) -> Any:
        if value is range or isinstance(value, Primitive):
            return counting if value is range else value
        key = (value,) if isinstance(value, BuiltinFunctionType) else None
        if key is None:
            return super().resolve_value_type(value)
        return self._resolved.get(key) or self._resolved.setdefault(
            key, super().resolve_value_type(value)
        )

    def resolve_function_type(self, func: Any, args: Any, kws: Any) -> Any:
        ours = (
            func
            if isinstance(func, Primitive)
            else _operator(getattr(func, "typing_key", None), args)
        )
        if ours is not None:
            return ours.get_call_type(self, args, kws)
        key = (func, *map(types.unliteral, args))
        if key not in self._resolved:
            self._resolved[key] = super().resolve_function_type(func, key[1:], kws)
        return self._resolved[key]


class _TargetContext(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        for module in ("builtins", "numbers", "tupleobj"):
            importlib.import_module(f"numba.cpython.{module}")

    def post_lowering(self, module: ir.Module, library: Any) -> None:
        """Kernels allocate nothing, so numba's runtime is not linked in."""


class _Lower(lowering.Lower):
    """Keeps a variable in memory only if it is assigned twice. No variable needs to be freed."""

    library: _Module

    def init(self) -> None:
        self._once: dict[str, ir.Value] = {}

    def pre_block(self, block: Any) -> None:
        """There is no exception to catch."""

    def lower_inst(self, inst: Any) -> None:
        if not isinstance(inst, numba_ir.Assign):
            return super().lower_inst(inst)
        name = inst.target.name
        if isinstance(kind := self.typeof(name), _TOLD_BY_TYPE):
            return None
        value = self.lower_assign(kind, inst)
        if len(self.func_ir._definitions[name]) == 1:
            self._once[name] = value
        else:
            self.builder.store(value, self._slot(name))
        return None

    def loadvar(self, name: str) -> Any:
        if isinstance(kind := self.typeof(name), _TOLD_BY_TYPE):
            return INT(kind.literal_value) if isinstance(kind, types.IntegerLiteral) else None
        if len(self.func_ir._definitions[name]) == 1:
            return self._once[name]
        return self.builder.load(self._slot(name))

    def _slot(self, name: str) -> ir.Value:
        if name not in self.varmap:
            self.varmap[name] = on_stack(
                self.builder, self.context.get_value_type(self.typeof(name))
            )
        return self.varmap[name]

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        if expr.op in ("getiter", "iternext", "pair_first", "pair_second"):
            return self._iteration(resty, expr.op, self.loadvar(expr.value.name))
        ours = None
        if expr.op == "call":
            ours, args = self.typeof(expr.func.name), expr.args
        elif expr.op in ("binop", "inplace_binop", "unary"):
            args = [expr.value] if expr.op == "unary" else [expr.lhs, expr.rhs]
            ours = _operator(expr.fn, [self.typeof(arg.name) for arg in args])
        if not isinstance(ours, Primitive):
            return super().lower_expr(resty, expr)
        kinds = [self.typeof(arg.name) for arg in args]
        site = Site(self.builder, self.library.emitter, kinds, resty, self.library)
        made = ours.lower(site, *(self.loadvar(arg.name) for arg in args))
        return self.context.get_dummy_value() if resty is types.none else made

    def _iteration(self, resty: Any, op: str, value: ir.Value) -> ir.Value:
        """The steps of a `for`, which is always over a `Counter`."""
        builder = self.builder
        if op != "iternext":
            return (
                value if op == "getiter" else builder.extract_value(value, int(op == "pair_second"))
            )
        number, stop = builder.load(value), builder.load(advance(builder, value, 1))
        builder.store(builder.add(number, INT(1), flags=["nsw"]), value)
        pair = builder.insert_value(
            Literal(self.context.get_value_type(resty), "poison"), number, 0
        )
        return builder.insert_value(pair, builder.icmp_signed("<", number, stop), 1)


class _Module:
    """Stands in for numba's code library, which would optimise and link the module."""

    def __init__(self, target: Target) -> None:
        self.module, self.emitter = ir.Module(), Emitter(target)
        self._typing, base = _contexts()
        base.refresh()
        self._typing.refresh()
        errors = callconv.create_error_model("numpy", base)
        self.context = base.subtarget(enable_nrt=False, error_model=errors)
        self._described: dict[Any, Any] = {}

    def create_ir_module(self, name: str) -> ir.Module:
        return self.module

    def add_ir_module(self, module: ir.Module) -> None:
        assert module is self.module

    def call(self, builder: ir.IRBuilder, function: Any, args: Sequence[Any]) -> ir.Value:
        """Compiles the function if it is new. LLVM would optimise an inlined one a second time."""
        if function not in self._described:
            self._described[function] = self._compile(function)
        described = self._described[function]
        body = self.module.get_global(described.llvm_func_name)
        body.linkage = "internal"
        body.attributes.add("noinline")
        _, result = self.context.call_conv.call_function(
            builder, body, described.restype, described.argtypes, args
        )
        return INT(0) if described.restype == types.none else result

    def _compile(self, function: Any) -> Any:
        context, code = self.context, _read(function)
        typemap, result, calls, _ = typed_passes.type_inference_stage(
            self._typing, context, code, function.signature, None
        )
        described = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code,
            typemap,
            result,
            calls,
            mangler=context.mangler,
            inline=False,
            noalias=True,
            abi_tags=(),
        )
        with context.push_code_library(self), ConfigStack().enter(compiler.Flags()):
            _Lower(context, self, described, code, metadata={}).lower()
        return described


def _read(function: Any) -> Any:
    """numba's IR, without the analysis of lifetimes, which is quadratic and serves only arrays."""
    identity = bytecode.FunctionIdentity.from_function(function)
    code = bytecode.ByteCode(identity)
    # On Python 3.11, over half of the instructions are the interpreter's inline caches.
    for instruction in reversed([*code.table.values()]):
        following = code.table.get(instruction.next)
        if following and following.opname == "CACHE":
            instruction.next = code.table.pop(following.offset).next
    return _Interpreter(identity).interpret(code)


@cache
def _contexts() -> tuple[_TypingContext, Any]:
    typing_context = _TypingContext()
    context = _TargetContext(typing_context)
    return typing_context, context


@without_collection()
def to_llvm(source: str, name: str, target: Target, framed: bool) -> str:
    """The function `name` of `source`, behind the C function `ENTRY`.

    That takes the address of its arguments, all int64 or pointers, if `framed`, or else them.
    """
    namespace: dict[str, Any] = {"__name__": "recir_kernel"}
    exec(compile(source, f"<recir {name}>", "exec", dont_inherit=True), namespace)
    function = namespace[name]
    with global_compiler_lock:
        library = _Module(target)
        kinds = [library.context.get_value_type(kind) for kind in function.signature]
        signature = ir.FunctionType(INT, [INT.as_pointer()] if framed else kinds)
        entry = ir.Function(library.module, signature, ENTRY)
        builder, args = ir.IRBuilder(entry.append_basic_block()), entry.args
        if framed:
            words = (builder.gep(entry.args[0], [INT(number)]) for number in range(len(kinds)))
            args = [
                builder.load(builder.bitcast(w, k.as_pointer()))
                for w, k in zip(words, kinds, strict=True)
            ]
        builder.ret(library.call(builder, function, args))
        return str(library.module)
