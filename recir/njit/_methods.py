"""`layer.step` and `layer.run` in compiled code.

They go through the launcher that Python uses, with look-alikes of its tuple and arrays on the
stack. When it declines, Python converts the arguments or raises, as it does for its own calls.
"""

from __future__ import annotations

import inspect
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.typing.templates import AttributeTemplate, bound_function, signature
from numba.extending import infer_getattr, lower_builtin

from recir.backends.numba import abi
from recir.backends.numba.vectors import INT
from recir.njit._bindings import KEY, LAUNCHER, METHODS, RECORD, ROW_WORDS, ROWS, TABLE
from recir.njit._direct import Flat, try_call, word
from recir.njit._types import LayerType, StateType, call_binding


class _View(NamedTuple):
    """A float32 array in compiled code."""

    data: ir.Value
    sizes: list[ir.Value]
    is_clean: ir.Value  # contiguous and aligned
    is_writable: bool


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
    if all(getattr(own, "dtype", own) == types.float32 for own, _ in arrays):
        key = builder.add(builder.ptrtoint(layer.object, INT), INT(METHODS.index(method)))
        row = _look_up(builder, state.directory, key)
        tests = (cgutils.is_not_null(builder, number) for number in (row, *tokens))
        with builder.if_then(reduce(builder.and_, tests), likely=True):
            _try_natively(builder, row, [_view(context, builder, *x) for x in arrays], tokens, done)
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
    builder: ir.IRBuilder, row: ir.Value, views: list[_View], tokens: list[ir.Value], done: ir.Value
) -> None:
    if not tokens and all(len(view.sizes) == 1 for view in views) and views[-1].is_writable:
        flat = [Flat(view.data, view.sizes[0], view.is_clean) for view in views]
        try_call(builder, word(builder, row, RECORD), flat, done)
    with builder.if_then(cgutils.is_null(builder, builder.load(done))):
        *items, last = (_like_array(builder, view) for view in views)
        arguments = _on_stack(builder, {0: _like_tuple(builder, items + tokens), 8: last})
        kind = ir.FunctionType(INT, [INT] * 3).as_pointer()
        launcher = builder.inttoptr(word(builder, row, LAUNCHER), kind)
        builder.store(builder.call(launcher, [word(builder, row, TABLE), arguments, INT(2)]), done)


def _on_stack(builder: ir.IRBuilder, words: dict[int, ir.Value]) -> ir.Value:
    """The address of memory that holds each word at its offset in bytes."""
    memory = cgutils.alloca_once(builder, INT, max(words, default=0) // 8 + 1)
    for offset, value in words.items():
        builder.store(value, builder.gep(memory, [INT(offset // 8)]))
    return builder.ptrtoint(memory, INT)


def _like_tuple(builder: ir.IRBuilder, items: list[ir.Value]) -> ir.Value:
    words = {abi.TUPLE_HEAD + 8 * position: item for position, item in enumerate(items)}
    return _on_stack(builder, {abi.OBJECT_HEAD: INT(len(items)), **words})


def _like_array(builder: ir.IRBuilder, view: _View) -> ir.Value:
    flags = INT(abi.CONTIGUOUS_AND_ALIGNED | abi.WRITEABLE * view.is_writable)
    fields = {
        -8: INT(0),
        abi.DATA: view.data,
        abi.RANK: INT(len(view.sizes)),
        abi.DIMENSIONS: _on_stack(builder, {8 * axis: n for axis, n in enumerate(view.sizes)}),
        abi.DTYPE: INT(0),
        abi.FLAGS: builder.select(view.is_clean, flags, INT(0)),
    }
    return _on_stack(builder, {abi.OBJECT_HEAD + at: value for at, value in fields.items()})


def _view(context: Any, builder: ir.IRBuilder, kind: Any, value: ir.Value) -> _View:
    """A number is an array of one element."""
    if not isinstance(kind, types.Array):
        data = builder.ptrtoint(cgutils.alloca_once_value(builder, value), INT)
        return _View(data, [INT(1)], cgutils.true_bit, False)
    array = context.make_array(kind)(context, builder, value)
    sizes, strides = (cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides))
    is_clean = cgutils.true_bit if kind.aligned else cgutils.false_bit
    if kind.layout != "C":
        is_clean = builder.and_(is_clean, _is_contiguous(builder, sizes, strides))
    return _View(builder.ptrtoint(array.data, INT), sizes, is_clean, kind.mutable)


def _is_contiguous(builder: ir.IRBuilder, sizes: Any, strides: Any) -> ir.Value:
    result, expected = cgutils.true_bit, INT(4)
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        equals = (builder.icmp_signed("==", *pair) for pair in ((stride, expected), (size, INT(1))))
        result, expected = builder.and_(result, builder.or_(*equals)), builder.mul(expected, size)
    return result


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
