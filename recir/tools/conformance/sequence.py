"""One sequence of a model, as a trace case or an adapter session drives it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from recir.api.arguments import whole_number
from recir.api.state import State
from recir.documents import load_model
from recir.errors import UsageError
from recir.tools.conformance.evaluation import Options, Unsupported

STEPS = ("forward", "truncate", "snapshot", "restore")
# What a model without attention or depth routing has to report.
_EMPTY_REPORTS: dict[str, Any] = {"kv_rows": {}, "kv_positions": {}, "depth": []}


class Sequence:
    def __init__(self, gguf: Path | None, ir: Any, evict: Any, options: Options) -> None:
        if gguf is None:
            raise UsageError("a model needs the path of a gguf file")
        self.model = load_model(gguf, **options) if ir is None else load_model(ir, gguf, **options)
        if evict:
            raise UsageError("evict is set, and the document declares no eviction")
        self._ids: list[int] = []
        self._state = self.model.init()
        self._snapshots: dict[str, tuple[list[int], State]] = {}

    def step(self, method: Any, params: Mapping[str, Any]) -> dict[str, Any]:
        """The length and the reports that `params` asks for. An error changes nothing."""
        if method not in STEPS:
            raise Unsupported(f"recir has no method {method!r}")
        wanted, available = _reports(method, params.get("report")), dict(_EMPTY_REPORTS)
        if method == "forward":
            available["logits"] = self._forward(params.get("ids"))
        elif method == "truncate":
            self._truncate(whole_number(params.get("n"), "n", 0))
        elif not isinstance(tag := params.get("tag"), str):
            raise UsageError("tag must be a string")
        elif method == "snapshot":
            self._snapshots[tag] = self._ids, self._state.copy()
        elif tag in self._snapshots:
            self._ids, self._state = self._snapshots[tag][0], self._snapshots[tag][1].copy()
        else:
            raise UsageError(f"there is no snapshot {tag!r}")
        if "recurrent" in wanted:
            available["recurrent"] = self.model.slots(self._state)
        return {"len": len(self._ids), **{name: available[name] for name in wanted}}

    def _forward(self, ids: Any) -> Any:
        if not isinstance(ids, list) or not ids or not all(type(each) is int for each in ids):
            raise UsageError("ids must list one or more integers")
        logits = self.model.run(self._state, ids)
        self._ids = self._ids + ids  # a snapshot may hold the old list
        return logits

    def _truncate(self, length: int) -> None:
        if length > len(self._ids):
            raise UsageError(f"cannot cut {len(self._ids)} tokens to {length}")
        ids, state = self._ids[:length], self.model.init()
        if ids:
            self.model.prefill(state, ids)
        self._ids, self._state = ids, state


def _reports(method: str, names: Any) -> list[str]:
    if not isinstance(names, list | None):
        raise UsageError("report must be a list of names")
    for name in names or ():
        if name not in ("logits", "recurrent", *_EMPTY_REPORTS):
            raise Unsupported(f"recir has no report {name!r}")
        if name == "logits" and method != "forward":
            raise UsageError("only forward reports logits")
    return names or []
