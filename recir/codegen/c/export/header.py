"""What a header says of a node: its formulas, and its tensors as macros and as tables."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from recir.codegen.c.text import comment, encoded, string
from recir.formats import frames, sample_rates
from recir.formats.tensors import fill
from recir.ir import HIDDEN, Node
from recir.ir.text import spell

_MOST_FORMULAS = 24
_LONGEST_FORMULA = 400


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    key: str = ""
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def tables_of(node: Node, application: int | None) -> dict[str, list[Entry]]:
    """The entries of each kind of tensor. `application` fills `{i}` in the names of the weights."""
    keys = [t.tensor if application is None else fill(t.tensor, application) for t in node.weights]
    return {
        "input": [Entry(t.name, t.shape, t.value) for t in node.inputs],
        "weight": [Entry(t.name, t.shape, key) for t, key in zip(node.weights, keys, strict=True)],
        "state": [Entry(t.name, t.shape) for t in node.states],
        "output": list(outputs_of(node)),
    }


def states_as_floats(node: Node) -> list[Entry]:
    """The states' entries, with a first axis for the three limbs of each integer one."""
    return [Entry(t.name, (3, *t.shape) if t.is_integer else t.shape) for t in node.states]


def fields(node: Node, name: str, tables: Mapping[str, Sequence[Entry]]) -> dict[str, object]:
    """The fields of header.h, and the definitions of its tables."""
    entries = [entry for table in tables.values() for entry in table]
    return {
        "formulas": "\n".join(_formulas(node)),
        "out_width": node.readout.target.numel,
        "facts": "".join(f"#define {name.upper()}_{fact}\n" for fact in _facts(node)),
        "most_rank": max(1, *(len(entry.shape) for entry in entries)),
        "name_bytes": 1 + max(len(encoded(entry.name)) for entry in entries),
        "key_bytes": 1 + max(len(encoded(entry.key)) for entry in entries),
        "tables": "\n\n".join("\n".join(_declared(name, *table)) for table in tables.items()),
        "definitions": "\n".join("\n".join(_defined(name, *table)) for table in tables.items()),
    }


def _facts(node: Node) -> Iterator[str]:
    yield f"LATENCY {node.latency} /* in tokens, rounded up */"
    if stated := frames.stated_in(node.prose):
        yield f"LATENCY_SAMPLES {round(node.exact_latency * stated.taken)} /* of the input */"
    if rate := sample_rates.of(node.prose):
        yield f"SAMPLE_RATE {rate} /* in Hz */"


def outputs_of(node: Node) -> Iterator[Entry]:
    offset = 0
    for part in node.outputs or (node.readout.target,):
        yield Entry(part.name, part.shape, offset=offset)
        offset += math.prod(part.shape)


def _formulas(node: Node) -> Iterator[str]:
    formulas = [a for a in node.assignments if a.text or HIDDEN not in a.target.name]
    for each in formulas[:_MOST_FORMULAS]:
        formula = each.text or f"{each.target} = {spell(each.body, math.inf)}"
        shown = comment(formula[:_LONGEST_FORMULA]) + " ..." * (len(formula) > _LONGEST_FORMULA)
        yield from textwrap.wrap(shown, 100, initial_indent=" " * 5, subsequent_indent=" " * 9)
    if len(formulas) > _MOST_FORMULAS:
        yield f"     and {len(formulas) - _MOST_FORMULAS} more"


def _declared(name: str, kind: str, entries: Sequence[Entry]) -> Iterator[str]:
    """A tensor's name comes last in its macros, so that those of two tensors cannot be alike."""
    stem = f"{name}_{kind}".upper()
    yield f"#define {stem}S {len(entries)}"
    yield f"extern const {name}_tensor {name}_{kind}s[{stem}S + 1];"
    spellings = [re.sub("[^A-Za-z0-9_]", "_", entry.name) for entry in entries]
    taken: set[str] = set()
    for number, (entry, spelled) in enumerate(zip(entries, spellings, strict=True)):
        while spelled in taken:  # an imported graph's names may differ in their punctuation alone
            spelled += f"_{number}"
        taken.add(spelled)
        yield f"#define {stem}_INDEX_{spelled} {number}"
        about = f"{list(entry.shape)} {entry.key}"
        yield f"#define {stem}_SIZE_{spelled} {entry.size} /* {comment(about)} */"
        if kind == "output":
            yield f"#define {stem}_OFFSET_{spelled} {entry.offset}"


def _defined(name: str, kind: str, entries: Sequence[Entry]) -> Iterator[str]:
    yield f"const {name}_tensor {name}_{kind}s[{f'{name}_{kind}s'.upper()} + 1] = {{"
    for entry in entries:
        shape = ", ".join(map(str, entry.shape or [0]))
        numbers = f"{entry.size}, {entry.offset}, {len(entry.shape)}, {{{shape}}}"
        yield f"  {{{numbers}, {string(entry.name)}, {string(entry.key)}}},"
    yield '  {0, 0, 0, {0}, "", ""}};\n'
