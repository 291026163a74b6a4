"""Convert an ONNX graph or an amp capture to a checkpoint."""

from __future__ import annotations

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from recir import inputs
from recir.api.entry import compile
from recir.cli import options, output
from recir.cli.sources import open_source
from recir.errors import UsageError
from recir.formats.checkpoint_file import is_checkpoint, read_checkpoint
from recir.formats.paths import expanded

USAGE = "MODEL [options]"
EXAMPLES = """\
# Convert a graph whose output h_next feeds back into its input h. If you
# leave out the options that a graph needs, the error suggests them.
recir import model.onnx --state h=h_next -o model.safetensors
# Other commands take the checkpoint without those options, and without onnx.
recir run model.safetensors -i x.npy
"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="an .onnx file, a .nam file or RTNeural's JSON"
    )
    parser.add_argument(
        "-o", "--out", metavar="FILE", help="the checkpoint (default: ./MODEL.recir.safetensors)"
    )
    options.add_graph(parser)


def run(args: Namespace) -> int:
    model = Path(expanded(args.model))
    if not os.path.exists(model):
        raise UsageError(f"there is no file {args.model}")
    if not (source := open_source(args.model, args)).is_imported:
        raise UsageError(f"{args.model} is neither an ONNX graph nor an amp capture")
    # Models often come with their weights in MODEL.safetensors, which must not be overwritten.
    out = Path(f"{model.stem}.recir.safetensors" if args.out is None else expanded(args.out))
    output.check_destinations(str(out))
    if args.out is None and out.is_file() and not _is_a_bare_layer(out):
        raise UsageError(
            f"{out} holds more than an earlier import; name it with --out to replace it"
        )
    rec = compile(source.content, backend="reference")
    rec.bind(source.weights).save(out)
    parts = {"input": rec.inputs, "state": rec.state, "output": rec.outputs}
    print(f"wrote {out}: {', '.join(output.counted(len(v), k) for k, v in parts.items())}")
    return 0


@inputs.unnoted()
def _is_a_bare_layer(path: Path) -> bool:
    return is_checkpoint(path) and not read_checkpoint(path).state
