"""What a model knows about text: its end ids, its tokenizer and its chat template."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from recir import inputs
from recir.documents.outline import is_count
from recir.documents.text import templates, vocabularies
from recir.errors import RecirError, UsageError, worded
from recir.formats.gguf_file import GgufSource
from recir.frontends import language
from recir.lazy import lazy

FOLDER_FILES = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "chat_template.jinja"),
)
_SPECIALS = ("bos", "eos", "unk", "pad", "sep")

Fields = dict[str, Any]


class Text:
    """Only the end ids are read with the model, so a faulty tokenizer harms nothing but text.

    `read` gives "definition", which is the text of a tokenizer.json, "template" and "specials".
    """

    def __init__(
        self, end_ids: Iterable[int] = (), read: Callable[[], Fields] | None = None, **fields: Any
    ) -> None:
        self.end_ids = tuple(dict.fromkeys(end_ids))
        self._read = read or partial(dict, fields)

    @classmethod
    def of_document(cls, document: Any) -> Text:
        with suppress(KeyError, TypeError):
            return cls(_ids(document["tokenizer"]["specials"]["eos"]))
        return cls()

    @classmethod
    def of_folder(cls, folder: Path) -> Text:
        config = _json(folder / "config.json")
        holders = _json(folder / "generation_config.json"), config, config.get("text_config")
        named = (_ids(each.get("eos_token_id")) for each in holders if isinstance(each, dict))
        return cls(next(filter(None, named), ()), partial(_files, folder / "tokenizer.json"))

    @classmethod
    def beside(cls, tokenizer: Path) -> Text:
        return cls(read=partial(_files, tokenizer))

    @classmethod
    def of_gguf(cls, file: GgufSource, document: Any = None) -> Text:
        keys = (f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom"))
        ends = [each for key in keys for each in _ids(file.metadata.get(key))]
        return cls(cls.of_document(document).end_ids or ends, partial(vocabularies.fields_of, file))

    def with_tokenizer(self, other: Text | None) -> Text:
        """The model keeps its end ids, and its template if the other has none."""
        if other is None:
            return self
        given = {key: value for key, value in other._fields.items() if value}
        return Text(self.end_ids, lambda: self._readable() | given)

    def fields(self) -> Fields:
        """All of it, as JSON and as the keywords of the constructor."""
        return {"end_ids": list(self.end_ids), **self._readable()}

    @lazy
    def tokenizer(self) -> Any:
        if (definition := self._fields.get("definition")) is None:
            reason = self._fields.get("lacking", "the model has no tokenizer")
            option = worded("tokenizer=", "--tokenizer")
            raise UsageError(f"{reason}; name a tokenizer.json with {option}")
        library = vocabularies.library()
        try:
            tokenizer = library.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"the model's tokenizer cannot be read: {error}") from None
        tokenizer.no_truncation()  # a file may be left with these from training
        tokenizer.no_padding()
        return tokenizer

    def tokenizer_end_ids(self) -> list[int]:
        token = self._fields.get("specials", {}).get("eos_token")
        return _ids(token and self.tokenizer.token_to_id(token))

    def chat_ids(self, messages: Any, variables: Mapping[str, Any]) -> list[int]:
        # A GGUF file may hold no more than the name of one of llama.cpp's own templates.
        if "messages" not in str(self._fields.get("template")):
            raise UsageError("the model has no chat template")
        given = {"messages": messages, "add_generation_prompt": True, **variables}
        text = templates.rendered(self._fields["template"], self._fields["specials"] | given)
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    @lazy
    def _fields(self) -> Fields:
        return self._read()

    def _readable(self) -> Fields:
        try:
            return self._fields
        except RecirError as error:
            return {"lacking": str(error)}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Text, **self.fields()), ()


def _ids(value: Any) -> list[int]:
    return [each for each in (value if isinstance(value, list) else [value]) if is_count(each, 0)]


def _json(path: Path) -> dict[str, Any]:
    values = language.read_json(path) if path.is_file() else {}
    if not isinstance(values, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return values


def _text(path: Path) -> str | None:
    if not path.is_file():
        return None
    inputs.note(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None


def _files(tokenizer: Path) -> Fields:
    """A tokenizer.json, and what transformers saves beside it."""
    beside = tokenizer.with_name
    config = _json(beside("special_tokens_map.json")) | _json(beside("tokenizer_config.json"))
    template = _text(beside("chat_template.jinja")) or config.get("chat_template")
    if isinstance(template, list):
        named = (each for each in template if isinstance(each, dict))
        template = next(
            (each.get("template") for each in named if each.get("name") == "default"), None
        )
    tokens = {f"{role}_token": config.get(f"{role}_token") for role in _SPECIALS}
    specials = {key: t.get("content") if isinstance(t, dict) else t for key, t in tokens.items()}
    return {
        "definition": _text(tokenizer),
        "lacking": f"the model's folder has no {tokenizer.name}",
        "template": template if isinstance(template, str) else None,
        "specials": {key: token for key, token in specials.items() if isinstance(token, str)},
    }
