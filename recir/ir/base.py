"""An index, and what every expression has. Subscripts and expressions hold each other."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

_INTERNED: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


class Index(NamedTuple):
    name: str
    size: int


class Expr:
    """`args` are the operands, and `free` the indices that the value depends on."""

    __slots__ = ("__weakref__", "args", "free")
    args: tuple[Expr, ...]
    free: frozenset[Index]

    @classmethod
    def _intern(cls, args: tuple[Expr, ...], free: Iterable[Index], **fields: Hashable) -> Self:
        # Operands enter the key by id: a key that held them would free a long chain recursively.
        key = (cls, *fields.values(), *map(id, args))
        found = _INTERNED.get(key)
        if found is None:
            found = object.__new__(cls)
            for name, value in {**fields, "args": args, "free": frozenset(free)}.items():
                object.__setattr__(found, name, value)
            found = _INTERNED.setdefault(key, found)
        return found

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("expressions are immutable")

    def with_args(self, args: tuple[Expr, ...]) -> Expr:
        return self
