"""Renders a chat template. It comes with the model, so it runs in Jinja's sandbox."""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from recir.errors import UsageError, missing_extra


def rendered(template: str, variables: Mapping[str, Any]) -> str:
    """Renders it with the settings, functions and tags that transformers gives a template."""
    try:
        from jinja2 import ext, sandbox
    except ImportError as error:
        raise missing_extra("jinja2", "lm") from error

    class Generation(ext.Extension):
        """The tag marks the model's own words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
    )
    environment.filters["tojson"] = _as_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
    try:
        return environment.from_string(template).render(
            {"tools": None, "documents": None, **variables}
        )
    except Exception as error:  # a template's expressions may raise anything
        raise UsageError(f"the model's chat template fails: {error}") from None


def _as_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Replaces Jinja's own `tojson`, which escapes HTML."""
    known = {key: layout[key] for key in layout.keys() & {"separators", "sort_keys"}}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **known)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
