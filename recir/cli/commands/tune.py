"""Search for a model's fastest schedule on this machine."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections import Counter

from recir.cli import options, output
from recir.cli.targets import one_target
from recir.tools.tuning.candidates import EVALUATORS
from recir.tools.tuning.search import Outcome
from recir.tools.tuning.tuner import DEFAULT_BUDGET, check_request, search_schedules

_MICROSECONDS = 1e6

USAGE = "NODE [options]"
EXAMPLES = """\
# Search for 30 seconds, and then use the result.
recir tune ema --budget 30 -o schedule.json
recir run ema --example --schedule schedule.json
"""


def configure(parser: ArgumentParser) -> None:
    options.add_node(parser)
    options.add_data(parser)
    add = parser.add_argument
    add("--evaluator", choices=EVALUATORS, default="step", help="what to time (default: step)")
    add(
        "--budget",
        type=options.seconds,
        default=DEFAULT_BUDGET,
        metavar="S",
        help=f"seconds to search, compiles included (default: {DEFAULT_BUDGET:g})",
    )
    add("-o", "--out", metavar="FILE", help="where to save the schedule, for --schedule")
    options.add_compiler(parser, backend=False)
    options.add_json(parser)


def run(args: Namespace) -> int:
    target = one_target(args)
    output.check_destinations(args.out)
    rec = target.compile()
    check_request(rec, args.evaluator, args.budget)
    workload = target.workload(rec, args)
    found = search_schedules(workload, args.evaluator, args.budget, args.threads, None)
    if args.out is not None:
        found.schedule.save(args.out)
    if args.json:
        output.print_json(_as_json(found, args.evaluator))
        return 0
    _print(found, args.evaluator)
    print(found.schedule.to_json() if args.out is None else f"wrote {args.out}")
    return 0


def _as_json(found: Outcome, evaluator: str) -> dict[str, object]:
    return {
        "evaluator": evaluator,
        "schedule": json.loads(found.schedule.to_json()),
        "start_us": found.start_cost * _MICROSECONDS,
        "tuned_us": found.cost * _MICROSECONDS,
        "complete": found.complete,
        "trials": [
            {
                "choices": trial.schedule._choices(),
                "us": trial.cost and trial.cost * _MICROSECONDS,
                "verdict": trial.verdict,
            }
            for trial in found.trials
        ],
    }


def _print(found: Outcome, evaluator: str) -> None:
    ending = "the search is complete" if found.complete else "a larger --budget would try more"
    print(f"tried {output.counted(len(found.trials), 'schedule')}; {ending}")
    if changing := Counter(trial.verdict for trial in found.trials)["changes bits"]:
        output.note(f"warning: {output.counted(changing, 'schedule')} changed a bit, and lost")
    start, best = (output.figure(cost * _MICROSECONDS) for cost in (found.start_cost, found.cost))
    if found.cost < found.start_cost:
        gain = output.figure(found.start_cost / found.cost)
        print(f"{evaluator}: from {start} to {best} us a token, {gain}x as fast")
    else:
        print(f"{evaluator}: {start} us a token; nothing beat the starting schedule")
