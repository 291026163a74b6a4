"""The JSON Lines protocol through which the keramos conformance runner drives an engine."""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from recir import documents, frontend
from recir._version import __version__
from recir.conformance.evaluation import Evaluation, Unsupported
from recir.conformance.hex_tensors import decode_all, encode, members_of
from recir.errors import LimitError, RecirError, SpecError, UsageError

Json = dict[str, Any]
Options = Mapping[str, Any]  # those of `recir.compile`


def serve(requests: Iterable[bytes], replies: IO[str], options: Options) -> None:
    for line in requests:
        if line.strip():
            identity, answer = _id_of(line), _answer(line, options)
            if identity is None and "skip" in answer:  # no request, so there is nothing to skip
                answer = {"error": answer["skip"]}
            print(json.dumps({"id": identity, **answer}), file=replies, flush=True)


def _id_of(line: bytes) -> Any:
    """Read leniently, so that a request which breaks a rule or a limit still gets its id back."""
    with suppress(ValueError, RecursionError, AttributeError):
        identity = json.loads(line).get("id")
        json.dumps(identity, allow_nan=False)
        return identity
    return None


def _answer(line: bytes, options: Options) -> Json:
    try:
        request = frontend.parse_json(line, "the request")
        if not isinstance(request, dict) or not isinstance(request.get("method"), str):
            raise UsageError('a request is an object with "id", "method" and "params"')
        method = _METHODS.get(request["method"])
        if method is None:
            raise Unsupported(f"recir has no method {request['method']!r}")
        return {"result": method(members_of(request.get("params"), "params"), options)}
    except (Unsupported, LimitError) as reason:
        return {"skip": str(reason)}
    except RecirError as error:
        return {"error": str(error)}
    except Exception as error:
        # The runner waits for a line, and the cases after this one deserve their turn.
        traceback.print_exc()
        return {"error": f"internal error: {error!r}"}


def _hello(params: Json, options: Options) -> Json:
    return {
        "engine": "recir",
        "version": __version__,
        "backend": "cpu",
        "exact": True,
        "profiles": ["recurrence"],
        "methods": list(_METHODS),
        "spec": "1.6",
    }


def _run_node(params: Json, options: Options) -> Json:
    evaluation = Evaluation(params, options)
    slot, given = evaluation.for_slot(params.get("state"), "state")
    if given.get("decl") is not None:
        for fault in frontend.slot_diagnostics(evaluation.node, given["decl"]):
            raise SpecError(fault)
    state = evaluation.layer.init(decode_all(given.get("tensors"), "the state's tensors"))
    rows = evaluation.run(state)
    return {
        "outputs": {evaluation.node.out or "out": encode(rows)},
        "state": {slot: {name: encode(values) for name, values in state.to_dict().items()}},
    }


def _run_node_grad(params: Json, options: Options) -> Json:
    gradients = Evaluation(params, options).gradients(params.get("out_grad"))
    return {"grads": {name: encode(gradient) for name, gradient in gradients.items()}}


def _check(params: Json, options: Options) -> Json:
    gguf, ir = (_path(params, key) for key in ("gguf", "ir"))
    if gguf is None and ir is None:
        raise UsageError("check needs the path of a gguf or an ir file")
    findings = documents.diagnose(gguf) if ir is None else documents.diagnose(ir, gguf)
    for finding in findings:
        if finding.rule is not None:
            return {"accepted": False, "message": finding.message}
        if finding.severity == "error":
            raise Unsupported(finding.message)
    raise Unsupported("its recurrences break no rule, and recir does not check other ops")


def _path(params: Json, key: str) -> Path | None:
    value = params.get(key)
    if not isinstance(value, str | None):
        raise UsageError(f"{key} must be a path or null")
    return None if value is None else Path(value)


_METHODS: dict[str, Callable[[Json, Options], Json]] = {
    "hello": _hello,
    "run_node": _run_node,
    "run_node_grad": _run_node_grad,
    "check": _check,
}
