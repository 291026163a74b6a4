"""Runs several iterations of an outer loop side by side, which makes a tile of registers.

They share what they load, and each has its own sums, so that none waits for its last addition. The
vectors may be narrowed to make room. Every sum keeps its order.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from recir.compiler.buffers import Role, StoredType
from recir.compiler.choices import Choices
from recir.compiler.machine import LINE, op_cost
from recir.compiler.plan import Item, Loop, Nests, Path, code_length, map_loops, walk
from recir.compiler.program import REDUCTIONS, Kind, Program, Statement, Tokens, count, own
from recir.compiler.schedule.extents import untested
from recir.compiler.schedule.transformations import jammed, may_repeat, narrowed
from recir.ir import Expr, Index, Read

# Instructions; the others take one.
_WIDENING = {StoredType.F32: 0, StoredType.INT8: 2, StoredType.QUANT: 2, StoredType.WORDS: 2}
_SCATTERED = 1.5  # loads, for a scalar that has a cache line to itself
_NEVER = float("inf")


class _Tile(NamedTuple):
    along: Index | None = None
    jam: int = 1
    lanes: int = 0  # the most in a vector, or 0 for a whole block


def unroll_and_jam(program: Program, nests: Nests, choices: Choices) -> Nests:
    jammer = _Jammer(program, choices)
    return tuple(jammer.best(item, None) for item in nests)


class _Jammer:
    def __init__(self, program: Program, choices: Choices) -> None:
        self._program, self._choices, self._machine = program, choices, choices.machine
        self._heuristics = choices.heuristics

    def best(self, item: Item, vectors: Loop | None) -> Item:
        """Gives a nest its cheapest tiles. `vectors` is the vector loop around it."""
        if isinstance(item, Statement):
            return item
        inside = item if item.is_vector else vectors
        kept = replace(item, body=tuple(self.best(inner, inside) for inner in item.body))
        tiles = list(self._tiles(item, vectors))
        if not tiles:
            return kept
        least, plain = (self._cycles(loop, _Tile(), vectors) for loop in (kept, item))
        for tile in tiles:
            cycles = self._cycles(item, tile, vectors)
            if self._choices.jam or cycles < min(least, self._heuristics.gain * plain):
                least, kept = cycles, _tiled(item, tile)
        return kept

    def _tiles(self, loop: Loop, vectors: Loop | None) -> Iterator[_Tile]:
        # A loop over vectors tries the tiles of the one inside it, since it may have to narrow.
        inner = loop.body[-1] if loop.is_vector and _has_one_job(loop) else loop
        while loop.is_vector and isinstance(inner, Loop) and inner.is_dynamic:
            deeper, *others = inner.body
            if others or not (isinstance(deeper, Loop) and deeper.is_dynamic):
                break
            inner = deeper
        if not isinstance(inner, Loop) or not (self._is_legal(inner) and self._may_pay(inner)):
            return
        fitting = self._heuristics.jam_length // code_length(inner)
        most = min(self._heuristics.jam_copies, inner.size, fitting)
        jams = [min(self._choices.jam, inner.size)] if self._choices.jam else range(2, most + 1)
        width = self._choices.vector_width
        narrower = [] if vectors or self._choices.jam else range(width, 4 * width + 1, width)
        for lanes in (0, *(n for n in narrower if n % LINE == 0 or LINE % n == 0)):
            yield from (_Tile(inner.along, number, lanes) for number in jams)

    def _is_legal(self, loop: Loop) -> bool:
        kinds = {statement.kind for statement in loop.statements}
        if loop.is_vector or loop.merged or kinds - {Kind.ASSIGN, Kind.CARRY, *REDUCTIONS}:
            return False
        return may_repeat(self._program, loop) if loop.is_dynamic else loop.is_independent

    def _may_pay(self, loop: Loop) -> bool:
        if loop.is_dynamic:
            return any(statement.over for statement in loop.statements)
        work = sum(count(own(s.loops)) * s.cost for s in loop.statements)
        is_busy = work >= self._heuristics.jam_work and any(map(_waits, loop.body))
        return is_busy and not loop.is_unrolled

    def _cycles(self, loop: Loop, tile: _Tile, vectors: Loop | None, copies: int = 1) -> float:
        """Estimates the cycles of a whole loop, in a body that is there `copies` times."""
        if loop.jam > 1 and tile.along is None:
            tile = tile._replace(along=loop.along, jam=loop.jam)
        if loop.is_vector:
            tile = tile._replace(lanes=_lanes(loop, tile))
            padded = loop.size if loop.is_dynamic else sum(r.trips * r.step for r in loop.ranges)
            # What is left of a narrowed vector has fewer sums, which may wait for each other.
            rest = padded % tile.lanes if tile.lanes < loop.width else 0
            last = self._trip(loop, tile._replace(lanes=rest), loop, copies) if rest else 0
            return (padded - rest) / tile.lanes * self._trip(loop, tile, loop, copies) + last
        if loop.along != tile.along:
            return loop.along.size * self._trip(loop, tile, vectors, copies)
        full, rest = divmod(loop.size, tile.jam)
        if loop.is_dynamic:  # most blocks are whole, but a call's last one is not
            return (loop.size / tile.jam + 0.25) * self._trip(loop, tile, vectors, tile.jam)
        last = self._trip(loop, tile, vectors, rest) if rest else 0
        return full * self._trip(loop, tile, vectors, tile.jam) + last

    def _trip(self, loop: Loop, tile: _Tile, vectors: Loop | None, copies: int) -> float:
        machine, lane = self._machine, vectors and vectors.along
        width = (tile.lanes or vectors.width) if vectors else 1
        registers = machine.registers(width)

        def times(expr: Expr) -> int:
            each = registers if lane in expr.free else 1
            return each * copies if tile.along in expr.free else each

        statements = [untested(item, loop) for item in loop.body if isinstance(item, Statement)]
        inner = [item for item in loop.body if isinstance(item, Loop)]
        held = [s for s in statements if s.over == loop.along or self._stays(s, loop)]
        sums = sum(times(s.target) * (2 if s.over and s.joins else 1) for s in held)
        # The copies follow each other, so a vector that they share stays in its registers.
        shares = any(lane in r.free and tile.along not in r.free for s in held for r in s.reads)
        operands = registers if shares else min(registers, copies)
        if any(s.on_words for s in held):  # each operand is two, of even and of odd terms
            operands = 2 * operands + 2
        if held and copies > 1 and sums + operands + 2 > machine.register_file:
            return _NEVER
        written = {self._program.buffers[s.name].storage for s in loop.statements}
        exprs = {e for s in statements for e in s.exprs if loop.along in e.free}
        operations = sum(op_cost(e) * times(e) for e in exprs)
        operations += sum(times(s.target) for s in statements if s.over)
        loads = 0.0
        for read in (e for e in exprs if isinstance(e, Read)):
            buffer = self._program.buffers[read.tensor]
            if buffer.storage not in written:
                reach = count(own(read.free)) * buffer.element.bytes // 4
                # A scalar is as cheap as the first cache if a tile takes its neighbours too.
                near = self._program.along_minor(read)
                is_near = buffer.role is Role.WEIGHT or loop.along in near or tile.along in near
                scalar = 1 if is_near or reach <= machine.first_level else _SCATTERED
                loads += times(read) * (machine.load_cost(reach) if lane in read.free else scalar)
                operations += times(read) * _WIDENING.get(buffer.element, 1)
        waits = bool(held) or any(s.kind is Kind.CARRY for s in statements)
        own_cycles = machine.cycles(operations, loads, waits and not loop.is_unrolled)
        return own_cycles + sum(self._cycles(item, tile, vectors, copies) for item in inner)

    def _stays(self, statement: Statement, loop: Loop) -> bool:
        """Whether it updates a state that can stay in registers from token to token."""
        return isinstance(loop.along, Tokens) and statement.name in self._program.state_of


def _has_one_job(loop: Loop) -> bool:
    """Whether it holds one item, apart from what it makes ready for all tokens or streams."""
    *before, last = loop.body
    if isinstance(last, Loop) and last.is_dynamic:
        return all(last.along not in statement.loops for statement, _ in walk(before))
    return not before


def _waits(item: Item) -> bool:
    """Whether it holds a loop whose trips wait for each other."""
    if isinstance(item, Statement):
        return False
    return (not item.is_independent and not item.is_unrolled) or any(map(_waits, item.body))


def _lanes(loop: Loop, tile: _Tile) -> int:
    """The lanes of a tile's vectors. They divide a block, or each would need a remainder."""
    divides = tile.lanes and (loop.trips == 1 or loop.width % tile.lanes == 0)
    return min(tile.lanes, loop.width) if divides and not loop.is_dynamic else loop.width


def _tiled(loop: Loop, tile: _Tile) -> Loop:
    def change(each: Loop, _: Path) -> Loop:
        if each.is_vector:
            return narrowed(each, _lanes(each, tile))
        return jammed(each, tile.jam) if each.along == tile.along else each

    (tiled,) = map_loops((loop,), change)
    assert isinstance(tiled, Loop)
    return tiled
