"""`layer.step` and `layer.run` in compiled code.

They go through the launcher that Python uses, with look-alikes of its tuple and arrays on the
stack. When it declines, Python converts the arguments or raises, as it does for its own calls.

numba counts references to the layer and to views such as `xs[t]`, which takes longer than a small
kernel. It drops the counting where few branches lie between, so long parts are functions apart.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.typing.templates import AttributeTemplate, bound_function, signature
from numba.extending import infer_getattr, lower_builtin

from recir.codegen.numba.vectors import INT
from recir.njit._bindings import KEY, LAUNCHER, METHODS, RECORD, ROW_WORDS, ROWS, TABLE
from recir.njit._direct import Flat, try_call, word
from recir.njit._types import LayerType, StateType, call_binding
from recir.njit._views import View, has_view, like_array, like_tuple, on_stack, view_of


@infer_getattr
class _Methods(AttributeTemplate):
    key = LayerType

    @bound_function("recir.step")
    def resolve_step(self, layer: LayerType, args: Any, keywords: Any) -> Any:
        return _signature("step", args, keywords)

    @bound_function("recir.run")
    def resolve_run(self, layer: LayerType, args: Any, keywords: Any) -> Any:
        return _signature("run", args, keywords)


def _signature(method: str, args: Any, keywords: Any) -> Any:
    """The state, the inputs, and then `out`, which is None if it is not given."""
    args, out = [types.unliteral(arg) for arg in args], keywords.get("out", types.none)
    if not args or not isinstance(args[0], StateType):
        raise errors.TypingError(f"`{method}` takes a State from `layer.init()` first")
    if others := sorted(keywords.keys() - {"out"}):
        raise errors.TypingError(f"in compiled code, `{method}` takes `out=` but no `{others[0]}=`")
    if not all(isinstance(arg, types.Array | types.Number | types.Boolean) for arg in args[1:]):
        raise errors.TypingError(f"the inputs of `{method}` must be arrays or numbers")
    if not isinstance(out, types.Array | types.NoneType):
        raise errors.TypingError("`out` must be an array")
    rank = 1 + args[0].is_batch + (method == "run")
    result = types.Array(types.float32, rank, "C") if out is types.none else out
    parameter = partial(inspect.Parameter, kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [*(parameter(f"x{n}") for n in range(len(args))), parameter("out", default=None)]
    return signature(result, *args, out).replace(pysig=inspect.Signature(names))


def _lower(method: str, context: Any, builder: ir.IRBuilder, sig: Any, values: Any) -> Any:
    layer, state = (
        cgutils.create_struct_proxy(kind)(context, builder, value)
        for kind, value in zip(sig.args[:2], values, strict=False)
    )
    inputs, is_batch = list(zip(sig.args[2:-1], values[2:-1], strict=True)), sig.args[1].is_batch
    tokens = [_tokens(context, builder, inputs, is_batch)] if method == "run" else []
    kind, out = sig.return_type, values[-1]
    is_new = sig.args[-1] is types.none
    if is_new:
        out = _new_rows(context, builder, kind, [*[state.streams] * is_batch, *tokens, layer.width])

    done = cgutils.alloca_once_value(builder, INT(0))
    arrays = [*inputs, (kind, out)]
    if all(has_view(own) for own, _ in arrays):
        key = builder.add(builder.ptrtoint(layer.object, INT), INT(METHODS.index(method)))
        row = _apart(builder, INT, _look_up, state.directory, key)
        tests = (cgutils.is_not_null(builder, number) for number in (row, *tokens))
        with builder.if_then(reduce(builder.and_, tests), likely=True):
            rank = 1 + is_batch + len(tokens)
            views = [view_of(context, builder, *array, rank) for array in arrays]
            _try_natively(builder, row, views, tokens, done)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(done))):
        kinds, given = (*sig.args[:2], kind, *sig.args[2:-1]), (*values[:2], out, *values[2:-1])
        in_python = partial(_in_python, context, method, is_new, kinds)
        result = _apart(builder, cgutils.voidptr_t, in_python, *given)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, result)):
            # This only tells numba that the branch raises: Python's error is set already.
            context.call_conv.set_static_user_exc(builder, RuntimeError)
            context.call_conv.return_exc(builder)
    if not is_new:
        context.nrt.incref(builder, kind, out)
    return out


def _apart(
    builder: ir.IRBuilder, returned: ir.Type, emit: Callable[..., ir.Value], *args: ir.Value
) -> ir.Value:
    """Calls a new function, never inlined, whose body and result come from `emit`."""
    kind = ir.FunctionType(returned, [arg.type for arg in args])
    function = ir.Function(builder.module, kind, builder.module.get_unique_name("recir"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    inner = ir.IRBuilder(function.append_basic_block())
    inner.ret(emit(inner, *function.args))
    return builder.call(function, args)


def _new_rows(context: Any, builder: ir.IRBuilder, kind: Any, sizes: list[ir.Value]) -> ir.Value:
    shape = types.UniTuple(types.int64, len(sizes))
    given, sig = [context.make_tuple(builder, shape, sizes)], signature(kind, shape)
    empty = context.compile_subroutine(builder, _empty, sig).fndesc
    status, rows = context.call_internal_no_propagate(builder, empty, sig, given)
    with cgutils.if_unlikely(builder, status.is_error):
        context.call_conv.return_user_exc(builder, MemoryError, ("no memory for the rows",))
    return rows


def _empty(shape: tuple[int, ...]) -> np.ndarray:
    return np.empty(shape, np.float32)


def _tokens(context: Any, builder: ir.IRBuilder, inputs: Any, is_batch: bool) -> ir.Value:
    """0 if the first input cannot say."""
    if not inputs or getattr(inputs[0][0], "ndim", 0) <= is_batch:
        return INT(0)
    kind, value = inputs[0]
    return builder.extract_value(
        context.make_array(kind)(context, builder, value).shape, int(is_batch)
    )


def _look_up(builder: ir.IRBuilder, directory: ir.Value, key: ir.Value) -> ir.Value:
    """The address of the key's row, or 0."""
    found = cgutils.alloca_once_value(builder, INT(0))
    with cgutils.for_range(builder, INT(ROWS)) as loop:
        row = builder.add(directory, builder.mul(loop.index, INT(8 * ROW_WORDS)))
        with builder.if_then(builder.icmp_signed("==", word(builder, row, KEY), key)):
            builder.store(row, found)
            loop.do_break()
    return builder.load(found)


