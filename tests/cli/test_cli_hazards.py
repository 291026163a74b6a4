"""Failing outputs, closed streams, and names that a terminal or a spreadsheet would obey."""

import csv
import errno
import io
import os
import stat
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import REFERENCE, SUMS, W, X, cli, document, process, saved
from safetensors.numpy import save_file

import recir
from recir.cli import main

RUN = ("run", "node.json", "--tokens", 2, *REFERENCE)
BENCH = ("--seconds", 0, "--tokens", 2, *REFERENCE)
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX file names and devices")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("node.json", SUMS)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("failing", ["fsync", "rename"])
def test_a_last_file_that_fails_takes_the_others_with_it(monkeypatch, failing):
    Path("y.npy").write_bytes(b"old")
    before, real, calls = contents(), getattr(os, failing), []

    def third_fails(*arguments):
        if failing == "rename" or stat.S_ISREG(os.fstat(*arguments).st_mode):
            calls.append(arguments)
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, "No space left")
        return real(*arguments)

    monkeypatch.setattr(os, failing, third_fails)
    code, out, err = cli(*RUN, "-o", "y.npy", "--trace", "t.npz", "--state-out", "state")
    assert (code, out) == (1, "") and "state: No space left" in err
    assert contents() == before


GIVEN = "node.json -w w.npz -i x.npy --schedule plain.json"


@pytest.mark.parametrize(
    "line",
    [
        f"run {GIVEN} -o w.npz",
        f"run {GIVEN} -o sub/../x.npy",
        f"run {GIVEN} --trace w.npz",
        f"run {GIVEN} --state-out node.json",
        f"run {GIVEN} --state-out plain.json",
        f"run {GIVEN} --state-in state.safetensors -o state.safetensors",
        f"run {GIVEN} -o symbolic.npz",
        f"run {GIVEN} -o hard.npz",
        "run node.json -w symbolic.npz -i x.npy -o w.npz",
        "run node.json -w sub -i x.npy -o sub/shard.safetensors",
        "run node.json -w sub -i x.npy --state-out sub/model.safetensors.index.json",
        "emit node.json -o node.json",
        "emit node.json -w w.npz -o w.npz",
        f"tune {GIVEN} --budget 0.1 -o plain.json",
        "bench node.json --seconds 0 -o node.json",
        "bench node.json --seconds 0 --compare old.json -o old.json",
        "export model.c --example",
    ],
)
@posix
def test_no_output_replaces_an_input(line):
    np.savez("w.npz", **{"blk.0.w": W}), np.save("x.npy", X), recir.Schedule().save("plain.json")
    recir.compile(SUMS, "reference").bind("w.npz").init().save("state.safetensors")
    os.mkdir("sub"), os.symlink("w.npz", "symbolic.npz"), os.link("w.npz", "hard.npz")
    save_file({"blk.0.w": W}, "sub/shard.safetensors")
    saved("sub/model.safetensors.index.json", {"weight_map": {"blk.0.w": "shard.safetensors"}})
    saved("old.json", {"format": "recir-bench", "version": 1, "results": []})
    saved("model.c", SUMS)
    before = contents()
    code, out, err = cli(*line.split())
    assert (code, out) == (1, "") and "would replace the input" in err
    assert contents() == before


def test_no_output_replaces_the_file_on_stdin(monkeypatch):
    with open("node.json") as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert "would replace the input on stdin" in cli("emit", "-", "-o", "node.json").err


@posix
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_two_outputs_may_not_be_one_file(link):
    Path("y.npz").touch(), link("y.npz", "t.npz")
    assert "two outputs" in cli(*RUN, "-o", "y.npz", "--trace", "t.npz").err


@posix
def test_the_two_files_of_an_export_may_not_be_one():
    os.symlink("model.c", "model.h")
    assert "two outputs" in cli("export", "node.json", "--example").err
    assert not os.path.exists("model.c")


