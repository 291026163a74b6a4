"""Leaves large weights in the type that they are stored in. A kernel widens them in registers.

That is exact: a Q8_0 value is a 16-bit scale times an 8-bit integer, which float32 holds.
"""

from __future__ import annotations

from dataclasses import replace

from recir.compiler.buffers import SCALE_GROUP, Buffer, Role, StoredType
from recir.compiler.plan import Item, Loop, Path, Plan
from recir.compiler.program import Kind, Program, Statement, Temporaries, Tokens
from recir.ir import Expr, Op, Read, rewrite


def keep_narrow(plan: Plan) -> Program:
    program, stored = plan.program, dict(plan.spec.stored)
    buffers: dict[str, Buffer] = {}
    scales: dict[str, Buffer] = {}  # by the buffer of their codes
    for name, buffer in program.buffers.items():
        source = buffer.source or name
        # What fits the first cache is quicker to load wide.
        is_large = buffer.numel > plan.choices.machine.first_level
        if buffer.role is not Role.WEIGHT or source not in stored or not is_large:
            continue
        *rows, columns = buffer.shape
        if stored[source] != "Q8_0":
            buffers[name] = replace(buffer, element=StoredType(stored[source]))
        elif rows and columns % SCALE_GROUP == 0:
            buffers[name] = replace(buffer, element=StoredType.QUANT)
            scale = replace(buffer, name=f"{name}.scales", source=source, element=StoredType.SCALE)
            shape = (*rows, columns // SCALE_GROUP)
            buffers[scale.name] = scales[name] = replace(scale, shape=shape)

    def scaled(read: Read) -> Expr:
        if read.tensor not in scales:
            return read
        *row, column = read.subscripts
        return Op("mul", Read(scales[read.tensor].name, (*row, column.divided(SCALE_GROUP))), read)

    return program.changed((s.map_reads(scaled) for s in program.statements), buffers.values())


def widen_panels(plan: Plan) -> Plan:
    """Widens a panel of Q8_0 weights once for a block of tokens, so that a tile only sums."""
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
