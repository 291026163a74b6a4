import csv
import io
import itertools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import REFERENCE, SUMS, W, X, cli, document, saved

import recir
from recir.tools.bench import timing
from recir.tools.workload import Workload, generated

QUICK = ("--seconds", 0, "--tokens", 4)
GRID = ("lstm", "--sweep", "hidden_size=2,4", "--sweep", "input_size=3,5")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def ticking(monkeypatch):
    """A clock on which whatever is timed takes 8 microseconds."""
    ticks = itertools.count(step=8e-6)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: next(ticks)))


def bench(*arguments):
    return cli("bench", *QUICK, *REFERENCE, *arguments)


def test_figures_are_microseconds_for_a_token(ticking):
    (found,) = bench("ema", "--grad", "--batch", 2, "--json").json()["results"]
    keys = ("step_median_us", "step_p99_us", "prefill_us_per_token", "grad_us_per_token")
    assert [found[key] for key in keys] == pytest.approx([8, 8, 2, 2])
    assert (found["batch"], found["data"], found["hazards"]) == (2, "example data", [])


def test_the_default_backend_with_a_gradient_a_profile_and_an_honest_compile_time():
    arguments = ("bench", "ema", "--set", "channels=1039", *QUICK, "--no-cache", "--profile")
    (found,) = cli(*arguments, "--json").json()["results"]
    assert found["compile_from"] == "cold"
    assert found["reference_ratio"] == found["reference_step_us"] / found["step_median_us"]
    assert sum(part["share"] for part in found["profile"]) == pytest.approx(1)
    again = cli(*arguments, "--grad").out
    assert "from the cache" in again and "gradient" in again and "where a step's time goes" in again


def test_given_data_is_used():
    np.savez("w.npz", **{"blk.0.w": W}), np.savez("x.npz", xs=np.stack([X, X * np.nan]))
    result = bench(saved("node.json", SUMS), "-w", "w.npz", "-i", "x.npz")
    assert "given data, 4 tokens, 2 streams" in result.out and "reaches NaN" in result.err


@pytest.mark.parametrize(
    ("update", "hazard"),
    [
        ("(s[i] + 1e30) * 1e30", "infinity"),
        ("sqrt(-1 - abs(s[i]))", "NaN"),
        ("1e-40", "subnormals"),
    ],
)
def test_it_says_when_generated_data_spoils_the_state(update, hazard):
    node = SUMS | {"update": [f"s[i] = {update}"], "readout": "y[i] = s[i] + p[i]"}
    result = bench(saved("node.json", node))
    assert result.code == 0
    assert f"on the generated data the state reaches {hazard}, so" in result.err


@pytest.mark.parametrize("cell", ["mamba1", "gla", "gated_delta_rule", "lstm", "rwkv7", "hgrn"])
def test_generated_data_suits_a_node_that_is_not_known_as_a_cell(cell):
    node = recir.cells.get(cell, **dict.fromkeys(recir.cells.default_sizes(cell), 4))
    workload = generated(recir.compile(node, "reference"))
    rows = workload.layer.run(workload.new_state(), *workload.inputs)
    assert rows.shape[0] == 512 and np.isfinite(rows).all() and rows.any()


def test_rows_in_their_declared_shape_are_not_taken_for_a_batch():
    layer = recir.compile(
        recir.cells.retention(heads=1, key_size=2, value_size=2), "reference"
    ).bind()
    assert Workload.of(layer, [np.ones((5, 1, 2))] * 3).batch is None
    assert Workload.of(layer, [np.ones((3, 5, 1, 2))] * 3).batch == 3


def test_each_recurrence_of_a_document_is_measured():
    saved("model.json", document(SUMS, SUMS | {"state": "[/b]"}))
    names = [found["name"] for found in bench("model.json", "--json").json()["results"]]
    assert names == ["model:mem", "model:[/b]"]
    assert bench("model.json", "--slot", "[/b]").out.startswith("model:[/b]\n")


def test_a_sweep_runs_the_grid_as_a_table_as_csv_and_as_json():
    grid = [["2", "3"], ["2", "5"], ["4", "3"], ["4", "5"]]
    assert [line.split()[:2] for line in bench(*GRID).out.splitlines()[4:]] == grid
    printed = bench(*GRID, "--csv", "-o", "grid.json").out
    rows = list(csv.DictReader(io.StringIO(printed)))
    assert [[row["size_hidden_size"], row["size_input_size"]] for row in rows] == grid
    results = json.loads(Path("grid.json").read_text())["results"]
    assert [[str(found["index"][name]) for name in "jm"] for found in results] == grid
    assert [float(row["step_median_us"]) for row in rows] == [r["step_median_us"] for r in results]


