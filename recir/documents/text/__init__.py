"""What a model knows about text: its end ids, its tokenizer and its chat templates."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

from recir.documents.text import templates, vocabularies
from recir.errors import UsageError, worded
from recir.lazy import lazy


@dataclass(frozen=True)
class Text:
    """Holds what the model's files said when it was loaded, all of it as JSON values.

    The tokenizer is built when it is first used, so a faulty one does not stop work with ids.
    """

    end_ids: list[int] = field(default_factory=list)
    tokenizer_json: str | None = None
    added_tokens: list[dict[str, Any]] = field(default_factory=list)  # beyond tokenizer_json's
    gguf_vocabulary: str | None = None  # the `tokenizer.ggml` keys, as JSON text to save memory
    why_no_tokenizer: str = "the model has no tokenizer"
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name, such as "default"
    special_tokens: dict[str, str] = field(default_factory=dict)  # by role, such as "eos_token"

    def with_tokenizer(self, other: Text | None) -> Text:
        """The model keeps its end ids, and its templates if the other has none."""
        if other is None:
            return self
        return replace(
            other,
            end_ids=self.end_ids + other.end_ids,
            chat_templates=other.chat_templates or self.chat_templates,
            special_tokens=self.special_tokens | other.special_tokens,
        )

    @lazy
    def tokenizer(self) -> Any:
        if self.tokenizer_json is None and self.gguf_vocabulary is None:
            option = worded("tokenizer=", "--tokenizer")
            raise UsageError(f"{self.why_no_tokenizer}; name a tokenizer.json with {option}")
        library = vocabularies.library()
        try:
            if self.gguf_vocabulary is not None:
                return vocabularies.built(library, self.gguf_vocabulary)
            tokenizer = library.Tokenizer.from_str(self.tokenizer_json)
            known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
            missing = (token for token in self.added_tokens if token["content"] not in known)
            tokenizer.add_tokens([library.AddedToken(**token) for token in missing])
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"the model's tokenizer cannot be read: {error}") from None
        tokenizer.no_truncation()  # a file may be left with these from training
        tokenizer.no_padding()
        return tokenizer

    def chat_ids(self, messages: Any, variables: Mapping[str, Any]) -> list[int]:
        tokenizer = self.tokenizer
        if not isinstance(messages, list | tuple) or not all(
            isinstance(message, Mapping) and "role" in message for message in messages
        ):
            raise UsageError('messages must be a list like [{"role": "user", "content": "Hello"}]')
        has_tools = variables.get("tools") is not None and "tool_use" in self.chat_templates
        template = self.chat_templates.get("tool_use" if has_tools else "default", "")
        # A GGUF file may hold no more than the name of one of llama.cpp's own templates.
        if "messages" not in template:
            raise UsageError("the model has no chat template")
        given = {"messages": messages, "add_generation_prompt": True, **variables}
        text = templates.rendered(template, self.special_tokens | given)
        return tokenizer.encode(text, add_special_tokens=False).ids

    def saved(self) -> dict[str, Any]:
        """The keywords that make it again, less the message, which may have a private path."""
        return {key: value for key, value in asdict(self).items() if key != "why_no_tokenizer"}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Text, **self.saved()), ()


def decoded_pieces(tokenizer: Any, before: list[int], ids: Iterable[int]) -> Iterator[str]:
    """The text of `ids` as they come, never cut inside a character that a later id completes.

    Each piece is decoded together with the one before it, which decides on a leading space. The
    library's `DecodeStream` loses the end of a text, and raises on bytes that are not UTF-8.
    """
    context, pending, piece = before, [], ""
    for token in ids:
        pending.append(token)
        piece = tokenizer.decode(context + pending)[len(tokenizer.decode(context)) :]
        if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
            yield piece
            context, pending, piece = pending, [], ""
    yield piece
