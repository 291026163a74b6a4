"""One layer of several: a graph without a cycle, or a chain."""

from __future__ import annotations

import dataclasses
import graphlib
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from recir import ir
from recir.api import preconditions
from recir.api.arguments import unknown_name
from recir.api.internal import core_of, stored_weights
from recir.api.layer import Layer
from recir.api.options import Options
from recir.api.recurrence import Recurrence
from recir.errors import UsageError
from recir.formats import frames, sample_rates
from recir.formats.tensors import fill
from recir.frontends import language
from recir.frontends.language.report import shown
from recir.frontends.language.warnings import QUIET_KEY
from recir.ir import composition
from recir.ir.composition import Member, Span
from recir.ir.functions import where
from recir.ir.node import stated_latency
from recir.runtime.base import Given
from recir.schedule import Schedule

Part = Layer[Recurrence] | Mapping[str, Any]  # a node will do if it has no weights


def chain(layers: Iterable[Part]) -> Layer[Recurrence]:
    """One layer, and so one kernel, in which each layer's row is the next one's input.

    It gives the bits of the layers run one after another. The state `h` of layer 2 is `l2_h`, and
    its weight `w` is `2.w`.
    """
    if isinstance(layers, str | Mapping) or not isinstance(layers, Iterable):
        raise UsageError(f"chain takes a list of layers, not {type(layers).__name__}")
    graph = _Graph("chain", {str(number): layer for number, layer in enumerate(layers)})
    first = core_of(graph.layers["0"]).written
    values = [_Value(at, tensor.shape, "") for at, tensor in enumerate(first.inputs)]
    for name in graph.layers:
        values = [graph.add(name, values)]
    return graph.layer(
        [tensor.value for tensor in first.inputs], values, graph.members[-1].node.out
    )


def compose(
    inputs: Sequence[str], layers: Mapping[str, tuple[Any, ...]], outputs: Sequence[str]
) -> Layer[Recurrence]:
    """One layer, and so one kernel, of layers that read the inputs and each other's rows.

    `layers` maps a name to a layer and the names that it reads, such as `(apply, "spec", "mask")`.
    `"net.gain"` is the output `gain` of the layer `net`. The row joins the `outputs`.
    """
    inputs, outputs = _names(inputs, "inputs"), _names(outputs, "outputs")
    if not isinstance(layers, Mapping):
        raise UsageError(f"compose takes the layers in a dict, not a {type(layers).__name__}")
    for name, entry in layers.items():
        if not (isinstance(name, str) and isinstance(entry, tuple | list) and len(entry) > 1):
            raise UsageError(f'compose: write {name!r} as "name": (layer, "what it reads", ...)')
        if name in inputs:
            raise UsageError(f"compose: {name!r} names both an input and a layer")
    graph = _Graph("compose", {name: entry[0] for name, entry in layers.items()})
    parts = {
        f"{name}.{part.name}": (name, part)
        for name, layer in graph.layers.items()
        for part in layer.recurrence.outputs
        if f"{name}.{part.name}" not in (*inputs, *layers)
    }
    reads = {name: list(entry[1:]) for name, entry in layers.items()}
    for source in itertools.chain(*reads.values(), outputs):
        if source not in (known := [*inputs, *layers, *parts]):
            raise unknown_name(source, "an input, a layer or a layer's output", known)
    needs = {name: [parts.get(s, [s])[0] for s in sources] for name, sources in reads.items()}
    try:
        order = [n for n in graphlib.TopologicalSorter(needs).static_order() if n in layers]
    except graphlib.CycleError as error:
        raise UsageError(
            f"compose: the layers form a cycle: {' -> '.join(error.args[1])}"
        ) from None
    values = {
        name: _Value(at, _input_shape(name, graph.layers, reads), shown(name))
        for at, name in enumerate(inputs)
    }
    for name in order:
        values[name] = row = graph.add(name, [values[source] for source in reads[name]])
        for key, part in ((key, part) for key, (owner, part) in parts.items() if owner == name):
            assert isinstance(row.source, Span)
            source = row.source._replace(start=part.start)
            values[key] = row._replace(source=source, shape=part.shape, title=shown(key))
    latency = max(values[name].latency for name in outputs)
    rows = [graph.output(name, values[name], latency, name in layers) for name in outputs]
    return graph.layer(inputs, rows, None)


