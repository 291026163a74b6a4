"""The options that several commands share."""

from __future__ import annotations

import json
import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from recir import cells
from recir.api.options import BACKENDS
from recir.cli import tables
from recir.errors import UsageError
from recir.formats.paths import expanded
from recir.schedule import Schedule

NODE_HELP = (
    "the model: a bundled cell's name, a node's JSON file (- for stdin), an .onnx or .nam file, "
    "a checkpoint, a document, or a language model's GGUF file, folder or hub name"
)
# The flag for each keyword of `recir.onnx.load`.
GRAPH_FLAGS = {
    "state": "--state",
    "time": "--time",
    "shapes": "--shape",
    "constants": "--constant",
    "outputs": "--output",
    "latency": "--latency",
}
# What shared code finds for an option that the command does not have.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(f"graph_{keyword}" for keyword in GRAPH_FLAGS),
    **dict.fromkeys(("weights", "decimal", "frame", "hop", "schedule")),
    **dict.fromkeys(("inputs", "hold", "columns"), ()),
    **dict.fromkeys(("allow_missing", "no_cache", "flush_subnormals"), False),
    "seed": 0,
    "backend": BACKENDS[0],
}


def add_node(parser: ArgumentParser) -> None:
    parser.add_argument("node", metavar="NODE", help=NODE_HELP)
    add_sizes(parser)
    add_weights(parser)
    parser.add_argument("--slot", help="pick one recurrence of a document, by its slot")
    parser.add_argument(
        "--model", action="store_true", help="take a whole document, from token ids to logits"
    )
    add_ctx(parser)
    add_graph(parser)


def add_ctx(parser: ArgumentParser) -> None:
    about = "the most tokens that a language model's sequence may have"
    parser.add_argument("--ctx", type=integer(1), metavar="N", help=about)


def add_threads(parser: ArgumentParser) -> None:
    about = "the most threads to use (default: 1)"
    parser.add_argument("--threads", type=integer(1), default=1, metavar="N", help=about)


