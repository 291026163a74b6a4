"""Continue a prompt of token ids with a whole model, and print the new ids."""

from __future__ import annotations

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from recir import documents
from recir.cli import options, output


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a GGUF file, a Hugging Face folder or a document")
    add("-w", "--weights", metavar="FILE", help="the tensors of a JSON document")
    listed: dict[str, Any] = {"nargs": "+", "type": _ids, "metavar": "ID"}
    add("--ids", required=True, help="the prompt, with commas or spaces between ids", **listed)
    add("-n", "--tokens", type=options.integer(1), default=16, metavar="N", help="default: 16")
    add("--stop", default=[], help="end after any of these ids", **listed)
    add("--threads", type=options.integer(1), default=1, metavar="N", help="default: 1")
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=options.integer(1), metavar="K", help="draw from the K likeliest ids")
    add("--top-p", type=float, default=1.0, metavar="P", help="from the likeliest that add up to P")
    add("--seed", type=options.integer(0), default=0, metavar="N", help="default: 0")
    options.add_compiler(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    model = documents.load_model(args.model, args.weights, **options.compile_options(args))
    made = model.generate(
        model.init(),
        [each for ids in args.ids for each in ids],
        args.tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        stop=[each for ids in args.stop for each in ids],
        threads=args.threads,
    )
    if args.json:
        output.print_json({"ids": made})
    else:
        print(*made)
    return 0


def _ids(text: str) -> list[int]:
    """Also as Python prints a list, so that a tokenizer's output can be pasted."""
    words = re.findall(r"[^\s,\[\]]+", text)
    if not words:
        raise ArgumentTypeError(f"expected token ids, not {text!r}")
    return list(map(options.integer(0), words))
