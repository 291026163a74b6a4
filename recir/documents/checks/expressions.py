"""The text of an `expr` node (rule 9)."""

from __future__ import annotations

from collections.abc import Iterator

from recir.documents.signatures import EXPR_LETTERS
from recir.errors import Diagnostic, violation
from recir.frontends.language import literals, syntax
from recir.frontends.language.bodies import MAX_DEPTH
from recir.frontends.language.limits import enforce
from recir.frontends.language.report import counted, excerpt, listed, shown
from recir.frontends.language.vocabulary import ROW_FUNCTIONS, STRICT

_MAX_LENGTH = 1 << 16
_ARITY = {**STRICT.functions, **dict.fromkeys(ROW_FUNCTIONS, 1)}
_TARGET = "y[i] = "  # makes the text a recurrence's body, whose syntax it has


def expression_faults(text: str, input_count: int, where: str) -> Iterator[Diagnostic]:
    """The leftmost fault, if there is one."""
    enforce(len(text), _MAX_LENGTH, where, "characters")
    faults = list(_faults(text, EXPR_LETTERS[:input_count]))
    if faults:
        position, reason = min(faults)
        column = position - len(_TARGET)
        yield violation(9, reason + excerpt(text, column), where, column, section="5.19")


def parsed(text: str) -> syntax.Term:
    """Raises ParseError."""
    root = syntax.parse(_TARGET + text, "assignment").body
    assert root is not None
    return root


def _faults(text: str, letters: str) -> Iterator[tuple[int, str]]:
    try:
        root = parsed(text)
    except syntax.ParseError as error:
        yield error.column, error.reason
        return
    if root.depth > MAX_DEPTH:
        yield root.deepest_column, f"the nesting reaches depth {root.depth}, over {MAX_DEPTH}"
    pending = [root]
    while pending:
        term = pending.pop()
        pending.extend(term.args)
        if reason := _reason(term, letters):
            yield term.word.column, reason


def _reason(term: syntax.Term, letters: str) -> str | None:
    word = term.word.text
    if term.kind in ("operator", "binary"):
        return None
    if term.kind == "number":
        too_large = literals.float32_bits(word) == literals.INFINITY_BITS
        return f"the number {shown(word)} is too large for float32" if too_large else None
    if term.kind == "name":
        if word in ("pi", *letters):
            return None
        if word in _ARITY:
            return f'the function {word} must be followed by "("'
        return f"{shown(word)} is not an input; the node's are {listed(letters)}"
    if term.kind != "call":
        return "an expr has no subscripts and no indices; reduce a row with rowsum(...)"
    if word not in _ARITY:
        return f"there is no function {shown(word)}; there are {listed(_ARITY, len(_ARITY))}"
    if len(term.args) != _ARITY[word]:
        return f"{word} takes {counted(_ARITY[word], 'argument')}, not {len(term.args)}"
    return None
