"""Everything that generated source can call. An address is a pointer and a number of elements.

Most primitives are the ops of `recir.compiler.kernel.code`, under the names of `spellings`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from llvmlite.ir import Value
from numba.core import types

from recir.codegen.numba import requests, scalars, spellings, vectors
from recir.codegen.numba.emitter import whole
from recir.codegen.numba.extension import (
    Counter,
    Pointer,
    Primitive,
    Site,
    Vector,
    emit,
    kernel_type,
    numba_type,
    primitive,
)
from recir.codegen.numba.spellings import spelling
from recir.codegen.numba.vectors import ELEMENTS
from recir.compiler.kernel import math
from recir.compiler.kernel.builder import lanewise_type, series_type
from recir.compiler.kernel.code import LOADS, PURE, STORES, Routine
from recir.compiler.kernel.values import BOOL, F32, F64, I32, INTEGER, Constant, Element, Type

_WITHOUT_RESULT = STORES | {"prefetch"}
_WITH_LITERAL = spellings.LANES | spellings.COUNT | spellings.ELEMENT | spellings.NUMBERS


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks the function to compile. Its annotations are its numba signature."""
    kinds = function.__annotations__.values()
    function.signature = tuple(types.int64 if k is int else k for k in kinds)  # type: ignore[attr-defined]
    return function


def part_of_kernel(function: Callable[..., Any]) -> Primitive:
    """A function that is compiled with the kernel that calls it."""
    kernel(function)
    return Primitive(
        function.__name__,
        lambda *kinds: types.none,
        lambda site, *values: site.module.call(site.builder, function, _unbundled(values)),
    )


def shared_by_threads(function: Callable[..., Any]) -> Primitive:
    """A function for a range of trips. Its call has the arguments of the op "share"."""
    kernel(function)
    return Primitive(
        function.__name__,
        lambda *kinds: types.none,
        lambda site, *values: requests.share(site, function, _unbundled(values)),
    )


@primitive(types.Opaque("recir.bundle"))
def bundle(site: Site, *values: Any) -> list[Value]:
    """Several arguments of a `part_of_kernel` as one. Python makes a list of more than 30."""
    return _unbundled(values)


def _unbundled(values: Any) -> list[Value]:
    return [value for given in values for value in (given if isinstance(given, list) else [given])]


@cache
def routine(name: str, settings: tuple[int | None, ...], result: Any = types.none) -> Primitive:
    """A function of `recir.compiler.kernel.routines`."""
    return Primitive(
        name,
        lambda *kinds: result,
        lambda site, *values: emit(site, "call", values, Routine(name, settings)),
    )


@primitive(lambda lanes: Vector(F32, lanes.literal_value))
def zeros(site: Site, lanes: Value) -> Value:
    return whole(site.builder, Constant(site.result.kind, 0))


@primitive(lambda pointer, by: pointer)
def shifted(site: Site, pointer: Value, by: Value) -> Value:
    return vectors.advance(site.builder, pointer, by)


@primitive(lambda pointer, element: Pointer(element.literal_value))
def view(site: Site, pointer: Value, element: None) -> Value:
    return site.builder.bitcast(pointer, ELEMENTS[site.result.element].as_pointer())


@primitive(lambda size, element: Pointer(element.literal_value))
def local(site: Site, size: Value, element: None) -> Value:
    """Memory on the stack."""
    return vectors.on_stack(site.builder, ELEMENTS[site.result.element], size.constant)


@primitive(Counter())
def counting(site: Site, first: Value, second: Value | None = None) -> Value:
    """`range`, with no step."""
    builder = site.builder
    counter = vectors.on_stack(builder, vectors.INT, 2)
    for position, bound in enumerate(
        (vectors.INT(0), first) if second is None else (first, second)
    ):
        builder.store(bound, vectors.advance(builder, counter, position))
    return counter


def _literal(name: str, element: Element) -> Primitive:
    """The compiler rounds it, so no float64 is left in the kernel."""

    def lower(site: Site, number: Value) -> Value:
        narrow = site.builder.fptrunc if element.is_float else site.builder.trunc
        return vectors.single(site.builder, narrow(number, ELEMENTS[element]))

    return Primitive(name, lambda number: Vector(element, 1), lower)


def _term(op: str) -> Primitive:
    return Primitive(
        op, lambda *kinds: types.int64, lambda site, *args: scalars.TERMS[op](site.builder, *args)
    )


def _detail(op: str, kinds: Any) -> Any:
    literal = kinds[-1].literal_value if op in _WITH_LITERAL else None
    if op in spellings.NUMBERS:
        return tuple(map(float if op == "lookup" else int, str(literal).split()))
    return literal


def _result(op: str, name: str | None, *kinds: Any) -> Any:
    if op in _WITHOUT_RESULT:
        return types.none
    if op == "clock":
        return numba_type(INTEGER)
    detail: Any = name or _detail(op, kinds)
    operands = [kernel_type(kind) for kind in kinds[: -1 if op in _WITH_LITERAL else None]]
    if op in LOADS:
        lanes = max(kind.lanes for kind in operands) if op == "gather" else detail
        return numba_type(Type(kinds[0].element.loaded, lanes))
    if op in spellings.ELEMENT:
        return numba_type(Type(Element(detail), operands[0].lanes))
    if op == "series":
        return numba_type(series_type(detail))
    if op in ("shuffle", "copy"):
        return numba_type(Type(operands[0].element, detail if op == "copy" else len(detail)))
    return numba_type(lanewise_type(op, operands, detail))


def _instruction(op: str, name: str | None = None) -> Primitive:
    def lower(site: Site, *values: Value) -> Value:
        operands = values[:-1] if op in _WITH_LITERAL else values
        return emit(site, op, operands, name or _detail(op, site.kinds))

    return Primitive(name or op, partial(_result, op, name), lower)


_OPS = (PURE | LOADS | _WITHOUT_RESULT | {"clock"}) - {"math"}
_LITERALS = {"f32": F32, "f64": F64, "i32": I32, "truth": BOOL}
TABLE: dict[str, Any] = {
    **{spelling(op): _instruction(op) for op in _OPS},
    **{spelling(name): _instruction("math", name) for name in math.FUNCTIONS},
    **{
        spellings.TERMS.get(op, op): _term(op)
        for op in scalars.TERMS.keys() - {"mul", "div", "mod"}
    },
    **{name: _literal(name, element) for name, element in _LITERALS.items()},
    **{name: Pointer(element) for element, name in spellings.POINTERS.items()},
}
globals().update(TABLE)

__all__ = ["Vector", "bundle", "kernel", "local", "part_of_kernel", "routine", "shifted", "view"]
__all__ += ["shared_by_threads", "zeros", *TABLE]
