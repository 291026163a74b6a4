"""Whole models and ONNX graphs as the NODE of a command."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import REFERENCE, cli, saved
from numpy.testing import assert_array_equal

import recir
from recir.bench import timing
from recir.resources import data_folder

MODEL = data_folder("spec_cases") / "documents/models/small/small.gguf"
QUICK = ("--seconds", 0, "--tokens", 2, *REFERENCE)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_whole_token_is_in_tokens_a_second_and_compares(monkeypatch):
    ticks = itertools.count(step=0.01)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))
    report = cli("bench", MODEL, "--model", "--batch", 3, "--json", *QUICK).json()
    (found,) = report["models"]
    assert report["results"] == [] and found["state_bytes"] > 0
    assert [found["decode_tokens_per_s"], found["prefill_tokens_per_s"]] == pytest.approx(
        [300, 600]
    )
    found["decode_tokens_per_s"] = 600
    compared = ("--batch", 3, "--compare", saved("old.json", report))
    assert "300 tokens a second, +100.0%" in cli("bench", MODEL, "--model", *compared, *QUICK).out


def test_a_document_gets_its_recurrences_and_then_its_whole_token():
    path = MODEL.parent.parent / "every_op/every_op.gguf"
    report = cli("bench", path, "--json", *QUICK).json()
    assert [found["name"] for found in report["results"]] == ["every_op:grid"]
    assert [found["name"] for found in report["models"]] == ["every_op"]
    assert "whole token" not in cli("bench", path, "--slot", "grid", *QUICK).out
    assert cli("bench", MODEL, *QUICK).out.startswith("small: the whole token")  # no recurrence


def test_a_model_runs_on_ids_and_refuses_bad_ones():
    model = recir.load_model(MODEL, backend="reference")
    run = ("run", MODEL, "--model", "-i", "ids.npy", "-o", "logits.npy", *REFERENCE)
    ids = np.array([[1, 0, 2], [2, 2, -1]])
    np.save("ids.npy", ids)
    assert cli(*run, "--lengths", "3,2").code == 0
    assert_array_equal(np.load("logits.npy"), model.run(model.init(2), ids, lengths=[3, 2]))
    for bad, words in [(ids, "out of range"), ([0.5], "integers"), ([0] * (model.ctx + 1), "ctx")]:
        np.save("ids.npy", bad)
        assert words in cli(*run).err
    assert "whole model" in cli(*run, "--slot", "a").err
    assert "single node" in cli("explain", "ema", "--model").err
