"""Write a model as plain C: one header and one source file."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from recir.api.exporting import TARGETS
from recir.cli import options
from recir.cli.targets import one_target
from recir.errors import UsageError
from recir.progress import status

USAGE = "NODE [options]"
EXAMPLES = """\
# Write build/model.h and build/model.c for a cell with made-up weights.
recir export gru --example -o build
# Write an ONNX graph for a microcontroller, with a separate weight file.
recir export model.onnx --state h=h_next --target scalar --external-weights
"""


def configure(parser: ArgumentParser) -> None:
    options.add_node(parser)
    add = parser.add_argument_group("export").add_argument
    add("-o", "--out", default=".", metavar="FOLDER", help="where to write (default: here)")
    add("--name", help="the name of the files and functions (default: model; op if --no-weights)")
    add(
        "--target",
        choices=TARGETS,
        default="native",
        help="the processor to plan for (default: native)",
    )
    add("--external-weights", action="store_true", help="write the weights to NAME.weights")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--example", action="store_true", help="generate the weights if they are not given")
    add("--no-weights", action="store_true", help="let the C caller pass weights and states")
    parser.add_argument("--fresh", action="store_true", help="leave out the state that NODE holds")
    options.add_compiler(parser, backend=False)


def run(args: Namespace) -> int:
    if args.no_weights and args.external_weights:
        raise UsageError("--no-weights leaves no weights for --external-weights to write")
    target = one_target(args)
    target.source.require_float32()
    if target.source.has_state and not (args.fresh or args.no_weights):
        raise UsageError(
            f"{args.node} holds a state, and an export starts from the initial one; give --fresh "
            "to leave the saved state out"
        )
    rec = target.compile()
    if "weights" in target.missing(rec) and not (args.example or args.no_weights):
        raise UsageError(
            f"{target.name} needs --weights FILE, --example to generate them, or --no-weights to "
            "leave them to the caller"
        )
    chosen = {"target": args.target} | ({} if args.name is None else {"name": args.name})
    with status("Compiling the model and writing C"):
        if args.no_weights:
            paths = rec.export(args.out, **chosen)
        else:
            weights = "external" if args.external_weights else "embedded"
            paths = target.layer(rec, args).export(args.out, weights=weights, **chosen)
    for path in paths:
        print(f"wrote {path}")
    return 0
