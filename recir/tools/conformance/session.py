"""One sequence of a model, as a trace case or an adapter session drives it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from recir.api.arguments import whole_number
from recir.api.state import State
from recir.documents import Model
from recir.documents.capacity import most_tokens, switching_lengths
from recir.documents.loading import model_of, runnable
from recir.documents.signatures import entries_of, in_application
from recir.documents.sources import open_model
from recir.errors import UsageError
from recir.tools.conformance.evaluation import Options, Unsupported

STEPS = ("forward", "truncate", "snapshot", "restore")
_REPORTS = ("logits", "recurrent", "kv_rows", "kv_positions", "depth")


class _Point(NamedTuple):
    ids: list[int]
    model: Model
    state: State


class Session:
    """A model and the ids that it has been given so far.

    IR_SPEC picks the factors of a `rope` by the sequence's length, while a compiled model picks
    them by its `ctx`. So each set of factors has its own model, and the ids are run again whenever
    the length calls for another.
    """

    def __init__(self, gguf: Path | None, ir: Any, evict: Any, options: Options) -> None:
        if gguf is None:
            raise UsageError("a model needs the path of a gguf file")
        self._source = open_model(gguf) if ir is None else open_model(ir, gguf)
        self._options = dict(options)
        self._switches = switching_lengths(runnable(self._source)[0])
        self.model = model_of(self._source, None, self._options, spec_only=True)
        self._models = {self.model.ctx: self.model}
        if evict:
            raise UsageError("evict is set, and the document declares no eviction")
        self._now = _Point([], self.model, self.model.init())
        self._snapshots: dict[str, _Point] = {}

    def model_for(self, length: int) -> Model:
        most = most_tokens(self._source.document)
        if not self.model.ctx < length <= most:
            return self.model
        doubled = 1 << length.bit_length()
        ctx = min(each for each in (*self._switches, most, doubled) if each >= length)
        if ctx not in self._models:
            self._models[ctx] = model_of(self._source, ctx, self._options, spec_only=True)
        return self._models[ctx]

    def step(self, method: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        """The length and the reports that `params` asks for. An error changes nothing."""
        if method not in STEPS:
            raise Unsupported(f"recir has no method {method!r}")
        wanted, available = _reports(method, params.get("report")), dict[str, Any](depth=[])
        if method == "forward":
            available["logits"] = self._forward(params.get("ids"))
        elif method == "truncate":
            if (length := whole_number(params.get("n"), "n", 0)) > len(self._now.ids):
                raise UsageError(f"cannot cut {len(self._now.ids)} tokens to {length}")
            self._now = _run(self.model_for(length), self._now.ids[:length])
        elif not isinstance(tag := params.get("tag"), str):
            raise UsageError("tag must be a string")
        elif method == "snapshot":
            self._snapshots[tag] = self._now._replace(state=self._now.state.copy())
        elif saved := self._snapshots.get(tag):
            self._now = saved._replace(state=saved.state.copy())
        else:
            raise UsageError(f"there is no snapshot {tag!r}")
        ids, model, state = self._now
        if "recurrent" in wanted:
            available["recurrent"] = model.slots(state)
        if {"kv_rows", "kv_positions"} & set(wanted):
            available["kv_positions"] = held = self._cached(model.position(state))
            available["kv_rows"] = {slot: list(map(len, each)) for slot, each in held.items()}
        return {"len": len(ids), **{name: available[name] for name in wanted}}

    def windowed_slots(self) -> set[str]:
        return {slot["name"] for slot in self._kv_slots() if any(entries_of(slot["window"]))}

    def _kv_slots(self) -> list[dict[str, Any]]:
        slots = self._source.document["block"].get("state", [])
        return [slot for slot in slots if slot["kind"] == "kv"]

    def _cached(self, length: int) -> dict[str, list[list[int]]]:
        """The positions that each `kv` slot holds, which are those that the next token sees."""

        def held(slot: dict[str, Any], application: int) -> list[int]:
            window, sinks = (in_application(slot[key], application) for key in ("window", "sinks"))
            return [j for j in range(length) if not window or j < sinks or j > length - window]

        applications = range(self.model.applications)
        return {slot["name"]: [held(slot, n) for n in applications] for slot in self._kv_slots()}

    def _forward(self, ids: Any) -> Any:
        if not isinstance(ids, list) or not ids or not all(type(each) is int for each in ids):
            raise UsageError("ids must list one or more integers")
        before = self._now
        every = before.ids + ids  # a snapshot may hold the old list
        if (model := self.model_for(len(every))) is not before.model:
            before = _run(model, before.ids) if len(every) <= model.ctx else before
        logits = before.model.run(before.state, ids)
        self._now = before._replace(ids=every)
        return logits


def _run(model: Model, ids: list[int]) -> _Point:
    state = model.init()
    if ids:
        model.prefill(state, ids)
    return _Point(ids, model, state)


def _reports(method: str, names: Any) -> list[str]:
    if not isinstance(names, list | None):
        raise UsageError("report must be a list of names")
    for name in names or ():
        if name not in _REPORTS:
            raise Unsupported(f"recir has no report {name!r}")
        if name == "logits" and method != "forward":
            raise UsageError("only forward reports logits")
    return names or []
