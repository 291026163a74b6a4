"""Finds the matrix products: sums whose vectors serve several tokens, streams or rows.

A product has its loops to itself. The index that shares the vectors comes last but for the sum, so
that a panel of them stays in the cache, and `jam` can make a tile of registers.
"""

from __future__ import annotations

from typing import NamedTuple

from recir.compiler.buffers import Role
from recir.compiler.machine import LINE, NARROW, Machine
from recir.compiler.program import Axis, Kind, Program, Statement, Streams, count, own
from recir.ir import Index


class Product(NamedTuple):
    head: Statement  # the outermost of nested sums
    shared_by: Index


def find_products(program: Program, machine: Machine) -> dict[Statement, Product]:
    """Maps each product, and each of its inner sums, to that product."""
    nested: dict[Statement, list[Statement]] = {}
    heads: dict[Statement, Statement] = {}
    for statement in reversed(program.statements):
        if statement.kind is Kind.SUM:
            outer = _outer_sum(program, statement)
            heads[statement] = head = heads[outer] if outer else statement
            nested.setdefault(head, []).append(statement)
    found: dict[Statement, Product] = {}
    for head, sums in nested.items():
        index = _sharer(program, head, max(sums, key=lambda s: s.points), machine)
        found |= dict.fromkeys(sums, Product(head, index)) if index else {}
    return found


def shares_weights(program: Program, statement: Statement, machine: Machine) -> bool:
    """Whether a statement is a product with weights that tokens or streams could share."""
    loops = set(own(statement.loops))
    weights = [r for r in statement.reads if program.buffers[r.tensor].role is Role.WEIGHT]
    others = [read for read in statement.reads if read not in weights]
    return (
        statement.kind is Kind.SUM
        and count(loops) >= machine.heuristics.product_work
        and any({statement.over, statement.lane} <= read.free for read in weights)
        and all(NARROW * count(read.free & loops) <= count(loops) for read in others)
    )


def _outer_sum(program: Program, inner: Statement) -> Statement | None:
    readers = program.readers[inner.name]
    if len(readers) != 1 or not program.is_intermediate(inner.name):
        return None
    outer = readers[0]
    alike = outer.kind is Kind.SUM and outer.lane == inner.lane and {*outer.loops} == {*inner.free}
    return outer if alike and inner.target in outer.reads else None


def _sharer(program: Program, head: Statement, terms: Statement, machine: Machine) -> Index | None:
    vectors = [read for read in terms.reads if {terms.over, terms.lane} <= read.free]
    if not vectors:
        return None
    free = [i for i in head.free if i != head.lane and head.descends(i) is None]
    serial = [scan.over for scan in head.scans]
    rows = [i for i in own(free) if i not in serial and all(i not in r.free for r in vectors)]
    # A tile's scalars come from fewer cache lines if they lie side by side.
    adjacent = {index for read in terms.reads for index in program.along_minor(read)}
    row = max(rows, key=lambda i: (i in adjacent and i.size >= LINE, i.size), default=None)
    panel = count(i for i in terms.loops if i == head.lane or i not in head.free)
    has_rows = row is not None and row.size >= NARROW
    axes = sorted(
        (i for i in free if isinstance(i, Axis)), key=lambda i: not isinstance(i, Streams)
    )
    if axes and not has_rows and shares_weights(program, terms, machine):
        return axes[0]
    is_large = count(own(terms.loops)) >= machine.heuristics.tiled_work
    return row if has_rows and (is_large or panel > machine.first_level) else None
