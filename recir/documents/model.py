"""A whole model, from token ids to logits."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from recir.api.arguments import thread_count, whole_number, whole_numbers
from recir.api.entry import compile
from recir.api.internal import check_state, core_of, lent, memory_of
from recir.api.layer import Layer
from recir.api.preconditions import require_weights
from recir.api.state import State
from recir.documents import token_ids
from recir.documents.lowering import POSITION_BASE, POSITION_STATES, lower_model
from recir.documents.lowering.writer import SlotTensor, slot_values
from recir.documents.outline import MAX_POSITIONS
from recir.documents.sampling import Sampler
from recir.documents.sources import ModelSource, open_model
from recir.documents.steps import Unrolled
from recir.documents.validation import judge
from recir.errors import SpecError, UsageError
from recir.formats.source import TensorSource
from recir.formats.tensors import fill, open_tensors


class Model:
    """Immutable, picklable and safe to share between threads. Make one with `recir.load_model`.

    A call with a bad id, or one that would pass `ctx`, raises and leaves the state as it was.
    """

    __slots__ = ("__weakref__", "_digits", "_document", "_layer", "_slots")

    def __init__(self, document: dict[str, Any], layer: Layer, slots: list[SlotTensor]) -> None:
        self._document, self._layer, self._slots = document, layer, slots
        self._digits = [core_of(layer).engine.column_of(name) for name in POSITION_STATES]

    @property
    def vocab(self) -> int:
        return self._document["model"]["vocab"]

    @property
    def ctx(self) -> int:
        """How many tokens a sequence may have."""
        return _ctx_of(self._document)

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

        From an id out of range on, and past `ctx`, its logits are NaN.
        """
        return self._layer

    def init(self, batch: int | None = None) -> State:
        return self._layer.init(batch=batch)

    def position(self, state: State) -> Any:
        """How many tokens the state has taken: an integer, or an array of them for a batch."""
        positions = self._positions(state)
        return positions[0] if state.batch is None else np.array(positions, np.int64)

    def slots(self, state: State) -> dict[str, list[dict[str, np.ndarray]]]:
        """Copies of the state's tensors as the document has them: by slot, application and name."""
        check_state(self._layer, state)
        return slot_values(self._slots, state.to_dict(), _leading(state))

    def step(self, state: State, token: Any, *, out: Any = None, threads: int = 1) -> np.ndarray:
        """Advances `state` by one id and returns `[vocab]` logits. A batch adds a leading axis."""
        positions = self._positions(state)
        row = token_ids.single_ids(token, state.batch, self.vocab)
        self._check_room(positions, [1] * len(positions))
        return self._layer.step(state, row, out=out, threads=threads)

    def run(
        self, state: State, ids: Any, *, out: Any = None, lengths: Any = None, threads: int = 1
    ) -> np.ndarray:
        """Advances `state` over `[T]` ids and returns `[T, vocab]` logits."""
        rows, counts = self._sequences(state, ids, lengths)
        rows = rows.reshape(*_leading(state), *rows.shape[1:])
        return self._layer.run(state, rows, out=out, lengths=_uneven(counts, rows), threads=threads)

    def prefill(
        self, state: State, ids: Any, *, lengths: Any = None, threads: int = 1
    ) -> np.ndarray:
        """Like `run`, with the same bits, but computes the last token's logits alone."""
        prompts, threads = self._prompts(state, ids, lengths), thread_count(threads)
        with lent(state, prompts.rows.shape[1]) as held:
            return self._prefill(held, prompts, threads)

    def generate(
        self,
        state: State,
        ids: Any,
        max_tokens: int,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Any = (),
        threads: int = 1,
    ) -> list[Any]:
        """The ids that follow the prompt `ids`, or a list of them for each stream of a batch.

        At `temperature` 0 the largest logit wins. A stream ends after an id in `stop`. The state
        has then taken all ids but the last new one, which is the prompt to go on from. With a
        `seed`, the ids are the same however they are divided among calls.
        """
        prompts = self._prompts(state, ids, None, whole_number(max_tokens, "max_tokens", 1) - 1)
        sampler, threads = Sampler(temperature, top_k, top_p, seed), thread_count(threads)
        stops = [stop] if np.isscalar(stop) else list(stop) if isinstance(stop, set) else stop
        ends = set(whole_numbers(() if stop is None else stops, "stop").tolist())
        made: list[list[int]] = [[] for _ in prompts.rows]
        with lent(state, prompts.rows.shape[1] + max_tokens - 1) as held:
            for stream, token in self._tokens(held, prompts, max_tokens, sampler, ends, threads):
                made[stream].append(token)
        return made[0] if state.batch is None else made

    def _tokens(
        self,
        state: State,
        prompts: token_ids.Ids,
        count: int,
        sampler: Sampler,
        ends: set[int],
        threads: int,
    ) -> Iterator[tuple[int, int]]:
        streams = len(prompts.rows)
        logits = self._prefill(state, prompts, threads)
        latest, going = np.zeros(streams, np.int64), np.ones(streams, np.int64)
        for remaining in reversed(range(count)):
            positions = self._positions(state)
            for stream in np.flatnonzero(going).tolist():
                token = sampler.pick(logits.reshape(streams, -1)[stream], stream, positions[stream])
                latest[stream], going[stream] = token, token not in ends
                yield stream, token
            if not remaining or not going.any():
                return
            if going.all():
                logits = self.step(state, latest.reshape(_leading(state)), threads=threads)
            else:
                logits = self.run(state, latest[:, None], lengths=going, threads=threads)

    def _prefill(self, state: State, prompts: token_ids.Ids, threads: int) -> np.ndarray:
        (rows, counts), leading = prompts, _leading(state)
        if (counts > 1).any():
            earlier = rows[:, :-1].reshape(*leading, -1, 1)
            self._layer.advance(
                state, earlier, lengths=_uneven(counts - 1, earlier), threads=threads
            )
        last = rows[np.arange(len(rows)), counts - 1]
        return self._layer.step(state, last.reshape(*leading, 1), threads=threads)

    def _prompts(self, state: State, ids: Any, lengths: Any, more: int = 0) -> token_ids.Ids:
        prompts = self._sequences(state, ids, lengths, more)
        if not prompts.lengths.all():
            raise UsageError("a prompt needs at least one id")
        return prompts

    def _sequences(self, state: State, ids: Any, lengths: Any, more: int = 0) -> token_ids.Ids:
        positions = self._positions(state)
        checked = token_ids.sequences(ids, lengths, state.batch, self.vocab)
        self._check_room(positions, [count + more for count in checked.lengths.tolist()])
        return checked

    def _positions(self, state: State) -> list[int]:
        check_state(self._layer, state)
        (block, workspace), (first, second), positions = memory_of(state), self._digits, []
        version = workspace.lock.version()
        for stream in range(len(block)):
            low, high = block.item(stream, first), block.item(stream, second)
            if not (low >= 0 and high >= 0 and low.is_integer() and high.is_integer()):
                raise UsageError(
                    "the state's position is not a count of tokens; `model.layer` makes it NaN "
                    "after an id out of range, and past ctx"
                )
            positions.append(int(low) + POSITION_BASE * int(high))
        workspace.lock.require_unchanged(version)
        return positions

    def _check_room(self, positions: list[int], counts: list[int]) -> None:
        for position, count in zip(positions, counts, strict=True):
            if position + count > self.ctx:
                raise UsageError(
                    f"a sequence of {position} tokens cannot take {count} more: "
                    f"the model's ctx is {self.ctx}"
                )

    def __reduce__(self) -> tuple[Any, ...]:
        return Model, (self._document, self._layer, self._slots)

    def __repr__(self) -> str:
        family = self._document["family_hint"]
        return f"<Model {family!r}, vocab {self.vocab}, {self.applications} applications>"