class _Value(NamedTuple):
    """An input of the whole, or the row of a member or a part of it."""

    source: int | Span
    shape: tuple[int, ...]
    title: str  # for messages
    latency: Fraction = Fraction(0)  # in tokens
    ratio: Fraction = Fraction(1)  # of its sample rate to that of the inputs
    samples: int = 0  # of each channel, if it is known to be a signal

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class _Graph:
    """The members of the whole, in an order in which each reads only those before it."""

    def __init__(self, caller: str, given: Mapping[str, Any]) -> None:
        self._caller = caller
        self._titles = {n: f"layer {n if caller == 'chain' else shown(n)}" for n in given}
        if not given:
            raise UsageError(f"{caller} needs at least one layer")
        self._options = self._common_options(given)
        self.layers = {name: self._as_layer(name, part) for name, part in given.items()}
        self.members: list[Member] = []
        self._relays = itertools.count(len(given))
        self._weights: dict[str, Given] = {}
        self._ranges: list[tuple[int, Mapping[str, Any]]] = []
        self._weight_conditions: list[dict[str, Any]] = []
        self._rates: dict[Fraction, str] = {}  # that the inputs must have, and who says so

    def add(self, name: str, values: list[_Value]) -> _Value:
        """Adds a layer, which starts when the last of its values arrives, and returns its row."""
        layer, title = self.layers[name], self._titles[name]
        core, start = core_of(layer), max(value.latency for value in values)
        node, ratio = core.written, values[0].ratio
        # A layer that comes twice has its weights once.
        first = next(other for other, each in self.layers.items() if each is layer)
        self._weights |= {f"{first}.{key}": held for key, held in stored_weights(layer).items()}
        tensors = {w.tensor: f"{first}.{fill(w.tensor, layer.application)}" for w in node.weights}
        values = [v if v.latency == start else self._relayed([v], start) for v in values]
        sources = self._sources(title, node, values)
        guards = []
        for allowed in core.input_ranges:
            if isinstance(source := sources[allowed.position], int):
                self._ranges.append((source, allowed.entry))
            else:  # only the kernel sees these values
                guards.append(allowed.guard(title))
        if (rate := sample_rates.of(node.prose)) is not None:
            self._rates.setdefault(rate / ratio, title)
        number = list(self.layers).index(name)
        self._weight_conditions += preconditions.on_weights(
            node, lambda weight: composition.name_in_whole(number, weight)
        )
        row = self._added(Member(node, sources, tensors, number, int(start), guards=guards), title)
        # A layer that states no samples is taken to keep those of a value of its own width.
        kept = next((value.samples for value in values if value.width == row.width), 0)
        stated = frames.stated_in(node.prose)
        return row._replace(
            latency=start + node.exact_latency,
            ratio=ratio * sample_rates.ratio_of(node.prose),
            samples=stated.given if stated else kept,
        )

    def output(self, name: str, value: _Value, latency: Fraction, is_layer: bool) -> _Value:
        """The row of a member that holds that output, as late as the others."""
        if not is_layer or value.latency < latency:
            value = self._relayed([value], latency, start=int(value.latency))
        assert isinstance(value.source, Span)
        at = value.source.member
        self.members[at] = self.members[at]._replace(label=name)
        return value

    def layer(self, inputs: list[str], outputs: list[_Value], out: str | None) -> Layer[Recurrence]:
        rows = [value.source.member for value in outputs if isinstance(value.source, Span)]
        whole = composition.compose(self.members, rows, out=out)
        named = zip(whole.inputs, inputs, strict=True)
        whole = dataclasses.replace(
            whole, inputs=tuple(dataclasses.replace(tensor, value=name) for tensor, name in named)
        )
        prose = self._preconditions(whole) | self._fixed() | self._sample_rate(outputs[0].ratio)
        prose |= self._timing(whole.inputs[0].numel, outputs)
        node = dataclasses.replace(whole, prose=prose)
        return Layer(Recurrence(node, self._options), self._weights, 0)

    def _added(self, member: Member, title: str) -> _Value:
        self.members.append(member)
        return _Value(Span(len(self.members) - 1), member.node.readout.target.shape, title)

    def _relayed(self, values: list[_Value], latency: Fraction, start: int = 0) -> _Value:
        """The values side by side in a row of their own, delayed to that latency."""
        first = values[0]
        if (delay := latency - first.latency).denominator > 1:
            raise UsageError(
                f"{self._caller}: {first.title} would have to be delayed by {delay} tokens to line "
                "up with the values beside it, and a delay is a whole number of tokens; give "
                "overlap_add a hop that divides its size"
            )
        node = _relay([value.shape for value in values], int(delay))
        member = Member(node, [value.source for value in values], {}, next(self._relays), start)
        row = self._added(member, first.title)
        return first._replace(source=row.source, shape=row.shape, latency=latency)

    def _sources(self, title: str, node: ir.Node, values: list[_Value]) -> list[int | Span]:
        """Each input takes a value of its own, or else they take the values side by side."""
        if [tensor.numel for tensor in node.inputs] == [value.width for value in values]:
            return [value.source for value in values]
        widths = _widths(node)
        is_crossed = len(values) == len(node.inputs) > 1
        if is_crossed or sum(widths.values()) != sum(value.width for value in values):
            given = " and ".join(f"{v.title} gives rows of width {v.width}" for v in values)
            wanted = " + ".join(f"{width} for {shown(value)}" for value, width in widths.items())
            raise UsageError(f"{self._caller}: {given}, but {title} takes {wanted}")
        row = values[0].source
        if len(values) > 1 or isinstance(row, int):
            row = self._relayed(values, values[0].latency).source
        assert isinstance(row, Span)
        starts = itertools.accumulate(widths.values(), initial=row.start)
        start_of = dict(zip(widths, starts, strict=False))
        return [Span(row.member, start_of[tensor.value]) for tensor in node.inputs]

    def _preconditions(self, whole: ir.Node) -> dict[str, Any]:
        """The layers' preconditions on the whole's inputs and on weights, under their new names."""
        entries = [{**entry, "of": whole.inputs[at].name} for at, entry in self._ranges]
        entries += self._weight_conditions
        if not entries:
            return {QUIET_KEY: True}
        checked = {entry["of"] for entry in entries} | {weight.name for weight in whole.weights}
        names = (*(index.name for index in whole.indices), *whole.tensors)
        quiet = [name for name in names if name not in checked]
        return {preconditions.KEY: entries, QUIET_KEY: quiet}

    def _fixed(self) -> dict[str, Any]:
        """A tensor that a layer's node was built from keeps its checksum."""
        found = {
            member.tensors[tensor]: checksum
            for member in self.members
            if isinstance(fixed := member.node.prose.get(preconditions.FIXED_KEY), dict)
            for tensor, checksum in fixed.items()
            if tensor in member.tensors
        }
        return {preconditions.FIXED_KEY: found} if found else {}

    def _timing(self, width: int, outputs: list[_Value]) -> dict[str, Any]:
        """The latency, and the samples of a token as the layers at the two ends state them."""
        readers = (member for member in self.members if member.sources[0] == 0)
        first = next(filter(None, (frames.stated_in(each.node.prose) for each in readers)), None)
        row, given = outputs[0], outputs[0].samples
        # An end that states nothing is taken to have the other's samples if it has its width.
        taken = first.taken if first else given if row.width == width else 1
        given = given or taken * (row.width == width)
        if len(outputs) > 1 or not given:  # only a signal can be late by part of a token
            latency, given = Fraction(math.ceil(row.latency)), 0
        else:
            latency = row.latency
        return stated_latency(latency) | ({frames.KEY: [taken, given]} if first or given else {})

    def _sample_rate(self, ratio: Fraction) -> dict[str, Any]:
        if len(self._rates) > 1:
            wishes = (f"{title} for {float(rate):g} Hz" for rate, title in self._rates.items())
            raise UsageError(
                f"{self._caller}: the layers are set up for different sample rates of the input: "
                f"{', '.join(wishes)}; `recir.cells.resample` converts between them"
            )
        found = {
            sample_rates.KEY: round(next(iter(self._rates), 0)),
            sample_rates.RATIO_KEY: ratio != 1 and list(ratio.as_integer_ratio()),
        }
        return {key: value for key, value in found.items() if value}

    def _as_layer(self, name: str, part: Any) -> Layer[Recurrence]:
        if isinstance(part, Layer):
            return part
        kind, is_node = type(part).__name__, isinstance(part, Mapping)
        if is_node and not (rec := Recurrence(language.read_json(part), self._options)).weights:
            return rec.bind()
        hint = "; `bind` makes one of it" if isinstance(part, Recurrence) else ""
        hint = "; it has weights, so `compile` and `bind` it" if is_node else hint
        item = f"item {name}" if self._caller == "chain" else shown(name)
        raise UsageError(f"{self._caller}: {item} is a {kind}, not a Layer{hint}")

    def _common_options(self, given: Mapping[str, Any]) -> Options:
        """A schedule names the indices of one node and changes no bit, so it is dropped."""
        every = {n: core_of(part).options for n, part in given.items() if isinstance(part, Layer)}
        if not every:
            return Options.checked("numba", None, True, False, "float32")
        leader, common = next(iter(every.items()))
        for name, options in every.items():
            for key in ("backend", "dtype", "flush_subnormals"):
                first, own = getattr(common, key), getattr(options, key)
                if own != first:
                    raise UsageError(
                        f"{self._caller}: {self._titles[leader]} has {key}={first!r}, but "
                        f"{self._titles[name]} has {own!r}; compile them alike"
                    )
        cache = all(options.cache for options in every.values())
        return dataclasses.replace(common, schedule=Schedule(), cache=cache)


