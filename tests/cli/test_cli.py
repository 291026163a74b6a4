"""The frame of the command line, and the commands that run nothing."""

import ast
import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from command_line import ROOT, SUMS, W, cli, document, process, saved
from gguf_files import write_gguf

import recir

TWO_FAULTS = SUMS | {"readout": "y[i] = t[i]", "update": ["s[i] = s[i] +"]}
UNUSED_LET = SUMS | {"let": [*SUMS["let"], "idle[i] = x[i]"]}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_version_and_usage():
    assert cli("--version") == (0, f"recir {recir.__version__}\n", "")
    assert cli("run").code == cli("check", "ema", "--set", "channels=0").code == 2


def test_check_reports_every_fault_of_every_node():
    result = cli("check", saved("good.json", SUMS), saved("bad.json", TWO_FAULTS), "absent.json")
    assert result.code == 1
    assert result.out.splitlines() == [
        "good.json: ok",
        "bad.json: refused, 2 errors",
        "absent.json: refused, 1 error",
    ]
    assert "bad.json: error: IR_SPEC 6.10 (rule 31): update[0]" in result.err


def test_check_as_json():
    (report,) = cli("check", saved("bad.json", TWO_FAULTS), "--json").json()
    assert report["valid"] is False
    places = [(found["rule"], found["where"], found["column"]) for found in report["diagnostics"]]
    assert places == [(31, "update[0]", 14), (32, "readout", 8)]


def test_a_warning_fails_a_strict_check_alone():
    result = cli("check", saved("node.json", UNUSED_LET))
    assert (result.code, result.out) == (0, "node.json: ok, 1 warning\n")
    assert result.err.startswith("node.json: warning: ") and "idle" in result.err
    assert cli("check", "node.json", "--strict").code == 1


def test_other_commands_print_a_warning_once_and_plainly():
    result = cli("run", saved("node.json", UNUSED_LET), "--example", "--backend", "reference")
    assert result.code == 0
    assert result.err.startswith("warning: ") and result.err.count("warning") == 1


def test_check_judges_weights_and_infers_sizes_from_them():
    np.savez("w.npz", **{"blk.0.w": np.ones(5)})
    assert "rule 34" in cli("check", saved("node.json", SUMS), "-w", "w.npz").err
    assert "rule 25" in cli("check", "node.json", "-w", "w.npz", "--application", 1).err
    saved("open.json", SUMS | {"index": {"i": None}})
    assert "rule 31" in cli("check", "open.json").err
    assert cli("check", "open.json", "-w", "w.npz").code == 0
    assert cli("check", "open.json", "--set", "i=4").code == 0


def test_check_judges_a_whole_document_unless_its_recurrences_are_asked_for():
    write_gguf("model.gguf", {"blk.0.w": W, "blk.1.w": W}, document(SUMS))
    result = cli("check", "model.gguf", saved("model.ir.json", document(SUMS)))
    assert result.code == 1 and "error: IR_SPEC 3.2 (rule 1)" in result.err
    assert result.out.count("refused") == result.out.count("--recurrences") == 2
    assert cli("check", "model.gguf", "model.ir.json", "--recurrences")[::2] == (0, "")
    assert cli("check", saved("bad.json", document(TWO_FAULTS)), "--recurrences").code == 1
    assert cli("check", ROOT / "spec_cases/documents/models/small/small.gguf").code == 0
    refusal = saved("refusal.json", {"doc": document(TWO_FAULTS), "rule": 31})
    assert "(rule 31): block.nodes[0].update[0]" in cli("check", refusal).err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["mamba3"], "did you mean 'mamba"),
        (["mamba2", "--set", "head=4"], "did you mean 'heads'"),
        (["node.json", "--set", "i=4"], "fixes i at 3"),
        (["node.json", "--slot", "mem"], "single node"),
        (["two.json"], "--slot: mem, more"),
        (["two.json", "--slot", "men"], "did you mean 'mem'"),
        (["two.json", "--set", "i=4"], "a document fixes its sizes"),
        (["name.json"], "a node is a JSON object"),
        (["."], "cannot read"),
        (["ema", "--schedule", "node.json"], "not a schedule"),
    ],
)
def test_a_wrong_node_argument_gets_one_clear_error(arguments, words):
    saved("node.json", SUMS), saved("name.json", "node.json")
    saved("two.json", document(SUMS, SUMS | {"state": "more"}))
    code, out, err = cli("emit", *arguments)
    assert (code, out) == (1, "") and err.startswith("error: ") and words in err


