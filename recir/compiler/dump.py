"""Prints a plan, at any stage."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from recir.compiler.buffers import Buffer, StoredType
from recir.compiler.plan import Bound, Nests, Order, Plan, Range
from recir.compiler.program import Kind, Program, Statement, Streams, Tokens
from recir.ir import Index, Read
from recir.ir.text import spell

_AXES: dict[type, str] = {Tokens: "token", Streams: "stream"}
_SIGNS = {Kind.SUM: "+=", Kind.FOLD: "+=", Kind.MAX: "max=", Kind.MIN: "min="}


def dump(plan: Plan) -> str:
    program = plan.program
    lines = [_buffer(plan, buffer) for buffer in program.buffers.values()]
    if plan.nests:
        return "\n".join([*lines, "", *outline(plan.nests), ""])
    return "\n".join([*lines, "", *map(_with_indices, program.statements), ""])


def outline(nests: Nests, program: Program | None = None, indent: str = "") -> Iterator[str]:
    """The lines of some nests. Given their program, it spells accesses as the node does."""
    for item in nests:
        if isinstance(item, Statement):
            shown = item.map_accesses(partial(_as_in_node, program)) if program else item
            yield indent + _statement(shown)
            continue
        remarks = [
            item.is_vector and f"in vectors of {item.width}",
            item.jam > 1 and f"{item.jam} at a time",
            item.order is not Order.FORWARD and item.order.value,
            item.limit and f"up to {spell(item.limit)}",
            item.sharing and f"with threads along {index_name(item.sharing.along)}",
        ]
        names = ", ".join(map(index_name, (item.along, *item.merged)))
        head = f"{names} in {_ranges(item.ranges)}"
        yield f"{indent}for {', '.join([head, *(r for r in remarks if isinstance(r, str))])}:"
        yield from outline(item.body, program, f"{indent}  ")


def _as_in_node(program: Program, access: Read) -> Read:
    """An access without the axis of tokens, and with a weight's own name for its packing."""
    at = tuple(s for s in access.subscripts if not isinstance(s.along, Tokens))
    return Read(program.buffers[access.tensor].source or access.tensor, at)


def index_name(index: Index) -> str:
    return _AXES.get(type(index), index.name)


def _ranges(ranges: tuple[Range, ...]) -> str:
    """Spells ranges as slices, such as `0:64:32 64:70:8`. `n` is a run-time extent."""

    def bound(at: Bound) -> str:
        if isinstance(at, int):
            return str(at)
        return "n" if at.multiple == 1 else f"n-n%{at.multiple}"

    def text(each: Range) -> str:
        step, inner = f":{each.step}" * (each.step > 1), _ranges(each.inner)
        return f"{bound(each.start)}:{bound(each.stop)}{step}" + f"({inner})" * bool(inner)

    return " ".join(map(text, ranges))


def _statement(statement: Statement) -> str:
    how = {Kind.TRANSPOSE: " (transposed)", Kind.TOTAL: " (totalled)"}.get(statement.kind, "")
    sign = _SIGNS.get(statement.kind, "=")
    return f"{spell(statement.target)} {sign} {spell(statement.body)}{how}"


def _with_indices(statement: Statement) -> str:
    remarks = [
        statement.over and f"over {statement.over.name}",
        statement.lane and f"lanes {index_name(statement.lane)}",
        *(f"in the recurrence over {scan.over.name}" for scan in statement.scans),
    ]
    return "  # ".join([_statement(statement), *filter(None, [", ".join(filter(None, remarks))])])


def _buffer(plan: Plan, buffer: Buffer) -> str:
    layout = plan.layouts.get(buffer.name)
    remarks = [
        buffer.element is not StoredType.F32 and buffer.element.value,
        buffer.home and f"in {buffer.home}",
        buffer.ring and f"a ring of {buffer.ring.capacity} rows",
        buffer.minor is not None and not layout and f"along dimension {buffer.minor}",
        layout and f"strides {list(layout.strides)}",
        layout and layout.block and f"blocks of {layout.block}, {layout.block_stride} apart",
        buffer.name in plan.scratch and f"at {plan.scratch[buffer.name]} in the scratch",
        buffer.name in plan.private and "of each thread",
    ]
    head = f"{buffer.role.name.lower()} {buffer.name}{list(buffer.shape)}"
    return ", ".join([head, *(remark for remark in remarks if isinstance(remark, str))])
