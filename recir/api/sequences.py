"""Checks the arguments that say which tokens of a sequence each stream takes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from recir.api import arguments
from recir.api.core import Core
from recir.errors import UsageError
from recir.formats.arrays import as_whole
from recir.runtime.base import Tokens
from recir.runtime.masks.ragged import Ragged


class Selection(NamedTuple):
    """The keywords of `run`, as the caller gave them."""

    lengths: Any = None
    mask: Any = None
    reset: Any = None
    offsets: Any = None
    reverse: Any = False


class Sequences(NamedTuple):
    leading: tuple[int, ...]  # the caller's axes before a row
    work: Tokens | Ragged  # the first if a plain run will do


def checked(
    core: Core, batch: int | None, inputs: Sequence[Any], threads: Any, given: Selection
) -> Sequences:
    arguments.flag(given.reverse, "reverse")
    found = (_padded if given.offsets is None else _packed)(core, batch, inputs, threads, given)
    require_ranges(core, found.work)
    return found


def require_ranges(core: Core, work: Tokens | Ragged) -> None:
    """Refuses an input that breaks the node's preconditions in a token that some stream takes."""
    for bounds in core.input_ranges:
        rows = work.rows[bounds.position]
        if bounds.holds_for(rows):
            continue
        if isinstance(work, Ragged):
            bounds.require(rows[work.taken])
        else:
            bounds.require(rows[np.arange(work.count) < np.array(work.lengths)[:, None]])


def _padded(
    core: Core, batch: int | None, inputs: Sequence[Any], threads: Any, given: Selection
) -> Sequences:
    reverse = bool(given.reverse)
    rows = arguments.input_rows(core.node, inputs, core.dtype, batch, timed=True, may_hold=True)
    tokens = arguments.tokens_of(rows, given.lengths, threads)
    leading = (tokens.count,) if batch is None else (batch, tokens.count)
    mask, reset = _mask_and_reset(core, given, leading)
    if (mask is None and reset is None and not reverse) or 0 in leading:
        return Sequences(leading, tokens)
    flat = [array.reshape(-1, array.shape[2]) for array in rows]
    offsets, lengths = (
        np.arange(0, len(flat[0]) + 1, tokens.count),
        np.array(tokens.lengths, np.int64),
    )
    padded = given.lengths is not None
    ragged = Ragged(flat, offsets, lengths, False, padded, mask, reset, reverse, tokens.threads)
    return Sequences(leading, ragged)


def checked_offsets(offsets: Any) -> np.ndarray:
    bounds = arguments.whole_numbers(offsets, "offsets")
    if not len(bounds) or bounds[0] != 0 or (bounds[1:] < bounds[:-1]).any():
        raise UsageError(
            f"offsets must start at 0 and never fall, with one more entry than streams: {bounds}"
        )
    return bounds


def _packed(
    core: Core, batch: int | None, inputs: Sequence[Any], threads: Any, given: Selection
) -> Sequences:
    bounds, streams = checked_offsets(given.offsets), 1 if batch is None else batch
    if len(bounds) != streams + 1:
        raise UsageError(
            f"offsets has {len(bounds)} entries, and a state of {streams} streams needs "
            f"{streams + 1}; make the state with `batch={len(bounds) - 1}`"
        )
    rows = arguments.input_rows(
        core.node, inputs, core.dtype, None, timed=True, packed=True, may_hold=True
    )
    flat, lengths = [array[0] for array in rows], bounds[1:] - bounds[:-1]
    if bounds[-1] != len(flat[0]):
        raise UsageError(f"offsets ends at {bounds[-1]}, but there are {len(flat[0])} rows")
    if given.lengths is not None:
        sizes, lengths = lengths, arguments.stream_lengths(given.lengths, streams)
        if ((lengths < 0) | (lengths > sizes)).any():
            raise UsageError(f"lengths must be between 0 and the pieces' sizes {sizes}: {lengths}")
    leading, count = (len(flat[0]),), arguments.thread_count(threads)
    mask, reset = _mask_and_reset(core, given, leading)
    padded = given.lengths is not None
    ragged = Ragged(flat, bounds, lengths, True, padded, mask, reset, bool(given.reverse), count)
    return Sequences(leading, ragged)


def _mask_and_reset(
    core: Core, given: Selection, leading: tuple[int, ...]
) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Each is flat, or None if it changes nothing."""
    mask = _token_flags(given.mask, "mask", leading)
    reset = _token_flags(given.reset, "reset", leading)
    return (
        None if mask is None or np.count_nonzero(mask) == mask.size else mask.ravel(),
        None
        if reset is None or not (core.node.updates and np.count_nonzero(reset))
        else reset.ravel(),
    )


def _token_flags(value: Any, what: str, leading: tuple[int, ...]) -> np.ndarray | None:
    """Booleans in the shape `leading`. Those for `[T]` serve every stream."""
    if value is None:
        return None
    flags = as_whole(value, what)
    if flags.shape not in (leading, leading[-1:]):
        shapes = " or ".join(map(str, map(list, dict.fromkeys([leading, leading[-1:]]))))
        raise UsageError(
            f"{what} has one flag for each token, so its shape must be {shapes}, "
            f"not {list(flags.shape)}"
        )
    flags = arguments.booleans(flags, what)
    return flags if flags.shape == leading else np.broadcast_to(flags, leading)
