"""The passes, in order. Each takes a plan and returns one; the kernel's spec says which apply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from recir.compiler.autodiff import differentiate
from recir.compiler.memory.layout_assignment import assign_layouts
from recir.compiler.memory.narrow_weights import keep_narrow, widen_panels
from recir.compiler.memory.planning import place_scratch
from recir.compiler.plan import Nests, Plan
from recir.compiler.program import Program
from recir.compiler.schedule.alternate import alternate
from recir.compiler.schedule.axes import add_axes
from recir.compiler.schedule.blocks import usual_block
from recir.compiler.schedule.extents import find_limits, limit_loops
from recir.compiler.schedule.fusion import build_nests
from recir.compiler.schedule.index_set_splitting import split_index_sets, unroll
from recir.compiler.schedule.parallel import share_loops
from recir.compiler.schedule.prefetch import prefetch_panels
from recir.compiler.schedule.token_lanes import along_tokens
from recir.compiler.schedule.transposes import insert_transposes
from recir.compiler.schedule.unroll_and_jam import unroll_and_jam
from recir.compiler.schedule.vector_width import best_registers
from recir.compiler.schedule.vectorize import choose_lanes
from recir.compiler.simplify.align import align
from recir.compiler.simplify.dead import drop_dead, drop_outputs
from recir.compiler.simplify.hoist import hoist
from recir.compiler.simplify.inline import inline
from recir.compiler.simplify.merge import merge_indices
from recir.compiler.simplify.pad import pad
from recir.compiler.simplify.regroup import regroup_weights
from recir.compiler.simplify.scans import find_scans
from recir.compiler.simplify.split import split
from recir.compiler.state.expansion import record_states
from recir.compiler.state.in_place import place_states
from recir.compiler.state.multibuffering import rotate_states
from recir.compiler.state.partition import cut_states
from recir.compiler.state.row_writes import store_rows
from recir.errors import LimitError

MAX_STATEMENTS = 16384


class Pass(NamedTuple):
    name: str
    run: Callable[[Plan], Plan]
    applies: Callable[[Plan], object] = lambda plan: True


def _program(change: Callable[[Plan], Program]) -> Callable[[Plan], Plan]:
    return lambda plan: replace(plan, program=change(plan))


def _nests(change: Callable[[Plan], Nests]) -> Callable[[Plan], Plan]:
    return lambda plan: replace(plan, nests=change(plan))


def _split(program: Program) -> Program:
    program = split(program)
    if len(program.statements) > MAX_STATEMENTS:
        raise LimitError(
            f"a kernel for this node has {len(program.statements):,} statements once its sums and "
            f"invariants have their own; recir's limit is {MAX_STATEMENTS:,}"
        )
    return find_scans(program)


def _gradient(plan: Plan) -> Plan:
    assert plan.spec.work.wanted is not None
    derivative = _split(drop_dead(differentiate(plan.program, plan.spec.work.wanted)))
    return replace(plan, program=align(derivative), derivative=derivative)


def _moves(plan: Plan) -> bool:
    return plan.choices.moving and not plan.spec.work.row_major


def _hoist(plan: Plan) -> Plan:
    prepare, rest = hoist(plan.program, plan.heuristics)
    return replace(plan, program=rest, prepare=prepare)


def _fuse(plan: Plan) -> Plan:
    nests, notes = build_nests(plan.program, plan.choices)
    program = plan.program.changed(plan.program.statements, notes=notes)
    return replace(plan, nests=nests, program=program)


def _narrowed(plan: Plan) -> Plan:
    registers = best_registers(plan)
    if registers == plan.choices.registers:
        return plan
    choices = replace(plan.choices, registers=registers)
    return replace(plan, choices=choices, nests=build_nests(plan.program, choices)[0])


def _optimises(plan: Plan) -> bool:
    return not plan.spec.plain


def _is_forward(plan: Plan) -> bool:
    return plan.spec.work.wanted is None and _optimises(plan)


def _owns_lanes(plan: Plan) -> bool:
    return not plan.spec.stream_lanes


# These depend on the spec's `work` alone, so kernels share them.
STATEMENT_PASSES = (
    Pass("regroup", _program(lambda p: regroup_weights(p.program)), lambda p: not p.spec.work.init),
    Pass("merge", _program(lambda p: merge_indices(p.program)), lambda p: not p.spec.work.init),
    Pass("dead", _program(lambda p: drop_dead(p.program))),
    Pass("rows", _program(lambda p: store_rows(p.program)), _moves),
    Pass("split", _program(lambda p: _split(p.program))),
    Pass("align", _program(lambda p: align(p.program))),
    Pass("gradient", _gradient, lambda p: p.spec.work.wanted is not None),
    Pass(
        "inline",
        _program(lambda p: drop_dead(inline(p.program, p.heuristics))),
        lambda p: p.choices.inline,
    ),
    Pass("pieces", _program(lambda p: cut_states(p.program, usual_block(p), p.heuristics)), _moves),
    Pass("rotate", _program(lambda p: rotate_states(p.program, p.heuristics)), _moves),
    Pass("pad", _program(lambda p: pad(p.program, p.heuristics))),
    Pass("scans", _program(lambda p: find_scans(p.program))),
    Pass("hoist", _hoist, lambda p: not p.spec.work.row_major),
)
# These do not depend on the size of a block or a group.
VECTOR_PASSES = (
    Pass("silence", _program(lambda p: drop_outputs(p.program)), lambda p: p.spec.silent),
    Pass(
        "record",
        _program(lambda p: record_states(p.program, p.heuristics)),
        lambda p: p.spec.tokens,
    ),
    Pass("lanes", _program(choose_lanes), _owns_lanes),
    Pass("staging", _program(lambda p: insert_transposes(p.program)), _owns_lanes),
    Pass("extents", _program(lambda p: find_limits(p.program)), _is_forward),
    Pass("in_place", _program(lambda p: place_states(p.program, p.choices.in_place))),
)
LOOP_PASSES = (
    Pass("narrow", _program(keep_narrow), lambda p: p.spec.stored),
    Pass("axes", add_axes),
    Pass("token_lanes", _program(along_tokens), lambda p: p.spec.token_lanes),
    Pass("fusion", _fuse),
    Pass("width", _narrowed, lambda p: p.choices.narrows and not p.spec.is_row_major),
    Pass("widen", widen_panels, lambda p: p.spec.stored and not p.spec.streams),
    Pass("unroll", _nests(unroll)),
    Pass("jam", _nests(lambda p: unroll_and_jam(p.program, p.nests, p.choices))),
    Pass("peel", _nests(split_index_sets), _optimises),
    Pass("alternate", _nests(alternate), lambda p: p.choices.alternate),
    Pass("limit", limit_loops),
    Pass("arrange", assign_layouts),
    Pass("prefetch", prefetch_panels, _optimises),
    Pass("scratch", place_scratch),
)
# These make a second kernel of a finished plan, so that the one for a single thread pays nothing.
THREAD_PASSES = (Pass("threads", lambda p: place_scratch(share_loops(p)), _owns_lanes),)
PASSES = (*STATEMENT_PASSES, *VECTOR_PASSES, *LOOP_PASSES, *THREAD_PASSES)