@pytest.mark.parametrize("name", ["\ud800", "a\0b", "../a", "a" * 2**16], ids=range(4))
def test_an_output_name_that_a_format_cannot_hold(name):
    saved("node.json", SUMS | {"out": name})
    assert cli(*RUN, "-o", "y.npz").code == 1
    assert os.listdir() == ["node.json"]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@A1", " =1"])
def test_a_name_is_no_formula_in_csv(name):
    result = cli("bench", f"./{saved(f'{name}.json', SUMS)}", *BENCH, "--csv", "-o", "b.csv")
    assert result.out == Path("b.csv").read_text()
    assert next(csv.DictReader(io.StringIO(result.out)))["name"] == f"'{name}"


@posix
def test_no_escape_code_reaches_the_terminal():
    name = "a\x1b[2J\x9b\r\u202e\udcff"
    node = saved(f"{name}.json", SUMS)
    saved("model.json", document(SUMS | {"state": name}))
    for arguments in [
        ("check", node, name),
        ("run", node, "--tokens", 1, "-o", f"{name}.npy", "--state-out", name, *REFERENCE),
        ("run", node, "--tokens", 1, "--state-in", name, *REFERENCE),
        ("bench", node, *BENCH, "--csv"),
        ("bench", "model.json", *BENCH),
        ("cells", "ema", name),
    ]:
        _, out, err = cli(*arguments)
        assert r"a\x1b[2J\x9b\r\u202e\udcff" in out + err
        assert (out + err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("stream", "arguments", "code", "words"),
    [
        ("stdin", ["check", "-"], 1, "cannot read stdin"),
        ("stdin", ["adapter"], 1, "cannot read stdin"),
        ("stdout", ["cells"], 1, "cannot write to stdout"),
        ("stdout", ["--version"], 1, "cannot write to stdout"),
        ("stdout", [*RUN, "-o", "y.npy"], 1, "cannot write to stdout"),
        ("stdout", ["emit", "ema", "-o", "step.py"], 0, ""),
        ("stderr", ["run", "absent"], 1, ""),
        ("stderr", ["bench", "ema", "--sweep", "channels=1,2", *BENCH], 0, ""),
    ],
)
def test_a_closed_stream(monkeypatch, capsys, stream, arguments, code, words):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        assert main(list(map(str, arguments))) == code
    out, err = capsys.readouterr()
    assert words in err and "error: " not in out
    assert not code or os.listdir() == ["node.json"]


@posix
def test_an_input_from_a_pipe_is_refused_without_waiting_for_it():
    os.mkfifo("x.npy")
    code, _, err = cli("run", "node.json", "-i", "x.npy", *REFERENCE)
    assert code == 1 and "x.npy: it is a pipe" in err


def test_a_closed_pipe_on_windows_ends_quietly(monkeypatch, capsys):
    class Closed(io.StringIO):
        def write(self, text):
            raise OSError(errno.EINVAL, "Invalid argument")

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Closed())
        patch.setattr(sys, "platform", "win32")
        assert main(["cells", "ema"]) == 141
    assert capsys.readouterr().err == ""


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_stdout_gets_one_message():
    with open("/dev/full", "wb") as full, process("cells", "ema", stdout=full) as command:
        (line,) = command.communicate()[1].splitlines()
    assert command.returncode == 1 and b"cannot write to stdout" in line


def test_a_tilde_is_the_home_folder_in_every_path(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    np.savez("w.npz", **{"blk.0.w": W}), np.save("x.npy", X), recir.Schedule().save("plain.json")
    run = ("run", "~/node.json", "--weights=~/w.npz", "-i", "xs=~/x.npy", *REFERENCE)
    for arguments in [
        (*run, "-o", "~/y.npy", "--trace", "~/t.npz", "--state-out", "~/state"),
        (*run, "--state-in", "~/state"),
        ("bench", "~/node.json", *BENCH, "-o", "~/old.json"),
        ("bench", "~/node.json", *BENCH, "--compare", "~/old.json"),
        ("emit", "~/state", "--schedule", "~/plain.json", "-o", "~/step.py"),
    ]:
        assert cli(*arguments)[::2] == (0, "")
    assert {"y.npy", "t.npz", "state", "old.json", "step.py"} < set(os.listdir())