def add_graph(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("ONNX graphs", "Repeat an option for several names.")

    def add(keyword: str, read: Any, metavar: str, about: str, action: str = "append") -> None:
        flag, dest = GRAPH_FLAGS[keyword], f"graph_{keyword}"
        group.add_argument(flag, dest=dest, action=action, type=read, metavar=metavar, help=about)

    about = "an input that is state and the output that feeds it; or `none`"
    add("state", _state_pair, "IN=OUT", about)
    add("time", pair(_axis), "NAME=AXIS", "an input's time axis")
    add("shapes", pair(_shape), "NAME=N,N,...", "the shape of an input with open sizes")
    add("constants", pair(_constant), "NAME=VALUE", "an input to fix, at a number or a list")
    add("outputs", str, "NAME", "an output of the graph to keep; the others are left out")
    about = "the tokens that the graph may look ahead along --time"
    add("latency", integer(0), "N", about, action="store")


def graph_options(args: Namespace) -> dict[str, Any]:
    """The keywords of `recir.onnx.load` that are given."""
    given = {keyword: getattr(args, f"graph_{keyword}") for keyword in GRAPH_FLAGS}
    given = {keyword: value for keyword, value in given.items() if value is not None}
    for keyword in given.keys() - {"outputs", "latency"}:
        pairs = list(filter(None, given[keyword]))  # `--state none` gives no pair
        given[keyword] = dict(pairs)
        if len(given[keyword]) != len(pairs):
            raise UsageError(f"{GRAPH_FLAGS[keyword]} gives an input twice")
    return given


def add_sizes(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set",
        action="extend",
        type=comma_separated(_setting),
        default=[],
        metavar="NAME=N",
        help="a size or an option of a cell, or an open index of a node; may be repeated",
    )


def add_weights(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("weights").add_argument
    add(
        "-w",
        "--weights",
        metavar="FILE",
        help="a .safetensors, .npz or .gguf file, or the index or folder of shards",
    )
    add("--prefix", default="", help="what precedes the node's tensor names in that file")
    add(
        "--rename",
        action="append",
        type=pair(str),
        default=[],
        metavar="NAME=STORED",
        help="the stored name of one of the node's tensors; may be repeated",
    )
    add(
        "--application",
        type=integer(0),
        default=0,
        metavar="N",
        help="the layer's number, which fills {i} in tensor names (default: 0)",
    )


def add_data(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("inputs").add_argument
    add(
        "-i",
        "--inputs",
        action="append",
        default=[],
        metavar="[NAME=]FILE",
        help="an audio file, a .csv or .tsv table, or a .npy, .npz or .safetensors file with "
        "arrays of [tokens, width] or [streams, tokens, width]; may be repeated",
    )
    add(
        "--hold",
        action="append",
        type=pair(_constant),
        default=[],
        metavar="NAME=VALUE",
        help="an input that keeps one number, or one row, at every token; may be repeated",
    )
    add(
        "--frame",
        type=integer(1),
        metavar="N",
        help="the audio samples in one token (default: 1, or what a graph with strides takes)",
    )
    add(
        "--hop",
        type=integer(1),
        metavar="N",
        help="the new audio samples in one token, where frames overlap",
    )
    add("--tokens", type=integer(0), metavar="T", help="how many tokens to generate, or to take")
    add("--batch", type=integer(1), metavar="B", help="how many streams to run at once")
    add(
        "--seed",
        type=integer(0),
        default=0,
        metavar="N",
        help="the seed of generated data (default: 0)",
    )
    add_threads(parser)
    add = parser.add_argument_group("tables").add_argument
    add(
        "--columns",
        action="append",
        type=tables.columns_of_input,
        default=[],
        metavar="[NAME=]COLUMN,...",
        help="the columns that make an input, by name, with * and ? as wildcards; may be repeated",
    )
    add(
        "--decimal",
        choices=[".", ","],
        metavar="MARK",
        help="the decimal mark, . or , if it is ambiguous",
    )
    add("--allow-missing", action="store_true", help="read an empty cell as NaN")


def add_compiler(parser: ArgumentParser, *, backend: bool = True, one_node: bool = True) -> None:
    """`one_node` adds the options that make no sense for a suite of nodes."""
    add = parser.add_argument_group("compiler").add_argument
    if backend:
        about = "compile (the default), or interpret"
        add("--backend", choices=BACKENDS, default=DEFAULTS["backend"], help=about)
        add("--no-cache", action="store_true", help="neither read nor write the disk cache")
    if one_node:
        add("--schedule", metavar="FILE", help="a schedule, as `recir tune` writes it")
        about = "treat subnormal numbers as zero, which changes the bits"
        add("--flush-subnormals", action="store_true", help=about)


def add_json(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def compile_options(args: Namespace) -> dict[str, Any]:
    return {
        "backend": args.backend,
        "schedule": None if args.schedule is None else Schedule.load(expanded(args.schedule)),
        "cache": not args.no_cache,
        "flush_subnormals": args.flush_subnormals,
    }


def integer(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        digits = text.strip()
        if not digits.isdecimal() or len(digits) > 18 or int(digits) < least:
            raise ArgumentTypeError(f"expected an integer of at least {least}, not {text!r}")
        return int(digits)

    return parse


def _setting(text: str) -> tuple[str, Any]:
    """A size is a positive integer. The value of a cell's option is left for the cell to check."""
    name, value = pair(str.strip)(text)
    if not any(name in cells.default_options(cell) for cell in cells.names()):
        return name, integer(1)(value)
    if value.isdecimal():
        return name, integer(0)(value)
    return name, {"true": True, "false": False}.get(value.lower(), value)


def _state_pair(text: str) -> tuple[str, str] | None:
    return None if text == "none" else pair(str)(text)


def _axis(text: str) -> int:
    return -integer(1)(text[1:]) if text.startswith("-") else integer(0)(text)


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.strip(" []()").replace("x", ",").rstrip(",")
    return tuple(comma_separated(integer(0))(sizes)) if sizes else ()


def _constant(text: str) -> Any:
    """A number, or numbers with commas between them, which may be in nested brackets."""
    # JSON wants a digit on each side of a point, and no plus sign in front.
    spelt = re.sub(r"(?<!\d)(?=\.\d)|(?<=\d\.)(?!\d)", "0", re.sub(r"(?<![\w.])\+", "", text))
    for spelling in (spelt.lower(), f"[{spelt}]"):
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(spelling), int | float | list):
                return value
    raise ArgumentTypeError(f"expected a number or a list of numbers, not {text!r}")


def seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text)) < math.inf:
            return value
    raise ArgumentTypeError(f"expected a number of seconds, not {text!r}")


def comma_separated(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [item(part.strip()) for part in text.split(",")]


def pair(value: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def parse(text: str) -> tuple[str, Any]:
        name, equals, rest = text.partition("=")
        if not name or not equals:
            raise ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
        return name.strip(), value(rest)

    return parse
