"""The export for an engine that owns row-major weights and states."""

from __future__ import annotations

from pathlib import Path

from recir.codegen.c.export import guards, header
from recir.codegen.c.export.calls import Arguments, call, listed
from recir.codegen.c.export.files import Destination
from recir.codegen.c.export.targets import Target
from recir.codegen.c.unit import Unit
from recir.compiler.kernel.signature import Purpose
from recir.compiler.machine import whole_lines
from recir.runtime.base import Ranges
from recir.runtime.compiled import CompiledEngine

_MOST_STACK = 2**20  # bytes, for `init`


def export_recurrence(
    engine: CompiledEngine, destination: Destination, target: Target, ranges: Ranges
) -> tuple[Path, ...]:
    node, kernels = engine.node, engine.kernels
    init, step = engine.passed(kernels.init), engine.passed(kernels.buffers)
    unit = Unit(kernels.flush_subnormals, target.is_scalar)
    arguments: Arguments = {
        Purpose.INPUT: listed("inputs", node.inputs),
        Purpose.WEIGHT: listed("weights", node.weights),
        Purpose.STATE: listed("state", node.states),
        Purpose.OUTPUT: "out",
        Purpose.SCRATCH: "(float *)scratch",
    }
    init_bytes, step_bytes = (
        4 * whole_lines(max(1, kernel.signature.scratch_size)) for kernel in (init, step)
    )
    fields = {
        "step": call(unit.dispatched, step, arguments),
        "init": call(unit.kernel, init, {**arguments, Purpose.OUTPUT: arguments[Purpose.STATE]}),
        "failed_guard": f"*state[{len(node.states) - 1}] != 0" if node.guards else 0,
        "broken_precondition": guards.broken_precondition(node, ranges, "1"),
        "guards": guards.listing(node, ranges),
        "init_bytes": init_bytes,
        "scratch_bytes": max(init_bytes, step_bytes),
        "most_stack": _MOST_STACK,
    }
    tables = header.tables_of(node, None) | {"state": header.states_as_floats(node)}
    return destination.write(unit, "op", fields | header.fields(node, destination.name, tables))
