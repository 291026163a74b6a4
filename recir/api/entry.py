"""The functions that take a node: a dict, JSON text or a path."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recir.api import arguments
from recir.api.options import Options
from recir.api.recurrence import Recurrence
from recir.errors import Diagnostic, LimitError, SpecError
from recir.formats.tensors import Rename, open_tensors, stored_names
from recir.frontends import language
from recir.ir import Node
from recir.schedule import Schedule


def compile(
    node: Any,
    backend: str = "numba",
    *,
    sizes: Mapping[str, int] | None = None,
    schedule: Schedule | str | None = None,
    cache: bool = True,
    flush_subnormals: bool = False,
    dtype: Any = "float32",
) -> Recurrence:
    """Checks a node and raises its first fault. Each kernel is compiled when it is first needed.

    `sizes` fills open indices. `dtype="float64"` is a mode of `backend="reference"`.
    """
    options = Options.checked(backend, schedule, cache, flush_subnormals, dtype)
    raw = node if isinstance(node, Node) else language.read_json(node)
    return Recurrence(raw if sizes is None else language.fill_sizes(raw, sizes), options)


def check(node: Any, *, sizes: Mapping[str, int] | None = None) -> list[Diagnostic]:
    """Every independent fault of a node, lowest rule first, then warnings. Compiles nothing."""
    try:
        return language.diagnose(language.read_json(node), sizes)
    except SpecError as error:
        return [error.diagnostic]
    except LimitError as error:
        return [Diagnostic("error", None, None, None, None, str(error))]


def infer_sizes(
    node: Any, shapes: Any, *, application: int = 0, prefix: str = "", rename: Rename = None
) -> dict[str, int]:
    """The sizes of a node's open indices, from shapes or arrays by name, or from a weight file.

    The keywords say what the node's tensors are called there, as for `bind`.
    """
    raw = language.read_json(node)
    if not isinstance(shapes, Mapping):
        source = open_tensors(shapes)
        shapes = {name: source.shape(name) for name in source.names}
    application = arguments.whole_number(application, "application", 0)
    if application or not isinstance(prefix, str | None) or prefix or rename is not None:
        tensors = language.listed_names(raw, "weights")
        stored = stored_names(tensors, application, prefix, rename)
        values = language.listed_names(raw, "in")
        wanted = {**dict(zip(values, values, strict=True)), **stored}
        shapes = {name: shapes[held] for name, held in wanted.items() if held in shapes}
    return language.infer_sizes(raw, shapes)
