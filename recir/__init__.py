"""A JIT compiler for the `recurrence` op of the keramos model IR.

The public names are those in `__all__` and the modules `recir.cells`, `recir.onnx`, `recir.amp`,
`recir.torch`, `recir.dask` and `recir.njit`. Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from recir._version import __version__
from recir.api.entry import check, compile, infer_sizes
from recir.api.gradients import Gradients
from recir.api.layer import Layer
from recir.api.recurrence import Recurrence
from recir.api.state import State
from recir.errors import (
    CheckpointError,
    Diagnostic,
    LimitError,
    MissingExtraError,
    RecirError,
    RecirWarning,
    SpecError,
    UsageError,
)
from recir.schedule import Schedule

if TYPE_CHECKING:
    from recir.chaining import chain, compose
    from recir.checkpoint import load_checkpoint
    from recir.documents import Document, Model, load, load_model
    from recir.tools.tuning import tune

__all__ = [
    "CheckpointError",
    "Diagnostic",
    "Document",
    "Gradients",
    "Layer",
    "LimitError",
    "MissingExtraError",
    "Model",
    "RecirError",
    "RecirWarning",
    "Recurrence",
    "Schedule",
    "SpecError",
    "State",
    "UsageError",
    "__version__",
    "chain",
    "check",
    "compile",
    "compose",
    "infer_sizes",
    "load",
    "load_checkpoint",
    "load_model",
    "tune",
]

_LAZY_MODULES = ("amp", "cells", "dask", "njit", "onnx", "torch")
_LAZY_NAMES = {
    "Document": "documents",
    "Model": "documents",
    "chain": "chaining",
    "compose": "chaining",
    "load": "documents",
    "load_checkpoint": "checkpoint",
    "load_model": "documents",
    "tune": "tools.tuning",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"recir.{name}")
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"recir.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module 'recir' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, "cells"})
