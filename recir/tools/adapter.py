"""The JSON Lines protocol through which the keramos conformance runner drives an engine."""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO, Any

from recir._version import __version__
from recir.api.arguments import whole_number
from recir.errors import LimitError, RecirError, UsageError
from recir.frontends import language
from recir.tools.conformance.evaluation import (
    Options,
    Unsupported,
    evaluation_of,
)
from recir.tools.conformance.hex_tensors import encode, encode_all, members_of
from recir.tools.conformance.refusals import reason_to_refuse
from recir.tools.conformance.results import dequantized, digest_of
from recir.tools.conformance.session import STEPS, Session

Json = dict[str, Any]
_Method = Callable[[Json], Json]


def serve(requests: Iterable[bytes], replies: IO[str], options: Options) -> None:
    methods = _Adapter(options).methods
    for line in requests:
        if line.strip():
            identity, answer = _id_of(line), _answer(line, methods)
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


def _answer(line: bytes, methods: dict[str, _Method]) -> Json:
    try:
        request = language.parse_json(line, "the request")
        if not isinstance(request, dict) or not isinstance(request.get("method"), str):
            raise UsageError('a request is an object with "id", "method" and "params"')
        method = methods.get(request["method"])
        if method is None:
            raise Unsupported(f"recir has no method {request['method']!r}")
        return {"result": method(members_of(request.get("params"), "params"))}
    except (Unsupported, LimitError) as reason:
        return {"skip": str(reason)}
    except RecirError as error:
        return {"error": str(error)}
    except Exception as error:
        # The runner waits for a line, and the cases after this one deserve their turn.
        traceback.print_exc()
        return {"error": f"internal error: {error!r}"}


class _Adapter:
    def __init__(self, options: Options) -> None:
        self._options, self._numbers = options, count(1)
        self._sessions: dict[str, Session] = {}
        self.methods: dict[str, _Method] = {
            "hello": self._hello,
            "run_node": self._run_node,
            "run_node_grad": self._run_node_grad,
            "check": _check,
            "open": self._open,
            **{method: partial(self._step, method) for method in STEPS},
            "close": self._close,
            "dequantize": _dequantize,
            "digest": digest_of,
        }

    def _hello(self, params: Json) -> Json:
        return {
            "engine": "recir",
            "version": __version__,
            "backend": "cpu",
            "exact": True,
            "profiles": ["core", "thirdparty", "recurrence"],
            "methods": list(self.methods),
            "spec": "1.6",
        }

    def _run_node(self, params: Json) -> Json:
        evaluation = evaluation_of(params, self._options)
        slot, given = evaluation.for_slot(params.get("state"), "state")
        state = evaluation.start(given.get("decl"), given.get("tensors"))
        outputs, tensors = evaluation.outputs(evaluation.run(state)), evaluation.slot_tensors(state)
        return {
            "outputs": {name or "out": encode_all(rows) for name, rows in outputs.items()},
            "state": {slot: encode_all(tensors)} if tensors else {},
        }

    def _run_node_grad(self, params: Json) -> Json:
        evaluation = evaluation_of(params, self._options)
        return {"grads": encode_all(evaluation.gradients(params.get("out_grad")))}

    def _open(self, params: Json) -> Json:
        gguf, ir = _path(params, "gguf"), _path(params, "ir")
        session = Session(gguf, ir, params.get("evict"), self._options)
        name, model = f"s{next(self._numbers)}", session.model
        self._sessions[name] = session
        sizes = {"vocab": model.vocab, "applications": model.applications, "state_k": 0}
        return {"session": name, **sizes}

    def _step(self, method: str, params: Json) -> Json:
        return encode_all(self._sessions[self._session(params)].step(method, params))

    def _close(self, params: Json) -> Json:
        del self._sessions[self._session(params)]
        return {}

    def _session(self, params: Json) -> str:
        session = params.get("session")
        if not isinstance(session, str) or session not in self._sessions:
            raise UsageError(f"there is no open session {session!r}")
        return session


def _check(params: Json) -> Json:
    message = reason_to_refuse(_path(params, "gguf"), _path(params, "ir"))
    return {"accepted": True} if message is None else {"accepted": False, "message": message}


def _dequantize(params: Json) -> Json:
    return {"values": encode(dequantized(params, whole_number(params.get("n"), "n", 0)))}


def _path(params: Json, key: str) -> Path | None:
    value = params.get(key)
    if not isinstance(value, str | None):
        raise UsageError(f"{key} must be a path or null")
    return None if value is None else Path(value)
