"""Takes narrower vectors where that keeps a tile in the first cache, and a loop in the registers.

A run stays on one tile for a block of tokens. All kernels share the step's layouts, so the step
decides for them.
"""

from __future__ import annotations

from recir.compiler.analysis.footprint import resident
from recir.compiler.machine import op_cost
from recir.compiler.plan import Loop, Plan, taken_by, walk
from recir.ir import Read

_WORKING = 2  # vectors, for the operands of one operation
_SPILL = 6  # stores and loads in a trip, for each register too many


def best_registers(plan: Plan) -> int:
    """Chooses the registers in a vector, for a plan that has its nests."""
    program, machine, usual = plan.program, plan.choices.machine, plan.choices.registers
    if not plan.nests:
        return usual
    heaviest, path = max(walk(plan.nests), key=lambda placed: placed[0].work)
    depth = next((d for d, loop in enumerate(path[:-1]) if loop.is_vector), None)
    if depth is None or not _is_main_tile(plan, path[depth]):
        return usual
    tile, inner = path[depth], path[-1].statements
    exprs = {expr for statement in inner for expr in statement.exprs}
    operations = sum(map(op_cost, exprs)) + len(inner)
    held = resident(program, inner, {})
    reads = [e for e in exprs if isinstance(e, Read) and e.tensor not in {s.name for s in inner}]
    scalars = sum(tile.along not in read.free for read in reads)
    vectors = sum(tile.along in read.free for read in held)
    live = _live_vectors(path[-1])

    def cycles(registers: int) -> float:
        taken = taken_by(path[:depth]) | {tile.along: registers * machine.vector_width}
        footprint = sum(resident(program, inner, taken).values())
        loads = registers * vectors * machine.load_cost(footprint) + scalars
        spills = _SPILL * max(0, registers * (live + _WORKING) - machine.register_file)
        chained = heaviest.over is not None
        return machine.cycles(registers * operations + spills, loads + spills, chained) / registers

    best = min((usual, max(1, usual // 2), 1), key=cycles)
    return best if cycles(best) < plan.heuristics.gain * cycles(usual) else usual


def _live_vectors(inner: Loop) -> int:
    """An inner loop's sums, and the most that its statements pass on to later ones."""
    sums = sum(statement.over == inner.along for statement in inner.statements)
    made, wanted, most = {statement.name for statement in inner.statements}, set[str](), 0
    for statement in reversed(inner.statements):
        wanted = (wanted | {read.tensor for read in statement.reads}) & made - {statement.name}
        most = max(most, len(wanted))
    return sums + most


def _is_main_tile(plan: Plan, loop: Loop) -> bool:
    """Whether it updates a state, holds most of the work, and could have time inside it."""
    program, inside = plan.program, loop.statements
    written = {program.state_of[s.name] for s in inside if s.name in program.state_of}
    reads = (r for s in inside for r in s.reads if program.state_of.get(r.tensor) in written)
    total = sum(statement.work for statement in program.statements)
    return (
        bool(written)
        and all(loop.along in read.free for read in reads)
        and sum(s.work for s in inside) >= plan.heuristics.main_tile * total
    )
