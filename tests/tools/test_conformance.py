import hashlib
import json

import numpy as np
import pytest
from command_line import REFERENCE, ROWS, SLOT, SUMS, W, X, cli, document, request, saved, tensor
from gguf_files import write_gguf
from model_files import write_document
from sample_documents import edited, node, small

from recir.resources import data_folder
from recir.tools.conformance.compare import difference
from recir.tools.conformance.evaluation import Evaluation

UNDECLARED = SUMS | {"readout": "y[i] = t[i]"}
ROUTED = edited(small()[0], {"block/nodes/5": node("depth_route", "x", "r")})
NAN, INF = np.nan, np.inf


@pytest.fixture
def judge(tmp_path):
    def judged(case):
        path = saved(tmp_path / "cases.json", {"cases": [{"name": "it", **case}]})
        (verdict,) = cli("conformance", path, "--json", *REFERENCE).json()["cases"]
        return verdict["status"], verdict["detail"]

    return judged


def op_case(rows=ROWS, **more):
    return request(expect={"ys": tensor(rows)}, **more)


def test_the_bundled_cases_run_by_default_and_none_is_skipped():
    result = cli("conformance", "--json", *REFERENCE)
    report = result.json()
    assert (result.code, report["failed"], report["skipped"]) == (0, 0, 0)
    assert {case["kind"] for case in report["cases"]} == {
        *("op", "gradient", "node refusal", "document refusal"),
        *("model", "trace", "acceptance", "stored type"),
    }


def test_a_case_passes_on_the_default_backend(tmp_path):
    result = cli("conformance", saved(tmp_path / "one.json", {"cases": [op_case(name="sums")]}))
    assert result.code == 0
    assert result.out.endswith("one.json:sums\n1 passed, 0 failed, 0 skipped\n")


def test_digest_vectors(tmp_path):
    canonical = '{"a":1,"b":2}'
    right = {"text": '{"b": 2.0, "a": 1}', "sha256": hashlib.sha256(canonical.encode()).hexdigest()}
    vectors = [
        (right | {"canonical": canonical}, "PASS"),
        (right | {"sha256": "0" * 64}, "FAIL"),
        (right | {"text": "[NaN]"}, "FAIL"),
        ({"text": "[NaN]", "refused": "not a number"}, "PASS"),
        ({"text": "[1]", "refused": "for no reason"}, "FAIL"),
    ]
    path = saved(tmp_path / "vectors.json", {"vectors": [vector for vector, _ in vectors]})
    found = cli("conformance", path, "--json").json()["cases"]
    assert [case["status"] for case in found] == [status for _, status in vectors]


def test_a_failure_names_the_first_wrong_token_and_element(judge):
    wrong = ROWS.copy()
    wrong[2, 1], wrong[3, 0] = np.nextafter(wrong[2, 1], np.float32(99)), 5
    status, detail = judge(op_case(wrong))
    assert status == "FAIL"
    assert "token 2, element 1 is 24.0 (41c00000), expected 24.000002 (41c00001)" in detail
    assert "2 of 12" in detail


def test_the_class_of_a_case_picks_the_comparison(judge):
    assert judge(op_case(ROWS + 5e-4, **{"class": "ROUNDING"}))[0] == "PASS"  # 78e-5 is allowed
    assert judge(op_case(ROWS + 9e-4, **{"class": "ROUNDING"}))[0] == "FAIL"
    assert judge(op_case(ROWS + 5e-4, **{"class": "EXACT"}))[0] == "FAIL"


@pytest.mark.parametrize(
    ("got", "expected", "tol", "matches"),
    [
        ([0.0], [-0.0], None, False),
        ([0.0], [-0.0], 1e-5, True),
        ([NAN], [-NAN], None, True),
        ([NAN, INF], [NAN, INF], 1e-5, True),
        ([NAN], [1], 1e-5, False),
        ([1], [NAN], 1e-5, False),
        ([-INF], [INF], 1e-5, False),
        ([INF, 2], [INF, 1], 1e-5, False),
        ([1, 1], [1], 1e-5, False),
    ],
)
def test_special_values_compare_as_the_spec_says(got, expected, tol, matches):
    assert (difference(np.float32(got), np.float32(expected), tol) is None) == matches


def test_the_final_state_is_compared(judge):
    assert judge(op_case(expect_state={"mem": {"s": tensor(ROWS[-1])}}))[0] == "PASS"
    status, detail = judge(op_case(expect_state={"mem": {"s": tensor(ROWS[0])}}))
    assert (status, detail[:22]) == ("FAIL", "state 's': element [0]")


def test_decode_must_give_the_bits_of_prefill(judge, monkeypatch):
    monkeypatch.setattr(Evaluation, "run_by_steps", lambda self, state: ROWS + 1)
    assert judge(op_case())[1].startswith("decode against prefill: token 0, element 0")


def test_gradients_of_a_value_used_twice_are_summed(judge):
    twice = SUMS | {"in": ["xs", "xs"], "inputs": ["x[i]", "z[i]"]}
    twice["let"] = ["p[i] = w[i] * (x[i] + z[i])"]
    later_tokens = np.float32([[4], [3], [2], [1]])
    expect = {"xs": tensor(2 * later_tokens * W), "blk.0.w": tensor((2 * later_tokens * X).sum(0))}
    case = request(node=twice, out_grad=tensor(np.ones((4, 3))), expect=expect)
    assert judge(case) == ("PASS", "")
    expect["blk.0.w"] = tensor(W)
    assert judge(case)[1].startswith("the gradient of 'blk.0.w': element [0]")


