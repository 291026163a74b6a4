"""Source to LLVM IR, through numba's bytecode reader, type inference and lowering.

Generated source needs none of numba's rewrites, array support or Python wrappers. Leaving them out
makes compiling several times quicker, and leaves code that needs nothing of numba to run.
"""

from __future__ import annotations

import copy
import importlib
from functools import cache
from typing import Any

from llvmlite import ir
from numba.core import callconv, compiler, cpu, funcdesc, lowering, typed_passes, types, typing
from numba.core.compiler_lock import global_compiler_lock
from numba.core.targetconfig import ConfigStack
from numba.core.typing import templates

from recir.runtime.dialect import Vector
from recir.runtime.vectors import INT

ENTRY = "entry"


class _TypingContext(typing.BaseContext):
    def __init__(self) -> None:
        self._resolved: dict[Any, Any] = {}
        self._functions_only = copy.copy(templates.builtin_registry)
        self._functions_only.attributes = []
        super().__init__()

    def install_registry(self, registry: Any) -> None:
        # Kernels use no attributes, and setting those up would import the whole of numba.
        super().install_registry(self._functions_only)

    def resolve_function_type(self, func: Any, args: Any, kws: Any) -> Any:
        # numba would search every overload of `+` again for each of thousands of additions.
        key = (func, *args)
        if key not in self._resolved:
            self._resolved[key] = super().resolve_function_type(func, args, kws)
        return self._resolved[key]


class _TargetContext(cpu.CPUContext):
    def load_additional_registries(self) -> None:
        for module in ("builtins", "iterators", "numbers", "rangeobj", "tupleobj"):
            importlib.import_module(f"numba.cpython.{module}")

    def post_lowering(self, module: ir.Module, library: Any) -> None:
        """Kernels allocate nothing, so numba's runtime is not linked in."""


class _Lower(lowering.Lower):
    def lower_binop(self, resty: Any, expr: Any, op: Any) -> Any:
        """For vectors, without typing the operator a second time."""
        if not isinstance(resty, Vector):
            return super().lower_binop(resty, expr, op)
        implementation = self.context.get_function(op, self.fndesc.calltypes[expr])
        return implementation(self.builder, [self.loadvar(v.name) for v in (expr.lhs, expr.rhs)])


class _Collector:
    """Stands in for numba's code library, which would optimise and link the module."""

    module: ir.Module

    def create_ir_module(self, name: str) -> ir.Module:
        self.module = ir.Module(name)
        return self.module

    def add_ir_module(self, module: ir.Module) -> None:
        assert module is self.module


@cache
def _contexts() -> tuple[_TypingContext, Any]:
    typing_context = _TypingContext()
    context = _TargetContext(typing_context)
    return typing_context, context


def to_llvm(source: str, name: str, framed: bool) -> str:
    """The function `name` of `source`, behind the C function `ENTRY`.

    That takes the address of its arguments, all int64 or pointers, if `framed`, or else them.
    """
    namespace: dict[str, Any] = {"__name__": "recir_kernel"}
    exec(compile(source, f"<recir {name}>", "exec", dont_inherit=True), namespace)
    function = namespace[name]
    with global_compiler_lock:
        typing_context, base = _contexts()
        base.refresh()
        typing_context.refresh()
        context = base.subtarget(
            enable_nrt=False, error_model=callconv.create_error_model("numpy", base)
        )
        code = compiler.run_frontend(function, emit_dels=False)
        typemap, result, calls, _ = typed_passes.type_inference_stage(
            typing_context, context, code, function.signature, None
        )
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code,
            typemap,
            result,
            calls,
            mangler=context.mangler,
            inline=False,
            noalias=True,
            abi_tags=(),
        )
        collector = _Collector()
        with context.push_code_library(collector), ConfigStack().enter(compiler.Flags()):
            _Lower(context, collector, description, code, metadata={}).lower()
        _add_entry(context, collector.module, description, framed)
    return str(collector.module)


def _add_entry(context: Any, module: ir.Module, description: Any, framed: bool) -> None:
    body = module.get_global(description.llvm_func_name)
    body.linkage = "internal"
    kinds = [context.get_value_type(kind) for kind in description.argtypes]
    entry = ir.Function(
        module, ir.FunctionType(INT, [INT.as_pointer()] if framed else kinds), ENTRY
    )
    builder = ir.IRBuilder(entry.append_basic_block())
    args = entry.args
    if framed:
        words = (builder.gep(entry.args[0], [INT(number)]) for number in range(len(kinds)))
        args = [
            builder.load(builder.bitcast(w, k.as_pointer()))
            for w, k in zip(words, kinds, strict=True)
        ]
    _, result = context.call_conv.call_function(
        builder, body, description.restype, description.argtypes, args
    )
    builder.ret(INT(0) if description.restype == types.none else result)
