"""A node's kernels. Each is planned, generated and compiled when it is first needed."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from recir.backends.numba import jit
from recir.backends.numba.launch import LaunchTable, Slot
from recir.backends.numba.printer import source_of
from recir.backends.numba.spellings import HEADER
from recir.backends.numba.target import Target, host
from recir.errors import UsageError
from recir.ir import Node, postorder
from recir.kernel.cleanups import CLEANUPS
from recir.kernel.code import Kernel as Code
from recir.kernel.dump import dump as dump_code
from recir.kernel.lowering import lower, stages
from recir.kernel.signature import Signature
from recir.lazy import lazy
from recir.passes.choices import Choices
from recir.passes.dump import dump
from recir.passes.machine import Machine
from recir.passes.pipeline import PASSES
from recir.passes.plan import Plan
from recir.passes.planner import Planner
from recir.schedule import Schedule

KERNEL_NAMES = ("init", "prepare", "step", "run", "advance", "batch", "buffers", "backward")
STAGE_NAMES = ("lower", *(each.name for each in PASSES), "kernel", *CLEANUPS)

# Below this much work, giving up the GIL and taking it back can cost more than the call.
_WORTH_THE_GIL = 100_000
# A body with more operations and reads gets narrow vectors, since its code compiles slowly enough.
_LONG = 1500
_CACHES = (2**13, 2**17)  # floats in the first two, on the least of the CPUs that matter


def choices_for(node: Node, schedule: Schedule, target: Target) -> Choices:
    chosen: dict[str, Any] = {}
    if any(sum(1 for _ in postorder(a.body)) > _LONG for a in node.assignments):
        chosen |= {"registers": 1, "unroll": 1}
    chosen |= {k: v for k, v in dataclasses.asdict(schedule).items() if v is not None}
    chosen.pop("node", None)
    chosen["narrows"] = "registers" not in chosen
    width = chosen.pop("vector_width", target.vector_width)
    return Choices(
        Machine(width, target.register_file, target.costly_broadcast, *_CACHES), **chosen
    )


def schedule_choices(node: Node) -> dict[str, list[Any]]:
    """The values of each field of `Schedule` that are worth trying for this node on this CPU."""
    targets = (a.target for a in (*node.lets, *node.updates, node.readout))
    lanes = dict.fromkeys(i.name for target in targets for i in target.indices if i.size >= 4)
    width = host().vector_width
    return {
        "registers": [2, 4, 8, 1, 3, 6],
        "lane": list(lanes),
        "tile_time": [False, True],
        "time_block": [8, 16, 64, 128],
        "unroll": [1, 8, 16],
        "inline": [False],
        "alternate": [False],
        "jam": [2, 3, 4, 6],
        "fuse": [False],
        "vector_width": [width // 2] if width > 4 else [],
        "batch_lanes": [True, False],
    }


class Kernel:
    def __init__(self, plan: Plan, owner: Kernels, clocked: bool = False) -> None:
        self.plan, self._owner, self._clocked = plan, owner, clocked
        self.target, self.use_disk, self.parts = owner.target, owner.use_disk, plan.parts

    @lazy
    def threaded(self) -> Kernel | None:
        """The same for a team of threads, if one would gain."""
        plan = self._owner.planner.threaded(self.plan)
        return None if plan is None else Kernel(plan, self._owner)

    @lazy
    def code(self) -> Code:
        return lower(self.plan, self._clocked)

    @property
    def signature(self) -> Signature:
        return self.code.signature

    @lazy
    def source(self) -> str:
        return source_of(self.code)

    @lazy
    def work(self) -> int:
        """Roughly the scalar instructions for one token of one stream."""
        plan = self.plan
        axes = (plan.time.size if plan.time else 1) * (plan.streams.size if plan.streams else 1)
        return max(1, sum(statement.work for statement in plan.program.statements) // axes)

    @lazy
    def prepare(self) -> Kernel | None:
        """The kernel that computes this one's derived weights, if it has any."""
        program = self.plan.prepare
        if program is None or not program.statements:
            return None
        return Kernel(self._owner.planner.prepare(self.plan.spec.work), self._owner)

    @lazy
    def _address(self) -> int:
        owner = self._owner
        return jit.address_of(HEADER + self.source, self.plan.name, owner.target, owner.use_disk)

    def table(
        self,
        counts: Sequence[Slot],
        arguments: Sequence[Slot],
        items: int,
        streams: int | None = None,
        owners: object = None,
    ) -> LaunchTable:
        """If `streams` is given, a call with little work keeps the GIL."""
        return LaunchTable(
            self._address,
            counts,
            arguments,
            items,
            target=self._owner.target,
            group=self.signature.group,
            tokens_without_gil=-(-_WORTH_THE_GIL // (streams * self.work)) if streams else 0,
            flush_subnormals=self._owner.flush_subnormals,
            use_disk=self._owner.use_disk,
            owners=owners,
        )


class Kernels:
    def __init__(
        self, node: Node, schedule: Schedule, use_disk: bool, flush_subnormals: bool
    ) -> None:
        self.node, self.use_disk, self.flush_subnormals = node, use_disk, flush_subnormals
        self.target = host()
        self.planner = Planner(node, choices_for(node, schedule, self.target))
        self._made: dict[Hashable, Kernel] = {}
        self._kin: dict[Hashable, Kernels] = {}

    def storing(self, types: Mapping[str, str]) -> Kernels:
        """For weights that are held in these types. They keep to the same state layout."""
        key = tuple(sorted(types.items()))
        return self._related(key, lambda: self.planner.storing(types)) if types else self

    @property
    def unmoving(self) -> Kernels:
        """With each state tensor in one piece and at one place, as `trace` and gradients need."""
        if not self.planner.states.moves:
            return self
        return self._related("unmoving", self.planner.unmoving)

    def _related(self, key: Hashable, planner: Callable[[], Planner]) -> Kernels:
        if key not in self._kin:
            other = copy.copy(self)
            other.planner, other._made, other._kin = planner(), {}, {}
            self._kin.setdefault(key, other)
        return self._kin[key]

    @property
    def init(self) -> Kernel:
        return self._kernel("init", lambda: self.planner.init)

    @property
    def step(self) -> Kernel:
        return self._kernel("step", lambda: self.planner.step)

    @property
    def run(self) -> Kernel:
        return self._kernel("run", lambda: self.planner.run)

    @property
    def advance(self) -> Kernel:
        return self._kernel("advance", lambda: self.planner.advance)

    @property
    def batch(self) -> Kernel | None:
        plan = self.planner.batch
        return None if plan is None else self._kernel("batch", lambda: plan)

    @property
    def buffers(self) -> Kernel:
        return self._kernel("buffers", lambda: self.planner.buffers)

    def clocked_step(self) -> Kernel:
        return Kernel(self.planner.step, self, clocked=True)

    def trace(self, names: Iterable[str]) -> Kernel:
        chosen = tuple(sorted(names))
        return self._kernel(("trace", chosen), lambda: self.planner.trace(chosen))

    def backward(self, wanted: frozenset[str]) -> Kernel:
        return self._kernel(("backward", wanted), lambda: self.planner.backward(wanted))

    def init_backward(self, wanted: frozenset[str]) -> Kernel:
        return self._kernel(("init_backward", wanted), lambda: self.planner.init_backward(wanted))

    def module(self, name: str | None) -> str:
        """The source of one kernel, or of those that `bind`, `init`, `step` and `run` use."""
        names = ("prepare", "init", "step", "run") if name is None else (name,)
        kernels = [self._named(name) for name in names]
        texts = [kernel.source for kernel in kernels if kernel is not None]
        return "\n\n".join([HEADER, *(texts or [f"# This node needs no {name} kernel.\n"])])

    def after(self, stage: str, name: str) -> str:
        """A kernel as the pass or clean-up `stage` leaves it."""
        if stage not in STAGE_NAMES:
            raise UsageError(f"{stage!r} is not a pass; there are: {', '.join(STAGE_NAMES)}")
        kernel = self._named(name)
        if kernel is None:
            return f"# This node needs no {name} kernel.\n"
        if stage in ("kernel", *CLEANUPS):
            return dump_code(dict(stages(kernel.plan))[stage].function)
        return dump(dict(kernel._owner.planner.stages(kernel.plan.spec))[stage])

    def _named(self, name: str) -> Kernel | None:
        if name not in KERNEL_NAMES:
            raise UsageError(f"{name!r} is not a kernel; there are: {', '.join(KERNEL_NAMES)}")
        if name == "backward":
            node = self.node
            return self.unmoving.backward(
                frozenset(t.name for t in (*node.inputs, *node.weights, *node.states))
            )
        return self.step.prepare if name == "prepare" else getattr(self, name)

    def _kernel(self, key: Hashable, plan: Callable[[], Plan]) -> Kernel:
        return self._made.get(key) or self._made.setdefault(key, Kernel(plan(), self))
