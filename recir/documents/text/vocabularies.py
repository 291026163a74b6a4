"""Builds a tokenizer of the `tokenizers` library from the vocabulary in a GGUF file."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from recir.documents.outline import is_count
from recir.errors import UsageError, missing_extra
from recir.formats.gguf_file import GgufSource
from recir.frontends.language.report import shown

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # types of token
_LONGEST_TOKEN = 256

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(letters: str, digits: str) -> list[str]:
    word, signs = rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+", rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return [rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{word}|{digits}|{signs}|\s*[\r\n]+|\s+(?!\S)|\s+"]


# These take a word that is in the vocabulary whole, and start a text with their first token.
_LIKE_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2")
# The patterns that cut a text into words, by the file's `tokenizer.ggml.pre`.
_PATTERNS = {
    **dict.fromkeys((*_LIKE_LLAMA3, "dbrx", "smaug-bpe"), _words(r"\p{L}", r"\p{N}{1,3}")),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _words(r"\p{L}", r"\p{N}")),
    "qwen35": _words(r"\p{L}\p{M}", r"\p{N}"),
    **dict.fromkeys(("gpt-2", "mpt", "olmo"), (_GPT2,)),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    "falcon": (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]"),
}


def library() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise missing_extra("tokenizers", "lm") from error
    return tokenizers


def fields_of(file: GgufSource) -> dict[str, Any]:
    """The fields of a `Text`."""
    tokens, specials = file.array("tokenizer.ggml.tokens"), {}
    for role in ("bos", "eos"):
        if is_count(number := _key(file, f"{role}_token_id"), 0) and number < len(tokens):
            specials[f"{role}_token"] = tokens[number]
    fields = {"template": file.metadata.get("tokenizer.chat_template"), "specials": specials}
    kind, pre = _key(file, "model"), _key(file, "pre")
    if not tokens or kind in (None, "none", "no_vocab"):
        return fields | {"lacking": f"{file.label} has no tokenizer"}
    if str(kind) not in _BUILDERS or (kind == "gpt2" and str(pre) not in _PATTERNS):
        what = f"the tokenizer {shown(kind)} with the word splitter {shown(pre)}"
        return fields | {"lacking": f"{file.label} has {what}, which recir cannot build"}
    lib = library()
    try:
        tokenizer = _BUILDERS[kind](lib, file, tokens)
        _add_specials(lib, file, tokenizer, tokens, kind == "llama" or pre in _LIKE_LLAMA3)
    except Exception as error:  # the library raises nothing narrower
        raise UsageError(f"the tokenizer in {file.label} cannot be built: {error}") from None
    return fields | {"definition": tokenizer.to_str()}


def _key(file: GgufSource, name: str, default: Any = None) -> Any:
    return file.metadata.get(f"tokenizer.ggml.{name}", default)


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _byte_level_bpe(lib: Any, file: GgufSource, tokens: list[str]) -> Any:
    pre, splitters = _key(file, "pre"), lib.pre_tokenizers
    merges = [tuple(merge.split(" ")) for merge in file.array("tokenizer.ggml.merges")]
    model = lib.models.BPE(_numbered(tokens), merges, ignore_merges=pre in _LIKE_LLAMA3)
    tokenizer = lib.Tokenizer(model)
    steps = [splitters.Split(lib.Regex(pattern), "isolated") for pattern in _PATTERNS[pre]]
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = splitters.Sequence([*steps, as_bytes])
    tokenizer.decoder = lib.decoders.ByteLevel()
    return tokenizer


def _sentencepiece(lib: Any, file: GgufSource, tokens: list[str]) -> Any:
    """It stores no merges: any two pieces join if that gives a token, the best scored first."""
    numbers, scores = _numbered(tokens), file.array("tokenizer.ggml.scores")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(numbers, key=lambda token: -scores[numbers[token]])
        for cut in range(1, min(len(token), _LONGEST_TOKEN))
        if token[:cut] in numbers and token[cut:] in numbers
    ]
    unknown = tokens[_key(file, "unknown_token_id", 0)]
    tokenizer = lib.Tokenizer(
        lib.models.BPE(numbers, merges, unk_token=unknown, byte_fallback=True)
    )
    before, after = lib.normalizers, lib.decoders
    marks = [before.Replace(" ", "▁")]
    joins = [after.Replace("▁", " "), after.ByteFallback(), after.Fuse()]
    if _key(file, "add_space_prefix", True):
        marks, joins = [before.Prepend("▁"), *marks], [*joins, after.Strip(" ", 1)]
    tokenizer.normalizer, tokenizer.decoder = before.Sequence(marks), after.Sequence(joins)
    return tokenizer


def _longest_match(lib: Any, file: GgufSource, tokens: list[str]) -> Any:
    """RWKV's takes the longest token that fits. The file has their bytes with Python's escapes."""
    splitters = lib.pre_tokenizers
    visible = [n for n in range(256) if 32 < n < 127 or (n > 160 and n != 173)]
    hidden = (n for n in range(256) if n not in visible)
    letters = {byte: chr(256 + n) for n, byte in enumerate(hidden)}  # as ByteLevel writes bytes
    words = [token.encode().decode("unicode_escape").translate(letters) for token in tokens]
    types = file.array("tokenizer.ggml.token_type") or [1] * len(words)
    plain = {word for word, kind in zip(words, types, strict=True) if kind == 1}
    pattern = _trie(sorted(word for word in plain if 0 < len(word) <= _LONGEST_TOKEN))
    tokenizer = lib.Tokenizer(lib.models.WordLevel(_numbered(words), words[0]))
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    longest = splitters.Split(lib.Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = splitters.Sequence([as_bytes, longest])
    tokenizer.decoder = lib.decoders.ByteLevel()
    return tokenizer


def _trie(words: Iterable[str]) -> str:
    """A pattern for the longest of the words, which are sorted."""
    groups = groupby(words, lambda word: word[:1])
    branches = [first and re.escape(first) + _trie(w[1:] for w in group) for first, group in groups]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(reversed(branches))})"


_BUILDERS: dict[str, Callable[[Any, GgufSource, list[str]], Any]] = {
    "gpt2": _byte_level_bpe,
    "llama": _sentencepiece,
    "rwkv": _longest_match,
}


def _add_specials(
    lib: Any, file: GgufSource, tokenizer: Any, tokens: list[str], usually_starts: bool
) -> None:
    types = file.array("tokenizer.ggml.token_type")
    tokenizer.add_tokens(
        [
            lib.AddedToken(token, normalized=False, special=kind != _USER_DEFINED)
            for token, kind in zip(tokens, types, strict=False)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    first = _key(file, "bos_token_id")
    if first is not None and _key(file, "add_bos_token", usually_starts):
        named = {"id": "first", "ids": [first], "tokens": [tokens[first]]}
        template = lib.processors.TemplateProcessing
        tokenizer.post_processor = template(single="first $A", special_tokens=[named])
