"""What the NODE argument names: a cell, a node, a graph, an amp, a checkpoint or a model."""

from __future__ import annotations

import difflib
import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recir import cells, documents
from recir.cli import options, streams
from recir.documents.model import SAVED_KEY
from recir.documents.sources import hub
from recir.errors import UsageError
from recir.formats.checkpoint_file import is_checkpoint, read_checkpoint
from recir.formats.paths import expanded
from recir.formats.source import first_bytes
from recir.formats.tensors import reader_for
from recir.frontends import amps, language
from recir.frontends.language.limits import MAX_JSON_BYTES
from recir.ir import Node
from recir.progress import is_shown
from recir.tools.conformance.refusals import is_document_refusal, refused_document

_ONNX_START = b"\x08"  # protobuf's tag of ir_version, the first field
_BEFORE_JSON = b"\xef\xbb\xbf\xfe\xff\0 \t\r\n"  # byte order marks and space, in any UTF


@dataclass(frozen=True)
class Source:
    name: str
    content: Any = None  # parsed JSON, an imported node, or the path of a GGUF file or of a model
    is_cell: bool = False
    is_model: bool = False  # a language model that opens only as a whole
    weights: Mapping[str, Any] | None = None  # those that a graph, an amp or a checkpoint brings
    application: int = 0
    flush_subnormals: bool = False
    is_checkpoint: bool = False
    has_state: bool = False
    dtype: str = "float32"

    @property
    def is_document(self) -> bool:
        return isinstance(self.content, Path) or documents.is_document(self.content)

    @property
    def is_imported(self) -> bool:
        """Whether it is an ONNX graph or an amp capture, of which recir has built a node."""
        return isinstance(self.content, Node)

    def compile_options(self, args: Namespace) -> dict[str, Any]:
        """The keywords of `recir.compile`, from the command's options and from a checkpoint."""
        chosen = options.compile_options(args)
        chosen["flush_subnormals"] |= self.flush_subnormals and args.backend != "reference"
        return chosen

    def require_float32(self) -> None:
        """Refuses a float64 checkpoint, whose results would not be those of the saved layer."""
        if self.dtype != "float32":
            raise UsageError(
                f"{self.name} was saved in {self.dtype}, and the command line computes in float32; "
                "give it a checkpoint that was saved in float32"
            )


def open_source(argument: str, args: Namespace) -> Source:
    """A file comes before a cell of the same name."""
    path, graph = Path(expanded(argument)), options.graph_options(args)
    if argument != "-" and is_graph(path):
        from recir.frontends import onnx

        node, weights = onnx.lower(path, **graph, cache=not args.no_cache)
        return Source(path.stem, node, weights=weights)
    source = _other_source(argument, path, args)
    if graph:
        flags = ", ".join(options.GRAPH_FLAGS[keyword] for keyword in graph)
        hint = "; the option for a file to write is --out" if "outputs" in graph else ""
        raise UsageError(f"only an ONNX graph takes {flags}, and {argument} is not one{hint}")
    return source


def is_graph(path: Path) -> bool:
    if not os.path.isfile(path):
        return False
    if path.suffix.lower() == ".onnx":
        return True
    return reader_for(path) is None and first_bytes(path).startswith(_ONNX_START)


def _other_source(argument: str, path: Path, args: Namespace) -> Source:
    if argument == "-":
        text = streams.stdin().read(MAX_JSON_BYTES + 1)
        raw = language.parse_json(text, "stdin")
        return _of_amp("stdin", raw, "stdin", args) if amps.is_amp(raw) else _of_json("stdin", raw)
    if argument in cells.names() and not os.path.isfile(path):
        return Source(argument, is_cell=True)
    if (fetched := hub.fetched(argument, is_shown(), args.weights is None)) is not argument:
        return Source(path.name.removesuffix(".gguf"), fetched, is_model=True)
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
    _refuse_other_formats(argument, path)
    raw = language.read_json(path)
    if path.suffix.lower() == ".nam" or amps.is_amp(raw):
        return _of_amp(path.stem, raw, argument, args)
    return _of_json(path.stem.removesuffix(".ir"), raw)


def _not_found(argument: str, path: Path) -> UsageError:
    """A name with a suffix or a folder was meant for a file, and any other perhaps for a cell."""
    if path.suffix or os.path.dirname(argument):
        return UsageError(f"there is no file {argument}")
    close = difflib.get_close_matches(argument.lower(), cells.names(), 1)
    hint = f"did you mean '{close[0]}'?" if close else "`recir cells` lists the cells"
    return UsageError(f"{argument!r} is neither a file nor a cell; {hint}")


def _refuse_other_formats(argument: str, path: Path) -> None:
    """A syntax error would say little about a file that was never meant to be JSON."""
    if not path.is_file() or path.suffix.lower() in (".json", ".nam"):
        return
    if first_bytes(path).lstrip(_BEFORE_JSON)[:1] not in (b"{", b""):
        raise UsageError(
            f"{argument} is not a model that recir opens, which is a node or a document in JSON, "
            "an ONNX graph, an amp capture, a checkpoint, a GGUF file or a Hugging Face folder"
        )


def _of_amp(name: str, raw: Any, title: str, args: Namespace) -> Source:
    node, weights = amps.lower(raw, title, cache=not args.no_cache)
    return Source(name, node, weights=weights)


def _of_checkpoint(path: Path) -> Source:
    saved = read_checkpoint(path)
    source = Source(
        path.stem,
        saved.node,
        application=saved.application or 0,
        flush_subnormals=saved.flush_subnormals,
        is_checkpoint=True,
        has_state=bool(saved.state),
        dtype=saved.dtype,
    )
    if saved.application is None:  # a state without its layer
        return source
    if SAVED_KEY in saved.node:
        return replace(source, content=path, is_model=True)
    weights = {name: a.reshape(saved.bound_shapes[name]) for name, a in saved.weights.items()}
    return replace(source, weights=weights)


def _of_json(name: str, raw: Any) -> Source:
    if is_document_refusal(raw):
        raw = refused_document(raw)
    if not isinstance(raw, dict):  # a string would be read once more, as a path
        language.build(raw)
    if "cases" in raw:
        raise UsageError(f"{name} holds cases, not a node; `recir conformance` runs them")
    return Source(name, raw)
