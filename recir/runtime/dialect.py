"""Teaches numba the types of generated source, and how a primitive is declared."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from recir.runtime import vectors
from recir.runtime.vectors import Pieces

Floats = types.CPointer(types.float32)


class Vector(types.Type):
    """`lanes` float32 values. One lane is a scalar, and mixes with vectors of any length."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, _llvm_type(kind.lanes))


def _llvm_type(lanes: int) -> ir.Type:
    pieces = [vectors.vector_type(size) for size in vectors.piece_sizes(lanes)]
    return pieces[0] if len(pieces) == 1 else ir.LiteralStructType(pieces)


def joined(builder: ir.IRBuilder, pieces: Pieces) -> ir.Value:
    if len(pieces) == 1:
        return pieces[0]
    whole = ir.Constant(ir.LiteralStructType([piece.type for piece in pieces]), ir.Undefined)
    for position, piece in enumerate(pieces):
        whole = builder.insert_value(whole, piece, position)
    return whole


def pieces_of(builder: ir.IRBuilder, value: ir.Value, lanes: int) -> Pieces:
    """A vector of `lanes` lanes, or a scalar spread over that many."""
    sizes = vectors.piece_sizes(lanes)
    if isinstance(value.type, ir.LiteralStructType):
        return [builder.extract_value(value, position) for position in range(len(sizes))]
    if value.type.count == lanes:
        return [value]
    return [vectors.broadcast(builder, value, size) for size in sizes]


def primitive(result: Any = types.none) -> Callable[[Callable[..., Any]], Any]:
    """Makes `lower(builder, *args)` a function that kernels can call.

    `result` is a type, or the name of the parameter that gives a vector result's length. An
    argument for a parameter annotated `int` must be a literal, and is passed as its number; one
    annotated `Known` is passed as its number and its value, the number being None unless literal.
    """

    def declare(lower: Callable[..., Any]) -> Any:
        kinds = {
            n: kind for n, kind in lower.__annotations__.items() if n not in ("builder", "return")
        }

        def result_type(*args: Any) -> Any:
            if isinstance(result, str):
                return Vector(args[list(kinds).index(result)].literal_value)
            return result

        def lowering(context: Any, builder: ir.IRBuilder, sig: Any, values: Any) -> Any:
            numbers = (getattr(kind, "literal_value", None) for kind in sig.args)
            args = (
                number if kind == "int" else (number, value) if kind == "Known" else value
                for kind, number, value in zip(kinds.values(), numbers, values, strict=True)
            )
            made = lower(builder, *args)
            if isinstance(made, list):
                return joined(builder, made)
            return context.get_dummy_value() if made is None else made

        return _register(_placeholder(lower), result_type, lowering, (types.VarArg(types.Any),))

    return declare


def elementwise(lower: Callable[..., ir.Value], *operators: Any) -> Any:
    """Makes `lower(builder, *pieces)` a function of vectors, and the meaning of `operators`."""

    def result_type(*args: Any) -> Any:
        is_ours = all(isinstance(arg, Vector) for arg in args)
        return Vector(max(arg.lanes for arg in args)) if is_ours else None

    def lowering(context: Any, builder: ir.IRBuilder, sig: Any, values: Any) -> ir.Value:
        operands = (pieces_of(builder, value, sig.return_type.lanes) for value in values)
        return joined(builder, [lower(builder, *same) for same in zip(*operands, strict=True)])

    for function in operators or [_placeholder(lower)]:
        _register(function, result_type, lowering, (Vector, types.VarArg(Vector)))
    return function


def _placeholder(lower: Callable[..., Any]) -> Callable[..., Any]:
    def placeholder(*args: Any) -> Any:
        raise TypeError(f"{lower.__name__} can only be called from a compiled kernel")

    placeholder.__name__ = placeholder.__qualname__ = lower.__name__
    placeholder.__doc__ = lower.__doc__
    return placeholder


def _register(function: Any, result_type: Callable[..., Any], lowering: Any, pattern: Any) -> Any:
    class Template(AbstractTemplate):
        key = function
        prefer_literal = True

        def generic(self, args: Any, keywords: Any) -> Any:
            result = result_type(*args)
            return None if result is None else signature(result, *args)

    infer_global(function, types.Function(Template))
    lower_builtin(function, *pattern)(lowering)
    return function
