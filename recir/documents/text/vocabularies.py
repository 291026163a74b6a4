"""Builds a tokenizer of the `tokenizers` library from the vocabulary in a GGUF file."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import groupby
from typing import Any

from recir.errors import missing_extra
from recir.formats.gguf_file import GgufSource
from recir.frontends.language.report import shown

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # types of token
ADDED_TYPES = (_UNKNOWN, _CONTROL, _USER_DEFINED)  # those that are matched whole in a text
_LONGEST_TOKEN = 256
# Settings that would change the ids, with the values that leave them as they are.
_NEUTRAL = {
    **dict.fromkeys(("normalizer.lowercase", "normalizer.strip_accents"), False),
    "metaspace.prepend_scheme": "never",
}

Keys = dict[str, Any]  # a file's `tokenizer.ggml` keys, without that prefix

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
    with suppress(ImportError):
        import tokenizers

        if tokenizers.__version__.startswith("0."):  # from 1.0, a Tokenizer cannot encode
            return tokenizers
    raise missing_extra('"tokenizers<1"', "lm")


def keys_of(file: GgufSource) -> Keys:
    prefix = "tokenizer.ggml."
    keys = {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}
    if keys.get("model") == "llama":  # llama.cpp's defaults, on which old files rely
        keys = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | keys
    arrays = ("tokens", "token_type", "scores", "merges")
    return keys | {name: file.array(prefix + name) for name in arrays}


def obstacle(keys: Keys) -> str | None:
    """Why no tokenizer can be built, in words that follow "the file has"."""
    kind, pre = keys.get("model"), keys.get("pre")
    if not keys["tokens"] or kind in (None, "none", "no_vocab"):
        return "no tokenizer"
    if str(kind) not in _BUILDERS:
        return f"a tokenizer of the kind {shown(kind)}, which recir cannot build"
    if kind == "gpt2" and str(pre) not in _PATTERNS:
        return f"the pre-tokenizer {shown(pre)}, which recir cannot build"
    for key, neutral in _NEUTRAL.items() if kind == "gpt2" else ():
        if keys.get(key, neutral) != neutral:
            return f"the tokenizer.ggml.{key} {shown(keys[key])}, which recir does not implement"
    return None


def built(lib: Any, vocabulary: str) -> Any:
    """The tokenizer of `Keys` that have no `obstacle`, given as JSON text."""
    keys = json.loads(vocabulary)
    tokenizer = _BUILDERS[keys["model"]](lib, keys, keys["tokens"])
    _add_specials(lib, keys, tokenizer)
    return tokenizer


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _byte_level_bpe(lib: Any, keys: Keys, tokens: list[str]) -> Any:
    pre, splitters = keys["pre"], lib.pre_tokenizers
    merges = [tuple(merge.split(" ")) for merge in keys["merges"]]
    model = lib.models.BPE(_numbered(tokens), merges, ignore_merges=pre in _LIKE_LLAMA3)
    tokenizer = lib.Tokenizer(model)
    if keys.get("normalizer.nfc"):
        tokenizer.normalizer = lib.normalizers.NFC()
    steps = [splitters.Split(lib.Regex(pattern), "isolated") for pattern in _PATTERNS[pre]]
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = splitters.Sequence([*steps, as_bytes])
    tokenizer.decoder = lib.decoders.ByteLevel()
    return tokenizer


def _sentencepiece(lib: Any, keys: Keys, tokens: list[str]) -> Any:
    """Builds a tokenizer from a SentencePiece vocabulary.

    It stores no merges: any two pieces join if that gives a token, the best scored first.
    """
    numbers, scores = _numbered(tokens), keys["scores"]
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(numbers, key=lambda token: -scores[numbers[token]])
        for cut in range(1, min(len(token), _LONGEST_TOKEN))
        if token[:cut] in numbers and token[cut:] in numbers
    ]
    unknown = tokens[keys["unknown_token_id"]]
    tokenizer = lib.Tokenizer(
        lib.models.BPE(numbers, merges, unk_token=unknown, byte_fallback=True)
    )
    before, after = lib.normalizers, lib.decoders
    marks = [before.Replace(" ", "▁")]
    joins = [after.Replace("▁", " "), after.ByteFallback(), after.Fuse()]
    if keys.get("add_space_prefix", True):
        marks, joins = [before.Prepend("▁"), *marks], [*joins, after.Strip(" ", 1)]
    tokenizer.normalizer, tokenizer.decoder = before.Sequence(marks), after.Sequence(joins)
    return tokenizer


def _longest_match(lib: Any, keys: Keys, tokens: list[str]) -> Any:
    """RWKV's takes the longest token that fits. The file has their bytes with Python's escapes."""
    splitters = lib.pre_tokenizers
    visible = [n for n in range(256) if 32 < n < 127 or (n > 160 and n != 173)]
    hidden = (n for n in range(256) if n not in visible)
    letters = {byte: chr(256 + n) for n, byte in enumerate(hidden)}  # as ByteLevel writes bytes
    words = [token.encode().decode("unicode_escape").translate(letters) for token in tokens]
    types = keys["token_type"] or [1] * len(words)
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


_BUILDERS: dict[str, Callable[[Any, Keys, list[str]], Any]] = {
    "gpt2": _byte_level_bpe,
    "llama": _sentencepiece,
    "rwkv": _longest_match,
}


def _add_specials(lib: Any, keys: Keys, tokenizer: Any) -> None:
    tokens = keys["tokens"]
    tokenizer.add_tokens(
        [
            lib.AddedToken(token, normalized=False, special=kind != _USER_DEFINED)
            for token, kind in zip(tokens, keys["token_type"], strict=False)
            if kind in ADDED_TYPES
        ]
    )
    usual = {"bos": keys["model"] == "llama" or keys.get("pre") in _LIKE_LLAMA3, "eos": False}
    added = {
        role: {"id": role, "ids": [number], "tokens": [tokens[number]]}
        for role, is_usual in usual.items()
        if keys.get(f"add_{role}_token", is_usual)
        and (number := keys.get(f"{role}_token_id")) is not None
    }
    tokenizer.post_processor = lib.processors.TemplateProcessing(
        single=[part for part in ("bos", "$A", "eos") if part in (*added, "$A")],
        special_tokens=list(added.values()),
    )
