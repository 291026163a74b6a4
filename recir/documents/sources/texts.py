"""Reads a model's `Text` from its document, its folder or its GGUF file."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from recir import inputs
from recir.documents.outline import is_count
from recir.documents.sources.hugging_face import read_object
from recir.documents.text import Text, vocabularies
from recir.errors import RecirError, UsageError
from recir.formats.gguf_file import GgufSource
from recir.frontends.language.report import shown

FOLDER_FILES = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"),
)
_TOKEN_OPTIONS = ("content", "special", "normalized", "lstrip", "rstrip", "single_word")
# A GGUF file lists only some of its end ids, and llama.cpp knows the others by these spellings.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<EOT>"),
)


def text_of_document(document: Any) -> Text:
    with suppress(KeyError, TypeError):
        return Text(_ids(document["tokenizer"]["specials"]["eos"]))
    return Text()


def text_of_folder(folder: Path) -> Text:
    config = _object(folder / "config.json")
    holders = _object(folder / "generation_config.json"), config, config.get("text_config")
    stated = (each.get("eos_token_id") for each in holders if isinstance(each, dict))
    ends: Any = next((each for each in stated if each not in (None, [])), [])
    if not all(type(each) is int for each in (ends if isinstance(ends, list) else [ends])):
        raise UsageError(f"eos_token_id in {folder} must be an id or a list of ids: {shown(ends)}")
    try:
        text = text_of_tokenizer(folder / "tokenizer.json")
    except RecirError as error:
        text = Text(why_no_tokenizer=str(error))
    return replace(text, end_ids=_ids(ends) + text.end_ids)


def text_of_tokenizer(path: Path) -> Text:
    """Reads a tokenizer.json, and what transformers saves beside it, as transformers does."""
    definition, config = _text(path), _object(path.with_name("tokenizer_config.json"))
    if "added_tokens_decoder" not in config:
        config |= _object(path.with_name("special_tokens_map.json"))
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens")
    roles = config | (extra if isinstance(extra, dict) else {})
    specials = {
        role: content
        for role, token in roles.items()
        if role.endswith("_token") and (content := _content(token))
    }
    numbered = config.get("added_tokens_decoder")
    listed = _objects([*numbered.values()] if isinstance(numbered, dict) else [])
    added = [{key: each[key] for key in _TOKEN_OPTIONS if key in each} for each in listed]
    unlisted = [*specials.values(), *map(_content, extra if isinstance(extra, list) else [])]
    known = [*map(_content, added), None]
    added += [{"content": each, "special": True} for each in unlisted if each not in known]
    return Text(
        end_ids=_added_ids(definition or "", specials.get("eos_token")),
        tokenizer_json=definition,
        added_tokens=added,
        why_no_tokenizer=f"the model's folder has no {path.name}",
        chat_templates=_chat_templates(path.parent, config.get("chat_template")),
        special_tokens=specials,
    )


def text_of_gguf(file: GgufSource, document: Any = None) -> Text:
    keys = vocabularies.keys_of(file)
    tokens, types = keys["tokens"], keys["token_type"]
    ends = [each for role in ("eos", "eot", "eom") for each in _ids(keys.get(f"{role}_token_id"))]
    ends += [
        number
        for number, (token, kind) in enumerate(zip(tokens, types, strict=False))
        if kind in vocabularies.ADDED_TYPES and token in _END_TOKENS
    ]
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    specials = {
        f"{role}_token": tokens[number]
        for role, key in roles.items()
        for number in _ids(keys.get(f"{key}_token_id"))
        if number < len(tokens)
    }
    templates = {
        name: template
        for name, suffix in (("default", ""), ("tool_use", ".tool_use"))
        if isinstance(template := file.metadata.get(f"tokenizer.chat_template{suffix}"), str)
    }
    ends = text_of_document(document).end_ids or ends
    text = Text(ends, chat_templates=templates, special_tokens=specials)
    if obstacle := vocabularies.obstacle(keys):
        return replace(text, why_no_tokenizer=f"{file.label} has {obstacle}")
    return replace(text, gguf_vocabulary=json.dumps(keys))


def _chat_templates(folder: Path, in_config: Any) -> dict[str, str]:
    """Templates in files of their own replace all those in tokenizer_config.json."""
    files = {
        "default": "chat_template.jinja",
        "tool_use": "additional_chat_templates/tool_use.jinja",
    }
    found: dict[str, Any] = {name: _text(folder / file) for name, file in files.items()}
    if not any(found.values()):
        listed = {str(each.get("name")): each.get("template") for each in _objects(in_config)}
        found = listed or {"default": in_config}
    return {name: template for name, template in found.items() if isinstance(template, str)}


def _added_ids(definition: str, token: str | None) -> list[int]:
    """The id of an added token. Only that list is parsed, as the vocabulary may be megabytes."""
    if token and (start := re.search(r'"added_tokens"\s*:\s*', definition)):
        with suppress(ValueError, RecursionError):  # building the tokenizer reports it
            added = _objects(json.JSONDecoder().raw_decode(definition, start.end())[0])
            return _ids([each.get("id") for each in added if _content(each) == token])
    return []


def _content(token: Any) -> str | None:
    """A token is saved as its text, or as an object with its options."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None


def _ids(value: Any) -> list[int]:
    listed = value if isinstance(value, list) else [value]
    return [each for each in listed if is_count(each, 0) and each < 2**63]


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _object(path: Path) -> dict[str, Any]:
    return read_object(path) if path.is_file() else {}


def _text(path: Path) -> str | None:
    if not path.is_file():
        return None
    inputs.note(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
