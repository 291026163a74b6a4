"""Writes one dialect node of several, each of which takes the row of the one before."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from recir import ir
from recir.errors import UsageError
from recir.frontends.language.report import shown
from recir.frontends.language.source import without_prose
from recir.frontends.language.vocabulary import DIALECT
from recir.frontends.language.warnings import QUIET_KEY

# A number is matched whole, so that the `e` of `1e5` is not taken for a name.
_WORD = re.compile(r"[0-9.]+(?:[eE][+-]?[0-9]+)?|\w+")


class Link(NamedTuple):
    """A node, its IR, and what its weight tensors are to be called."""

    raw: Mapping[str, Any]
    node: ir.Node
    tensors: Mapping[str, str]


class _Piece(NamedTuple):
    """A let that holds a part of a row."""

    name: str
    shape: tuple[int, ...]
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


def joined(links: Sequence[Link]) -> dict[str, Any]:
    """The name `h` of link 2 becomes `l2_h`. Raises UsageError if a row does not fit."""
    whole: dict[str, Any] = {
        "dialect": DIALECT,
        "in": list(links[0].raw["in"]),
        **{key: {} for key in ("index", "weights", "names")},
        **{key: [] for key in ("inputs", "init", "let", "update", "readout")},
        QUIET_KEY: True,  # whatever is doubtful was said of the links
    }
    row: list[_Piece] = []
    for number, link in enumerate(links):
        writer = _Writer(whole, link, number)
        if number:
            writer.take(row)
        else:
            whole["inputs"] = writer.renamed(link.raw["inputs"])
        writer.add_weights_and_lets()
        if number < len(links) - 1:
            row = writer.pass_row_on()
        else:
            writer.finish()
    return whole


class _Writer:
    def __init__(self, whole: dict[str, Any], link: Link, number: int) -> None:
        self.whole, self.number = whole, number
        self.raw, self.node, self.tensors = link
        sizes = without_prose(self.raw["index"])
        self.names = {name: f"l{number}_{name}" for name in (*sizes, *self.node.tensors)}
        whole["index"] |= {self.names[name]: size for name, size in sizes.items()}
        self.readouts = self.node.parts or (self.node.readout,)

    def renamed(self, item: Any, names: Mapping[str, str] | None = None) -> Any:
        """A text, a list of them or an inner recurrence, under the new names."""
        new = names or self.names
        if isinstance(item, str):
            return _WORD.sub(lambda word: new.get(word[0], word[0]), item)
        if isinstance(item, dict):
            return {key: self.renamed(value) for key, value in without_prose(item).items()}
        return [self.renamed(each) for each in item] if isinstance(item, list) else item

    def take(self, row: list[_Piece]) -> None:
        """The link's values lie side by side in the row."""
        widths = {tensor.value: tensor.numel for tensor in self.node.inputs}
        if sum(widths.values()) != row[-1].stop:
            wanted = " + ".join(f"{width} for {shown(value)}" for value, width in widths.items())
            raise UsageError(
                f"chain: layer {self.number - 1} gives rows of width {row[-1].stop}, "
                f"but layer {self.number} takes {wanted}"
            )
        starts = dict(zip(widths, itertools.accumulate(widths.values(), initial=0), strict=False))
        for tensor in self.node.inputs:
            start = starts[tensor.value]
            pieces = [p for p in row if p.start < start + tensor.numel and start < p.stop]
            if (pieces[0].shape, pieces[0].start) == (tensor.shape, start):
                self.names[tensor.name] = pieces[0].name
                continue
            indices = self._distinct(tensor.indices)
            steps = (f"{n}*{i}" for i, n in zip(indices, _strides(tensor.shape), strict=True))
            body = _element(pieces, " + ".join([*steps, str(start)]))
            self.whole["let"].append(f"{self.names[tensor.name]}[{','.join(indices)}] = {body}")

    def _distinct(self, indices: tuple[ir.Index, ...]) -> list[str]:
        """An input may repeat an index, but the let that stands for it may not."""
        names = []
        for axis, index in enumerate(indices):
            prefix = f"again{axis}_" if index in indices[:axis] else ""
            names.append(prefix + self.names[index.name])
            self.whole["index"][names[-1]] = index.size
        return names

    def add_weights_and_lets(self) -> None:
        for weight in self.node.weights:
            self.whole["weights"][self.renamed(str(weight))] = self.tensors[weight.tensor]
        for section in ("init", "let"):
            self.whole[section] += self.renamed(self.raw.get(section, []))
        for name, label in without_prose(self.raw.get("names", {})).items():
            self.whole["names"][self.names[name]] = label

    def pass_row_on(self) -> list[_Piece]:
        """A readout sees the new state and a let does not, so lets compute what it reads."""
        read = {each.tensor for each in ir.reads_of(*(part.body for part in self.readouts))}
        after = dict(self.names)
        for update in self.node.updates:
            name = update.target.name
            target, _, body = self.renamed(update.text).partition("=")
            if name in read:
                after[name] = f"new{self.number}_{name}"
                new = self.renamed(str(update.target), after)
                self.whole["let"].append(f"{new} ={body}")
                body = f" {new}"
            self.whole["update"].append(f"{target}={body}")
        self.whole["let"] += (self.renamed(part.text, after) for part in self.readouts)
        targets = [part.target for part in self.readouts]
        starts = itertools.accumulate((target.numel for target in targets), initial=0)
        return [
            _Piece(self.names[t.name], t.shape, n) for t, n in zip(targets, starts, strict=False)
        ]

    def finish(self) -> None:
        self.whole["update"] += self.renamed(self.raw.get("update", []))
        self.whole["readout"] = self.renamed(self.raw["readout"])
        for part in self.readouts:
            self.whole["names"].setdefault(self.names[part.target.name], part.target.name)
        if self.node.out is not None:
            self.whole["out"] = self.node.out


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _element(pieces: list[_Piece], place: str) -> str:
    """The row's element at `place`. Choosing by halves keeps the nesting shallow."""
    if len(pieces) > 1:
        low, high = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
        return (
            f"where({high[0].start} - ({place}), {_element(low, place)}, {_element(high, place)})"
        )
    name, shape, start = pieces[0]
    subscripts = [f"({place} - {start}) / {stride}" for stride in _strides(shape)]
    subscripts[1:] = (f"{text} % {n}" for text, n in zip(subscripts[1:], shape[1:], strict=True))
    return f"{name}[{', '.join(subscripts)}]"
