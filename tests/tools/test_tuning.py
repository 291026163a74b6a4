import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from command_line import ROWS, SUMS, W, X, cli

import recir
from recir import Schedule
from recir.tools.tuning import search
from recir.tools.tuning.search import Search

CHOICES = {"registers": [1, 2, 4], "fuse": [True, False]}
NODE = recir.cells.ema(channels=64)


class Script:
    """Stands in for the compiler and the evaluator."""

    def __init__(self, cost, code=lambda schedule: schedule, keeps_bits=lambda schedule: True):
        self.cost, self.code, self.keeps_bits = cost, code, keeps_bits
        self.measured = Counter()

    def search(self, budget=math.inf):
        return Search(self.build, CHOICES, budget, lambda trial: None).run(Schedule())

    def build(self, schedule):
        script = self

        class Candidate:
            def code(self):
                return script.code(schedule)

            def cost(self):
                script.measured[schedule] += 1
                return script.cost(schedule)

            def keeps_bits(self):
                return script.keeps_bits(schedule)

        return Candidate()


def costs(table):
    return lambda schedule: table.get((schedule.registers, schedule.fuse), 10)


def test_a_gain_that_needs_an_earlier_field_changed_again_is_found():
    outcome = Script(costs({(None, False): 8, (2, False): 5})).search()
    assert outcome.schedule == Schedule(registers=2, fuse=False)
    assert (outcome.start_cost, outcome.cost, outcome.complete) == (10, 5, True)


def test_negative_costs_work():
    assert Script(lambda s: -(s.registers or 1)).search().schedule == Schedule(registers=4)


def test_a_gain_within_the_noise_keeps_the_default():
    assert Script(costs({(2, None): 9.9})).search().schedule == Schedule()


@pytest.mark.parametrize("lucky_measurements", [1, 2, 3])
def test_a_candidate_must_win_again(lucky_measurements):
    def cost(schedule):
        lucky = schedule.registers == 2 and script.measured[schedule] <= lucky_measurements
        return 1 if lucky else 10

    script = Script(cost)
    assert script.search().schedule == Schedule()


def test_the_fastest_candidate_loses_if_it_changes_a_bit():
    script = Script(costs({(1, None): 1, (4, None): 7}), keeps_bits=lambda s: s.registers != 1)
    outcome = script.search()
    assert outcome.schedule == Schedule(registers=4)
    assert outcome.trials[1].verdict == "changes bits"


def test_the_same_code_is_measured_once():
    script = Script(costs({}), code=lambda schedule: schedule.registers or 4)
    script.search()
    assert [schedule.registers for schedule in script.measured] == [None, 1, 2]


def test_a_candidate_past_a_limit_is_passed_over():
    def cost(schedule):
        if schedule.registers == 1:
            raise recir.LimitError("too many statements")
        return 5 if schedule.registers == 4 else 10

    assert Script(cost).search().schedule == Schedule(registers=4)


@pytest.mark.parametrize(("budget", "trials"), [(0, 1), (3.5, 3), (100, 6)])
def test_the_search_stays_within_its_budget(monkeypatch, budget, trials):
    script = Script(costs({}))
    monkeypatch.setattr(search, "monotonic", lambda: len(script.measured))
    outcome = script.search(budget)
    assert (len(outcome.trials), outcome.complete) == (trials, trials == 6)


@pytest.fixture
def few_choices(monkeypatch):
    monkeypatch.setattr(
        "recir.runtime.kernels.schedule_choices", lambda node: {"vector_width": [1]}
    )


def prefers_one_lane(layer):
    return 1 if layer.recurrence.schedule.vector_width == 1 else 2


def test_tune_returns_a_schedule_for_this_node_alone(few_choices, tmp_path):
    weights, inputs = recir.cells.example_data("ema", channels=64)
    inputs[0][3, 5] = np.nan
    trials = []
    options = {"weights": weights, "inputs": inputs, "progress": trials.append}
    schedule = recir.tune(recir.compile(NODE), prefers_one_lane, budget=math.inf, **options)
    assert schedule.vector_width == 1
    assert [trial.verdict for trial in trials] == ["start", "better"]
    schedule.save(tmp_path / "ema.json")
    assert recir.compile(NODE, schedule=tmp_path / "ema.json").schedule == schedule
    with pytest.raises(recir.UsageError, match="another node"):
        recir.compile(recir.cells.ema(channels=65), schedule=schedule)


def test_a_node_with_an_integer_state_can_be_tuned(few_choices):
    update = ["n[i] = n[i] * 3 + int(p[i] * 100)"]
    counter = {"dialect": "recir-2", "integers": ["n"], "update": update}
    rec = recir.compile(SUMS | counter | {"index": {"i": 8}, "readout": "y[i] = float(n[i])"})
    assert recir.tune(rec, prefers_one_lane, budget=math.inf).vector_width == 1


@pytest.mark.parametrize("method", ["run", "step"])
def test_one_wrong_bit_from_a_kernel_discards_its_schedule(few_choices, monkeypatch, method):
    honest = getattr(recir.Layer, method)

    def miscompiled(layer, *arguments, **options):
        rows = honest(layer, *arguments, **options)
        rows.view(np.uint32).flat[-1] ^= layer.recurrence.schedule.vector_width == 1
        return rows

    monkeypatch.setattr(recir.Layer, method, miscompiled)
    assert recir.tune(recir.compile(NODE), prefers_one_lane, budget=math.inf).vector_width is None


def test_the_command_saves_a_schedule_that_other_commands_take(few_choices, tmp_path):
    path, node = tmp_path / "tuned.json", ("ema", "--set", "channels=64")
    report = cli("tune", *node, "--budget", 1e6, "-o", path, "--json").json()
    assert [trial["choices"] for trial in report["trials"]] == [{}, {"vector_width": 1}]
    assert Schedule.load(path).node == report["schedule"]["node"]
    assert cli("run", *node, "--tokens", 2, "--schedule", path).code == 0
    assert "another node" in cli("run", "ema", "--tokens", 2, "--schedule", path).err
    assert "nothing beat" in cli("tune", *node, "--budget", 0, "--evaluator", "prefill").out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"evaluator": "steps"}, "did you mean 'step'"),
        ({"evaluator": lambda layer: None}, "must return a number"),
        ({"budget": -1}, "budget"),
        ({"budget": math.nan}, "budget"),
        ({"inputs": np.ones((4, 64))}, "list"),
        ({"inputs": [np.ones((0, 64))]}, "at least one token"),
        ({"inputs": [np.ones((4, 64))], "batch": 2}, "batch is 2"),
        ({"rec": NODE}, "recir.compile"),
        ({"rec": recir.compile(NODE, "reference")}, "reference"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(recir.UsageError, match=words):
        recir.tune(**{"rec": recir.compile(NODE)} | options)


def test_a_schedule_of_format_version_1_still_opens():
    schedule = Schedule.load(Path(__file__).parents[1] / "data/schedule_v1.json")
    assert schedule == Schedule(
        lane="i", vector_width=4, registers=2, time_block=16, in_place=False
    )
    layer = recir.compile(SUMS, schedule=schedule).bind({"blk.0.w": W})
    assert (layer.run(layer.init(), X) == ROWS).all()
