"""The options that several commands share."""

from __future__ import annotations

import json
import math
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
_GRAPH_OPTIONS = {
    "state": "--state",
    "time": "--time",
    "shapes": "--shape",
    "constants": "--constant",
}


def add_node(parser: ArgumentParser) -> None:
    parser.add_argument("node", metavar="NODE", help=NODE_HELP)
    add_sizes(parser)
    add_weights(parser)
    parser.add_argument("--slot", help="pick one recurrence of a document, by its slot")
    parser.add_argument(
        "--model", action="store_true", help="take all of a document, from token ids to logits"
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
    for name, value, metavar, about in (
        (
            "state",
            str,
            "IN=OUT",
            "an input that is state and the output that feeds it; or `none`",
        ),
        ("time", _axis, "NAME=AXIS", "an input's time axis"),
        ("shapes", _shape, "NAME=N,N,...", "the shape of an input with open sizes"),
        ("constants", _constant, "NAME=VALUE", "an input to fix, at a number or a JSON list"),
    ):
        group.add_argument(
            _GRAPH_OPTIONS[name],
            dest=f"graph_{name}",
            action="append",
            type=_state_pair if name == "state" else pair(value),
            metavar=metavar,
            help=about,
        )
    about = "an output to keep; the others are left out"
    group.add_argument(
        "--output", dest="graph_outputs", action="append", metavar="NAME", help=about
    )
    about = "the tokens that the graph may look ahead along --time"
    group.add_argument("--latency", dest="graph_latency", type=integer(0), metavar="N", help=about)


def graph_options(args: Namespace) -> dict[str, Any]:
    """The keywords of `recir.onnx.load` that are given."""
    outputs = getattr(args, "graph_outputs", None)
    given: dict[str, Any] = {"outputs": outputs} if outputs else {}
    if (latency := getattr(args, "graph_latency", None)) is not None:
        given["latency"] = latency
    for name, flag in _GRAPH_OPTIONS.items():
        if pairs := getattr(args, f"graph_{name}", None):
            named = list(filter(None, pairs))
            given[name] = dict(named)
            if len(given[name]) != len(named):
                raise UsageError(f"{flag} gives an input twice")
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


def add_compiler(parser: ArgumentParser, *, backend: bool = True, tailored: bool = True) -> None:
    """`tailored` adds the options that suit one node and not a suite of them."""
    add = parser.add_argument_group("compiler").add_argument
    parser.set_defaults(backend=BACKENDS[0], schedule=None, flush_subnormals=False, no_cache=False)
    if backend:
        add("--backend", choices=BACKENDS, help="compile (the default), or interpret")
        add("--no-cache", action="store_true", help="neither read nor write compiled kernels")
    if tailored:
        add("--schedule", metavar="FILE", help="a schedule, as `recir tune` writes it")
        add("--flush-subnormals", action="store_true", help="treat subnormals as zero; not exact")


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
    """Only the options of cells take more than sizes. The cell judges their values."""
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
    for spelling in (text.lower(), f"[{text}]"):
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(spelling), int | float | list):
                return value
    raise ArgumentTypeError(f"expected a number or a list of numbers, not {text!r}")


def seconds(text: str) -> float:
    value = float(text)
    if not 0 <= value < math.inf:
        raise ArgumentTypeError(f"expected a number of seconds, not {text!r}")
    return value


def comma_separated(item: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    return lambda text: [item(part.strip()) for part in text.split(",")]


def pair(value: Callable[[str], Any]) -> Callable[[str], tuple[str, Any]]:
    def parse(text: str) -> tuple[str, Any]:
        name, equals, rest = text.partition("=")
        if not name or not equals:
            raise ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
        return name.strip(), value(rest)

    return parse
