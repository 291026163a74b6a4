"""Continue a text, or reply to it, with a language model."""

from __future__ import annotations

import os
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

from recir.cli import options, output, streams
from recir.cli.sources import Source, is_graph, open_source
from recir.documents.loading import open_whole
from recir.documents.model import Model
from recir.documents.text import decoded_pieces
from recir.errors import UsageError
from recir.formats.paths import expanded
from recir.frontends.language.decoding import decoded
from recir.progress import is_shown, status

_USUAL_IDS, _USUAL_TEXT = 16, 512  # tokens
_LONGEST_PROMPT = 1 << 26  # bytes

USAGE = "MODEL (--prompt TEXT | --ids ID ...) [options]"
EXAMPLES = """\
# Download a small model from the Hugging Face hub, and ask it a question.
recir generate HuggingFaceTB/SmolLM2-135M-Instruct --ctx 512 \\
    --chat --prompt "Why is the sky blue?"
# Sample a continuation instead.
recir generate HuggingFaceTB/SmolLM2-135M-Instruct --ctx 512 \\
    --prompt "Once upon a time" -n 50 --temperature 0.8 --seed 1
"""


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    about = "a Hugging Face name or folder, a GGUF file, a document or a saved model"
    add("model", metavar="MODEL", help=about)
    add("-w", "--weights", metavar="FILE", help="the tensors of a JSON document")
    listed: dict[str, Any] = {"nargs": "+", "type": _ids, "metavar": "ID"}
    prompt = parser.add_mutually_exclusive_group(required=True).add_argument
    prompt("-p", "--prompt", metavar="TEXT", help="the text to continue, or - for stdin")
    prompt("--ids", help="the prompt as ids, with commas or spaces between them", **listed)
    add("--chat", action="store_true", help="reply to the prompt, by the model's chat template")
    add("--system", metavar="TEXT", help="the system message of a chat")
    add("--tokenizer", metavar="FILE", help="a tokenizer.json, its folder or a hub name")
    usual = f"the most tokens to make (default: {_USUAL_TEXT}, or {_USUAL_IDS} with --ids)"
    add("-n", "--tokens", type=options.integer(1), metavar="N", help=usual)
    add("--stop", help="end after any of these ids, and not the model's own", **listed)
    add("--no-stop", action="store_true", help="go on past the model's end of text")
    add("--fresh", action="store_true", help="leave out the state that a saved model holds")
    options.add_ctx(parser)
    options.add_threads(parser)
    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=options.integer(1), metavar="K", help="draw from the K likeliest ids")
    about = "draw from the likeliest ids whose probabilities add up to P"
    add("--top-p", type=float, default=1.0, metavar="P", help=about)
    about = "the seed of the draws (default: 0)"
    add("--seed", type=options.integer(0), default=0, metavar="N", help=about)
    options.add_compiler(parser)
    options.add_json(parser)


def run(args: Namespace) -> int:
    text, shown = _prompt_text(args), is_shown()
    source = _language_model(args)
    chosen = source.compile_options(args)
    model = open_whole(source.content, args.weights, args.ctx, args.tokenizer, shown, chosen)
    prompt = list(chain(*args.ids)) if text is None else _encoded(model, text, args)
    room = max(1, model.ctx + 1 - len(prompt))
    count = args.tokens or min(room, _USUAL_IDS if text is None else _USUAL_TEXT)
    stop = list(chain(*args.stop or ()) if args.stop or args.no_stop else model.end_ids)
    sampling = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
    ids = model.stream(model.init(), prompt, count, **sampling, stop=stop, threads=args.threads)
    with status("Compiling the model and reading the prompt", shown):
        ids = chain([next(ids)], ids)
    if text is None:
        made = list(ids)
        if args.json:
            output.print_json({"ids": made})
        else:
            print(*made)
        return 0
    before = [] if args.chat else prompt
    if args.json:
        made = list(ids)
        output.print_json({"ids": made, "text": "".join(_pieces(model, before, made, stop))})
        return 0
    for piece in _pieces(model, before, ids, stop):
        print(piece, end="", flush=True)
    print()
    return 0


def _language_model(args: Namespace) -> Source:
    path = Path(expanded(args.model))
    if not (os.path.exists(path) or os.path.dirname(args.model)):
        raise UsageError(
            f"there is no file or folder {args.model}, and a name on the Hugging Face hub has the "
            "form OWNER/NAME"
        )
    if is_graph(path) or not (source := open_source(args.model, args)).is_document:
        raise UsageError(f"{args.model} is not a language model; `recir run` takes it")
    source.require_float32()
    if source.has_state and not args.fresh:
        raise UsageError(
            f"{args.model} holds a state, and the prompt starts a new sequence; give --fresh to "
            "leave the saved state out"
        )
    return source


def _prompt_text(args: Namespace) -> str | None:
    if args.prompt is None and (args.chat or args.tokenizer):
        raise UsageError("--chat and --tokenizer are for the text of --prompt, not for --ids")
    if args.system is not None and not args.chat:
        raise UsageError("--system is a message of a --chat")
    if args.stop and args.no_stop:
        raise UsageError("give --stop or --no-stop, not both")
    if re.search("[\ud800-\udfff]", f"{args.prompt}{args.system}"):
        raise UsageError("the prompt is not valid text in the encoding of this terminal")
    if args.prompt != "-":
        return args.prompt
    if len(content := streams.stdin().read(_LONGEST_PROMPT + 1)) > _LONGEST_PROMPT:
        raise UsageError(f"the prompt has more than {_LONGEST_PROMPT:,} bytes")
    return decoded(content)


def _encoded(model: Model, text: str, args: Namespace) -> list[int]:
    if not args.chat:
        return model.tokenizer.encode(text).ids
    messages = ("system", args.system), ("user", text)
    return model.chat_ids([{"role": r, "content": c} for r, c in messages if c is not None])


def _pieces(model: Model, before: list[int], ids: Iterable[int], stop: list[int]) -> Iterable[str]:
    return decoded_pieces(model.tokenizer, before, (token for token in ids if token not in stop))


def _ids(text: str) -> list[int]:
    """Also as Python prints a list, so that a tokenizer's output can be pasted."""
    words = re.findall(r"[^\s,\[\]]+", text)
    if not words:
        raise ArgumentTypeError(f"expected token ids, not {text!r}")
    return list(map(options.integer(0), words))
