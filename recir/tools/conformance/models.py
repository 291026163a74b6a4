"""Model cases and traces. Each function returns what is wrong, or None."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from recir.api.arguments import whole_numbers
from recir.errors import UsageError
from recir.formats.arrays import as_float32
from recir.tools.conformance.compare import difference
from recir.tools.conformance.evaluation import Options
from recir.tools.conformance.hex_tensors import decode, members_of
from recir.tools.conformance.paths import needed
from recir.tools.conformance.results import tolerance_of
from recir.tools.conformance.session import Session


def model_fault(case: dict[str, Any], folder: Path, options: Options) -> str | None:
    prompts, tol = _objects(case, "prompts"), tolerance_of(case, "ROUNDING")
    session = _opened(case, folder, options)
    banned = whole_numbers(case.get("banned", []), "banned")
    for number, prompt in enumerate(prompts):
        if fault := _prompt_fault(session, prompt, banned, tol):
            return f"prompt {number}: {fault}"
    return None


def trace_fault(case: dict[str, Any], folder: Path, options: Options) -> str | None:
    steps, expected = _objects(case, "steps"), _objects(case, "expect")
    if len(steps) != len(expected):
        raise UsageError(f"the case has {len(steps)} steps, and expects {len(expected)}")
    session, tol = _opened(case, folder, options), tolerance_of(case, "ROUNDING")
    for number, (step, wanted) in enumerate(zip(steps, expected, strict=True)):
        reports = [name for name in wanted if name != "len"]
        found = session.step(step.get("method"), step | {"report": reports})
        for name in wanted:
            faults = _differences(found[name], wanted[name], tol, name)
            if name in ("kv_rows", "kv_positions"):
                faults = _unallowed(found[name], wanted[name], session.windowed_slots(), name)
            for fault in faults:
                return f"step {number} ({step['method']}): {fault}"
    return None


def _opened(case: dict[str, Any], folder: Path, options: Options) -> Session:
    if not isinstance(case["model"], str):
        raise UsageError("model must be the path of a folder")
    gguf = needed(f"{case['model']}/{PurePosixPath(case['model']).name}.gguf", folder)
    return Session(gguf, needed(case.get("ir"), folder), case.get("evict"), options)


def _objects(case: dict[str, Any], key: str) -> list[dict[str, Any]]:
    if not isinstance(case.get(key), list) or not case[key]:
        raise UsageError(f"{key} must list one or more objects")
    return [members_of(item, f"each of {key}") for item in case[key]]


def _prompt_fault(
    session: Session, prompt: dict[str, Any], banned: np.ndarray, tol: float | None
) -> str | None:
    ids, continuation, argmax = (
        whole_numbers(prompt.get(key), key) for key in ("ids", "continuation", "argmax")
    )
    model = session.model_for(len(ids) + len(continuation) - 1)
    if not len(continuation) or not 0 <= continuation[-1] < model.vocab:
        raise UsageError("continuation must list one or more ids of the model")
    state = model.init()
    decoded = [model.prefill(state, ids), *(model.step(state, each) for each in continuation[:-1])]
    rows = model.run(model.init(), [*ids, *continuation[:-1]])[len(ids) - 1 :]
    with np.errstate(all="ignore"):
        shifted = rows.astype(np.float64) - rows.max(axis=1, keepdims=True)
        chosen = shifted[np.arange(len(rows)), continuation] - np.log(np.exp(shifted).sum(axis=1))
    expected = as_float32(prompt.get("logprobs"), "logprobs")
    if fault := difference(chosen.astype(np.float32), expected, tol):
        return f"logprobs: {fault}"
    best = np.where(np.isin(np.arange(model.vocab), banned), -np.inf, rows).argmax(axis=1)
    if best.tolist() != argmax.tolist():
        return f"argmax is {best.tolist()}, expected {argmax.tolist()}"
    fault = difference(np.array(decoded), rows, None, per_token=True)
    return fault and f"decode against prefill: {fault}"


def _unallowed(
    found: dict[str, list[Any]], allowed: Any, free: set[str], what: str
) -> Iterator[str]:
    """A case lists what each application of a slot may hold. The slots in `free` may hold more."""
    allowed = members_of(allowed, what)
    for slot in sorted((found.keys() | allowed.keys()) - free):
        held, choices = found.get(slot, []), allowed.get(slot)
        fits = isinstance(choices, list) and len(choices) == len(held)
        if not fits or not all(
            type(c) is list and h in c for h, c in zip(held, choices, strict=True)
        ):  # type: ignore[arg-type]
            yield f"{what}.{slot} is {held}, expected one each of {choices!r:.60}"


def _differences(found: Any, expected: Any, tol: float | None, what: str) -> Iterator[str]:
    if isinstance(found, np.ndarray):
        if fault := difference(found, decode(expected, what), tol, per_token=what == "logits"):
            yield f"{what}: {fault}"
    elif isinstance(found, dict) and isinstance(expected, dict) and found.keys() == expected.keys():
        for key, member in found.items():
            yield from _differences(member, expected[key], tol, f"{what}.{key}")
    elif isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        for number, item in enumerate(found):
            yield from _differences(item, expected[number], tol, f"{what}[{number}]")
    elif isinstance(found, dict | list):
        yield f"{what} has other members than expected"
    elif found != expected:
        yield f"{what} is {found}, expected {expected!r:.60}"
