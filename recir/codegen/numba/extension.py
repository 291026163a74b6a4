"""Teaches numba the types of generated source, and how a primitive is declared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import types
from numba.core.typing import signature
from numba.extending import models, register_model

from recir.codegen.numba import vectors
from recir.codegen.numba.emitter import Emitter, whole
from recir.codegen.numba.vectors import TypedPointer
from recir.compiler.kernel.values import INTEGER, Element, Type


class Vector(types.Type):
    """One lane is a scalar, and mixes with vectors of any length."""

    def __init__(self, element: str, lanes: int) -> None:
        self.kind = Type(Element(element), lanes)
        super().__init__(f"recir.{self.kind}")


class Pointer(types.Type):
    def __init__(self, element: str) -> None:
        self.element = Element(element)
        super().__init__(f"recir.{element}*")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vectors.whole_type(vector.kind))


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, vectors.ELEMENTS[pointer.element].as_pointer())


class Counter(types.SimpleIteratorType):
    """What `range` gives: a pointer to the next number and the end. numba's own is far longer."""

    def __init__(self) -> None:
        super().__init__("recir.range", types.int64)


@register_model(Counter)
class _CounterModel(models.PrimitiveModel):
    def __init__(self, manager: Any, counter: Counter) -> None:
        super().__init__(manager, counter, vectors.INT.as_pointer())


class Site(NamedTuple):
    """Where a primitive is called."""

    builder: ir.IRBuilder
    emitter: Emitter
    kinds: Sequence[Any]  # numba's types of the arguments
    result: Any
    module: Any  # `compiler` makes it


class Primitive(types.Callable):
    """A function that kernels can call. It is its own numba type, so numba searches for nothing.

    `result` takes the types of the arguments, and `lower` a `Site` and their values. An integer
    literal's value is a constant, and a string has none.
    """

    def __init__(self, name: str, result: Callable[..., Any], lower: Callable[..., Any]) -> None:
        super().__init__(f"recir.{name}")
        self.result, self.lower, self._numba_type_ = result, lower, self

    @property
    def key(self) -> Any:
        return self.name, self.lower

    def get_call_type(self, context: Any, args: Any, kws: Any) -> Any:
        return signature(self.result(*args), *args)

    def get_call_signatures(self) -> Any:
        return [], True

    def get_impl_key(self, sig: Any) -> Any:
        return self


def primitive(result: Any = types.none) -> Callable[[Callable[..., Any]], Any]:
    """Declares `lower(site, *values)`. `result` is a type, or a function that gives one."""
    typer = (lambda *kinds: result) if isinstance(result, types.Type) else result
    return lambda lower: Primitive(lower.__name__, typer, lower)


def numba_type(kind: Type | None) -> Any:
    return types.none if kind is None else types.int64 if kind == INTEGER else Vector(*kind)


def kernel_type(kind: Any) -> Type:
    return kind.kind if isinstance(kind, Vector) else INTEGER


def emit(site: Site, op: str, values: Sequence[Any], detail: Any = None) -> Any:
    """An instruction of the kernel IR. A pointer and the integer after it are one address."""
    builder, args = site.builder, list[Any]()
    pairs = zip(site.kinds, values, strict=False)
    for kind, value in pairs:
        if isinstance(kind, Pointer):
            at = next(pairs)[1]
            is_start = isinstance(at, ir.Constant) and not at.constant
            args.append(TypedPointer(value if is_start else builder.gep(value, [at]), kind.element))
        else:
            args.append(
                vectors.unpacked(builder, kind.kind, value) if isinstance(kind, Vector) else value
            )
    made = None if site.result is types.none else kernel_type(site.result)
    result = site.emitter.instruction(builder, op, args, made, detail)
    return None if result is None else whole(builder, result)
