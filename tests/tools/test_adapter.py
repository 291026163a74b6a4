import hashlib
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
    process,
    request,
    saved,
    tensor,
)
from model_files import write_document, write_model
from plain_documents import run_document
from sample_documents import edited, node, slot, small

import recir
from recir.tools.adapter import serve
from recir.tools.conformance.hex_tensors import decode

LOOKUP = node("embedding", "tokens", "x", weight="blk.0.w") | {"_": "one row"}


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
        "profiles": ["core", "thirdparty", "recurrence"],
        "methods": [
            *("hello", "run_node", "run_node_grad", "check", "open", "forward", "truncate"),
            *("snapshot", "restore", "close", "dequantize", "digest"),
        ],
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
        ("run_node", request(node={"op": "depth_route"}), "skip", "depth_route"),
        ("run_node", request(node={"op": "rmsnorm"}), "error", "rule 8"),
        ("run_node", request(node=SUMS | {"dialect": "recir-1"}), "error", "rule 4"),
        ("run_node", request(node=LOOKUP, inputs={"tokens": [3]}), "error", "out of range"),
        ("forward", {"session": "s1", "ids": [1]}, "error", "no open session"),
        ("dequantize", {"type": "Q8_0", "n": 32, "bytes": "00"}, "error", "34 bytes"),
        ("run_node_grad", request(node={"op": "linear"}), "error", "rule 8"),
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


def test_run_node_of_another_op_from_a_given_state():
    conv = node("conv1d_causal", "xs", "ys", state="past", channels=3, kernel=2, weight="w")
    given = {"decl": slot("past", "conv1d_causal", x=[1, 3]), "tensors": {"x": tensor(X[:1])}}
    params = {
        "node": conv,
        "inputs": {"xs": tensor(X[1:])},
        "weights": {"w": tensor(np.ones((3, 2)))},
    }
    assert ask("run_node", params | {"state": {"past": given}})["result"] == {
        "outputs": {"ys": tensor(X[1:] + X[:-1])},
        "state": {"past": {"x": tensor(X[-1:])}},
    }
    given["decl"]["op"] = "ssm_scan"
    assert "rule 13" in ask("run_node", params | {"state": {"past": given}})["error"]


def test_check_accepts_only_what_it_has_wholly_judged(tmp_path):
    gguf = str(write_document(tmp_path / "model.gguf", *small()))
    assert ask("check", {"gguf": gguf, "ir": None}) == {"result": {"accepted": True}}
    ir = str(saved(tmp_path / "four.ir.json", small(4)[0]))
    assert ask("check", {"gguf": None, "ir": ir}) == {"result": {"accepted": True}}
    result = ask("check", {"gguf": gguf, "ir": ir})["result"]
    assert result["accepted"] is False and result["message"].startswith("IR_SPEC 3.7 (rule 25)")
    saved(ir, edited(small()[0], {"block/nodes/5": node("depth_route", "x", "x")}))
    assert "depth_route" in ask("check", {"gguf": gguf, "ir": ir})["skip"]
    saved(ir, [])
    assert "rule 1" in ask("check", {"ir": ir})["result"]["message"]
    bare = str(write_model(tmp_path / "bare.gguf", "mamba", {}, small()[1]))
    assert "no document" in ask("check", {"gguf": bare})["skip"]


def test_a_session_is_as_it_was_after_an_error(tmp_path):
    gguf = str(write_document(tmp_path / "model.gguf", *small()))
    calls = [
        ("forward", {"ids": [4, 2, 9]}, {"len": 3}),
        ("snapshot", {"tag": "t"}, {"len": 3}),
        ("truncate", {"n": 0, "report": ["depth"]}, {"len": 0, "depth": []}),
        ("restore", {"tag": "t"}, {"len": 3}),
        ("forward", {"ids": [1, 11]}, None),
        ("forward", {"ids": [1] * 10}, None),
        ("forward", {"ids": []}, None),
        ("forward", {"ids": [1], "report": ["scores"]}, None),
        ("truncate", {"n": 4}, None),
        ("truncate", {"n": 1, "report": ["logits"]}, None),
        ("restore", {"tag": "other"}, None),
    ]
    evicting, opened, *answers, last, closed, again = replies(
        line("open", {"gguf": gguf, "evict": True}),
        line("open", {"gguf": gguf, "ir": None, "evict": None}),
        *(line(method, {"session": "s1", **params}) for method, params, _ in calls),
        line("forward", {"session": "s1", "ids": [5], "report": ["logits"]}),
        *[line("close", {"session": "s1"})] * 2,
    )
    assert opened["result"] == {"session": "s1", "vocab": 11, "applications": 3, "state_k": 0}
    assert [answer.get("result") for answer in answers] == [result for *_, result in calls]
    expected = run_document(*small(), [4, 2, 9, 5])[0][3:]
    np.testing.assert_allclose(decode(last["result"]["logits"], ""), expected, atol=1e-5)
    assert closed["result"] == {} and "error" in again and "eviction" in evicting["error"]


def test_dequantize():
    result = ask("dequantize", {"type": "F16", "n": 2, "bytes": "003c00c0"})["result"]
    assert result == {"values": tensor([1.0, -2.0])}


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


@pytest.mark.parametrize(
    ("text", "prose", "canonical"),
    [
        ('{"b": [1.0, -0, 1e21], "_a": 1}', False, '{"b":[1,0,1e+21]}'),
        ('{"b": {"_": 0.00001}, "_a": 1}', True, '{"_a":1,"b":{"_":0.00001}}'),
        *(
            (text, False, None)
            for text in ('{"_": {"a": 1, "a": 1}}', "[-0.0]", "[1e999]", "[NaN]")
        ),
        *((text, False, None) for text in ('["\\ud800"]', "[9007199254740993]", "[1,]")),
    ],
)
def test_digest(text, prose, canonical):
    result = ask("digest", {"text": text, "prose": prose})["result"]
    if canonical is None:
        assert list(result) == ["refused"]
    else:
        sha256 = hashlib.sha256(canonical.encode()).hexdigest()
        assert result == {"sha256": sha256, "canonical": canonical}
