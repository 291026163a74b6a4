"""A document's `recurrence` as lets: its own text, with the whole model's names."""

from __future__ import annotations

import math
import re

from recir import ir
from recir.documents.lowering.site import Site
from recir.documents.lowering.writer import Tensor, Value
from recir.frontends.language.literals import clamped

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
TOKEN = f"{_NUMBER}|{_NAME}"
_TERM = re.compile(rf"{_NUMBER}|({_NAME})(?:\s*\[([^\]]*)\])?")
_SUBSCRIPT = re.compile(rf"\s*({_NAME})?\s*([+-]?)\s*([0-9]*)\s*")

_Subscript = tuple[str | None, int]  # an index, or None, plus a constant


def recurrence(site: Site, c: str) -> Value:
    assert site.step.recurrence is not None
    return _Inliner(site, site.step.recurrence).output(c)


class _Inliner:
    def __init__(self, site: Site, node: ir.Node) -> None:
        self._site, self._node = site, node
        self._sizes = {index.name: index.size for index in node.indices}
        self._values = {t.name: value for t, value in zip(node.inputs, site.inputs, strict=True)}
        self._tensors = {t.name: site.weight(t.name, *self._axes(t)) for t in node.weights}
        self._tensors |= {t.name: site.state(t.name, t.shape) for t in node.states}

    def output(self, c: str) -> Value:
        site, node = self._site, self._node
        for start in node.init:
            site.start(
                self._tensors[start.target.name], self._axes(start.target), self._body(start)
            )
        for let in node.lets:
            self._tensors[let.target.name] = self._let(let)
        self._tensors |= {update.target.name: self._update(update) for update in node.updates}
        target, result = node.readout.target, self._let(node.readout)
        if len(target.shape) == 1:
            return Value(result, target.numel)
        strides = _strides(target.shape)
        at = (
            f"{c} / {stride} % {size}" for stride, size in zip(strides, target.shape, strict=True)
        )
        return site.row(c, result(*at))

    def _index(self, name: str) -> str:
        return self._site.index(name, self._sizes[name])

    def _axes(self, tensor: ir.Tensor) -> list[str]:
        return [self._index(index.name) for index in tensor.indices]

    def _let(self, assignment: ir.Assignment) -> Tensor:
        target = assignment.target
        return self._site.let(target.name, self._axes(target), self._body(assignment))

    def _update(self, update: ir.Assignment) -> Tensor:
        state, axes = self._tensors[update.target.name], self._axes(update.target)
        body = self._body(update)
        for let in self._node.lets:
            computed = self._tensors[let.target.name]
            if let.target.indices == update.target.indices and body == computed(*axes):
                return self._site.replace(state, axes, computed)  # no copy of a large state
        return self._site.update(state, axes, body)

    def _body(self, assignment: ir.Assignment) -> str:
        return _TERM.sub(self._term, assignment.text.partition("=")[2]).strip()

    def _term(self, match: re.Match[str]) -> str:
        name, subscripts = match.groups()
        if subscripts is None:
            return self._index(name) if name in self._sizes else match[0]
        at = [self._parsed(text) for text in subscripts.split(",")]
        if name in self._values and self._stays_inside(name, at):
            return self._flat(name, at)
        if name not in self._tensors:
            # A read that leaves its axis must give 0, and not a neighbour in the flat value.
            shape = self._node.tensors[name].shape
            axes = [self._site.index(f"axis{n}", size) for n, size in enumerate(shape)]
            self._tensors[name] = self._site.let(
                name, axes, self._flat(name, [(a, 0) for a in axes])
            )
        return self._tensors[name](*(_spelled([along] if along else [], n) for along, n in at))

    def _parsed(self, text: str) -> _Subscript:
        match = _SUBSCRIPT.fullmatch(text)
        assert match is not None  # the node has been checked
        return match[1] and self._index(match[1]), clamped(match[3]) * (
            -1 if match[2] == "-" else 1
        )

    def _stays_inside(self, name: str, at: list[_Subscript]) -> bool:
        return all(
            0 <= offset <= size - (1 if along is None else self._site.size(along))
            for (along, offset), size in zip(at, self._node.tensors[name].shape, strict=True)
        )

    def _flat(self, name: str, at: list[_Subscript]) -> str:
        """A read of an input from its value. It adds no bracket, and so nothing to the depth."""
        scaled = list(zip(_strides(self._node.tensors[name].shape), at, strict=True))
        terms = [along if n == 1 else f"{n} * {along}" for n, (along, _) in scaled if along]
        return self._values[name](_spelled(terms, sum(n * offset for n, (_, offset) in scaled)))


def _spelled(terms: list[str], offset: int) -> str:
    if not terms:
        return str(offset)
    return " + ".join(terms) + (f" {'+-'[offset < 0]} {abs(offset)}" if offset else "")


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