def load_model(path: Any, weights: Any = None, **compile_options: Any) -> Model:
    """Opens a document, a GGUF file or a Hugging Face folder; raises its first fault.

    A document is a path, a dict or JSON text, and takes its tensors from `weights`, which is any
    source that `bind` takes. `compile_options` are those of `recir.compile`.
    """
    return model_of(open_model(path, weights), compile_options)


def model_of(source: ModelSource, compile_options: dict[str, Any]) -> Model:
    tensors = open_tensors(source.tensors)
    if source.tensors is None:
        judge(source).runnable()
    try:
        unrolled = judge(source._replace(tensors=tensors)).runnable()
    except SpecError as error:
        if source.tensors is None and error.rule == 25:
            raise UsageError("a JSON document holds no tensors; pass them as weights") from None
        raise
    _require_preconditions(unrolled, tensors)
    node, weights, slots = lower_model(
        unrolled, tensors, source.document["model"]["vocab"], _ctx_of(source.document)
    )
    return Model(source.document, compile(node, **compile_options).bind(weights), slots)


def _require_preconditions(unrolled: Unrolled, tensors: TensorSource) -> None:
    """Refuses the tensors of a recurrence that `bind` would refuse."""
    steps = [step for steps in unrolled.applications for step in steps if step.recurrence]
    read = {name for step in steps for name in step.attributes.values()}
    for step in steps:
        assert step.recurrence is not None
        stored = {fill(w.tensor, 0): step.attributes[w.name] for w in step.recurrence.weights}
        require_weights(step.node.raw, step.recurrence, tensors, stored, 0, read)


def _ctx_of(document: dict[str, Any]) -> int:
    return min(document["model"]["ctx"], MAX_POSITIONS - 1)


def _leading(state: State) -> tuple[int, ...]:
    return () if state.batch is None else (state.batch,)


def _uneven(counts: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """The `lengths` of a call, which it is quicker without."""
    return None if (counts == rows.shape[-2]).all() else counts
