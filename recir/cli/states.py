"""The state that a run starts from, and the file that takes its last one."""

from __future__ import annotations

from argparse import Namespace

import numpy as np

from recir import inputs
from recir.api.internal import core_of
from recir.api.state import State
from recir.cli.non_finite import NonFinite, turned_non_finite
from recir.cli.recording import Recording
from recir.cli.sources import Source
from recir.errors import UsageError
from recir.formats.checkpoint_file import layer_in
from recir.tools.workload import Feed


def require_a_start(source: Source, args: Namespace) -> None:
    if source.has_state and args.state_in is None and not args.fresh:
        raise UsageError(
            f"{args.node} holds a state; give --state-in {args.node} to resume from it, "
            "or --fresh to start from the initial state"
        )


def first_state(feed: Feed, args: Namespace) -> State:
    state = feed.layer.init(batch=feed.batch)
    if args.state_in is not None:
        state.load(args.state_in)
    if args.state_in is not None and isinstance(feed, Recording) and feed.hop < feed.frame:
        raise UsageError(
            f"with --hop {feed.hop}, the first frame needs the last {feed.frame - feed.hop} "
            "samples of the run before, which --state-in does not hold; run the audio whole"
        )
    return state


def is_fresh(feed: Feed, state: State) -> bool:
    fresh = feed.layer.init(batch=feed.batch).to_dict()
    return all(np.array_equal(fresh[name], own, True) for name, own in state.to_dict().items())


def updates_its_own_file(source: Source, args: Namespace) -> bool:
    """Whether `--state-out` is a checkpoint that the run reads, which it may then replace."""
    target = None if args.state_out is None else inputs.identity(args.state_out)
    own = [args.state_in, args.node if source.is_checkpoint else None]
    return target is not None and target in map(inputs.identity, filter(None, own))


def check_state_out(feed: Feed, args: Namespace) -> None:
    """Refuses before the run a state that could not be saved, or not be resumed from."""
    layer_in(args.state_out, core_of(feed.layer).fingerprint)
    if not isinstance(feed, Recording):
        return
    whole = feed.samples // feed.hop
    if max(args.lengths or [feed.tokens]) > whole:
        raise UsageError(
            f"the audio ends {feed.samples % feed.hop} samples into a frame of {feed.hop}, and "
            f"the state for --state-out would take the zeros that fill it; give --tokens {whole} "
            "to stop after the last whole frame, or cut the audio there"
        )


def require_resumable(feed: Feed, state: State) -> None:
    """Refuses to save a state that a later run would take for a fresh one.

    Only its state tells a later run that the rows of the latency have been dropped already.
    """
    if feed.layer.latency and feed.tokens and is_fresh(feed, state):
        raise UsageError(
            "the run ends in the initial state, so one that resumes from --state-out would drop "
            "the rows of the latency once more; cut the input elsewhere, or give the node a state "
            "that counts its tokens"
        )


def refuse_non_finite(feed: Feed, state: State, path: str, cause: NonFinite) -> None:
    """Keeps a state with NaN or a new infinity from replacing the last good one, in `path`."""
    initial = feed.layer.init(batch=feed.batch).to_dict()
    for name, values in state.to_dict().items():
        if turned_non_finite(initial[name], values).any():
            raise UsageError(
                f"{cause}. The state {name!r} is no longer finite, so it does not replace the one "
                f"in {path}; give --state-out another name to keep both"
            )
