"""A recurrence with its weights."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Generic, TypeVar

import numpy as np

from recir.api import arguments, exporting, gradients, saving, sequences
from recir.api.core import RecurrenceT, core_of
from recir.api.sequences import Selection
from recir.api.state import State
from recir.api.weights import Weights
from recir.errors import UsageError
from recir.formats.arrays import aligned_empty, is_pandas
from recir.ir import HIDDEN
from recir.runtime.base import Arrays, Given, Runner, Stepper, Tokens
from recir.runtime.masks.ragged import Ragged
from recir.runtime.masks.runner import RaggedRunner

_LAYERS_PER_STATE = 8  # steppers that a state keeps; each holds its layer's weights alive
_WORTH_ALIGNING = 4096  # elements
_ONE = 1  # told by identity, which is quick and safe for any argument

_T = TypeVar("_T")


class Layer(Generic[RecurrenceT]):
    """Immutable, picklable and safe to share between threads. Make one with `Recurrence.bind`."""

    __slots__ = (
        "__weakref__",
        "_application",
        "_bound",
        "_checks_guards",
        "_core",
        "_dtype",
        "_ragged",
        "_rec",
        "_weights",
    )

    def __init__(
        self, recurrence: RecurrenceT, weights: Mapping[str, Given], application: int
    ) -> None:
        self._rec, self._application = recurrence, application
        self._core = core_of(recurrence)
        self._dtype, self._checks_guards = self._core.dtype, bool(self._core.node.guards)
        self._weights = Weights(self._core, weights, application)
        self._bound = self._weights.bound
        options = self._core.options
        engine_for = partial(options.engine_for, fingerprint=self._core.fingerprint)
        self._ragged = RaggedRunner(self._bound, engine_for, options.backend == "numba")

    @property
    def recurrence(self) -> RecurrenceT:
        return self._rec

    @property
    def application(self) -> int:
        """The number that filled `{i}` in the tensor names."""
        return self._application

    @property
    def latency(self) -> int:
        """The number of tokens by which a row comes after the token that it belongs to."""
        return self._core.node.latency

    @property
    def weights(self) -> Mapping[str, np.ndarray]:
        """Read-only arrays by tensor name, in the shapes that were bound, made when looked up."""
        return MappingProxyType(self._weights)

    def init(
        self, values: Mapping[str, Any] | None = None, batch: int | None = None
    ) -> State[RecurrenceT]:
        """A new state: `values` for the tensors that it names, the `init` bodies for the rest."""
        streams = None if batch is None else arguments.whole_number(batch, "batch", 0)
        state = State(self._rec, streams)
        self._bound.restart(state._block)
        if values is not None:
            state._assign(values)
        return state

    def reset(self, state: State, rows: Any = None) -> None:
        """Puts all streams, or those in `rows`, back to the initial state."""
        self._check(state)
        chosen = slice(None) if rows is None else state._rows(rows)
        with state._workspace.lock.changing(whole=rows is None):
            self._bound.restart(state._block, chosen)

    def warm(self, batch: int | None = None, threads: int = 1) -> None:
        """Compiles now all that `init`, `step`, `run` and `advance` can need later.

        That holds for one stream and any batch of up to `batch`, on up to `threads` threads.
        """
        streams = 1 if batch is None else arguments.whole_number(batch, "batch", 0)
        threads = arguments.thread_count(threads)
        self._bound.warm(streams, threads)
        self._ragged.warm(streams, threads)

    def step(self, state: State, *inputs: Any, out: Any = None, threads: int = 1) -> np.ndarray:
        """Advances `state` by one token and returns its output row, or `[B, w]` for a batch."""
        try:
            stepper = state._steppers[self if threads is _ONE else (self, type(threads), threads)]
        except (KeyError, AttributeError, TypeError):
            stepper = None
        if stepper is None:
            stepper = self._new_stepper(state, threads)
        if out is None:
            out = np.empty(state._row_shape, self._dtype)
        if stepper(inputs, out):
            return out
        return self._step_converted(stepper, state, inputs, out, threads)

    def run(
        self,
        state: State,
        *inputs: Any,
        out: Any = None,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        offsets: Any = None,
        reverse: bool = False,
        threads: int = 1,
    ) -> np.ndarray:
        """Advances `state` over `[T, w]` inputs, or `[B, T, w]` for a batch, and returns the rows.

        A stream skips the tokens past `lengths[b]` and those where `mask` is False: they are not
        read, and their rows are 0. Its state restarts before a token where `reset` is True. With
        `offsets`, inputs are `[N, w]` and stream `b` has the rows `offsets[b]:offsets[b + 1]`.
        With `reverse`, each stream starts from its last token. An input that is a number or one
        row, beside a sequence, is held at that value.
        """
        self._check(state)
        plain = lengths is mask is reset is offsets is None and reverse is False
        if plain and threads is _ONE and (count := _tokens_at_a_glance(state, inputs)):
            runner = state._runners.get(self) or self._new_runner(state)
            if count <= runner.most:
                shape = (*state._leading, count, state._row_shape[-1])
                rows = _new_array(shape, self._dtype) if out is None else out
                if runner.launch((*inputs, count), rows):
                    return rows
        given = Selection(lengths, mask, reset, offsets, reverse)
        leading, work = sequences.checked(self._core, state.batch, inputs, threads, given)
        return self._run(state, work, out, leading)

    def advance(
        self,
        state: State,
        *inputs: Any,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        offsets: Any = None,
        reverse: bool = False,
        threads: int = 1,
    ) -> None:
        """Advances the state over many tokens, with the arguments of `run`, and keeps no rows."""
        self._check(state)
        given = Selection(lengths, mask, reset, offsets, reverse)
        _, work = sequences.checked(self._core, state.batch, inputs, threads, given)
        self._compute(state, work, {})

    def trace(
        self,
        state: State,
        *inputs: Any,
        names: Iterable[str] | None = None,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        offsets: Any = None,
        reverse: bool = False,
    ) -> dict[str, np.ndarray]:
        """Runs many tokens, and returns each let, each state after the token, and the readout.

        The arrays are `[T, *shape]`, or `[B, T, *shape]` for a batch. `names` picks some of them.
        """
        self._check(state)
        node, given = self._core.node, Selection(lengths, mask, reset, offsets, reverse)
        leading, work = sequences.checked(self._core, state.batch, inputs, 1, given)
        targets = (a.target for a in (*node.lets, *node.updates, *node.parts, node.readout))
        computed = {t.name: t for t in targets if HIDDEN not in t.name and not t.is_integer}
        chosen = arguments.names_among(
            names, "names", computed, "a let, a state or a readout of floats"
        )
        outs = {name: self._new_rows(work, computed[name].numel) for name in chosen}
        self._compute(state, work, outs)
        return {name: rows.reshape(leading + computed[name].shape) for name, rows in outs.items()}

    def vjp(
        self,
        state: State | None,
        *inputs: Any,
        lengths: Any = None,
        mask: Any = None,
        reset: Any = None,
        offsets: Any = None,
        reverse: bool = False,
        threads: int = 1,
        wrt: Iterable[str] | None = None,
    ) -> tuple[np.ndarray, State, Callable[..., gradients.Gradients]]:
        """Returns the rows of `run`, the final state and `pullback(dy, dstate=None)`.

        `state` is left alone; None starts from the `init` bodies and differentiates through them.
        The pullback reads `inputs` again, and refuses to run if they have changed.
        """
        request = gradients.Request(self._core, self._application, self._weights.shapes, wrt)
        if state is None:
            final = self.init(batch=gradients.batch_of(self._core, inputs, offsets))
        else:
            self._check(state)
            final = state.copy()
        given = Selection(lengths, mask, reset, offsets, reverse)
        leading, work = sequences.checked(self._core, final.batch, inputs, threads, given)
        rows = self._new_rows(work, final._row_shape[-1])
        asked = rows, request.wanted, state is None
        with final._changing(0, self._checks_guards):
            if isinstance(work, Ragged):
                pullback = self._ragged.vjp(final._block, work, *asked)
            else:
                _clear_padding(rows, work)
                pullback = self._bound.vjp(final._block, work, *asked)
        checked = request.checked(pullback, work.rows, final.batch, leading, rows.shape)
        return rows.reshape(*leading, rows.shape[-1]), final, checked

    def save(self, path: str | os.PathLike[str], state: State | None = None) -> None:
        """Writes the node, the weights and optionally a state, for `recir.load_checkpoint`."""
        self._save(path, state, {})

    def _save(
        self, path: str | os.PathLike[str], state: State | None, prose: dict[str, Any]
    ) -> None:
        batch, values = None, {}
        if state is not None:
            self._check_node(state)
            batch, values = state.batch, state.to_dict()
        saving.save(
            path, self._core, batch, values, self._application, self._weights.stored(), prose
        )

    def export(
        self,
        folder: str | os.PathLike[str],
        name: str = "model",
        *,
        weights: str = "embedded",
        target: str = "native",
    ) -> tuple[Path, ...]:
        """Writes `name.h` and `name.c`, and returns the paths of all that it writes.

        With `weights="external"` the weights go to `name.weights`. The `target` "scalar" is ISO C
        for small machines, and "wasm" adds `name.js` for a web page.
        """
        layer = self._core, self._bound, self._application
        return exporting.layer_files(*layer, folder, name, weights, target)

    def _check_node(self, state: State) -> None:
        if not isinstance(state, State):
            raise UsageError(f"expected a State from `layer.init()`, not {type(state).__name__}")
        if state._core.fingerprint != self._core.fingerprint:
            raise UsageError(
                "this state belongs to another recurrence; if it means the same there, "
                "move it with `layer.init(values=state.to_dict(), batch=state.batch)`"
            )

    def _check(self, state: State) -> None:
        if type(state) is State and state._core is self._core:
            return
        self._check_node(state)
        if state._core.engine.state_format != self._core.engine.state_format:
            raise UsageError(
                "this state is laid out for another backend or schedule; "
                "move it with `layer.init(values=state.to_dict(), batch=state.batch)`"
            )

    def _new_stepper(self, state: State, threads: Any) -> Stepper:
        """The state keeps it for the next call."""
        self._check(state)
        bound, count = self._bound, arguments.thread_count(threads)
        memory = state._block, state.batch, state._workspace, self._core.input_ranges
        stepper = bound.stepper(*memory) if count == 1 else bound.threaded_stepper(*memory, count)
        key = self if threads is _ONE else (self, type(threads), threads)
        if self._checks_guards:
            stepper = state._checking_guards(stepper, is_step=True)
        return _keep(state._steppers, key, stepper)

    def _new_runner(self, state: State) -> Runner:
        """The state keeps it for the next call."""
        launch, most = self._bound.runner(
            state._block, state.batch, state._workspace, self._core.input_ranges
        )
        if self._checks_guards:
            launch = state._checking_guards(launch, is_step=False)
        return _keep(state._runners, self, Runner(launch, most))

    def _without_guard_checks(self) -> Layer[RecurrenceT]:
        twin: Layer[RecurrenceT] = object.__new__(Layer)
        for name in set(Layer.__slots__) - {"__weakref__"}:
            setattr(twin, name, getattr(self, name))
        twin._checks_guards = False
        return twin

    def _step_converted(
        self, stepper: Stepper, state: State, inputs: tuple[Any, ...], out: Any, threads: int
    ) -> np.ndarray:
        given = arguments.input_rows(self._core.node, inputs, self._dtype, state.batch, timed=False)
        tokens, leading = arguments.tokens_of(given, None, threads), state._leading
        sequences.require_ranges(self._core, tokens)
        if not is_pandas(out):
            view = arguments.output_view(out, self._core.node.readout.target, leading, self._dtype)
            row = np.empty(state._row_shape, self._dtype)
            if stepper(tuple(rows.reshape(*leading, rows.shape[2]) for rows in tokens.rows), row):
                view[...] = row.reshape(view.shape)
                return out
        return self._run(state, tokens, out, leading)

    def _new_rows(self, work: Tokens | Ragged, width: int) -> np.ndarray:
        return _new_array((*work.rows[0].shape[:-1], width), self._dtype)

    def _run(
        self, state: State, work: Tokens | Ragged, out: Any, leading: tuple[int, ...]
    ) -> np.ndarray:
        readout, width = self._core.node.readout.target, state._row_shape[-1]
        if is_pandas(out):
            stand_in = arguments.stand_in(out, readout, leading, self._dtype)
            out.iloc[:] = self._run(state, work, stand_in, leading)
            return out
        view = None if out is None else arguments.output_view(out, readout, leading, self._dtype)
        direct = view is not None and arguments.is_direct(view, work.rows)
        if view is not None and direct:
            rows = view.reshape(*work.rows[0].shape[:-1], width)
        else:
            rows = self._new_rows(work, width)
        self._compute(state, work, {readout.name: rows})
        if view is None:
            return rows.reshape(*leading, width)
        if not direct:
            view[...] = rows.reshape(view.shape)
        return out

    def _compute(self, state: State, work: Tokens | Ragged, outs: Arrays) -> None:
        with state._changing(work.count, self._checks_guards):
            if isinstance(work, Ragged):
                self._ragged.run(state._block, work, outs, state._workspace)
            else:
                self._bound.compute(state._block, work, outs, state._workspace)
                for rows in outs.values():
                    _clear_padding(rows, work)

    def __reduce__(self) -> tuple[Any, ...]:
        return Layer, (self._rec, self._weights.stored(), self._application)

    def __repr__(self) -> str:
        return f"<Layer of {self._rec!r}>"


def _keep(kept: dict[object, _T], key: object, made: _T) -> _T:
    if len(kept) >= _LAYERS_PER_STATE:
        kept.clear()
    kept[key] = made
    return made


def _tokens_at_a_glance(state: State, inputs: tuple[Any, ...]) -> int:
    """How many tokens there are if the inputs are as they should be; 0 if it is hard to say."""
    axis, first = len(state._leading), inputs[0] if inputs else None
    return first.shape[axis] if type(first) is np.ndarray and first.ndim > axis else 0


def _clear_padding(rows: np.ndarray, tokens: Tokens) -> None:
    count = tokens.count
    for stream, length in enumerate(tokens.lengths):
        if length < count:
            rows[stream, length:] = 0


def _new_array(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape)
    return (np.empty if size < _WORTH_ALIGNING else aligned_empty)(size, dtype).reshape(shape)
