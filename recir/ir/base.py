"""An index, and what every expression has. Subscripts and expressions hold each other."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self
from weakref import WeakValueDictionary

_INTERNED: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
_FIELDS: dict[type, tuple[str, ...]] = {}  # the names of each kind's, in the order of its key


class Index(NamedTuple):
    name: str
    size: int


_Operator = Callable[["Expr", "Expr | float"], "Expr"]


def _operators(name: str) -> tuple[_Operator, _Operator]:
    return (lambda a, b: Expr.apply(name, a, b)), (lambda b, a: Expr.apply(name, a, b))


class Expr:
    """An expression. `args` are its operands, and `free` the indices that its value depends on."""

    __slots__ = ("__weakref__", "args", "free")
    args: tuple[Expr, ...]
    free: frozenset[Index]

    apply: ClassVar[Callable[..., Expr]]  # functions.py sets it, as it needs the subclasses
    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __pow__, __rpow__ = _operators("pow")

    def __neg__(self) -> Expr:
        return Expr.apply("neg", self)

    def __abs__(self) -> Expr:
        return Expr.apply("abs", self)

    @classmethod
    def _intern(cls, args: tuple[Expr, ...], free: Iterable[Index], **fields: Hashable) -> Self:
        # Operands enter the key by id: a key that held them would free a long chain recursively.
        key = (cls, *fields.values(), *map(id, args))
        found = _INTERNED.get(key)
        if found is None:
            found = object.__new__(cls)
            _FIELDS[cls] = tuple(fields)
            for name, value in {**fields, "args": args, "free": frozenset(free)}.items():
                object.__setattr__(found, name, value)
            found = _INTERNED.setdefault(key, found)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in _FIELDS[type(self)]}
        return partial(type(self)._intern, **fields), (self.args, self.free)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("expressions are immutable")

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return self