def test_a_sweep_over_an_open_index():
    saved("open.json", SUMS | {"index": {"i": None}})
    results = bench("open.json", "--sweep", "i=2,9", "--json").json()["results"]
    assert [found["index"] for found in results] == [{"i": 2}, {"i": 9}]


def test_compare_shows_the_change_where_the_sizes_match(ticking):
    old = bench("ema", "--sweep", "channels=2", "--json").json()
    old["results"][0] |= {"step_median_us": 16, "prefill_us_per_token": 1}
    result = bench("ema", "--sweep", "channels=2,3", "--compare", saved("old.json", old))
    matched, unmatched = result.out.splitlines()[4:]
    assert "-50.0%" in matched and "+100.0%" in matched and "%" not in unmatched
    assert "no result for ema channels=3" in result.err
    assert "-50.0% from" in bench("ema", "--set", "channels=2", "--compare", "old.json").out


def test_a_report_of_version_1_compares_with_the_same_options_alone():
    old = Path(__file__).parents[1] / "data" / "bench_v1.json"
    arguments = ("lstm", "--set", "input_size=2,hidden_size=3", "--compare", old)
    assert "from the earlier run" in bench(*arguments, "--set", "bias=true").out
    assert "no result" in bench(*arguments, "--set", "num_layers=2").err


def test_a_node_without_a_state_gets_ids_that_its_table_has():
    node = {
        "dialect": "recir-1",
        "in": ["ids"],
        "index": {"o": 1, "v": 7, "d": 2},
        "inputs": ["id[o]"],
        "weights": {"E[v,d]": "table"},
        "readout": ["y[d] = E[at(id[0]), d]", "z[o] = id[o]"],
    }
    assert set(generated(recir.compile(node, "reference")).inputs[0].ravel()) == set(range(7))
    assert bench(saved("node.json", node), "--batch", 2)[::2] == (0, "")
    run = ("run", "node.json", "--tokens", 3, *REFERENCE)
    assert (
        cli(*run, "-o", "plain.npy").code == cli(*run, "-o", "y.npy", "--trace", "t.npz").code == 0
    )
    np.testing.assert_array_equal(np.load("y.npy"), np.load("plain.npy"))
    np.testing.assert_array_equal(np.load("t.npz")["z"], np.load("y.npy")[:, 2:])
    np.savez("w.npz", table=np.full((7, 2), np.inf))
    assert "token 0: readout y[0] is inf" in cli(*run, "-w", "w.npz").err


def test_the_chart_has_a_line_for_each_setting_of_the_other_sizes():
    pytest.importorskip("matplotlib")
    assert bench(*GRID, "--plot", "chart.svg").code == 0
    chart = Path("chart.svg").read_text()
    assert all(text in chart for text in ("hidden_size", "input_size=3", "input_size=5", "Prefill"))


def test_a_chart_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in bench(*GRID, "--plot", "chart.png").err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--plot", "chart.png"], "charts a sweep"),
        (["--sweep", "channels=2", "--plot", "chart.txt"], "must end in"),
        (["--sweep", "channels=2", "--set", "channels=3"], "twice"),
        (["--sweep", "width=2"], "not a size of ema"),
        (["--sweep", "channels=" + ",".join(map(str, range(1, 1002)))], "1000 points"),
        (["-o", "out.txt"], "must end in"),
        (["--compare", "node.json"], "not a report"),
        (["--compare", "newer.json"], "version 2"),
        (["--compare", "damaged.json"], "damaged"),
        (["--profile"], "numba"),
        (["--tokens", "0"], "at least one token"),
    ],
)
def test_refusals(arguments, words):
    saved("node.json", SUMS), saved("newer.json", {"format": "recir-bench", "version": 2})
    saved("damaged.json", {"format": "recir-bench", "version": 1, "results": [{}]})
    code, out, err = bench("ema", *arguments)
    assert (code, out) == (1, "") and words in err


def test_generated_inputs_are_whole_where_a_guard_wants_that():
    node = {
        "dialect": "recir-2",
        "in": ["x"],
        "index": {},
        "inputs": ["x[]"],
        "integers": ["n", "is_count"],
        "let": ["is_count[] = equal(floor(x[]), x[]) * less(0, x[])"],
        "guards": {"is_count": "not a count"},
        "update": ["n[] = n[] + int(x[])"],
        "readout": "y[] = float(n[])",
    }
    workload = generated(recir.compile(node, "reference"), tokens=9)
    assert workload.inputs[0].ravel().tolist() == [1] * 9 and not any(workload.hazards())
    assert bench(saved("node.json", node)).code == 0  # although its guard refuses zeros
