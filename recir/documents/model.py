"""A whole model, from token ids to logits."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Set
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from recir.api.arguments import thread_count, whole_number, whole_numbers
from recir.api.internal import check_state, core_of, lent, node_of, save_with, without_guard_checks
from recir.api.layer import Layer
from recir.api.state import State
from recir.documents import token_ids
from recir.documents.lowering.writer import POSITION, SlotTensor, slot_values
from recir.documents.outline import MAX_POSITIONS
from recir.documents.sampling import Sampler, Softmax, samplers
from recir.documents.text import Text
from recir.errors import UsageError, worded

SAVED_KEY = "_model"  # the key in a checkpoint's node that holds all of a model but its layer
_SCORED_AT_ONCE = 64  # tokens of each stream
# The tokens in a unit of each state. A layer that recir 0.1 pickled has both, as floats.
_POSITION_STATES = {POSITION: 1, "position_high": 1 << 23}


class _Request(NamedTuple):
    """The checked arguments of `generate` or `stream`."""

    prompts: token_ids.Ids
    max_tokens: int
    samplers: list[Sampler]
    end_ids: set[int]
    threads: int


class Model:
    """Immutable, picklable and safe to share between threads. Make one with `recir.load_model`.

    A call with a bad id, or one that would pass `ctx`, raises and leaves the state as it was.
    """

    __slots__ = (
        "__weakref__",
        "_counters",
        "_ctx",
        "_document",
        "_guarded",
        "_layer",
        "_slots",
        "_text",
    )

    def __init__(
        self,
        document: dict[str, Any],
        layer: Layer,
        slots: list[SlotTensor],
        ctx: int | None = None,
        text: Text | None = None,
    ) -> None:
        self._document, self._guarded, self._slots = document, layer, slots
        self._layer = without_guard_checks(layer)  # the methods check ids and room before they run
        self._ctx = ctx or min(document["model"]["ctx"], MAX_POSITIONS - 1)
        self._text = text or Text()
        self._counters = [POSITION] if node_of(layer).integers else list(_POSITION_STATES)

    @property
    def vocab(self) -> int:
        return self._document["model"]["vocab"]

    @property
    def ctx(self) -> int:
        """How many tokens a sequence may have."""
        return self._ctx

    @property
    def applications(self) -> int:
        """How many times the block runs for a token."""
        return self._document["block"]["repeat"]

    @property
    def document(self) -> dict[str, Any]:
        """A copy of the document, as it was read or built."""
        return copy.deepcopy(self._document)

    @property
    def layer(self) -> Layer:
        """The model as an ordinary layer. Its input is the id as a float.

        Its guards refuse an id out of range, and a token past `ctx`.
        """
        return self._guarded

    @property
    def end_ids(self) -> tuple[int, ...]:
        """The ids with which the model ends a text."""
        return tuple(dict.fromkeys(self._text.end_ids))

    @property
    def tokenizer(self) -> Any:
        """The model's `tokenizers.Tokenizer`."""
        return self._text.tokenizer

    def chat_ids(self, messages: list[dict[str, Any]], **variables: Any) -> list[int]:
        """The prompt for the next reply, by the model's chat template, which gets `variables`."""
        return self._text.chat_ids(messages, variables)

    def init(self, batch: int | None = None) -> State:
        return self._layer.init(batch=batch)

    def reset(self, state: State, rows: Any = None) -> None:
        """Empties all streams, or those in `rows`."""
        self._layer.reset(state, rows)

    def position(self, state: State) -> Any:
        """How many tokens the state has taken: an integer, or an array of them for a batch."""
        positions = self._positions(state)
        return positions[0] if state.batch is None else np.array(positions, np.int64)

    def slots(self, state: State) -> dict[str, list[dict[str, np.ndarray]]]:
        """Copies of the recurrent slots as the document has them: by slot, application and name."""
        check_state(self._layer, state)
        values = state.to_dict([each.state for each in self._slots])
        return slot_values(self._slots, values, _leading(state), self.applications)

    def save(self, path: str | os.PathLike[str], state: State | None = None) -> None:
        """Writes one file for `recir.load_model`, and with `state` for `state.load` too."""
        members = {"document": self._document, "slots": self._slots, "ctx": self._ctx}
        save_with(self._layer, path, state, {SAVED_KEY: members | {"text": self._text.saved()}})

    def step(self, state: State, token: Any, *, out: Any = None, threads: int = 1) -> np.ndarray:
        """Advances `state` by one id and returns `[vocab]` logits.

        A batch adds a leading axis. A stream whose id is None sits idle, and its logits are 0.
        """
        positions = self._positions(state)
        rows, counts = token_ids.single_ids(token, state.batch, self.vocab)
        self._check_room(positions, counts)
        return self._step(state, rows, counts, out, threads)

    def run(
        self, state: State, ids: Any, *, out: Any = None, lengths: Any = None, threads: int = 1
    ) -> np.ndarray:
        """Advances `state` over `[T]` ids and returns `[T, vocab]` logits."""
        positions = self._positions(state)
        rows, counts = token_ids.sequences(ids, lengths, state.batch, self.vocab)
        self._check_room(positions, counts)
        rows = rows.reshape(*_leading(state), *rows.shape[1:])
        return self._layer.run(state, rows, out=out, lengths=_uneven(counts, rows), threads=threads)

    def prefill(
        self, state: State, ids: Any, *, lengths: Any = None, threads: int = 1
    ) -> np.ndarray:
        """Takes a prompt, and returns only its last token's logits, with the bits of `run`."""
        prompts, threads = self._prompts(state, ids, lengths), thread_count(threads)
        with lent(state, prompts.rows.shape[1]) as held:
            return self._prefill(held, prompts, threads)

    def score(self, state: State, ids: Any, *, lengths: Any = None, threads: int = 1) -> np.ndarray:
        """The log-probability of each id after the first, as `[T - 1]`, or `[B, T - 1]` and padded.

        The state takes all ids but the last, which is the one to go on from.
        """
        (rows, counts), threads = self._prompts(state, ids, lengths, -1), thread_count(threads)
        softmax, tokens = Softmax(self._layer), rows.shape[1] - 1
        scores = np.zeros((len(rows), tokens), core_of(self._layer).dtype)
        with lent(state, tokens) as held:
            for start in range(0, tokens, _SCORED_AT_ONCE):
                piece = rows[:, start : min(start + _SCORED_AT_ONCE, tokens)]
                taken = np.clip(counts - 1 - start, 0, piece.shape[1])
                fed = piece.reshape(*_leading(state), -1, 1)
                logits = self._layer.run(held, fed, lengths=_uneven(taken, fed), threads=threads)
                for stream, count in enumerate(taken.tolist()):
                    wanted = rows[stream, start + 1 :][:count, 0].astype(np.intp)
                    own = logits.reshape(len(rows), -1, self.vocab)[stream, :count]
                    scores[stream, start:][:count] = softmax.scores(own, wanted)
        return scores.reshape(*_leading(state), tokens)

    def generate(
        self,
        state: State,
        ids: Any,
        max_tokens: int,
        *,
        temperature: Any = 0.0,
        top_k: Any = None,
        top_p: Any = 1.0,
        seed: Any = None,
        stop: Any = None,
        threads: int = 1,
    ) -> list[Any]:
        """The ids that follow the prompt `ids`, or a list of them for each stream of a batch.

        At `temperature` 0 the largest logit wins. A stream ends after an id in `stop`, which is
        `end_ids` unless given. The state has then taken all ids but the last new one, which is the
        prompt to go on from. With a `seed`, the ids are the same however they are divided among
        calls.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        request = self._request(state, ids, max_tokens, stop, threads, **sampling)
        with lent(state, request.prompts.rows.shape[1] + request.max_tokens - 1) as held:
            steps = list(self._tokens(held, request))
        streams = range(len(request.samplers))
        made = [[step[n] for step in steps if step[n] is not None] for n in streams]
        return made[0] if state.batch is None else made

    def stream(
        self,
        state: State,
        ids: Any,
        max_tokens: int,
        *,
        temperature: Any = 0.0,
        top_k: Any = None,
        top_p: Any = 1.0,
        seed: Any = None,
        stop: Any = None,
        threads: int = 1,
    ) -> Iterator[Any]:
        """Yields the ids that `generate` would return, and computes each when it is asked for.

        A batch gives a list at a time, with None for each stream that has ended or is idle.
        """
        sampling = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
        request = self._request(state, ids, max_tokens, stop, threads, **sampling)
        steps = self._tokens(state, request)
        return (step[0] if state.batch is None else step for step in steps)

    def _request(
        self, state: State, ids: Any, max_tokens: Any, stop: Any, threads: Any, **sampling: Any
    ) -> _Request:
        count = whole_number(max_tokens, "max_tokens", 1)
        prompts = self._prompts(state, ids, None, count - 1)
        pickers = samplers(Softmax(self._layer), state.batch, **sampling)
        stops = [stop] if np.isscalar(stop) else list(stop) if isinstance(stop, Set) else stop
        ends = set(whole_numbers(self.end_ids if stop is None else stops, "stop").tolist())
        return _Request(prompts, count, pickers, ends, thread_count(threads))

    def _tokens(self, state: State, request: _Request) -> Iterator[list[int | None]]:
        prompts, count, pickers, ends, threads = request
        going = (prompts.lengths > 0).tolist()
        with lent(state, prompts.rows.shape[1]) as held:
            logits = self._prefill(held, prompts, threads)
        while any(going):
            rows = zip(pickers, logits.reshape(len(going), -1), self._positions(state), strict=True)
            latest = [
                sampler.pick(row, position) if is_going else None
                for is_going, (sampler, row, position) in zip(going, rows, strict=True)
            ]
            fed = [None if token in ends else token for token in latest]
            yield latest
            count, going = count - 1, [token is not None for token in fed]
            if not count or not any(going):
                return
            logits = self.step(state, fed[0] if state.batch is None else fed, threads=threads)

    def _step(
        self, state: State, rows: np.ndarray, counts: np.ndarray, out: Any, threads: int
    ) -> np.ndarray:
        """Steps on `rows` of shape `[streams, 1, 1]`. `counts` is 0 for a stream that is idle."""
        if counts.all():
            row = rows.reshape(*_leading(state), 1)
            return self._layer.step(state, row, out=out, threads=threads)
        view = out[:, None] if isinstance(out, np.ndarray) and out.ndim == 2 else out
        logits = self._layer.run(state, rows, out=view, lengths=counts, threads=threads)
        return logits[:, 0] if out is None else out

    def _prefill(self, state: State, prompts: token_ids.Ids, threads: int) -> np.ndarray:
        rows, counts = prompts
        if (counts > 1).any():
            earlier = rows[:, :-1].reshape(*_leading(state), -1, 1)
            lengths = _uneven(np.maximum(counts - 1, 0), earlier)
            self._layer.advance(state, earlier, lengths=lengths, threads=threads)
        last = rows[np.arange(len(rows)), counts - 1, None]
        return self._step(state, last, np.minimum(counts, 1), None, threads)

    def _prompts(self, state: State, ids: Any, lengths: Any, more: int = 0) -> token_ids.Ids:
        """Checks the prompts, and that there is room for `more` tokens after each."""
        positions = self._positions(state)
        prompts = token_ids.prompts(ids, lengths, state.batch, self.vocab)
        self._check_room(positions, [count and count + more for count in prompts.lengths.tolist()])
        return prompts

    def _positions(self, state: State) -> list[int]:
        check_state(self._layer, state)
        values = state.to_dict(self._counters)
        parts = [each.ravel().tolist() for each in values.values()]
        if not all(count >= 0 and count % 1 == 0 for part in parts for count in part):
            raise UsageError("the state's position is not a count of tokens")
        units = [_POSITION_STATES[name] for name in values]
        return [int(sum(map(mul, units, digits))) for digits in zip(*parts, strict=True)]

    def _check_room(self, positions: list[int], counts: Any) -> None:
        for position, count in zip(positions, map(int, counts), strict=True):
            if position + count > self.ctx:
                most = self._document["model"]["ctx"]
                option = worded("ctx=", "--ctx")
                hint = f", and {option} may be up to {most}" * (self.ctx < most < MAX_POSITIONS)
                raise UsageError(
                    f"a sequence of {position} tokens cannot take {count} more: "
                    f"the model's ctx is {self.ctx}{hint}"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._document, self._guarded, self._slots, self._ctx, self._text)

    def __repr__(self) -> str:
        family = self._document["family_hint"]
        return f"<Model {family!r}, vocab {self.vocab}, {self.applications} applications>"


def _leading(state: State) -> tuple[int, ...]:
    return () if state.batch is None else (state.batch,)


def _uneven(counts: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """The `lengths` of a call, which it is quicker without."""
    return None if (counts == rows.shape[-2]).all() else counts
