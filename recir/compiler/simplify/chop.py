"""Cuts a very long body into several statements, since compile time grows faster than a loop's."""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.program import Program, Statement, Temporaries
from recir.ir import Expr, Op

LONGEST = 160  # operations and reads


def chop(program: Program) -> Program:
    temporaries = Temporaries(program.buffers)
    statements = []
    for statement in program.statements:
        if len(statement.exprs) > 2 * LONGEST:
            done: dict[Expr, Expr] = {}
            length: dict[Expr, int] = {}
            counted: set[Expr] = set()
            for expr in statement.exprs:
                done[expr] = expr.with_args(tuple(done[arg] for arg in expr.args))
                length[expr] = 1 + sum(length[arg] for arg in {*expr.args} - counted)
                counted.update(expr.args)
                # A part of a sum's term would need memory for every term.
                inner = isinstance(expr, Op) and expr is not statement.body
                if inner and length[expr] > LONGEST and statement.over not in expr.free:
                    part = temporaries.new(
                        statement.name, (i for i in statement.free if i in expr.free)
                    )
                    statements.append(Statement(part, done[expr], statement.origin))
                    done[expr], length[expr] = part, 1
            statement = replace(statement, body=done[statement.body])
        statements.append(statement)
    return program.changed(statements, temporaries.made)
