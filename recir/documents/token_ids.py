"""Checks the token ids of a call, before anything is computed from them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from recir.api.arguments import tokens_of, whole_numbers
from recir.errors import UsageError


class Ids(NamedTuple):
    rows: np.ndarray  # [streams, tokens, 1] as float32, which holds any id that passes
    lengths: np.ndarray


def single_ids(ids: Any, batch: int | None, vocab: int) -> Ids:
    """One id for each stream. In a batch, None stands for no id."""
    if batch is None and type(ids) is int and 0 <= ids < vocab:
        return Ids(np.array([[[ids]]], np.float32), np.ones(1, np.int64))
    idle = _idle(ids, batch)
    array = _integers([0 if each is None else each for each in ids] if idle else ids, vocab)
    if array.shape != (() if batch is None else (batch,)):
        wanted = "one id" if batch is None else f"one id for each of the {batch} streams"
        raise UsageError(f"step takes {wanted}, not the shape {list(array.shape)}; see `run`")
    counts = np.ones(array.size, np.int64)
    counts[idle] = 0
    return Ids(_in_range(array, vocab).reshape(-1, 1, 1), counts)


def prompts(ids: Any, lengths: Any, batch: int | None, vocab: int) -> Ids:
    """Sequences of one id or more, except for the streams that are idle."""
    idle = _idle(ids, batch)
    checked = sequences(ids, lengths, batch, vocab)
    if not np.delete(checked.lengths, idle).all() or not checked.rows.shape[1]:
        raise UsageError("a prompt needs at least one id")
    return checked


def _idle(ids: Any, batch: int | None) -> list[int]:
    is_list = batch is not None and isinstance(ids, list | tuple)
    return [stream for stream, each in enumerate(ids) if each is None] if is_list else []


def sequences(ids: Any, lengths: Any, batch: int | None, vocab: int) -> Ids:
    """A batch is `[B, T]`, or a list of lists of any lengths. Padding may hold any integer.

    None in such a list stands for an idle stream, whose length is 0.
    """
    if idle := _idle(ids, batch):
        ids = [[0] if each is None else each for each in ids]
    if batch is not None and lengths is None and _is_ragged(ids):
        streams = [whole_numbers(_integers(stream, vocab), "each stream's ids") for stream in ids]
        lengths = [len(stream) for stream in streams]
        ids = [np.pad(stream, (0, max(lengths) - len(stream))) for stream in streams]
    array, leading = _integers(ids, vocab), () if batch is None else (batch,)
    if array.shape[:-1] != leading or array.ndim == 0:
        wanted = "[T]" if batch is None else f"[{batch}, T]"
        raise UsageError(f"ids must have the shape {wanted}, not {list(array.shape)}")
    array = array[None] if batch is None else array
    counts = np.array(tokens_of([array], lengths, 1).lengths, np.int64)
    counts[idle] = 0
    used = np.arange(array.shape[1]) < counts[:, None]
    return Ids(_in_range(np.where(used, array, 0), vocab)[..., None], counts)


def _is_ragged(ids: Any) -> bool:
    try:
        return isinstance(ids, list | tuple) and len({len(stream) for stream in ids}) > 1
    except TypeError:
        return False


def _integers(ids: Any, vocab: int) -> np.ndarray:
    try:
        array = np.asarray(ids)
    except (TypeError, ValueError, RuntimeError):
        array = np.asarray(None)
    if array.size and array.dtype.kind not in "iu":
        hint = "; a tokenizer makes ids of text" if array.dtype.kind in "US" else ""
        raise UsageError(f"token ids must be integers from 0 to {vocab - 1}{hint}")
    return array if array.size else array.astype(np.int64)


def _in_range(array: np.ndarray, vocab: int) -> np.ndarray:
    outside = array[(array < 0) | (array >= vocab)]
    if outside.size:
        raise UsageError(f"the token id {outside[0]} is out of range: ids go from 0 to {vocab - 1}")
    return array.astype(np.float32)
