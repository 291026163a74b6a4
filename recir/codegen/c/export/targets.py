"""The kinds of machine that an export can be planned for."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace

from recir.compiler.heuristics import Heuristics
from recir.compiler.machine import Machine
from recir.schedule import Schedule


@dataclass(frozen=True)
class Target:
    machine: Machine | None = None  # None for the CPU that exports
    defaults: Schedule = field(default_factory=Schedule)
    is_scalar: bool = False  # it is ISO C, and a run is a loop of steps
    is_web: bool = False

    def schedule(self, chosen: Schedule) -> Schedule:
        """The user's choices, and the target's own for the rest."""
        return replace(self.defaults, **{k: v for k, v in asdict(chosen).items() if v is not None})


# Four sums side by side share each load and a loop's control. A history has no room to spare, and
# only short loops are copied to drop their range tests.
_SMALL = Machine(
    vector_width=1,
    heuristics=Heuristics(history_block=1, history_reads=2**30, split_length=200),
    short_vectors=True,
)
# A browser maps WebAssembly's vectors onto the CPU's registers, of which x86 has 16.
_BROWSER = Machine(vector_width=4, register_file=16)

TARGETS = {
    "native": Target(),
    "scalar": Target(
        _SMALL, Schedule(registers=4, unroll=2, jam=1, time_block=1, alternate=False), True
    ),
    "wasm": Target(_BROWSER, is_web=True),
}
