"""Gives a statement of its own to each part of a body that should be computed apart.

Those are reductions; the values that subscripts look up; invariants, which depend on fewer indices
than their surroundings; parts that depend on weights alone; and costly parts that several bodies
have in common. Equal parts share one statement. Afterwards no body holds a `Reduction`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from recir.compiler.buffers import Role
from recir.compiler.machine import op_cost
from recir.compiler.program import Kind, Program, Statement, Temporaries
from recir.compiler.simplify.word_sums import WordSum
from recir.ir import Expr, Index, Op, Read, Reduction, postorder
from recir.ir.text import spell


def split(program: Program) -> Program:
    splitter = _Splitter(program)
    for statement in program.statements:
        splitter.add(statement)
    return program.changed(splitter.statements, splitter.temporaries.made, splitter.notes)


class _Splitter:
    def __init__(self, program: Program) -> None:
        self.statements: list[Statement] = []
        self.notes: list[str] = []
        self.temporaries = Temporaries(program.buffers)
        self._program = program
        self._static = {n for n, buffer in program.buffers.items() if buffer.role is Role.WEIGHT}
        self._uses = Counter(e for s in program.statements for e in postorder(s.body))
        self._overwritten = {buffer.home for buffer in program.buffers.values()}
        self._stored: dict[Expr, Read] = {}
        self._varies: dict[Expr, bool] = {}  # with the token
        self._trivial: dict[Expr, bool] = {}

    def add(self, statement: Statement) -> None:
        if statement.kind in (Kind.TOTAL, Kind.SCATTER, Kind.CARRY):
            self.statements.append(statement)
            return
        self._current = statement
        sums = (
            e.index for e in reversed(list(postorder(statement.body))) if isinstance(e, Reduction)
        )
        self._order = tuple(dict.fromkeys([*statement.loops, *sums]))
        done: dict[Expr, Expr] = {}
        for expr in postorder(statement.body):
            self._classify(expr)
            scope = expr.free | {expr.index} if isinstance(expr, Reduction) else expr.free
            if isinstance(expr, Read):
                args = (self._looked_up(arg, done[arg]) for arg in expr.args)
            else:
                args = (self._operand(a, done[a], scope, self._varies[expr]) for a in expr.args)
            done[expr] = expr.with_args(tuple(args))
        root, scope = statement.body, frozenset(statement.loops)
        intermediate = self._program.is_intermediate(statement.name)
        whole = root.free == scope and statement.kind is Kind.ASSIGN
        if whole and (intermediate or self._varies[root]) and root not in self._stored:
            self._emit(replace(statement, body=done[root]))
            if intermediate and self._is_apart(root) and statement.name not in self._overwritten:
                self._stored[root] = statement.target
        else:
            varies = self._varies[root] or not intermediate
            self._emit(replace(statement, body=self._operand(root, done[root], scope, varies)))
        if intermediate and not self._varies[root]:
            self._static.add(statement.name)

    def _classify(self, expr: Expr) -> None:
        reads = isinstance(expr, Read)
        self._varies[expr] = any(self._varies[arg] for arg in expr.args) or (
            isinstance(expr, Read) and expr.tensor not in self._static
        )
        # Cheap arithmetic on indices folds when its loop is unrolled, so it stays where it is.
        cheap = not reads and not isinstance(expr, Reduction) and op_cost(expr) <= 1
        self._trivial[expr] = cheap and all(self._trivial[arg] for arg in expr.args)

    def _is_apart(self, expr: Expr) -> bool:
        return isinstance(expr, Reduction) or (op_cost(expr) > 1 and self._uses[expr] > 1)

    def _operand(self, expr: Expr, done: Expr, scope: frozenset[Index], varies: bool) -> Expr:
        """What stands for `expr` in a parent that runs over `scope`."""
        if not isinstance(expr, Op | Reduction) or self._trivial[expr]:
            return done
        if expr not in self._stored:
            weights_only = varies and not self._varies[expr]
            # A later clean-up moves what has no index at all out of every loop.
            invariant = bool(expr.free) and expr.free < scope
            if not (weights_only or invariant or self._is_apart(expr)):
                return done
            self._store(expr, done)
            if invariant:
                left = ", ".join(i.name for i in self._order if i in scope - expr.free)
                self.notes.append(f"{spell(expr)} is lifted out of the loop over {left}")
            elif not weights_only and not isinstance(expr, Reduction):
                self.notes.append(f"{spell(expr)} is computed once for all of its uses")
        return self._stored[expr]

    def _looked_up(self, expr: Expr, done: Expr) -> Expr:
        if isinstance(done, Read) and not done.args:
            return done
        return self._stored.get(expr) or self._store(expr, done)

    def _store(self, expr: Expr, done: Expr) -> Read:
        current = self._current
        target = self.temporaries.new(current.name, (i for i in self._order if i in expr.free))
        self._stored[expr] = target
        self._emit(Statement(target, done, current.origin))
        return target

    def _emit(self, statement: Statement) -> None:
        body = statement.body
        if isinstance(body, Reduction):
            statement = replace(statement, kind=Kind(body.name), over=body.index, body=body.body)
            statement = replace(statement, on_words=isinstance(body, WordSum))
        self.statements.append(statement)
