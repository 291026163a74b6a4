"""Plans a node's kernels: chooses their blocks and groups, and runs the passes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from recir.compiler.analysis.costs import cost_along_streams, program_cost, waiting_cost
from recir.compiler.analysis.footprint import has_large_weights, weight_floats
from recir.compiler.analysis.products import shares_weights
from recir.compiler.buffers import Role
from recir.compiler.choices import Choices
from recir.compiler.grouping import GAIN, LANE_GROUP, Grouping
from recir.compiler.memory.planning import within_limit
from recir.compiler.memory.states import StateLayout
from recir.compiler.pipeline import (
    LOOP_PASSES,
    STATEMENT_PASSES,
    THREAD_PASSES,
    VECTOR_PASSES,
    Pass,
)
from recir.compiler.plan import Plan, walk
from recir.compiler.schedule.blocks import longest_block
from recir.compiler.schedule.prefetch import prefetch_rows
from recir.compiler.simplify.lower import init_program, token_program
from recir.compiler.spec import STEP, KernelList, Spec, Work
from recir.compiler.verify import verify
from recir.compiler.verify.loops import takes_rows_as_lanes
from recir.errors import LimitError
from recir.garbage import without_collection
from recir.ir import Node
from recir.lazy import lazy

_LARGE_SCRATCH = 2**24


class Planner(KernelList[Plan]):
    """Plans kernels, which all use the state layout that the step chooses with float32 weights."""

    def __init__(self, node: Node, choices: Choices) -> None:
        self.node, self.choices, self._stored = node, choices, STEP.stored
        self._simplified: dict[Work, Plan] = {}
        self._vectorised: dict[Spec, Plan] = {}
        self._plans: dict[Spec, Plan] = {}
        self._is_plain = False

    def storing(self, types: Mapping[str, str]) -> Planner:
        """A planner for weights that are held in these types."""
        return self._with(tuple(sorted(types.items())), self._is_plain)

    def plain(self) -> Planner:
        """A planner with the same state layout and as few loop transformations as can be."""
        return self._with(self._stored, True)

    def canonical(self) -> Planner:
        return Planner(self.node, replace(self.choices, moving=False)).storing(dict(self._stored))

    @lazy
    def states(self) -> StateLayout:
        step = self._plan(STEP)
        return StateLayout.of(step, step.program.updates)

    def find(self, spec: Spec) -> Plan | None:
        spec = replace(spec, plain=self._is_plain, stored=() if spec.is_row_major else self._stored)
        if spec.indexed:
            return self._indexed(spec)
        if spec.streams:
            return self._batch(spec)
        if not spec.tokens:
            return within_limit(self._plan(spec))
        if spec.work.wanted is None:
            return self._sequence(spec)
        # A backward block walks the weights and their gradients, and keeps each token's state.
        heuristics = self.choices.heuristics
        short, long = heuristics.backward_block, heuristics.long_backward_block
        is_light = weight_floats(self.step.program) > long * self.states.size
        return self._sequence(spec, long if is_light else short)

    @lazy
    def grouping(self) -> Grouping | None:
        """When a kernel for a group of streams is faster than one by one; None if it never is."""
        single, machine, forced = self.step.program, self.choices.machine, self.choices.batch_lanes
        held = sum(b.numel for b in single.buffers.values() if b.role is not Role.WEIGHT)
        can_fill_lanes = not self.states.moves
        if forced and can_fill_lanes:
            return Grouping(per_token=1e-9)
        if forced is None and can_fill_lanes and held * LANE_GROUP <= machine.second_level:
            costs = cost_along_streams(self._statements(Work()).program, LANE_GROUP, machine)
            alone = max(program_cost(single, machine), waiting_cost(single, machine), 1)
            per_token, per_call = (cost / alone for cost in costs)
            if per_token < GAIN * LANE_GROUP:
                return Grouping(per_token, per_call)
        weights = weight_floats(single)
        is_large = weights > machine.first_level
        if not (is_large and any(shares_weights(single, s, machine) for s in single.statements)):
            return None
        # A tile of half vectors saves two streams only loads, which a near cache makes cheap.
        is_near = weights <= machine.second_level
        fewest = 2 + (is_near and machine.halves_tiles(self.choices.registers))
        return Grouping(recurrent=_recurrent_share(self.run) > 0.2, fewest=fewest)

    def threaded(self, plan: Plan) -> Plan | None:
        """The plan's form for several threads; None if they would gain too little."""
        shared = _after(plan, THREAD_PASSES)
        return shared if shared.parts > 1 else None

    def stages(self, spec: Spec) -> Iterator[tuple[str, Plan]]:
        """The plan as it is lowered from the node, and after each pass."""
        yield "lower", self._lowered(spec.work)
        yield from _stages(self._lowered(spec.work), STATEMENT_PASSES)
        yield from (vectors := list(_stages(self._entered(spec), VECTOR_PASSES)))
        yield from (loops := list(_stages(self._with_weights(vectors[-1][1], spec), LOOP_PASSES)))
        yield "threads", self.threaded(loops[-1][1]) or loops[-1][1]

    def _with(self, stored: tuple[tuple[str, str], ...], is_plain: bool) -> Planner:
        other = Planner(self.node, self.choices)
        other._stored, other._is_plain = stored, is_plain
        other._simplified, other._vectorised = self._simplified, self._vectorised
        other._plans = self._plans
        return other

    def _indexed(self, spec: Spec) -> Plan | None:
        """The run on listed rows, unless it takes several tokens' rows in one vector."""
        run = self.run
        if any(takes_rows_as_lanes(run.program, s) for s in run.program.statements):
            return None
        return prefetch_rows(replace(run, spec=replace(spec, tokens=run.spec.tokens)))

    def _batch(self, spec: Spec) -> Plan | None:
        if self.grouping is None:
            return None
        lanes, heuristics = self.grouping.per_token > 0, self.choices.heuristics
        spec = replace(spec, streams=LANE_GROUP if lanes else heuristics.group, stream_lanes=lanes)
        try:
            plan = self._sequence(spec, heuristics.batch_block)
        except LimitError:
            return None
        return plan if plan.scratch_size <= _LARGE_SCRATCH else None

    def _sequence(self, spec: Spec, most: int = 2**16) -> Plan:
        """A kernel over blocks of up to `most` tokens, or fewer if their scratch is too large."""
        if self._is_plain:
            return within_limit(self._plan(spec))
        front, room = self._statements(spec.work), self.choices.heuristics.cached_scratch
        tokens = self.choices.time_block or min(most, longest_block(front))
        if spec.work.wanted is not None:
            room = _LARGE_SCRATCH
        elif has_large_weights(front):
            room = _LARGE_SCRATCH // 4
        spec = replace(spec, tokens=tokens)
        plan = self._plan(spec)
        if plan.scratch_size > room and not self.choices.time_block:
            least = 1 if plan.scratch_size > min(64 * room, _LARGE_SCRATCH) else 8
            fewer = 1 << max(0, (tokens * room // plan.scratch_size).bit_length() - 1)
            plan = self._plan(replace(spec, tokens=min(tokens, max(least, fewer))))
        return within_limit(plan)

    def _plan(self, spec: Spec) -> Plan:
        if spec not in self._plans:
            key = replace(spec, stored=(), tokens=bool(spec.tokens), streams=bool(spec.streams))
            if key not in self._vectorised:
                self._vectorised[key] = _after(self._entered(spec), VECTOR_PASSES)
            self._plans[spec] = _after(self._with_weights(self._vectorised[key], spec), LOOP_PASSES)
        return self._plans[spec]

    def _lowered(self, work: Work) -> Plan:
        program = init_program(self.node) if work.init else token_program(self.node, work.outputs)
        moving = self.choices.moving and work == Work()
        return Plan(Spec("", work), replace(self.choices, moving=moving), program)

    def _statements(self, work: Work) -> Plan:
        if work not in self._simplified:
            self._simplified[work] = _after(self._lowered(work), STATEMENT_PASSES)
        return self._simplified[work]

    def _entered(self, spec: Spec) -> Plan:
        """The plan that the passes on vectors start from."""
        plan = replace(self._statements(spec.work), spec=spec)
        if spec.plain:
            plan = replace(plan, choices=plan.choices.plain())
        if spec.prepares:
            assert plan.prepare is not None
            return replace(plan, program=plan.prepare, prepare=None)
        if not spec.tokens:
            return plan
        step = self._plan(STEP)
        packings = [b for b in map(step.program.buffers.__getitem__, step.layouts) if b.source]
        fixed = {buffer.name: step.layouts[buffer.name] for buffer in packings}
        minors = sorted((b.minor, b.source or b.name) for b in packings if b.minor is not None)
        packed = {weight: minor for minor, weight in reversed(minors)}
        return replace(plan, fixed=fixed | self.states.layouts, packed=packed)

    def _with_weights(self, plan: Plan, spec: Spec) -> Plan:
        """The plan that the passes on loops start from."""
        if spec == STEP or spec.is_row_major:
            return replace(plan, spec=spec)
        shared = self.step.layouts if spec.tokens else {}
        # Weights alone: a temporary of the step may have the name of this kernel's derived weight.
        fixed = {n: shared[n] for n in shared if self.step.program.buffers[n].role is Role.WEIGHT}
        fixed |= self.states.layouts
        choices = replace(plan.choices, narrows=False, registers=self._plan(STEP).choices.registers)
        return replace(plan, spec=spec, choices=choices, fixed=fixed, state_size=self.states.size)


def _stages(plan: Plan, passes: Sequence[Pass]) -> Iterator[tuple[str, Plan]]:
    for each in passes:
        if each.applies(plan):
            before, plan = plan, each.run(plan)
            verify(plan, each.name, before)
        yield each.name, plan


@without_collection()
def _after(plan: Plan, passes: Sequence[Pass]) -> Plan:
    return [*_stages(plan, passes)][-1][1]


def _recurrent_share(run: Plan) -> float:
    """The share of the products' work that takes one token at a time."""
    program, machine = run.program, run.choices.machine
    placed = [(s, path) for s, path in walk(run.nests) if shares_weights(program, s, machine)]
    alone = (s for s, path in placed if all(loop.jam == 1 for loop in path))
    return sum(s.work for s in alone) / max(1, sum(s.work for s, _ in placed))
