"""The importer's entry points, with the disk cache and the progress bar."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from recir import inputs
from recir.api.entry import compile
from recir.api.layer import Layer
from recir.errors import UsageError
from recir.formats.paths import expanded
from recir.frontends.onnx import stored
from recir.progress import progress_bar

_IMPORTED, _BOUND = 0.2, 0.5  # how full the progress bar is after each stage
_NODES_PER_REFRESH = 64


def load(
    path: Any,
    *,
    state: Mapping[str, str] | None = None,
    time: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    constants: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    latency: int = 0,
    **options: Any,
) -> Layer:
    """A layer that runs an ONNX model token by token. `options` are those of `recir.compile`.

    Four keywords are dicts whose keys are the names of inputs. `state` gives the output that feeds
    back into an input, `time` its time axis, `shapes` its shape, and `constants` a value that it
    always has. `outputs` lists the outputs to compute, by default all that are not states. A graph
    that looks ahead in time needs a `latency`, the number of tokens by which its rows are delayed.
    """
    graph: dict[str, Any] = {"state": state, "time": time, "shapes": shapes}
    graph |= {"constants": constants, "outputs": outputs, "latency": latency}
    with progress_bar("loading", 1) as show:
        cache = options.get("cache", True)
        node, weights = _lowered(path, graph, cache, lambda part: show(part * _IMPORTED))
        show(_IMPORTED)
        layer = compile(node, **options).bind(weights)
        show(_BOUND)
        if sys.stderr.isatty():  # so that the wait for the first step is under the bar too
            widths = layer.recurrence.input_widths
            with contextlib.suppress(UsageError):  # a guard may fail on zeros
                layer.step(layer.init(), *(np.zeros(width, np.float32) for width in widths))
    return layer


def suggest(path: Any) -> dict[str, Any]:
    """The keywords for `load`, as far as the file tells: `state`, `time`, `latency`, `shapes`.

    In a shape, None stands for time, or for a size that only the caller can know.
    """
    from recir.frontends.onnx import advice, model

    if isinstance(path, str | os.PathLike):
        return advice.suggested(model.from_file(_content_of(expanded(path)), expanded(path))[0], {})
    return advice.suggested(model.given(path), {})


def lower(path: Any, *, cache: bool = True, **graph: Any) -> stored.Lowered:
    """The node and its weights. The keywords are those of `load`."""
    with progress_bar("importing", 1) as show:
        return _lowered(path, graph, cache, show)


def _lowered(
    source: Any, graph: dict[str, Any], cache: bool, show: Callable[[float], None]
) -> stored.Lowered:
    is_file = isinstance(source, str | os.PathLike)
    content = _content_of(path := expanded(source)) if is_file else b""
    key = stored.key_of(content, graph) if cache and is_file else ""
    if found := stored.read(key):
        return found
    from recir.frontends.onnx import advice, model

    proto, is_whole = model.from_file(content, path) if is_file else (model.given(source), False)
    if cache and not is_whole:
        key = stored.key_of(proto.SerializeToString(), graph)
        if found := stored.read(key):
            return found
    total, visited = len(proto.graph.node), itertools.count()

    def on_node() -> None:
        if (count := next(visited)) % _NODES_PER_REFRESH == 0:
            show(min(count / total, 1))

    found = advice.imported(proto, graph, path if is_file else None, on_node)
    stored.write(key, found)
    return found


def _content_of(path: str) -> bytes:
    inputs.note(path)
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
