"""`layer.step` and `layer.run` in compiled code.

They go through the launcher that Python uses, with look-alikes of its tuple and arrays on the
stack. When it declines, Python converts the arguments or raises, as it does for its own calls.
"""

from __future__ import annotations

import inspect
from functools import partial, reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.typing.templates import AttributeTemplate, bound_function, signature
from numba.extending import infer_getattr, lower_builtin

from recir.backends.numba.vectors import INT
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
        sizes = [*[state.streams] * is_batch, *tokens, layer.width]
        shape = types.UniTuple(types.int64, len(sizes))
        given = [context.make_tuple(builder, shape, sizes)]
        out = context.compile_internal(builder, _empty, signature(kind, shape), given)

    done = cgutils.alloca_once_value(builder, INT(0))
    arrays = [*inputs, (kind, out)]
    if all(has_view(own) for own, _ in arrays):
        key = builder.add(builder.ptrtoint(layer.object, INT), INT(METHODS.index(method)))
        row = _look_up(builder, state.directory, key)
        tests = (cgutils.is_not_null(builder, number) for number in (row, *tokens))
        with builder.if_then(reduce(builder.and_, tests), likely=True):
            rank = 1 + is_batch + len(tokens)
            views = [view_of(context, builder, *array, rank) for array in arrays]
            _try_natively(builder, row, views, tokens, done)
    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(done))):
        given = [*zip(sig.args[:2], values, strict=False), (kind, out), *inputs]
        with cgutils.if_unlikely(builder, _fails_in_python(context, builder, method, given)):
            if is_new:
                context.nrt.decref(builder, kind, out)
            context.call_conv.return_exc(builder)
    if not is_new:
        context.nrt.incref(builder, kind, out)
    return out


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


def _fails_in_python(context: Any, builder: ir.IRBuilder, method: str, given: Any) -> ir.Value:
    pyapi = context.get_python_api(builder)
    environment, gil = context.get_env_manager(builder), pyapi.gil_ensure()
    objects = [pyapi.long_from_longlong(INT(METHODS.index(method)))]
    for kind, value in given:
        context.nrt.incref(builder, kind, value)  # boxing takes a reference
        objects.append(pyapi.from_native_value(kind, value, environment))
    result = call_binding(pyapi, "call", objects)
    for held in (result, *objects):
        pyapi.decref(held)
    pyapi.gil_release(gil)
    return cgutils.is_null(builder, result)


for _method in METHODS:
    lower_builtin(f"recir.{_method}", LayerType, types.VarArg(types.Any))(partial(_lower, _method))
