"""What the NODE argument names: a cell, a node, a graph, an amp, a checkpoint or a model."""

from __future__ import annotations

import difflib
import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recir import cells, documents
from recir.cli import options, streams
from recir.documents.sources import hub
from recir.errors import UsageError
from recir.formats.checkpoint_file import is_checkpoint, read_checkpoint
from recir.formats.paths import expanded
from recir.formats.source import first_bytes
from recir.formats.tensors import reader_for
from recir.frontends import amps, language
from recir.frontends.language.limits import MAX_JSON_BYTES
from recir.ir.text import as_json
from recir.progress import is_shown
from recir.tools.conformance.refusals import is_document_refusal, refused_document

_ONNX_START = b"\x08"  # protobuf's tag of ir_version, the first field


@dataclass(frozen=True)
class Source:
    name: str
    content: Any = None  # parsed JSON, or the path of a GGUF file or of a model's folder
    is_cell: bool = False
    is_model: bool = False  # with no document, so that it opens only as a whole
    is_written: bool = True  # by a person, who can act on warnings about the formulas
    weights: Mapping[str, Any] | None = None  # those that a graph or a checkpoint brings
    application: int = 0
    flush_subnormals: bool = False
    is_checkpoint: bool = False
    has_state: bool = False
    dtype: str = "float32"

    @property
    def is_document(self) -> bool:
        return isinstance(self.content, Path) or documents.is_document(self.content)

    def require_float32(self) -> None:
        """For a command whose results would otherwise be those of another precision."""
        if self.dtype != "float32":
            raise UsageError(
                f"{self.name} was saved in {self.dtype}, and the command line computes in float32; "
                "give it a checkpoint that was saved in float32"
            )


def open_source(argument: str, args: Namespace | None = None) -> Source:
    """A file comes before a cell of the same name. `args` has the options of a graph."""
    path, graph = Path(expanded(argument)), {} if args is None else options.graph_options(args)
    if argument != "-" and os.path.isfile(path) and _is_graph(path):
        from recir.frontends import onnx

        node, weights = onnx.lower(path, **graph, cache=not getattr(args, "no_cache", False))
        return Source(path.stem, as_json(node), is_written=False, weights=weights)
    source = _other_source(argument, path)
    if graph:
        raise UsageError(
            "--state, --time, --latency, --shape, --constant and --output describe an ONNX graph; "
            f"{argument} is none"
        )
    return source


def _is_graph(path: Path) -> bool:
    if path.suffix.lower() == ".onnx":
        return True
    return reader_for(path) is None and first_bytes(path).startswith(_ONNX_START)


def _other_source(argument: str, path: Path) -> Source:
    if argument == "-":
        text = streams.stdin().read(MAX_JSON_BYTES + 1)
        raw = language.parse_json(text, "stdin")
        return _of_amp("stdin", raw, "stdin") if amps.is_amp(raw) else _of_json("stdin", raw)
    if argument in cells.names() and not os.path.isfile(path):
        return Source(argument, is_cell=True)
    if hub.is_hub_name(argument):
        folder = hub.fetched(argument, is_shown())
        return Source(path.name.removesuffix(".gguf"), folder, is_model=True)
    if not os.path.exists(path):
        raise _not_found(argument, path)
    is_weights = path.is_file() and reader_for(path) is not None
    if is_weights and is_checkpoint(path):
        return _of_checkpoint(path)
    has_model = not path.is_dir() or (path / "config.json").exists() or any(path.glob("*.gguf"))
    if has_model and documents.is_model_source(path):
        return Source(path.resolve().name if path.is_dir() else path.stem, path, is_model=True)
    if is_weights:
        return Source(path.stem, path)
    raw = language.read_json(path)
    if path.suffix.lower() == ".nam" or amps.is_amp(raw):
        return _of_amp(path.stem, raw, argument)
    return _of_json(path.stem.removesuffix(".ir"), raw)


def _not_found(argument: str, path: Path) -> UsageError:
    """A name with a suffix or a folder was meant for a file, and any other perhaps for a cell."""
    if path.suffix or os.path.dirname(argument):
        return UsageError(f"there is no file {argument}")
    close = difflib.get_close_matches(argument, cells.names(), 1)
    hint = f"did you mean '{close[0]}'?" if close else "`recir cells` lists the cells"
    return UsageError(f"{argument!r} is neither a file nor a cell; {hint}")


def _of_amp(name: str, raw: Any, title: str) -> Source:
    node, weights = amps.lower(raw, title)
    return Source(name, as_json(node), is_written=False, weights=weights)


def _of_checkpoint(path: Path) -> Source:
    saved = read_checkpoint(path)
    weights = {name: a.reshape(saved.bound_shapes[name]) for name, a in saved.weights.items()}
    return Source(
        path.stem,
        saved.node,
        is_written=False,
        weights=None if saved.application is None else weights,
        application=saved.application or 0,
        flush_subnormals=saved.flush_subnormals,
        is_checkpoint=True,
        has_state=bool(saved.state),
        dtype=saved.dtype,
    )


def _of_json(name: str, raw: Any) -> Source:
    if is_document_refusal(raw):
        raw = refused_document(raw)
    if not isinstance(raw, dict):  # a string would be read once more, as a path
        language.build(raw)
    if "cases" in raw:
        raise UsageError(f"{name} holds cases, not a node; `recir conformance` runs them")
    return Source(name, raw)