@pytest.mark.parametrize(
    ("case", "status", "words"),
    [
        ({"node": UNDECLARED, "rule": 32, "where": "readout", "column": 8}, "PASS", ""),
        ({"node": UNDECLARED, "rule": 31}, "FAIL", "rule is 32, expected 31"),
        ({"node": UNDECLARED, "rule": 32, "where": "let[0]"}, "FAIL", "where is readout"),
        ({"node": UNDECLARED, "rule": 32, "column": 9}, "FAIL", "column is 8"),
        ({"node": SUMS, "rule": 32}, "FAIL", "accepted"),
        ({"node": SUMS, "slot": SLOT | {"op": "gla"}, "rule": 33}, "PASS", ""),
        ({"doc": document(UNDECLARED), "rule": 32, "section": "6.10"}, "PASS", ""),
        ({"doc": small()[0], "rule": 32, "section": "6.10"}, "FAIL", "accepted"),
        ({"doc": document(SUMS), "rule": 25, "gguf": "absent.gguf"}, "SKIP", "absent.gguf"),
        ({"doc": ROUTED, "rule": 20, "section": "7.4"}, "SKIP", "depth_route"),
        ({"doc": document(SUMS), "rule": 7}, "FAIL", "rule is 1, expected 7"),
        ({"gguf": "absent.gguf", "rule": 24}, "SKIP", "absent.gguf"),
        ({"ir": document(SUMS)}, "FAIL", "rule 1"),
        ({"model": "absent", "prompts": [{}]}, "SKIP", "absent/absent.gguf"),
        (
            {"type": "F16", "rows": 1, "n": 1, "bytes": "003c", "expect": tensor([2])},
            "FAIL",
            "is 1.0",
        ),
        ({"text": '{"block": 1, "block": 2}', "rule": 35, "section": "3.2"}, "PASS", ""),
        (op_case(node={"op": "depth_route"}), "SKIP", "depth_route"),
        (op_case(node=SUMS | {"index": {"i": 2**25}}), "SKIP", "limit"),
        (op_case(node="/etc/hostname"), "FAIL", "JSON object"),
        (op_case(inputs={}), "FAIL", "lacks 'xs'"),
        (op_case(inputs={"xs": {"shape": [1, 3], "f32": "zz" * 12}}), "FAIL", "cannot be read"),
        (op_case(tol="big", **{"class": "ROUNDING"}), "FAIL", "tol must"),
        (request(expect={}), "FAIL", "expects nothing"),
        (request(expect={"other": tensor(ROWS)}), "FAIL", "'other'"),
    ],
)
def test_verdicts(judge, case, status, words):
    found, detail = judge(case)
    assert found == status and words in detail


def test_a_refusal_finds_its_gguf_file_from_the_top_of_the_suite(tmp_path):
    (tmp_path / "refuse").mkdir()
    write_gguf(tmp_path / "model.gguf", {"blk.0.w": W})
    saved(tmp_path / "refuse/a.json", {"doc": document(SUMS), "gguf": "model.gguf", "rule": 25})
    assert cli("conformance", tmp_path).out.startswith("PASS refuse/a.json\n")


@pytest.mark.parametrize(
    ("file", "edits", "words"),
    [
        ("models", {"prompts/1/logprobs/2": -1.0}, "prompt 1: logprobs: element [2]"),
        ("models", {"prompts/0/argmax/0": 0}, "prompt 0: argmax is"),
        ("traces", {"expect/2/len": 2}, "step 2 (truncate): len is 1, expected 2"),
        ("traces", {"expect/3/logits": tensor(np.ones((1, 11)))}, "step 3 (forward): logits"),
        ("traces", {"expect/4/recurrent/conv/1/x": tensor(np.ones((2, 6)))}, "recurrent.conv[1].x"),
        ("traces", {"expect/4/recurrent/conv": []}, "other members"),
    ],
)
def test_a_wrong_model_or_trace_fails(judge, tmp_path, file, edits, words):
    (tmp_path / "models/small").mkdir(parents=True)
    write_document(tmp_path / "models/small/small.gguf", *small())
    cases = json.loads((data_folder("spec_cases") / f"documents/{file}.json").read_text())["cases"]
    status, detail = judge(edited(cases[0], edits))
    assert status == "FAIL" and words in detail


def test_a_manifest_lists_files_and_a_gguf_file_may_be_at_fault(tmp_path):
    write_document(tmp_path / "model.gguf", *small(), ir_version=None)
    saved(tmp_path / "a.json", {"gguf": "model.gguf", "rule": 24, "section": "3.1"})
    manifest = saved(tmp_path / "manifest.json", {"cases": [{"id": "a", "file": "a.json"}]})
    for path in (tmp_path, manifest):
        assert cli("conformance", path).out == "PASS a.json\n1 passed, 0 failed, 0 skipped\n"


def test_a_folder_may_hold_documents_and_other_json(tmp_path):
    saved(tmp_path / "model.ir.json", small()[0])
    saved(tmp_path / "notes.json", [1])
    assert cli("conformance", tmp_path).out.endswith("1 passed, 0 failed, 1 skipped\n")
    (tmp_path / "cut.json").write_text(json.dumps(SUMS)[:50])
    result = cli("conformance", tmp_path, "--quiet")
    assert result.code == 1 and "FAIL cut.json" in result.out and "PASS" not in result.out


def test_a_run_in_which_no_case_ran_fails(tmp_path):
    saved(tmp_path / "other.json", {"cases": [op_case(node={"op": "depth_route"})]})
    for arguments in ([tmp_path], ["-k", "no such case"]):
        result = cli("conformance", *arguments)
        assert result.code == 1 and "no case ran" in result.err
    assert "no file or folder" in cli("conformance", tmp_path / "absent").err
