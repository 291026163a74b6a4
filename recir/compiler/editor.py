"""A program that is changed in place, for passes that make one small change for each state.

Making a new `Program` for each change would take time in proportion to the whole of it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from recir.compiler.buffers import Buffer, Role
from recir.compiler.program import Program, Statement


class Editor:
    """Holds the tables of a `Program`, and keeps them up to date as it is changed."""

    def __init__(self, program: Program) -> None:
        self._program, self._undo = program, list[Callable[[], object]]()
        self.buffers, self.state_of = dict(program.buffers), dict(program.state_of)
        self.updates, self._notes = dict(program.updates), list(program.notes)
        self.writers = {statement.name: statement for statement in program.statements}
        self._next_rank = itertools.count()
        self._ranks = {state: next(self._next_rank) for state in self.updates}
        self._positions: dict[str, tuple[int, ...]] = {
            name: (at,) for at, name in enumerate(self.writers)
        }
        self._readers = {
            name: {reader.name: True for reader in found} for name, found in program.readers.items()
        }

    def finished(self) -> Program:
        return replace(
            self._program,
            buffers=self.buffers,
            statements=tuple(self._in_order(self.writers)),
            updates=dict(sorted(self.updates.items(), key=lambda pair: self._ranks[pair[0]])),
            notes=tuple(self._notes),
        )

    @contextmanager
    def attempt(self, *failures: type[Exception]) -> Iterator[None]:
        """Takes back the changes of a `with` block that raises one of `failures`."""
        self._undo.clear()
        try:
            yield
        except failures:
            while self._undo:
                self._undo.pop()()

    def readers(self, *names: str) -> list[Statement]:
        return self._in_order({reader for name in names for reader in self._readers.get(name, ())})

    def is_intermediate(self, name: str) -> bool:
        return self.buffers[name].role is Role.TEMP and name not in self.state_of

    def note(self, *notes: str) -> None:
        self._undo.append(partial(self._notes.__delitem__, slice(len(self._notes), None)))
        self._notes += notes

    def declare(self, *buffers: Buffer) -> None:
        for buffer in buffers:
            self._set(self.buffers, buffer.name, buffer)
            if buffer.view is not None:
                self._set(self.state_of, buffer.name, buffer.storage)

    def add_update(self, state: str, after: str) -> None:
        self._set(self._ranks, state, next(self._next_rank))
        self._set(self.updates, state, after)
        for name in state, after:
            self._set(self.state_of, name, state)

    def remove_update(self, state: str) -> None:
        for name in state, self.updates[state]:
            self._set(self.state_of, name, None)
        self._set(self.updates, state, None)

    def substitute(self, old: Statement, *new: Statement) -> None:
        """Puts statements in the place of `old`, and drops the temporaries that only it read."""
        position, unread = self._positions[old.name], self._remove(old)
        for number, statement in enumerate(new):
            self._set(self._positions, statement.name, (*position, number))
            self._set(self.writers, statement.name, statement)
            for read in statement.reads:
                self._set(self._readers.setdefault(read.tensor, {}), statement.name, True)
        while unread:
            name = unread.pop()
            if name in self.writers and self.is_intermediate(name) and not self._readers[name]:
                unread += self._remove(self.writers[name])

    def _remove(self, statement: Statement) -> list[str]:
        self._set(self.writers, statement.name, None)
        sources = [*dict.fromkeys(read.tensor for read in statement.reads)]
        for name in sources:
            self._set(self._readers[name], statement.name, None)
        return sources

    def _set(self, table: dict[str, Any], key: str, value: Any) -> None:
        """A value of None removes the key."""
        self._undo.append(partial(_store, table, key, table.get(key)))
        _store(table, key, value)

    def _in_order(self, names: Iterable[str]) -> list[Statement]:
        return [self.writers[name] for name in sorted(names, key=self._positions.__getitem__)]


def _store(table: dict[str, Any], key: str, value: Any) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value
