"""Run a node over a sequence, and write its output rows."""

from __future__ import annotations

import dataclasses
from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np

from recir.api import arguments
from recir.api.recurrence import Recurrence
from recir.bench.watched_run import WatchedRun
from recir.cli import options, output
from recir.cli.targets import one_target
from recir.errors import UsageError
from recir.formats.tensors import writable_suffix, write_tensors


def configure(parser: ArgumentParser) -> None:
    options.add_node(parser)
    options.add_data(parser)
    add = parser.add_argument
    add("--example", action="store_true", help="generate the weights and inputs that are not given")
    add(
        "--lengths",
        type=options.comma_separated(options.integer(0)),
        metavar="N,N,...",
        help="the number of tokens in each stream of a batch",
    )
    add("--state-in", metavar="FILE", help="a checkpoint to start from")
    add = parser.add_argument_group("outputs").add_argument
    add("-o", "--out", metavar="FILE", help="the rows, as .npy, .npz or .safetensors")
    add("--state-out", metavar="FILE", help="a checkpoint of the final state")
    add("--trace", metavar="FILE", help="every let and state tensor and the readout, by token")
    add(
        "--trace-names",
        type=options.comma_separated(str),
        metavar="NAME,...",
        help="the tensors to trace, if not all",
    )
    options.add_compiler(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    target = one_target(args)
    rec = target.compile()
    missing = target.missing(rec)
    # Only a run with no files at all takes --tokens for a wish for generated data.
    if missing and not args.example and (args.tokens is None or args.inputs):
        wanted = " and ".join(f"--{what} FILE" for what in missing)
        raise UsageError(f"{target.name} needs {wanted}, or --example to generate data")
    traced = _traced_names(rec, args)
    output.check_destinations(args.out, args.state_out, args.trace)
    for path, count in ((args.out, 1), (args.trace, len(traced))):
        if path is not None:
            writable_suffix(path, count)
    workload = target.workload(rec, args)
    state = workload.new_state()
    if args.state_in is not None:
        state.load(args.state_in)

    done = WatchedRun(workload, state, args.lengths, args.threads, traced)
    done.finish(show_progress=False if args.json else None)
    if args.out is not None:
        write_tensors(args.out, {rec._ir.out or "out": done.rows})
    if args.trace is not None:
        write_tensors(args.trace, done.trace)
    if args.state_out is not None:
        state.save(args.state_out)

    if done.non_finite is not None:
        output.note(f"warning: {done.non_finite}")
    summary = {
        "name": target.name,
        "sizes": target.sizes,
        "data": target.data_origin(rec),
        "tokens": workload.tokens,
        "batch": workload.batch,
        "shape": list(done.rows.shape),
        "files": {"out": args.out, "trace": args.trace, "state_out": args.state_out},
        "non_finite": done.non_finite and dataclasses.asdict(done.non_finite),
    }
    if args.json:
        output.print_json(summary)
    else:
        _print(summary, done.rows)
    return 0


def _traced_names(rec: Recurrence, args: Namespace) -> list[str]:
    if args.trace is None:
        if args.trace_names is not None:
            raise UsageError("--trace-names needs --trace FILE")
        return []
    node = rec._ir
    known = [assignment.target.name for assignment in (*node.lets, *node.updates, node.readout)]
    for name in args.trace_names or ():
        if name not in known:
            raise arguments.unknown_name(name, "a let, a state or the readout", known)
    return list(dict.fromkeys(args.trace_names or known))


def _print(summary: dict[str, Any], rows: np.ndarray) -> None:
    title = f"{summary['name']} {output.settings(summary['sizes'])}".rstrip()
    streams = (
        "" if summary["batch"] is None else f"{output.counted(summary['batch'], 'stream')} of "
    )
    tokens = output.counted(summary["tokens"], "token")
    print(f"{title}: {streams}{tokens} on {summary['data']}, rows {summary['shape']}")
    if summary["files"]["out"] is None:
        print(np.array2string(rows, max_line_width=100, precision=6, threshold=64))
    for path in filter(None, summary["files"].values()):
        print(f"wrote {path}")
