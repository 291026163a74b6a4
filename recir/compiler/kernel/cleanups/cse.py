"""Makes each value once, and loads nothing that was just stored or loaded.

The two are one pass because each finds work for the other.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from recir.compiler.kernel.cleanups.effects import Changed, changes, is_repeatable
from recir.compiler.kernel.cleanups.outlining import is_section
from recir.compiler.kernel.code import (
    STORES,
    Address,
    Block,
    For,
    If,
    Instruction,
    Item,
    Operand,
    Shared,
    read_by,
    written_by,
)
from recir.compiler.kernel.integers import Int
from recir.compiler.kernel.values import INTEGER, Array, Constant, Value, Variable

_LINE = 16  # elements; a store looks for what it overwrites by the line, not through all


@dataclass
class _Contents:
    """What is known of one array."""

    results: dict[Hashable, Value] = field(default_factory=dict)  # any store ends these
    # By the terms of the address, and then by its constant, the lanes and their bounds.
    held: dict[Hashable, dict[Hashable, Operand]] = field(default_factory=dict)
    lines: dict[Hashable, list[tuple[int, int, Hashable]]] = field(default_factory=dict)

    def find(self, at: Int, lanes: int, bounds: Hashable) -> Operand | None:
        return self.held.get(at.terms, {}).get((at.constant, lanes, bounds))

    def around(self, at: Int, count: int) -> tuple[Value, int] | None:
        """A whole vector that holds so many elements from `at` on, and the lane of the first."""
        for key in self.lines.get(_lines(at, 1)[0], ()):
            (start, lanes, bounds), value = key, self.held.get(at.terms, {}).get(key)
            is_whole = isinstance(value, Value) and value.type.lanes == lanes and not bounds
            if is_whole and start <= at.constant <= start + lanes - count:
                assert isinstance(value, Value)
                return value, at.constant - start
        return None

    def remember(self, at: Int, lanes: int, bounds: Hashable, value: Operand) -> None:
        key = (at.constant, lanes, bounds)
        self.held.setdefault(at.terms, {})[key] = value
        for line in _lines(at, lanes):
            self.lines.setdefault(line, []).append(key)

    def overwrite(self, at: Int, lanes: int, keep_others: bool) -> None:
        self.results.clear()
        same = self.held.get(at.terms, {})
        if not keep_others:
            self.held = {at.terms: same}
        start, stop = at.constant, at.constant + lanes
        for line in _lines(at, lanes):
            for key in self.lines.get(line, ()):
                if key[0] < stop and start < key[0] + key[1]:
                    same.pop(key, None)
            self.lines[line] = [key for key in self.lines.get(line, ()) if key in same]


@dataclass
class _Scope:
    changed: Changed  # what is known of these further out does not hold here
    values: dict[Hashable, Value] = field(default_factory=dict)
    arrays: dict[Array, _Contents] = field(default_factory=dict)


def reuse(block: Block) -> Block:
    return _Reuser(block).visit(block, set())


class _Reuser:
    def __init__(self, block: Block) -> None:
        self._changed = changes(block)
        self._scopes: list[_Scope] = []
        self._instead: dict[Value, Operand] = {}
        self._stored: set[Operand] = set()

    def visit(self, block: Block, changed: Changed) -> Block:
        self._scopes.append(_Scope(changed))
        items: list[Item] = []
        for item in block:
            if not isinstance(item, Instruction):
                items.append(self._compound(item))
                self._forget(self._changed[id(item)])
            elif kept := self._instruction(item):
                items.append(kept)
        self._scopes.pop()
        return tuple(items)

    def _compound(self, item: For | If | Shared) -> Item:
        changed, current = self._changed[id(item)], self._current
        outer = self._scopes
        self._scopes = [] if is_section(item) or isinstance(item, Shared) else outer
        body = self.visit(item.body, changed)
        self._scopes = outer
        if isinstance(item, For):
            return For(item.counter, current(item.start), current(item.stop), body)
        if isinstance(item, If):
            return If(current(item.test), body, self.visit(item.otherwise, changed), item.likely)
        pool, trips, parts, backwards, unbroken = map(current, item.operands)
        return Shared(item.given, pool, trips, parts, backwards, unbroken, body)

    def _current(self, arg: Any) -> Any:
        if isinstance(arg, Value):
            return self._instead.get(arg, arg)
        if isinstance(arg, Address):
            return Address(arg.array, arg.at.replaced(self._instead))
        return arg.replaced(self._instead) if isinstance(arg, Int) else arg

    def _instruction(self, given: Instruction) -> Instruction | None:
        op, result, detail = given.op, given.result, given.detail
        item = Instruction(op, tuple(map(self._current, given.args)), result, detail)
        if op in STORES:
            self._store(item)
        elif result is None or not is_repeatable(item):
            self._forget(written_by(item))
        elif (found := self._earlier(item, result)) is not None:
            if isinstance(found, Constant):
                is_integer = result.type == INTEGER
                self._instead[result] = (
                    Int(found.bits) if is_integer else Constant(result.type, found.bits)
                )
            elif found.type == result.type:
                self._instead[result] = found
            else:
                return Instruction("copy", (found,), result)
            return None
        elif op in ("load", "load_part"):
            return self._cut(item, result) or item
        return item

    def _cut(self, load: Instruction, result: Value) -> Instruction | None:
        """A part of a stored vector is a shuffle. LLVM would take it out lane by lane."""
        (array, at), bounds, lanes = load.args[0], load.args[1:], result.type.lanes
        count = bounds[1].known if bounds and load.detail and bounds[0].known == 0 else None
        if result.type == INTEGER or (bounds and count is None):
            return None
        for contents in self._known(array):
            wide, first = contents.around(at, count or lanes) or (result, 0)
            is_wider = wide.type.lanes > lanes and wide.type.element == result.type.element
            if is_wider and wide in self._stored:
                picks = tuple(min(first + lane, wide.type.lanes - 1) for lane in range(lanes))
                return Instruction("shuffle", (wide,), result, picks)
        return None

    def _earlier(self, item: Instruction, result: Value) -> Operand | None:
        """What has the same value already. If nothing has, `result` is noted for later."""
        key = (item.op, item.args, result.type, item.detail, result.least, result.most)
        arrays = read_by(item)
        if not arrays:
            for scope in self._scopes:
                if key in scope.values:
                    return scope.values[key]
            self._scopes[-1].values[key] = result
        elif item.op in ("load", "load_part"):
            (array, at), bounds, lanes = item.args[0], item.args[1:], result.type.lanes
            for contents in self._known(array):
                found = contents.find(at, lanes, bounds)
                if found is None and item.detail:
                    found = contents.find(at, lanes, (*bounds, "loose"))
                if found is not None:
                    return found
            bounds = (*bounds, "loose") if item.detail else bounds
            self._contents(array).remember(at, lanes, bounds, result)
        elif len(arrays) == 1:
            array = item.args[0].array
            for contents in self._known(array):
                if key in contents.results:
                    return contents.results[key]
            self._contents(array).results[key] = result
        return None

    def _store(self, item: Instruction) -> None:
        (array, at), value, *bounds = item.args
        self._stored.add(value)
        contents = self._contents(array)
        contents.overwrite(at, item.detail, array.written_once)
        contents.remember(at, item.detail, (*bounds, "loose") if bounds else (), value)

    def _contents(self, array: Array) -> _Contents:
        arrays = self._scopes[-1].arrays
        return arrays.get(array) or arrays.setdefault(array, _Contents())

    def _known(self, array: Array) -> Iterable[_Contents]:
        for scope in reversed(self._scopes):
            if array in scope.arrays:
                yield scope.arrays[array]
            if array in scope.changed:
                return

    def _forget(self, changed: Iterable[Array | Variable]) -> None:
        arrays = self._scopes[-1].arrays
        for array in changed:
            if isinstance(array, Array):
                arrays.pop(array, None)


def _lines(at: Int, lanes: int) -> list[Hashable]:
    lines = range(at.constant // _LINE, (at.constant + lanes - 1) // _LINE + 1)
    return [(at.terms, line) for line in lines]
