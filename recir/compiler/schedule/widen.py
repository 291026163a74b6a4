"""Widens a panel of quantised weights once for a block of tokens, and not once for each tile.

A tile then has all its registers for sums, and no other work than they.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import StoredType
from recir.compiler.plan import Item, Loop, Path, Plan
from recir.compiler.program import Kind, Statement, Temporaries, Tokens
from recir.ir import Expr, Read, rewrite


def widen_panels(plan: Plan) -> Plan:
    program, temporaries = plan.program, Temporaries(plan.program.buffers)
    becomes: dict[Statement, tuple[Statement, Statement]] = {}

    def visit(item: Item, path: Path) -> Item:
        if isinstance(item, Statement) or item.is_dynamic or item.merged:
            return item
        path = (*path, item)
        match item.body:
            case (Loop(body=(Loop(body=(Statement() as total,)) as terms,)) as tokens,) if (
                weight := _quantised(plan, item, tokens, total)
            ):
                indices = [loop.along for loop in (*path, terms)]
                panel = temporaries.new(total.name, indices, len(path) - 1)
                widening = Statement(
                    panel, weight, total.origin, lane=total.lane, scans=total.scans
                )
                body = rewrite(total.body, lambda expr: panel if expr is weight else expr)
                becomes[total] = widening, replace(total, body=body)
                first, then = (replace(terms, body=(each,)) for each in becomes[total])
                return replace(item, body=(first, replace(tokens, body=(then,))))
        return replace(item, body=tuple(visit(inner, path) for inner in item.body))

    nests = tuple(visit(item, ()) for item in plan.nests)
    statements = (each for s in program.statements for each in becomes.get(s, (s,)))
    return replace(plan, nests=nests, program=program.changed(statements, temporaries.made))


def _quantised(plan: Plan, vectors: Loop, tokens: Loop, total: Statement) -> Expr | None:
    """A scale times a code that every token's sum takes, if a panel of them stays in the cache."""

    def is_code(expr: Expr) -> bool:
        return (
            isinstance(expr, Read) and plan.program.buffers[expr.tensor].element is StoredType.QUANT
        )

    if not (vectors.is_vector and total.kind is Kind.SUM and total.over):
        return None
    is_shared = isinstance(tokens.along, Tokens) and tokens.size >= plan.heuristics.widen_tokens
    if not is_shared or vectors.step * total.over.size > plan.choices.machine.second_level:
        return None
    for expr in total.exprs:
        fills_panel = {vectors.along, total.over} <= expr.free and tokens.along not in expr.free
        if fills_panel and any(map(is_code, expr.args)):
            return expr
    return None
