import io
import json

import numpy as np
import pytest
from command_line import (
    REFERENCE,
    ROWS,
    SLOT,
    SUMS,
    W,
    X,
    document,
    process,
    request,
    saved,
    tensor,
)
from gguf_files import write_gguf

import recir
from recir.adapter import serve


def replies(*lines):
    out = io.StringIO()
    serve(lines, out, {"backend": "reference"})
    return [json.loads(line) for line in out.getvalue().splitlines()]


def line(method, params=None, identity=7):
    return json.dumps({"id": identity, "method": method, "params": params}).encode() + b"\n"


def ask(method, params=None):
    (reply,) = replies(line(method, params))
    assert reply.pop("id") == 7 and len(reply) == 1
    return reply


def test_hello():
    assert ask("hello")["result"] == {
        "engine": "recir",
        "version": recir.__version__,
        "backend": "cpu",
        "exact": True,
        "profiles": ["recurrence"],
        "methods": ["hello", "run_node", "run_node_grad", "check"],
        "spec": "1.6",
    }


def test_run_node_from_the_start_and_from_a_given_state():
    assert ask("run_node", request(state=None))["result"] == {
        "outputs": {"ys": tensor(ROWS)},
        "state": {"mem": {"s": tensor(ROWS[-1])}},
    }
    state = {"mem": {"decl": SLOT, "tensors": {"s": tensor(ROWS[1])}}}
    result = ask("run_node", request(inputs={"xs": tensor(X[2:])}, state=state))["result"]
    assert result["outputs"] == {"ys": tensor(ROWS[2:])}


def test_run_node_without_tokens():
    result = ask("run_node", request(inputs={"xs": tensor(X[:0])}))["result"]
    assert result["outputs"] == {"ys": {"shape": [0, 3], "f32": ""}}


def test_run_node_grad():
    later_tokens = np.float32([[4], [3], [2], [1]])
    assert ask("run_node_grad", request(out_grad=tensor(np.ones((4, 3)))))["result"] == {
        "grads": {"xs": tensor(later_tokens * W), "blk.0.w": tensor((later_tokens * X).sum(0))}
    }


@pytest.mark.parametrize(
    ("method", "params", "kind", "words"),
    [
        ("generate", {}, "skip", "generate"),
        ("run_node", request(node={"op": "rmsnorm"}), "skip", "rmsnorm"),
        ("run_node_grad", request(node={"op": "linear"}), "skip", "linear"),
        ("run_node", request(node=SUMS | {"index": {"i": 2**25}}), "skip", "limit"),
        ("run_node", request(node=SUMS | {"tensor_index": "application"}), "error", "rule 19"),
        ("run_node", request(weights={}), "error", "rule 25"),
        ("run_node", request(inputs={"xs": tensor(X.T)}), "error", "rule 34"),
        ("run_node", request(state={"mem": {"decl": SLOT | {"op": "gla"}}}), "error", "rule 33"),
        ("run_node", request(state={"other": {}}), "error", "'mem'"),
        ("run_node", [], "error", "params"),
        ("run_node_grad", request(), "error", "out_grad"),
        ("check", {"gguf": None, "ir": None}, "error", "path"),
    ],
)
def test_skips_and_errors(method, params, kind, words):
    assert words in ask(method, params)[kind]


def test_check_refuses_a_broken_rule_and_skips_the_rest(tmp_path):
    gguf = str(tmp_path / "model.gguf")
    write_gguf(gguf, {"blk.0.w": W, "blk.1.w": W}, document(SUMS))
    assert "other ops" in ask("check", {"gguf": gguf, "ir": None})["skip"]
    ir = str(saved(tmp_path / "three.ir.json", document(SUMS, repeat=3)))
    assert "skip" in ask("check", {"gguf": None, "ir": ir})
    result = ask("check", {"gguf": gguf, "ir": ir})["result"]
    assert result["accepted"] is False and result["message"].startswith("IR_SPEC 3.7 (rule 25)")


def test_a_malformed_line_gets_an_error_and_the_loop_goes_on():
    bad = [
        b"{",
        b"\xff\xfe\x00",
        b"[1]",
        b"[" * 10**5,
        b'{"id": NaN}',
        b'{"id": 3, "a": 1, "a": 2}',
    ]
    *errors, last = replies(*bad, b"\r\n", line("hello", identity="end"))
    assert [sorted(reply) for reply in errors] == [["error", "id"]] * len(bad)
    assert [reply["id"] for reply in errors] == [None] * 5 + [3]
    assert last["id"] == "end" and "result" in last


def test_each_reply_arrives_before_the_next_request_is_sent():
    with process("adapter", *REFERENCE) as adapter:
        for identity in range(2):
            adapter.stdin.write(line("run_node", request(), identity))
            adapter.stdin.flush()
            reply = json.loads(adapter.stdout.readline())
            assert (reply["id"], reply["result"]["outputs"]["ys"]) == (identity, tensor(ROWS))
        assert adapter.communicate() == (b"", b"")
    assert adapter.returncode == 0
