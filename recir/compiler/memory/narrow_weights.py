"""Leaves large weights in the type that they are stored in. A kernel widens them in registers.

That gives the very floats that the stored type stands for.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from recir.compiler.buffers import Buffer, Role, StoredType
from recir.compiler.plan import Item, Loop, Path, Plan
from recir.compiler.program import Kind, Program, Statement, Temporaries, Tokens
from recir.formats.quantised import (
    CODES,
    MINIMUM,
    QUANTISED,
    SCALE,
    SUBMINIMA,
    SUBSCALES,
    Quantisation,
)
from recir.ir import Const, Expr, Op, Read, reads_of, rewrite


def keep_narrow(plan: Plan) -> Program:
    program, stored = plan.program, dict(plan.spec.stored)
    buffers: dict[str, Buffer] = {}
    quantised: dict[str, Quantisation] = {}
    for name, buffer in program.buffers.items():
        source = buffer.source or name
        # What fits the first cache is quicker to load wide.
        is_large = buffer.numel > plan.choices.machine.first_level
        if buffer.role is not Role.WEIGHT or source not in stored or not is_large:
            continue
        if stored[source] == "UINT8":  # no load widens it
            continue
        if (kind := QUANTISED.get(stored[source])) is None:
            buffers[name] = replace(buffer, element=StoredType(stored[source]))
        elif len(buffer.shape) > 1 and buffer.shape[-1] % kind.block == 0:
            buffers |= {plane.name: plane for plane in _planes(buffer, kind)}
            quantised[name] = kind

    def widened(read: Read) -> Expr:
        return _dequantised(read, quantised[read.tensor]) if read.tensor in quantised else read

    return program.changed((s.map_reads(widened) for s in program.statements), buffers.values())


def _planes(weight: Buffer, kind: Quantisation) -> Iterator[Buffer]:
    """The codes take the weight's place."""
    part = partial(replace, weight, source=weight.source or weight.name)
    for plane in (name for name in kind.spans if name != CODES):
        shape = kind.plane_shape(plane, weight.shape)
        yield part(name=f"{weight.name}.{plane}", shape=shape, element=StoredType(plane))
    if kind.per_word == 1:
        yield replace(weight, element=StoredType.QUANT)
        return
    yield replace(weight, shape=kind.plane_shape(CODES, weight.shape), element=StoredType.WORDS)
    columns = weight.shape[-1:]
    yield part(name=f"{weight.name}.factors", shape=columns, minor=0, element=StoredType.FACTORS)


def _dequantised(read: Read, kind: Quantisation) -> Expr:
    *row, column = read.subscripts

    def element(plane: str) -> Read:
        name = read.tensor if plane == CODES else f"{read.tensor}.{plane}"
        return Read(name, (*row, column.divided(kind.spans[plane])))

    def factor(whole: str, part: str) -> Expr:
        return Op("mul", element(whole), element(part)) if part in kind.spans else element(whole)

    code: Expr = element(CODES)
    if kind.per_word > 1:
        power = Read(f"{read.tensor}.factors", (column,))
        code = Op("signed_field" if kind.is_signed else "field", code, power, Const.of(kind.bits))
    value = Op("mul", factor(SCALE, SUBSCALES), code)
    return Op("sub", value, factor(MINIMUM, SUBMINIMA)) if kind.has_minima else value


def widen_panels(plan: Plan) -> Plan:
    """Widens a panel of narrow weights once for a block of tokens, so that a tile only sums."""
    program, temporaries = plan.program, Temporaries(plan.program.buffers)
    becomes: dict[Statement, tuple[Statement, Statement]] = {}

    def visit(item: Item, path: Path) -> Item:
        if isinstance(item, Statement) or item.is_dynamic or item.merged:
            return item
        path = (*path, item)
        match item.body:
            case (Loop(body=(Loop(body=(Statement() as total,)) as terms,)) as tokens,) if (
                weight := _narrow(plan, item, tokens, total)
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


def _narrow(plan: Plan, vectors: Loop, tokens: Loop, total: Statement) -> Expr | None:
    """A narrow weight that every token's sum takes, if a panel of them stays in the cache."""

    def is_weight(expr: Expr) -> bool:
        elements = {plan.program.buffers[read.tensor].element for read in reads_of(expr)}
        return bool(elements) and StoredType.F32 not in elements

    if not (vectors.is_vector and total.kind is Kind.SUM and total.over):
        return None
    is_shared = isinstance(tokens.along, Tokens) and tokens.size >= plan.heuristics.widen_tokens
    if not is_shared or vectors.step * total.over.size > plan.choices.machine.second_level:
        return None
    for expr in reversed(total.exprs):
        fills_panel = {vectors.along, total.over} <= expr.free and tokens.along not in expr.free
        if fills_panel and is_weight(expr):
            return expr
    return None
