"""The node or the whole model that a command works on, with its weights and inputs."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from recir import cells, documents
from recir.api.entry import compile
from recir.api.internal import node_of, stored_weights
from recir.api.layer import Layer
from recir.api.recurrence import Recurrence
from recir.cli import models
from recir.cli.files import Files
from recir.cli.recording import Recording
from recir.cli.sizing import sized
from recir.cli.sources import Source, open_source
from recir.errors import UsageError, warn
from recir.formats.audio import AudioSource
from recir.frontends import language
from recir.ir import Node
from recir.tools.workload import Feed, Workload, batch_of, generated, token_count


@dataclass(frozen=True)
class Target:
    source: Source
    node: dict[str, Any] | Node
    sizes: dict[str, Any]
    files: Files
    options: dict[str, Any]  # those of `recir.compile`
    document: documents.Document | None = None
    slot: str = ""  # of the document's recurrence
    model: documents.Model | None = None

    @property
    def name(self) -> str:
        return self.source.name + ("" if self.document is None else f":{self.slot}")

    def compile(self) -> Recurrence:
        if self.model is not None:
            return self.model.layer.recurrence
        return compile(self.node, **self.options)

    def missing(self, rec: Recurrence) -> list[str]:
        """Which of the weights and the inputs no file gives."""
        has_weights = self.files.weights is not None or not rec.weights
        has_weights |= self.source.weights is not None or self.model is not None
        if self.document is not None:
            has_weights |= self.document.has_weights
        given = {"weights": has_weights, "inputs": self.files.has_inputs}
        return [what for what, is_given in given.items() if not is_given]

    def data_origin(self, rec: Recurrence) -> str:
        missing = self.missing(rec)
        if not missing:
            return "given data"
        drawn = "example" if self.source.is_cell else "generated"
        return f"{drawn} {'data' if len(missing) == 2 or not rec.weights else missing[0]}"

    def workload(self, rec: Recurrence, args: Namespace) -> Workload:
        """The whole of `feed`, in memory."""
        feed = self.feed(rec, args)
        return feed.between(0, feed.tokens)

    def feed(self, rec: Recurrence, args: Namespace) -> Feed:
        """What the files give, and generated data for the rest."""
        missing, files = self.missing(rec), self.files
        held = files.held(node_of(rec).inputs)
        if self.model is not None:
            if held:
                raise UsageError("--hold does not apply to a whole model, which takes token ids")
            ids = models.ids_for(self.model, files, args)
            return Workload(self.model.layer, [ids[..., None].astype(np.float32, order="C")])
        given = files.inputs([tensor.value for tensor in rec.inputs]) if files.has_inputs else {}
        if files.has_inputs and not given:
            raise UsageError("--hold gives every input, so none is left for --inputs")
        if any(isinstance(source, AudioSource) for source, _ in given.values()):
            return Recording(self.layer(rec, args), given, held, args)
        layer = None if "weights" in missing else self._bind(rec)
        read = {place: source.read(name) for place, (source, name) in given.items()}
        inputs = _beside_held(rec, read, held) if read else None
        if missing and self.source.is_cell:
            count = 0 if inputs else token_count(rec, args.tokens, args.batch)
            weights, drawn = cells.example_data(
                self.source.name, count, args.seed, args.batch, **self.sizes
            )
            layer, inputs = layer or rec.bind(weights), inputs or drawn
        if layer is None or inputs is None:
            found = generated(
                rec, layer, inputs, tokens=args.tokens, batch=args.batch, seed=args.seed
            )
        else:
            found = Workload.of(layer, inputs)
        inputs = [np.broadcast_to(held.get(k, x), x.shape) for k, x in enumerate(found.inputs)]
        return _cut(Workload(found.layer, inputs) if held else found, args.tokens, args.batch)

    def layer(self, rec: Recurrence, args: Namespace) -> Layer:
        """Bound to the given weights, or else to example or generated ones."""
        if "weights" not in self.missing(rec):
            return self._bind(rec)
        if self.source.is_cell:
            return rec.bind(cells.example_data(self.source.name, 0, args.seed, **self.sizes)[0])
        return generated(rec, seed=args.seed).layer

    def _bind(self, rec: Recurrence) -> Layer:
        files = self.files
        if self.model is not None:
            return self.model.layer
        if self.source.weights is not None and files.weights is None:
            return Layer(rec, self.source.weights, self.source.application)
        if self.document is None:
            return rec.bind(files.weights, files.application, **files.naming)
        bound = self.document.bind(self.slot, files.application)
        return Layer(rec, stored_weights(bound), bound.application)


def one_target(args: Namespace) -> Target:
    first, *others = targets(open_source(args.node, args), dict(args.set), args)
    if others:
        slots = ", ".join(target.slot for target in (first, *others))
        raise UsageError(f"the document has several recurrences; pick one with --slot: {slots}")
    return first


def targets(source: Source, sizes: Mapping[str, Any], args: Namespace) -> list[Target]:
    """One for a node or a cell; for a document, one for each slot unless `--slot` picks."""
    files, chosen = Files(args), source.compile_options(args)
    renamed = any(files.naming.values()) or files.application not in (0, source.application)
    if renamed and source.weights is not None and files.weights is None:
        raise UsageError(
            f"{source.name} brings its weights; --prefix, --rename and --application "
            "apply to those of --weights"
        )
    if is_whole(source, sizes, files, args):
        model = models.load_model(source, files, args)
        return [Target(source, node_of(model.layer), {}, files, chosen, model=model)]
    if source.is_document:
        refuse_node_options(sizes, files)
        # A schedule fits one node alone, so the slots that are not picked must not meet it.
        document = documents.load(source.content, files.weights, backend="reference")
        if not document:
            raise UsageError(
                f"{source.name} has no recurrence, and no tensors to run as a whole model; "
                "give those with --weights FILE"
            )
        slots = list(document) if args.slot is None else [args.slot]
        found = [Target(source, document[s].node, {}, files, chosen, document, s) for s in slots]
    elif args.slot is not None:
        raise UsageError("--slot picks a recurrence of a document, and this is a single node")
    else:
        found = [Target(source, *sized(source, sizes, files), files, chosen)]
    # Warnings about formulas are for a person who wrote them.
    for target in () if source.is_imported or source.is_checkpoint else found:
        language.build(target.node)  # raises the first error, so only warnings are left
        for warning in language.diagnose(target.node):
            warn(warning.message)
    return found


def is_whole(source: Source, sizes: Mapping[str, Any], files: Files, args: Namespace) -> bool:
    """Whether the command is about a whole model. If so, it refuses what picks a part of one."""
    if not (source.is_model or args.model or _has_no_recurrence(source, files)):
        if args.ctx is not None:
            raise UsageError(
                f"--ctx sets the context of a whole language model; {source.name} is not run as one"
            )
        return False
    refuse_node_options(sizes, files)
    if args.slot is not None or files.application:
        raise UsageError("--slot and --application pick a recurrence, and this is a whole model")
    return True


def _has_no_recurrence(source: Source, files: Files) -> bool:
    """Whether it is a document with tensors that can be run only as a whole."""
    if not source.is_document:
        return False
    document = documents.load(source.content, files.weights, backend="reference")
    return document.has_weights and not document


def refuse_node_options(sizes: Mapping[str, int], files: Files) -> None:
    if sizes or any(files.naming.values()):
        raise UsageError(
            "a document fixes its sizes and tensor names, "
            "so --set, --sweep, --prefix and --rename do not apply"
        )


def _beside_held(
    rec: Recurrence, read: dict[int, np.ndarray], held: dict[int, np.ndarray]
) -> list[np.ndarray]:
    """All inputs in order, with a held one repeated for the streams and tokens of the others."""
    tensors = node_of(rec).inputs
    batch = batch_of([(tensors[place], array) for place, array in read.items()])
    leading = next(iter(read.values())).shape[: 1 + (batch is not None)]
    found = read | {
        place: np.broadcast_to(row, (*leading, len(row))) for place, row in held.items()
    }
    return [found[place] for place in range(len(tensors))]


def _cut(workload: Workload, tokens: int | None, batch: int | None) -> Workload:
    """Applies `--tokens` and `--batch` to given inputs. A single stream is repeated."""
    if tokens is not None:
        if tokens > workload.tokens:
            raise UsageError(f"--tokens is {tokens}, but the inputs have {workload.tokens}")
        workload = workload.between(0, tokens)
    if batch is not None and workload.batch is None:
        token_count(workload.layer.recurrence, workload.tokens, batch)
        return Workload(workload.layer, [np.tile(rows, (batch, 1, 1)) for rows in workload.inputs])
    if batch not in (None, workload.batch):
        raise UsageError(f"--batch is {batch}, but the inputs have {workload.batch} streams")
    return Workload(workload.layer, [np.ascontiguousarray(rows) for rows in workload.inputs])
