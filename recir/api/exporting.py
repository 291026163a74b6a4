"""C export always starts from the compiled engine, whichever backend runs the node."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from recir.api.arguments import unknown_name
from recir.api.core import Core
from recir.api.preconditions import FIXED_KEY
from recir.errors import UsageError, worded

if TYPE_CHECKING:
    from recir.codegen.c.export import Target

TARGETS = ("native", "scalar", "wasm")
_WEIGHTS = ("embedded", "external")


def layer_files(
    core: Core,
    bound: Any,
    application: int,
    folder: str | os.PathLike[str],
    name: str,
    weights: str,
    target: str,
) -> tuple[Path, ...]:
    from recir.codegen.c.export import Destination, export_layer

    if not isinstance(weights, str) or weights not in _WEIGHTS:
        raise unknown_name(weights, "a place for the weights", _WEIGHTS)
    chosen = _target(core, target)
    destination = Destination(folder, name, weights == "external", chosen.is_web)
    engine = _compiled(core, chosen)
    if engine is not core.engine:
        bound = bound.rebound(engine)
    return export_layer(bound, destination, chosen, core.input_ranges, application, _fixed(core))


def recurrence_files(
    core: Core, folder: str | os.PathLike[str], name: str, target: str
) -> tuple[Path, ...]:
    from recir.codegen.c.export import Destination, export_recurrence

    chosen = _target(core, target)
    if chosen.is_web:
        raise UsageError("the target wasm is for a layer, whose weights may be external")
    destination = Destination(folder, name)
    return export_recurrence(_compiled(core, chosen), destination, chosen, core.input_ranges)


def _fixed(core: Core) -> dict[int, int]:
    """The checksum that `bind` demands of each fixed weight, by the weight's position."""
    stated = core.node.prose.get(FIXED_KEY)
    sums = [stated.get(w.tensor) for w in core.node.weights] if isinstance(stated, dict) else []
    return {position: crc % 2**32 for position, crc in enumerate(sums) if type(crc) is int}


def _target(core: Core, name: Any) -> Target:
    from recir.codegen.c import export

    if not isinstance(name, str) or name not in TARGETS:
        raise unknown_name(name, "a target", TARGETS)
    if core.options.dtype != "float32":
        raise UsageError("exported C computes in float32; compile the node without dtype=")
    if export.TARGETS[name].is_web and core.options.flush_subnormals:
        advice = worded(
            "compile the node without flush_subnormals",
            "leave out --flush-subnormals, and export no checkpoint that was saved with it",
        )
        raise UsageError(f"WebAssembly cannot flush subnormals; {advice}")
    return export.TARGETS[name]


def _compiled(core: Core, target: Target) -> Any:
    from recir.runtime.compiled import CompiledEngine
    from recir.runtime.kernels import Kernels

    options = core.options
    if options.backend == "numba" and target.machine is None:
        return core.engine
    schedule, flushes = target.schedule(options.schedule), options.flush_subnormals
    return CompiledEngine(Kernels(core.node, schedule, options.cache, flushes, target.machine))
