"""The order of the passes, for each kind of kernel."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace

from recir.errors import LimitError
from recir.ir import Index, Node
from recir.lazy import lazy
from recir.passes.align import align
from recir.passes.alternate import alternate
from recir.passes.arrange import arrange
from recir.passes.axes import add_axis, along_streams
from recir.passes.choices import Choices
from recir.passes.dead import drop_dead
from recir.passes.footprint import overflows_by_weights
from recir.passes.fusion import build_nests, shares_weights
from recir.passes.gradient import differentiate
from recir.passes.history import record_states
from recir.passes.hoist import hoist
from recir.passes.in_place import place_states
from recir.passes.inline import inline
from recir.passes.lanes import choose_lanes, cycles, cycles_along_streams
from recir.passes.layout import Layout
from recir.passes.lower import init_program, token_program
from recir.passes.merge import merge_indices
from recir.passes.nests import Plan
from recir.passes.prefetch import prefetch
from recir.passes.program import STREAM, TIME, Program, Role
from recir.passes.scratch import place_scratch, whole_lines
from recir.passes.split import split
from recir.passes.spread import spread
from recir.passes.staging import stage_transposes
from recir.passes.threads import share_loops
from recir.passes.unroll import unroll

MAX_STATEMENTS = 2048
MAX_SCRATCH = 2**30  # elements

_GROUP = Index(STREAM, 16)
_TIME_BLOCK = 32
_BACKWARD_BLOCK = 16
_CACHED_SCRATCH = 2**16  # elements that a block of tokens may keep, so that they stay in the cache
_BACKWARD_SCRATCH = 2**24
_ROWS = (Role.INPUT, Role.OUTPUT)


def plan_node(node: Node, choices: Choices, free_width: bool) -> Planner:
    """If `free_width`, vectors are halved where that keeps a tile's weights in the cache."""
    planner = Planner(node, choices)
    if free_width and choices.registers > 1 and node.weights and overflows_by_weights(planner.run):
        return Planner(node, replace(choices, registers=choices.registers // 2))
    return planner


class Planner:
    """Plans a node's kernels. All of them use the state layout that the step chooses."""

    def __init__(self, node: Node, choices: Choices) -> None:
        self._node, self._choices = node, choices

    @lazy
    def step(self) -> Plan:
        prepare, program = self._token
        return replace(self._plan("step", self._vectorised(program, {}), {}), prepare=prepare)

    @lazy
    def state_layouts(self) -> dict[str, Layout]:
        return {tensor.name: self.step.layouts[tensor.name] for tensor in self._node.states}

    @lazy
    def run(self) -> Plan:
        return self._sequence("run", *self._token, _TIME_BLOCK, _CACHED_SCRATCH)

    @lazy
    def batch(self) -> Plan | None:
        """A kernel for a group of streams, or None if that would be no faster than one by one."""
        prepare, program = self._token
        single = self.step.program
        mirrored = self._choices.batch_lanes
        if mirrored is None:
            mirrored = cycles_along_streams(program) < 0.75 * cycles(single)
        if mirrored or any(shares_weights(single, s) for s in single.statements):
            return self._sequence("batch", prepare, program, 16, _CACHED_SCRATCH, _GROUP, mirrored)
        return None

    @lazy
    def buffers(self) -> Plan:
        """A step on row-major weights and states, with nothing done ahead."""
        return self.row_major("buffers", self._inlined(self._simplified))

    @lazy
    def init(self) -> Plan:
        return self.row_major("init", _simplify(init_program(self._node)))

    def trace(self, names: Iterable[str]) -> Plan:
        program = self._inlined(_simplify(merge_indices(token_program(self._node, names))))
        return self._sequence("trace", *hoist(program), _TIME_BLOCK, _CACHED_SCRATCH)

    def backward(self, wanted: Collection[str]) -> Plan:
        """One block of tokens forwards from a saved state, and then backwards."""
        program = self._inlined(_gradient(self._simplified, wanted))
        return self._sequence("backward", *hoist(program), _BACKWARD_BLOCK, _BACKWARD_SCRATCH)

    def init_backward(self, wanted: Collection[str]) -> Plan:
        program = _gradient(_simplify(init_program(self._node)), wanted)
        return self.row_major("init_backward", program)

    def row_major(self, name: str, program: Program) -> Plan:
        """For one call on arrays that are all the caller's."""
        given = _row_major(program, (Role.WEIGHT, Role.STATE))
        return self._plan(name, self._vectorised(program, given), given)

    @lazy
    def _simplified(self) -> Program:
        return _simplify(merge_indices(token_program(self._node)))

    @lazy
    def _token(self) -> tuple[Program, Program]:
        return hoist(self._inlined(self._simplified))

    def _inlined(self, program: Program) -> Program:
        return drop_dead(inline(program)) if self._choices.inline else program

    def _vectorised(self, program: Program, given: Mapping[str, Layout]) -> Program:
        minors = {n: layout.minor for n, layout in {**_row_major(program, _ROWS), **given}.items()}
        program = stage_transposes(choose_lanes(program, minors, self._choices.lane))
        return place_states(program, self._choices.in_place)

    def _sequence(
        self,
        name: str,
        prepare: Program,
        program: Program,
        tokens: int,
        room: int,
        streams: Index | None = None,
        mirrored: bool = False,
    ) -> Plan:
        """A kernel over blocks of up to `tokens` tokens, fewer if their scratch exceeds `room`."""
        program = record_states(program)
        if mirrored:
            program = place_states(program, self._choices.in_place)
        else:
            program = self._vectorised(program, self.state_layouts)
        tokens = self._choices.time_block or tokens
        plan = self._timed(name, program, Index(TIME, tokens), streams, mirrored)
        if plan.scratch_size > room and not self._choices.time_block:
            least = 1 if plan.scratch_size > 64 * room else 8
            fewer = max(least, 1 << max(0, (tokens * room // plan.scratch_size).bit_length() - 1))
            plan = self._timed(name, program, Index(TIME, fewer), streams, mirrored)
        return _within_limit(replace(plan, prepare=prepare))

    def _timed(
        self, name: str, program: Program, time: Index, streams: Index | None, mirrored: bool
    ) -> Plan:
        state_size = sum(whole_lines(layout.size) for layout in self.state_layouts.values())
        rows = _row_major(program, _ROWS)
        fixed = {n: layout.behind(time.size, layout.size) for n, layout in rows.items()}
        fixed |= {n: layout.behind(time.size, 0) for n, layout in self.state_layouts.items()}
        widened = add_axis(program, time)
        if streams is not None:
            widened = add_axis(widened, streams)
            for buffer, layout in fixed.items():
                if mirrored:
                    fixed[buffer] = layout.interleaved(streams.size)
                elif buffer in rows:
                    fixed[buffer] = replace(
                        layout.behind(streams.size, rows[buffer].size), spanned=True
                    )
                else:
                    fixed[buffer] = layout.behind(streams.size, state_size)
            if mirrored:
                widened = along_streams(widened, streams)
        always = list(fixed) if mirrored else []
        for buffer, layout in self.step.layouts.items():
            weight = program.buffers.get(buffer)
            # The step's packing is as good as any, and is there already.
            if weight and weight.role is Role.WEIGHT and weight.shape == layout.shape:
                fixed[buffer] = layout
        plan = self._plan(name, widened, fixed, time, always)
        return replace(plan, streams=streams, state_size=state_size, mirrored=mirrored)

    def _plan(
        self,
        name: str,
        program: Program,
        given: Mapping[str, Layout],
        time: Index | None = None,
        always: Collection[str] = (),
    ) -> Plan:
        choices = self._choices
        nests = build_nests(program, choices, time)
        parts, private = 1, frozenset[str]()
        if name == "run":
            nests, parts, private = share_loops(program, nests)
        nests = unroll(nests, choices.unroll)
        if choices.costly_broadcast:
            nests = spread(program, nests, choices.vector_width)
        if choices.alternate:
            nests = alternate(program, nests, time is not None)
        layouts = arrange(program, nests, {**_row_major(program, _ROWS), **given}, choices)
        if time is not None and not always:
            nests = prefetch(program, nests, layouts)
        scratch, size = place_scratch(program, nests, layouts, [n for n in always if n in layouts])
        plan = Plan(
            name, program, nests, layouts, scratch, size, time=time, parts=parts, private=private
        )
        return plan if time else _within_limit(plan)


def _simplify(program: Program) -> Program:
    program = split(drop_dead(program))
    if len(program.statements) > MAX_STATEMENTS:
        raise LimitError(
            f"a kernel for this node has {len(program.statements):,} statements once its sums and "
            f"invariants have their own; recir's limit is {MAX_STATEMENTS:,}"
        )
    return align(program)


def _gradient(forward: Program, wanted: Collection[str]) -> Program:
    return _simplify(differentiate(forward, wanted))


def _row_major(program: Program, roles: Collection[Role]) -> dict[str, Layout]:
    buffers = program.buffers.values()
    return {b.name: Layout.row_major(b.shape) for b in buffers if b.role in roles}


def _within_limit(plan: Plan) -> Plan:
    if plan.scratch_size > MAX_SCRATCH:
        raise LimitError(
            f"the {plan.name} kernel needs {plan.scratch_size} elements for its lets and partial "
            f"sums; the limit is {MAX_SCRATCH}"
        )
    return plan