def _names(given: Any, what: str) -> list[str]:
    is_list = isinstance(given, list | tuple) and all(isinstance(name, str) for name in given)
    if not (is_list and given and len(set(given)) == len(given)):
        raise UsageError(f"compose: {what} must be a list of different names, not {given!r:.60}")
    return list(given)


def _widths(node: ir.Node) -> dict[str, int]:
    return {tensor.value: tensor.numel for tensor in node.inputs}


def _input_shape(
    name: str, layers: Mapping[str, Layer[Recurrence]], reads: Mapping[str, list[str]]
) -> tuple[int, ...]:
    for reader, sources in reads.items():
        node = core_of(layers[reader]).written
        if name in sources and len(sources) == len(node.inputs):
            return node.inputs[sources.index(name)].shape
        if sources == [name]:
            return (sum(_widths(node).values()),)
    raise UsageError(
        f"compose: no layer tells the width of the input {name!r}; one has to read it on its own"
    )


def _relay(shapes: list[tuple[int, ...]], tokens: int) -> ir.Node:
    """A node whose row is its inputs, so many tokens later."""
    builder = ir.Builder()
    for number, shape in enumerate(shapes):
        at = [builder.index("ijk"[axis % 3] * (1 + axis // 3), n) for axis, n in enumerate(shape)]
        value: ir.Expr = builder.input(f"x{number}", at, f"x{number}")(*at)
        if tokens:
            age, past = builder.index("age", tokens), builder.state(f"past{number}")
            moved = where(ir.IndexValue(age), past(ir.Subscript(age, -1), *at), value)
            builder.update(past.name, [age, *at], moved)
            value = builder.let(f"late{number}", at, past(tokens - 1, *at))(*at)
        builder.output(f"y{number}", at, value)
    return builder.node()