def test_a_file_comes_before_a_cell_of_its_name():
    assert cli("check", saved("ema", TWO_FAULTS)).code == 1


def test_cells_lists_and_prints():
    names = recir.cells.names()
    assert [line.split()[0] for line in cli("cells").out.splitlines()[2:]] == names
    assert [cell["name"] for cell in cli("cells", "--json").json()] == names
    printed = cli("cells", "conv1d_causal", "--set", "channels=8,kernel=3").json()
    assert printed == recir.cells.conv1d_causal(channels=8, kernel=3)


def test_emit_and_explain_show_what_the_api_does():
    rec = recir.compile(recir.cells.ema(channels=40))
    source = cli("emit", "ema", "--set", "channels=40").out
    assert source.strip() == rec.source().strip() and ast.parse(source).body
    cli("emit", "ema", "--set", "channels=40", "--kernel", "step", "-o", "step.py")
    with open("step.py") as file:
        assert file.read().strip() == rec.source("step").strip()
    assert cli("explain", "ema", "--set", "channels=40").out.strip() == rec.explain().strip()
    assert "EXACT" in json.dumps(cli("explain", "ema", "--json").json())


def test_a_schedule_file_reaches_the_compiler():
    recir.Schedule(vector_width=1).save("narrow.json")
    narrow = recir.compile(recir.cells.ema(), schedule="narrow.json").source().strip()
    assert cli("emit", "ema", "--schedule", "narrow.json").out.strip() == narrow
    assert cli("emit", "ema").out.strip() != narrow


def test_cache_shows_and_clears(tmp_path, monkeypatch):
    monkeypatch.setenv("RECIR_CACHE_DIR", str(tmp_path / "kernels"))
    run = ("run", "ema", "--tokens", 2, "--set")
    assert cli(*run, "channels=1031", "--no-cache").code == 0
    assert cli("cache", "--json").json()["entries"] == 0
    assert cli(*run, "channels=1033").code == 0
    usage = cli("cache", "--json").json()
    assert usage["entries"] > 0 and 0 < usage["bytes"] < usage["limit"]
    removed = re.findall(r"(\d+) (?:kernel|plan|graph)", cli("cache", "clear").out)
    assert sum(map(int, removed)) == usage["entries"]
    assert "kernels: 0 kernels" in cli("cache").out


def test_check_reads_stdin_and_imports_no_numba():
    script = "import sys, recir.cli as c; c.main(['check', '-']); print('numba' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script],
        input=json.dumps(SUMS).encode("utf-16"),
        capture_output=True,
        cwd=ROOT,
    )
    assert done.stdout.decode().splitlines() == ["-: ok", "False"]


def test_a_closed_pipe_ends_quietly():
    reading, writing = os.pipe()
    os.close(reading)
    with process("cells", stdout=writing) as command:
        os.close(writing)
        assert command.communicate()[1] == b""
    assert command.returncode == 141


@pytest.mark.skipif(os.name != "posix", reason="needs SIGINT")
def test_ctrl_c_ends_without_a_traceback():
    with process("adapter") as it:
        it.stdin.write(b'{"id": 1, "method": "hello"}\n')
        it.stdin.flush()
        it.stdout.readline()
        it.send_signal(signal.SIGINT)
        assert (it.wait(), it.stderr.read()) == (130, b"interrupted\n")


def test_ctrl_c_inside_a_finaliser_is_not_lost(monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def long_command(args):
        Interrupted()
        for _ in range(1000):
            time.sleep(0.01)
        return 0

    monkeypatch.setattr("recir.cli.commands.cells.run", long_command)
    assert cli("cells") == (130, "", "interrupted\n")
