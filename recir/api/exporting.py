"""C export always starts from the compiled engine, whichever backend runs the node."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from recir.api.arguments import require_float_states
from recir.api.core import Core
from recir.errors import UsageError


def layer_files(
    core: Core, bound: Any, folder: str | os.PathLike[str], name: str
) -> tuple[Path, Path]:
    from recir.codegen.c.export import export_layer

    engine = _compiled(core)
    if engine is not core.engine:
        bound = bound.rebound(engine)
    return export_layer(bound, folder, name)


def recurrence_files(core: Core, folder: str | os.PathLike[str], name: str) -> tuple[Path, Path]:
    from recir.codegen.c.export import export_recurrence

    require_float_states(core.node, "an export without weights")
    return export_recurrence(_compiled(core), folder, name)


def _compiled(core: Core) -> Any:
    if core.options.dtype != "float32":
        raise UsageError("exported C computes in float32; compile the node without dtype=")
    if core.options.backend == "numba":
        return core.engine
    options = dataclasses.replace(core.options, backend="numba")
    return options.engine_for(core.node, core.fingerprint)