def _try_natively(
    builder: ir.IRBuilder, row: ir.Value, views: list[View], tokens: list[ir.Value], done: ir.Value
) -> None:
    if not tokens and all(len(view.sizes) == 1 for view in views) and views[-1].is_writable:
        flat = [Flat(view.data, view.sizes[0], view.is_clean) for view in views]
        try_call(builder, word(builder, row, RECORD), flat, done)
    with builder.if_then(cgutils.is_null(builder, builder.load(done))):
        *items, last = (like_array(builder, view) for view in views)
        arguments = on_stack(builder, {0: like_tuple(builder, items + tokens), 8: last})
        kind = ir.FunctionType(INT, [INT] * 3).as_pointer()
        launcher = builder.inttoptr(word(builder, row, LAUNCHER), kind)
        builder.store(builder.call(launcher, [word(builder, row, TABLE), arguments, INT(2)]), done)


def _in_python(
    context: Any, method: str, is_new: bool, kinds: Any, builder: ir.IRBuilder, *values: ir.Value
) -> ir.Value:
    """Null after an exception. Then it frees the rows, which come third, if they are new."""
    pyapi = context.get_python_api(builder)
    gil, environment = pyapi.gil_ensure(), context.get_env_manager(builder, return_pyobject=True)
    objects = [pyapi.long_from_longlong(INT(METHODS.index(method)))]
    for kind, value in zip(kinds, values, strict=True):
        context.nrt.incref(builder, kind, value)  # boxing takes a reference
        objects.append(pyapi.from_native_value(kind, value, environment))
    result = call_binding(pyapi, "call", objects)
    for held in (result, *objects):
        pyapi.decref(held)
    if is_new:
        with builder.if_then(cgutils.is_null(builder, result)):
            context.nrt.decref(builder, kinds[2], values[2])
    pyapi.gil_release(gil)
    return result


for _method in METHODS:
    lower_builtin(f"recir.{_method}", LayerType, types.VarArg(types.Any))(partial(_lower, _method))
