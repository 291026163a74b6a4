"""A whole model on the command line, and the token ids for it."""

from __future__ import annotations

from argparse import Namespace

import numpy as np

from recir import documents
from recir.api.state import State
from recir.cli.files import Files
from recir.cli.sources import Source
from recir.documents import token_ids
from recir.documents.loading import open_whole
from recir.errors import LimitError, UsageError
from recir.progress import is_shown

_USUAL_TOKENS = 128
_MOST_IDS = 2**26


def load_model(
    source: Source, files: Files, args: Namespace, shown: bool | None = None
) -> documents.Model:
    if not source.is_document:
        raise UsageError(f"--model runs a whole document, and {source.name} is a single node")
    chosen = source.compile_options(args)
    return open_whole(source.content, files.weights, args.ctx, None, is_shown(shown), chosen)


def ids_for(model: documents.Model, files: Files, args: Namespace) -> np.ndarray:
    """`[T]` or `[B, T]` integers, from `--inputs` or else at random."""
    batch, tokens = args.batch, args.tokens
    if not files.has_inputs:
        count = min(_USUAL_TOKENS, model.ctx) if tokens is None else tokens
        _check_count((batch or 1) * count)
        shape = (count,) if batch is None else (batch, count)
        return np.random.default_rng(args.seed).integers(0, model.vocab, shape)
    ((source, name),) = files.inputs([model.layer.recurrence.inputs[0].value]).values()
    ids = source.read(name)
    if ids.ndim > 1 and ids.shape[-1] == 1:  # rows of width 1, as for any node
        ids = ids[..., 0]
    if ids.ndim not in (1, 2) or not (np.abs(ids) < 2**31).all() or (ids % 1).any():
        raise UsageError(f"{source.label} must hold token ids: integers, as [T] or [B, T]")
    if tokens is not None and tokens > ids.shape[-1]:
        raise UsageError(f"--tokens is {tokens}, but the inputs have {ids.shape[-1]}")
    if batch is not None and ids.ndim == 2 and len(ids) != batch:
        raise UsageError(f"--batch is {batch}, but the inputs have {len(ids)} streams")
    ids = ids[..., :tokens].astype(np.int64)
    if batch is None or ids.ndim == 2:
        return ids
    _check_count(batch * len(ids))
    return np.broadcast_to(ids, (batch, len(ids)))


def _check_count(ids: int) -> None:
    if ids > _MOST_IDS:
        raise LimitError(f"--batch and --tokens ask for {ids} token ids; the limit is {_MOST_IDS}")


def check_ids(
    model: documents.Model, state: State, rows: np.ndarray, lengths: list[int] | None
) -> None:
    """The checks of `Model.run`, for a run that goes through the model's layer."""
    counts = token_ids.sequences(
        rows[..., 0].astype(int), lengths, state.batch, model.vocab
    ).lengths
    if (longest := (model.position(state) + counts).max(initial=0)) > model.ctx:
        raise UsageError(
            f"a sequence would reach {longest} tokens; the model's ctx is {model.ctx} (see --ctx)"
        )
