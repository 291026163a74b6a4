"""Makes a `Model` of whatever `load_model` is given."""

from __future__ import annotations

import os
from typing import Any

from recir.api.entry import compile
from recir.api.preconditions import require_weights
from recir.checkpoint import restored, restored_layer
from recir.documents.capacity import capacity
from recir.documents.lowering import lower_model
from recir.documents.lowering.writer import SlotTensor
from recir.documents.model import SAVED_KEY, Model
from recir.documents.sources import ModelSource, hub, open_model
from recir.documents.sources.texts import text_of_tokenizer
from recir.documents.steps import Unrolled
from recir.documents.text import Text
from recir.documents.validation import validate
from recir.errors import CheckpointError, SpecError, UsageError, worded
from recir.formats.checkpoint_file import is_checkpoint, read_checkpoint
from recir.formats.paths import expanded
from recir.formats.source import TensorSource
from recir.formats.tensors import fill, open_tensors
from recir.progress import is_shown, status


def load_model(
    path: Any,
    weights: Any = None,
    *,
    ctx: int | None = None,
    tokenizer: Any = None,
    progress: bool | None = None,
    **compile_options: Any,
) -> Model:
    """Opens a hub name, a folder, a GGUF file, a document or a saved model; raises its first fault.

    A document is a path, a dict or JSON text, and takes its tensors from `weights`, which is any
    source that `bind` takes. `ctx` is the most tokens that a sequence may have. `tokenizer` is a
    tokenizer.json, a folder or a hub name, in place of the model's own. `progress` is shown on a
    terminal unless given. `compile_options` are those of `recir.compile`.
    """
    shown = is_shown(progress)
    model = open_whole(path, weights, ctx, tokenizer, shown, compile_options)
    if shown and model.ctx > 1:  # or else the first call would be silent for a long time
        with status("Compiling the model", shown):
            model.prefill(model.init(), [0, 0])
    return model


def open_whole(
    path: Any, weights: Any, ctx: Any, tokenizer: Any, shown: bool, options: dict[str, Any]
) -> Model:
    """`load_model`, with no kernel compiled yet."""
    other = None if tokenizer is None else text_of_tokenizer(hub.tokenizer_files(tokenizer, shown))
    path = hub.fetched(path, shown, with_weights=weights is None)
    with status("Loading the model", shown):
        is_file = isinstance(path, str | os.PathLike) and os.path.isfile(expanded(path))
        if is_file and is_checkpoint(path):
            if weights is not None:
                raise UsageError(f"{path} is a saved model, which has its weights")
            return _restored(path, ctx, other, options)
        source = open_model(path, weights)
        return model_of(source._replace(text=source.text.with_tokenizer(other)), ctx, options)


def model_of(
    source: ModelSource, ctx: Any, compile_options: dict[str, Any], spec_only: bool = False
) -> Model:
    """Checks and compiles a model.

    With `spec_only`, it takes all weights that IR_SPEC allows, as a conformance suite needs.
    """
    unrolled, tensors = runnable(source)
    if not spec_only:
        _require_preconditions(unrolled, tensors)
    ctx = capacity(source.document, unrolled, ctx)
    lowered = lower_model(unrolled, tensors, source.document["model"]["vocab"], ctx)
    layer = restored_layer(compile(lowered.node, **compile_options), lowered.weights, 0)
    return Model(source.document, layer, lowered.slots, ctx, source.text)


def runnable(source: ModelSource) -> tuple[Unrolled, TensorSource]:
    """Raises the first fault, or the reason to decline."""
    tensors = open_tensors(source.tensors)
    if source.tensors is None:
        validate(source).runnable()
    try:
        return validate(source._replace(tensors=tensors)).runnable(), tensors
    except SpecError as error:
        if source.tensors is None and error.rule == 25:
            advice = worded("pass them as weights", "give them with --weights FILE")
            raise UsageError(f"a JSON document holds no tensors; {advice}") from None
        raise


def _require_preconditions(unrolled: Unrolled, tensors: TensorSource) -> None:
    """Refuses the tensors of a recurrence that `bind` would refuse."""
    steps = [step for steps in unrolled.applications for step in steps if step.recurrence]
    read = {name for step in steps for name in step.attributes.values()}
    for step in steps:
        assert step.recurrence is not None
        stored = {fill(w.tensor, 0): step.attributes[w.name] for w in step.recurrence.weights}
        require_weights(step.node.raw, step.recurrence, tensors, stored, 0, read)


def _restored(path: Any, ctx: Any, other: Text | None, options: dict[str, Any]) -> Model:
    saved = read_checkpoint(path)
    if (prose := saved.node.pop(SAVED_KEY, None)) is None:
        reason = worded(
            "was not written by `Model.save`; try `recir.load_checkpoint`",
            "is a checkpoint, but not of a language model; `recir run` takes it",
        )
        raise UsageError(f"{path} {reason}")
    layer = restored(saved, options)
    try:
        slots = [
            SlotTensor(slot, name, tuple(shape), state, tuple(applications))
            for slot, name, shape, state, applications in prose["slots"]
        ]
        text = Text(**prose["text"]).with_tokenizer(other)
        model = Model(prose["document"], layer, slots, prose["ctx"], text)
    except (KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path} is corrupted: {error!r}") from error
    if ctx not in (None, model.ctx):
        raise UsageError(f"{path} was saved with a ctx of {model.ctx}, which cannot be changed")
    return model
