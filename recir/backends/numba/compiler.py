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
from typing import Any

from llvmlite import ir
from numba.core import callconv, compiler, cpu, funcdesc, lowering, typed_passes, types, typing
from numba.core import ir as numba_ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.targetconfig import ConfigStack
from numba.core.typing import templates

from recir.backends.numba import scalars
from recir.backends.numba.dialect import Pointer, Primitive, Site, Vector
from recir.backends.numba.emitter import Emitter
from recir.backends.numba.primitives import TABLE
from recir.backends.numba.target import Target
from recir.backends.numba.vectors import INT

ENTRY = "entry"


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
        return value if isinstance(value, Primitive) else super().resolve_value_type(value)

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
        for module in ("builtins", "iterators", "numbers", "rangeobj", "tupleobj"):
            importlib.import_module(f"numba.cpython.{module}")

    def post_lowering(self, module: ir.Module, library: Any) -> None:
        """Kernels allocate nothing, so numba's runtime is not linked in."""


class _Lower(lowering.Lower):
    library: _Module

    def lower_inst(self, inst: Any) -> None:
        kind = self.typeof(inst.target.name) if isinstance(inst, numba_ir.Assign) else None
        # The types of these say all that there is to know of them.
        if not isinstance(kind, Primitive | types.StringLiteral):
            super().lower_inst(inst)

    def lower_expr(self, resty: Any, expr: Any) -> Any:
        ours = None
        if expr.op == "call":
            ours, args = self.typeof(expr.func.name), expr.args
        elif expr.op in ("binop", "inplace_binop", "unary"):
            args = [expr.value] if expr.op == "unary" else [expr.lhs, expr.rhs]
            ours = _operator(expr.fn, [self.typeof(arg.name) for arg in args])
        if not isinstance(ours, Primitive):
            return super().lower_expr(resty, expr)
        kinds = [self.typeof(arg.name) for arg in args]
        site = Site(self.builder, self.library.emitter, kinds, resty, self)
        made = ours.lower(site, *map(self._argument, args, kinds))
        return self.context.get_dummy_value() if made is None else made

    def call_part(self, function: Any, kinds: Sequence[Any], values: Sequence[Any]) -> None:
        args, pairs = [], zip(kinds, values, strict=True)
        for kind, value in pairs:
            is_address = isinstance(kind, Pointer)
            args.append(self.builder.gep(value, [next(pairs)[1]]) if is_address else value)
        self.library.call(self.builder, function, args)

    def _argument(self, variable: Any, kind: Any) -> Any:
        if isinstance(kind, types.Literal):
            return INT(kind.literal_value) if isinstance(kind, types.IntegerLiteral) else None
        return self.loadvar(variable.name)


class _Module:
    """Stands in for numba's code library, which would optimise and link the module."""

    def __init__(self, target: Target, noalias: bool) -> None:
        self.module, self.emitter, self._noalias = ir.Module(), Emitter(target), noalias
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
        """Compiles the function if it is new. Only the entry has it inlined."""
        if function not in self._described:
            self._described[function] = self._compile(function)
        described = self._described[function]
        body = self.module.get_global(described.llvm_func_name)
        body.linkage = "internal"
        if builder.function.name != ENTRY:
            body.attributes.add("noinline")
        _, result = self.context.call_conv.call_function(
            builder, body, described.restype, described.argtypes, args
        )
        return INT(0) if described.restype == types.none else result

    def _compile(self, function: Any) -> Any:
        context, code = self.context, compiler.run_frontend(function, emit_dels=False)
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
            noalias=self._noalias,
            abi_tags=(),
        )
        with context.push_code_library(self), ConfigStack().enter(compiler.Flags()):
            _Lower(context, self, described, code, metadata={}).lower()
        return described


@cache
def _contexts() -> tuple[_TypingContext, Any]:
    typing_context = _TypingContext()
    context = _TargetContext(typing_context)
    return typing_context, context


def to_llvm(source: str, name: str, target: Target, framed: bool) -> str:
    """The function `name` of `source`, behind the C function `ENTRY`.

    That takes the address of its arguments, all int64 or pointers, if `framed`, or else them.
    """
    namespace: dict[str, Any] = {"__name__": "recir_kernel"}
    exec(compile(source, f"<recir {name}>", "exec", dont_inherit=True), namespace)
    function = namespace[name]
    with global_compiler_lock:
        library = _Module(target, noalias="THREADS_SHARE_MEMORY" not in namespace)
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
