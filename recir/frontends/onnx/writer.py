"""A program as the JSON of a node in the dialect, and its weights."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import numpy as np

from recir.frontends.language.vocabulary import DIALECT, EXTENDED
from recir.frontends.onnx import reads
from recir.frontends.onnx.inlining import inline, needed
from recir.frontends.onnx.program import Program, Scope, Shape, Statement, Tensor, Value, content_of

_LETTERS = "ijklmnpqrsuvwabcdefghoxyz"
_LONGEST_NAME = 40


def written(program: Program) -> tuple[dict[str, Any], dict[str, Value]]:
    inline(program)
    return _Writer(program).node()


def number(value: float) -> str:
    if np.isnan(value):
        return "(0 / 0)"
    text = str(np.float32(value)).removesuffix(".0")
    return f"({text})" if text.startswith("-") else text


class _Writer:
    def __init__(self, program: Program) -> None:
        self._program, self._live = program, needed(program)
        self._indices: dict[str, int] = {}
        self._declared: dict[str, str] = {}
        self._weights: dict[str, Value] = {}
        self._by_content: dict[tuple, str] = {}
        self._names: dict[Tensor, str] = {}
        self._taken: Counter[str] = Counter()
        # The graph's own tensors choose first, then each op's last let, which is its result.
        for tensor in [*program.kept, *program.inputs, *program.outputs, *program.tensors[::-1]]:
            wanted = tensor.role == "input" or tensor in self._live
            if wanted and tensor.role not in ("constant", "steps") and tensor not in self._names:
                self._names[tensor] = self._fresh(tensor.label)

    def node(self) -> tuple[dict[str, Any], dict[str, Value]]:
        program = self._program
        for tensor, name in self._names.items():
            if tensor.role == "table" and tensor.values is not None:
                self._declare(name, tensor.values)
        node = {
            "dialect": DIALECT,
            "in": [tensor.label for tensor in program.inputs],
            "index": self._indices,
            "inputs": [self._target(t, self._loops(t.dims)) for t in program.inputs],
            "weights": self._declared,
            **self._bodies(program.token),
            "readout": [self._assignment(t.definition) for t in program.outputs if t.definition],
            "names": {
                name: tensor.label
                for tensor, name in self._names.items()
                if tensor.definition and name != tensor.label
            },
            "_quiet": True,
        }
        return {key: value for key, value in node.items() if value or key == "index"}, self._weights

    def _bodies(self, scope: Scope) -> dict[str, list[Any]]:
        lets: list[Any] = []
        for item in scope.lets:
            if isinstance(item, Tensor):
                if item in self._live and item.definition:
                    lets.append(self._assignment(item.definition))
            elif inner := self._bodies(item):
                over = self._over(item.lengths)[-1]
                # An inner recurrence needs a state, even if it only maps over its steps.
                idle = {} if "update" in inner else {"update": [f"{self._fresh('idle')}[] = 0"]}
                lets.append({"over": over, **inner, **idle})
        states = [state for state in scope.states if state in self._live]
        bodies = {
            "init": [self._assignment(state.start) for state in states if state.start],
            "let": lets,
            "update": [self._assignment(state.definition) for state in states if state.definition],
        }
        return {key: texts for key, texts in bodies.items() if texts}

    def _fresh(self, label: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]+", "_", label)
        stem = stem if stem == label else stem.rstrip("_")[-_LONGEST_NAME:]
        stem = stem.lstrip("_")  # such a key of a node is a comment
        if not stem or stem[0].isdigit():
            stem = f"v_{stem}"
        if stem in EXTENDED.reserved or stem in self._indices:
            stem += "_"
        name = stem
        while self._taken[name]:
            self._taken[stem] += 1
            name = f"{stem}_{self._taken[stem]}"
        self._taken[name] = 1
        return name

    def _index(self, letters: str, size: int) -> str:
        name = f"{letters}{size}"
        while self._taken[name]:
            name += "_"
        self._indices[name] = int(size)
        return name

    def _over(self, lengths: Shape) -> list[str]:
        return [self._index("t" * depth, size) for depth, size in enumerate(lengths, 1)]

    def _loops(self, sizes: Shape) -> list[str]:
        seen: Counter[int] = Counter()
        names = []
        for size in sizes:
            repeats, letter = divmod(seen[size], len(_LETTERS))
            names.append(self._index(_LETTERS[letter] * (repeats + 1), size))
            seen[size] += 1
        return names

    def _target(self, tensor: Tensor, indices: list[str]) -> str:
        return f"{self._names[tensor]}[{','.join(indices)}]"

    def _assignment(self, statement: Statement) -> str:
        target = statement.target
        own = self._loops((*target.dims, *statement.reduced))
        indices = [*self._over(statement.scope.lengths), *own]
        pieces = [reads.fit(self._program, operand) for operand in statement.operands]
        if statement.reducer == "at":
            row, which = pieces
            assert isinstance(row, reads.Read)
            rest = [self._subscript(s, indices, target) for s in row.subscripts[1:]]
            looked_up = f"at({self._piece(which, indices, target)})"
            body = f"{self._names[row.tensor]}[{', '.join([looked_up, *rest])}]"
        else:
            used = (f"{{{place}}}" in statement.formula for place in range(len(pieces)))
            texts = (self._piece(p, indices, target) if next(used) else "" for p in pieces)
            body = statement.formula.format(*texts)
            for index in reversed(own[len(target.dims) :]):
                if self._indices[index] > 1:
                    body = f"{statement.reducer}({index}, {body})"
        return f"{self._target(target, own[: len(target.dims)])} = {body}"

    def _piece(self, piece: reads.Piece, indices: list[str], reader: Tensor) -> str:
        if isinstance(piece, reads.Numbers):
            if not piece.positions:
                return number(piece.values.item())
            places = (_affine(reads.Affine(0, ((1, p),)), indices) for p in piece.positions)
            return f"{self._weight(piece.values, reader)}[{', '.join(places)}]"
        if isinstance(piece, reads.Read):
            tensor = piece.tensor
            while tensor.inner:
                tensor = tensor.inner
            subscripts = (self._subscript(s, indices, reader) for s in piece.subscripts)
            return f"{self._names[tensor]}[{', '.join(subscripts)}]"
        if isinstance(piece, reads.Overlay):
            return f"({' + '.join(self._piece(part, indices, reader) for part in piece.parts)})"
        high, low = (self._piece(side, indices, reader) for side in (piece.high, piece.low))
        if isinstance(piece, reads.Choice):
            return f"where({self._piece(piece.mask, indices, reader)}, {high}, {low})"
        edge = piece.position.start + piece.cut - 0.5
        return f"where({_as_value(piece.position, indices)} - {edge}, {high}, {low})"

    def _subscript(
        self, subscript: reads.Affine | reads.Numbers, indices: list[str], reader: Tensor
    ) -> str:
        if isinstance(subscript, reads.Affine):
            return _affine(subscript, indices)
        return f"at({self._piece(subscript, indices, reader)})"

    def _weight(self, values: Value, reader: Tensor) -> str:
        key = content_of(values)
        if key not in self._by_content:
            self._by_content[key] = name = self._fresh(f"{self._names[reader]}_w")
            self._declare(name, values)
        return self._by_content[key]

    def _declare(self, name: str, values: Value) -> None:
        self._declared[f"{name}[{','.join(self._loops(values.shape))}]"] = name
        self._weights[name] = np.ascontiguousarray(values, np.float32)


def _affine(subscript: reads.Affine, indices: list[str]) -> str:
    offset = subscript.offset - sum(scale * position.start for scale, position in subscript.terms)
    terms = []
    for scale, position in sorted(subscript.terms, key=lambda term: -term[0]):
        text = indices[position.axis]
        for symbol, operand in position.steps:
            text = f"({text} {symbol} {operand})"
        terms.append((scale, text if abs(scale) == 1 else f"{abs(scale)}*{text}"))
    if offset or not terms:
        terms.insert(0 if terms and terms[0][0] < 0 else len(terms), (offset, str(abs(offset))))
    text = " ".join(f"{'-' if sign < 0 else '+'} {term}" for sign, term in terms)
    return text.removeprefix("+ ")


def _as_value(position: reads.Position, indices: list[str]) -> str:
    """Outside a subscript there is no `%`, and `/` does not round."""
    text = indices[position.axis]
    for symbol, operand in position.steps:
        quotient = f"floor({text} / {operand})"
        spellings = {"-": f"({text} - {operand})", "%": f"({text} - {operand} * {quotient})"}
        text = spellings.get(symbol, quotient)
    return text
