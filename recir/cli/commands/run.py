"""Run a model over audio, a table or arrays, and write its output rows."""

from __future__ import annotations

import dataclasses
from argparse import ArgumentParser, Namespace
from contextlib import nullcontext
from typing import Any

from recir import inputs
from recir.api import arguments
from recir.api.internal import node_of
from recir.api.recurrence import Recurrence
from recir.cli import models, options, output, states, tables
from recir.cli.delay import Aligned
from recir.cli.files import Files
from recir.cli.non_finite import traceable
from recir.cli.rows import Preview, is_audio_name, rows_file
from recir.cli.targets import one_target
from recir.cli.watched_run import WatchedRun
from recir.errors import UsageError
from recir.formats.atomic import all_or_none
from recir.formats.csv_file import is_table_name
from recir.formats.tensors import writable_suffix, write_tensors
from recir.progress import status

USAGE = "NODE [options]"
EXAMPLES = """\
# Try a bundled cell on made-up weights and inputs.
recir run lstm --example --tokens 8
# Play a recording through an amp capture.
recir run amp.nam -i guitar.wav -o played.wav
# Stream an ONNX graph whose output h_next feeds back into its input h.
recir run model.onnx --state h=h_next -i x.npy -o rows.npy
"""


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
    add = parser.add_mutually_exclusive_group().add_argument
    add("--state-in", metavar="FILE", help="a checkpoint to start from")
    add("--fresh", action="store_true", help="start from the initial state, though NODE holds one")
    add = parser.add_argument_group("outputs").add_argument
    add(
        "-o",
        "--out",
        metavar="FILE",
        help="the rows, as .npy, .npz, .safetensors, .csv, .tsv, or audio such as .wav",
    )
    add(
        "--keep",
        type=tables.column_names,
        metavar="COLUMN,...",
        help="columns to copy from the input table to the output table",
    )
    about = "the sample rate to state in an audio file (default: the input's)"
    add("--rate", type=options.integer(1), metavar="HZ", help=about)
    add(
        "--encoding",
        metavar="NAME",
        help="the audio encoding, such as PCM_16, which may then clip (default: the least lossy)",
    )
    add("--state-out", metavar="FILE", help="save the final state as a checkpoint")
    add("--trace", metavar="FILE", help="save every tensor of the node at every token")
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
    target.source.require_float32()
    states.require_a_start(target.source, args)
    rec = target.compile()
    missing = target.missing(rec)
    # Without --inputs, --tokens implies --example.
    if missing and not args.example and (args.tokens is None or args.inputs):
        wanted = " and ".join(f"--{what} FILE" for what in missing)
        raise UsageError(f"{target.name} needs {wanted}, or --example to generate data")
    traced = _traced_names(rec, args)
    print(end="")  # a closed stdout is refused before any file is written
    if args.trace is not None:
        writable_suffix(args.trace, traced)
    _check_format_options(args, target.files)
    with status("Loading the weights and inputs"):
        feed = target.feed(rec, args)
        state = states.first_state(feed, args)
    if in_place := states.updates_its_own_file(target.source, args):
        inputs.release(args.state_out)
    output.check_destinations(args.out, args.state_out, args.trace)
    if args.state_out is not None:
        states.check_state_out(feed, args)
    if target.model is not None:
        models.check_ids(target.model, state, feed.between(0, feed.tokens).inputs[0], args.lengths)

    aligned = Aligned.of(feed, state, args, frozenset(target.files.held(node_of(rec).inputs)))
    done = WatchedRun(aligned, state, aligned.lengths, args.threads, traced)
    preview = Preview(aligned.shape)
    with all_or_none():
        with (
            nullcontext(preview.add) if args.out is None else rows_file(args, aligned, target.files)
        ) as sink:
            done.finish(aligned.into(sink))
        if args.trace is not None:
            write_tensors(args.trace, done.trace)
        if in_place and done.non_finite is not None:
            states.refuse_non_finite(feed, state, args.state_out, done.non_finite)
        if args.state_out is not None:
            states.require_resumable(feed, state)
            state.save(args.state_out)

    if done.non_finite is not None:
        output.note(f"warning: {done.non_finite}")
    summary = {
        "name": target.name,
        "sizes": target.sizes,
        "data": target.data_origin(rec),
        "tokens": feed.tokens,
        "batch": feed.batch,
        "latency": feed.layer.latency,
        "shape": list(aligned.shape),
        "files": {"out": args.out, "trace": args.trace, "state_out": args.state_out},
        "non_finite": done.non_finite and dataclasses.asdict(done.non_finite),
    }
    if args.json:
        output.print_json(summary)
    else:
        _print(summary, preview)
    return 0


def _check_format_options(args: Namespace, files: Files) -> None:
    if args.keep and not (files.tables and is_table_name(args.out)):
        raise UsageError("--keep needs a .csv or .tsv file for both --inputs and --out")
    if is_audio_name(args.out):
        return
    if args.rate is not None or args.encoding is not None:
        raise UsageError("--rate and --encoding need an audio file for --out")
    if args.frame not in (None, 1) and not files.recordings:
        raise UsageError("--frame needs audio for --inputs or --out")


def _traced_names(rec: Recurrence, args: Namespace) -> list[str]:
    if args.trace is None:
        if args.trace_names is not None:
            raise UsageError("--trace-names needs --trace FILE")
        return []
    known = [tensor.name for _, tensor in traceable(node_of(rec))]
    for name in args.trace_names or ():
        if name not in known:
            raise arguments.unknown_name(name, "a let, a state or the readout", known)
    return list(dict.fromkeys(args.trace_names or known))


def _print(summary: dict[str, Any], preview: Preview) -> None:
    title = f"{summary['name']} {output.settings(summary['sizes'])}".rstrip()
    streams = (
        "" if summary["batch"] is None else f"{output.counted(summary['batch'], 'stream')} of "
    )
    tokens = output.counted(summary["tokens"], "token")
    print(f"{title}: {streams}{tokens} on {summary['data']}, rows {summary['shape']}")
    if summary["latency"]:
        print(f"the latency of {output.counted(summary['latency'], 'token')} has been taken out")
    if summary["files"]["out"] is None:
        print(preview)
    for path in filter(None, summary["files"].values()):
        print(f"wrote {path}")
