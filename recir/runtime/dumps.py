"""Prints a node's kernels for people, as source or after any pass."""

from __future__ import annotations

from recir.codegen.numba.spellings import HEADER
from recir.compiler.dump import dump
from recir.compiler.kernel.cleanups import cleanups
from recir.compiler.kernel.dump import dump as dump_code
from recir.compiler.kernel.lowering import stages
from recir.compiler.pipeline import PASSES
from recir.compiler.spec import NAMES
from recir.errors import UsageError
from recir.runtime.kernels import Kernel, Kernels

_SPELLED = {"picked" if name == "indexed" else name: name for name in NAMES}  # as in `recir emit`
KERNEL_NAMES = ("prepare", *_SPELLED, "backward")
STAGE_NAMES = ("lower", *(each.name for each in PASSES), "kernel", *cleanups())


def module(kernels: Kernels, name: str | None) -> str:
    """The source of one kernel, or of those that `bind`, `init`, `step` and `run` use."""
    names = ("prepare", "init", "step", "run") if name is None else (name,)
    named = [_named(kernels, name) for name in names]
    texts = [kernel.source for kernel in named if kernel is not None]
    return "\n\n".join([HEADER, *(texts or [f"# This node needs no {name} kernel.\n"])])


def after(kernels: Kernels, stage: str, name: str) -> str:
    """A kernel as the pass or clean-up `stage` leaves it."""
    if stage not in STAGE_NAMES:
        raise UsageError(f"{stage!r} is not a pass; there are: {', '.join(STAGE_NAMES)}")
    kernel = _named(kernels, name)
    if kernel is None:
        return f"# This node needs no {name} kernel.\n"
    if stage in ("kernel", *cleanups()):
        return dump_code(dict(stages(kernel.plan))[stage].function)
    return dump(dict(kernel.owner.planner.stages(kernel.plan.spec))[stage])


def _named(kernels: Kernels, name: str) -> Kernel | None:
    if name not in KERNEL_NAMES:
        raise UsageError(f"{name!r} is not a kernel; there are: {', '.join(KERNEL_NAMES)}")
    if name == "backward":
        node = kernels.node
        wanted = frozenset(t.name for t in (*node.inputs, *node.weights, *node.states))
        return kernels.canonical.backward(wanted)
    return kernels.step.prepare if name == "prepare" else getattr(kernels, _SPELLED[name])
