"""A node's kernels. Each is planned, generated and compiled when it is first needed.

The disk cache can stand in for each of those steps, so their modules are imported late.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from recir.codegen.numba.spellings import HEADER
from recir.codegen.numba.target import Target, host
from recir.compiler import heuristics
from recir.compiler.choices import Choices
from recir.compiler.grouping import Grouping
from recir.compiler.machine import Machine
from recir.compiler.memory.states import StateLayout
from recir.compiler.plan import Plan
from recir.compiler.spec import NAMES, KernelList, Spec
from recir.errors import CompilerError, RecirError, reference_option, report_request, warn
from recir.ir import Node, postorder
from recir.lazy import lazy
from recir.runtime import jit
from recir.runtime.interface import Interface
from recir.runtime.native.launch import LaunchTable, Slot
from recir.runtime.plan_cache import PlanCache
from recir.schedule import Schedule

if TYPE_CHECKING:
    from recir.compiler.kernel.code import Kernel as Code
    from recir.compiler.planner import Planner

_Planning = Callable[["Planner"], Plan | None]  # None if there is no such kernel

# Below this much work, giving up the GIL and taking it back can cost more than the call.
_WORTH_THE_GIL = 100_000
# A body with more operations and reads gets narrow vectors, since its code compiles slowly enough.
_LONG = 1500


def _warn_of_fallback(what: str, fault: CompilerError) -> None:
    warn(
        f"{what} failed recir's own check, so a slower one stands in, which has to pass the same "
        f"check: {fault}. {report_request()}"
    )


def choices_for(
    node: Node, schedule: Schedule, target: Target, machine: Machine | None = None
) -> Choices:
    """The schedule filled in for `machine`, or else for the CPU that `target` describes."""
    chosen: dict[str, Any] = {}
    if any(sum(1 for _ in postorder(a.body)) > _LONG for a in node.assignments):
        chosen |= {"registers": 1, "unroll": 1}
    chosen |= {k: v for k, v in dataclasses.asdict(schedule).items() if v is not None}
    chosen.pop("node", None)
    chosen["narrows"] = "registers" not in chosen
    first, second, third = (size // 4 for size in target.caches)
    machine = machine or Machine(
        target.vector_width, target.register_file, first, second, third, heuristics.DEFAULTS
    )
    width = chosen.pop("vector_width", machine.vector_width)
    return Choices(dataclasses.replace(machine, vector_width=width), **chosen)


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
    """One kernel of a node, whose `name` tells it from its owner's others."""

    def __init__(
        self, owner: Kernels, name: Hashable, interface: Interface, plan: _Planning
    ) -> None:
        self.owner, self._name, self._planning = owner, name, plan
        self.interface, self.signature = interface, interface.signature
        self.flushes, self._is_trusted = owner.flush_subnormals, False
        self._single: Kernel | None = None  # the kernel that this one is the threaded form of

    @lazy
    def plan(self) -> Plan:
        plan = self._planning(self.owner.planner)
        self.owner.confirm(self._name, _interface_of(plan))
        assert plan is not None
        return plan

    @lazy
    def code(self) -> Code:
        from recir.compiler.kernel.lowering import lower

        return lower(self.plan)

    @lazy
    def source(self) -> str:
        from recir.codegen.numba.printer import source_of

        return source_of(self.code)

    @lazy
    def key(self) -> str:
        """The key of its code, which kernels with the same source share."""
        return self.owner.recall((self._name, "key"), self._key_of_source)

    @property
    def address(self) -> int:
        assert self._is_trusted, f"the {self.signature.name} kernel has not been checked"
        return self._machine_code.address

    @property
    def digest(self) -> str:
        """The SHA-256 of the machine code."""
        return self._machine_code.digest

    @property
    def prepare(self) -> Kernel | None:
        """The kernel that computes this one's derived weights, and is checked along with it."""

        def plan(planner: Planner) -> Plan | None:
            program = self.plan.prepare
            spec = Spec("prepare", self.plan.spec.work, prepares=True)
            return planner.find(spec) if program and program.statements else None

        found = self.owner.optional((self._name, "prepare"), plan)
        if found is None:
            return None
        found._is_trusted = True
        return found if found.flushes == self.flushes else found._trusted(self.flushes)

    @property
    def threaded(self) -> Kernel | None:
        """This kernel's form for a pool of threads, or None if threads would not gain."""

        def plan(planner: Planner) -> Plan | None:
            single = self.plan
            try:
                return planner.threaded(single)
            except CompilerError as fault:
                _warn_of_fallback("the plan for threads", fault)
                return None

        found = self.owner.optional((self._name, "threaded"), plan)
        if found:
            found._single = self
        return found

    def certified(self, check: Callable[[Kernel], None]) -> Kernel:
        """Lets it be called, once `check` has accepted its machine code, now or before."""
        kernels = [kernel for kernel in (self, self.prepare) if kernel]
        verdict = (self._name, "passed", *(kernel.digest for kernel in kernels))
        try:
            # The reference cannot flush subnormals, and the machine code is the same either way.
            self.owner.recall(verdict, lambda: check(self._trusted(flushes=False)))
        except CompilerError:
            for kernel in kernels:
                jit.discard(kernel.key, self.owner.use_disk)
            raise
        self._is_trusted = True
        return self

    def fallback(self, fault: CompilerError) -> Kernel:
        """The next plainer kernel for the same job. It warns, or raises if there is none."""
        what = f"the {self.signature.name} kernel"
        if self._single is not None:
            _warn_of_fallback(f"{what} for threads", fault)
            return self._single
        found = self.owner.plainer(what, fault).optional(self._name, self._planning)
        return found or self.owner.give_up(what, fault)

    def clocked(self) -> Kernel:
        """This kernel's form that adds up the time of each of its phases."""

        def plan(planner: Planner) -> Plan:
            spec = dataclasses.replace(self.plan.spec, clocked=True)
            return dataclasses.replace(self.plan, spec=spec)

        found = self.owner.optional((self._name, "clocked"), plan)
        assert found is not None
        return found

    def table(
        self,
        counts: Sequence[Slot],
        arguments: Sequence[Slot],
        items: int,
        streams: int | None = None,
        owners: object = None,
    ) -> LaunchTable:
        """The launcher's table. If `streams` is given, a call with little work keeps the GIL."""
        work = self.interface.work
        return LaunchTable(
            self.address,
            counts,
            arguments,
            items,
            target=host(),
            group=self.signature.group,
            tokens_without_gil=-(-_WORTH_THE_GIL // (streams * work)) if streams else 0,
            flush_subnormals=self.flushes,
            use_disk=self.owner.use_disk,
            owners=(owners, self._machine_code),
        )

    @lazy
    def _machine_code(self) -> jit.MachineCode:
        def source() -> str:
            self.owner.confirm((self._name, "key"), self._key_of_source())
            return HEADER + self.source

        owner = self.owner
        return jit.code_for(self.key, source, self.signature.name, owner.target, owner.use_disk)

    def _trusted(self, flushes: bool) -> Kernel:
        """A copy that may be called."""
        other = copy.copy(self)
        other.flushes, other._is_trusted = flushes, True
        return other

    def _key_of_source(self) -> str:
        return jit.cache_key(HEADER + self.source, self.owner.target)


def _interface_of(plan: Plan | None) -> Interface | None:
    from recir.compiler.kernel.lowering import signature_of

    return None if plan is None else Interface.of(plan, signature_of(plan))


class Kernels(KernelList[Kernel]):
    def __init__(
        self,
        node: Node,
        schedule: Schedule,
        use_disk: bool,
        flush_subnormals: bool,
        machine: Machine | None = None,
    ) -> None:
        """With a `machine`, they are planned for that one, and still run and are checked here."""
        self.node, self.use_disk, self.flush_subnormals = node, use_disk, flush_subnormals
        self.target, self._schedule, self._machine = host(), schedule, machine
        self._plan_cache = PlanCache(node, schedule, self.target, use_disk, machine)
        self._variant: tuple[Hashable, ...] = ()  # the way to these from the node's first kernels
        self._planner: Callable[[], Planner] = self._first_planner
        self.types: Mapping[str, str] = {}  # of the weights that are not float32
        self._is_plain = False
        self._made: dict[Hashable, Kernel | None] = {}
        self._kin: dict[Hashable, Kernels] = {}

    @lazy
    def planner(self) -> Planner:
        planner = self._planner()
        self.confirm("states", planner.states)
        return planner

    @lazy
    def states(self) -> StateLayout:
        return self.recall("states", lambda: self.planner.states)

    @lazy
    def grouping(self) -> Grouping | None:
        return self.recall("grouping", lambda: self.planner.grouping)

    def storing(self, types: Mapping[str, str]) -> Kernels:
        """The kernels for weights that are held in these types, with the same state layout."""
        key = tuple(sorted(types.items()))
        if not types:
            return self
        return self._related(key, lambda: self.planner.storing(dict(key)), types=dict(key))

    def plainer(self, what: str, fault: CompilerError) -> Kernels:
        """The kernels that stand in after a fault: plain loops, then no LLVM optimiser."""
        if not self._is_plain:
            found = self._related("plain", lambda: self.planner.plain(), _is_plain=True)
        elif self.target.speed_level:
            target = dataclasses.replace(self.target, speed_level=0)
            found = self._related("unoptimised", lambda: self.planner, target=target)
        else:
            self.give_up(what, fault)
        if not self._is_plain:
            _warn_of_fallback(what, fault)
        return found

    def give_up(self, what: str, fault: CompilerError) -> NoReturn:
        raise RecirError(
            f"{what} is wrong under every schedule that recir tried, so it was not used: {fault}. "
            f"{report_request()} Meanwhile, {reference_option()} runs the node"
        ) from None

    @property
    def canonical(self) -> Kernels:
        """The kernels with each state whole and at one place, as `trace` and gradients need."""
        if not self.states.moves:
            return self
        return self._related("canonical", lambda: self.planner.canonical())

    def find(self, spec: Spec) -> Kernel | None:
        return self.optional(spec, lambda planner: planner.find(spec))

    def optional(self, name: Hashable, plan: _Planning) -> Kernel | None:
        if name not in self._made:
            once = cache(plan)
            try:
                found = self.recall(name, lambda: _interface_of(once(self.planner)))
            except CompilerError as fault:
                stand_in = self.plainer("a kernel's plan", fault).optional(name, plan)
                return self._made.setdefault(name, stand_in)
            self._made.setdefault(name, None if found is None else Kernel(self, name, found, once))
        return self._made[name]

    def recall(self, name: Hashable, find: Callable[[], Any]) -> Any:
        return self._plan_cache.get((self._variant, name), find)

    def confirm(self, name: Hashable, value: object) -> None:
        self._plan_cache.put((self._variant, name), value)

    def _first_planner(self) -> Planner:
        from recir.compiler.planner import Planner

        choices = choices_for(self.node, self._schedule, self.target, self._machine)
        planner = Planner(self.node, choices)
        try:
            assert planner.states
        except CompilerError as fault:  # no state exists yet, so their layout may change too
            _warn_of_fallback("the step kernel's plan", fault)
            return Planner(self.node, dataclasses.replace(planner.choices.plain(), moving=False))
        return planner

    def _related(self, key: Hashable, planner: Callable[[], Planner], **fields: Any) -> Kernels:
        if key not in self._kin:
            other = copy.copy(self)
            for name in ("planner", "states", "grouping", *NAMES):
                vars(other).pop(name, None)
            other._variant, other._planner = (*self._variant, key), planner
            vars(other).update(fields, _made={}, _kin={})
            self._kin.setdefault(key, other)
        return self._kin[key]
