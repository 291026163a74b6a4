"""Guesses which outputs of a graph feed back into its inputs, from its data flow and its names."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx

from recir.frontends.onnx.data_flow import SHAPE_OPS, names_read, needed
from recir.frontends.onnx.interface import declared_shape, shapes_agree

_STATE_WORDS = re.compile(
    r"\b(\w*(state|cache|hidden|memory|buffer|history|recurrent|carry)\w*"
    r"|[hc]|[hc][xn]|mem|buf|cell|ctx|context|past|present|prev|offset|rnn|lstm|gru)\b"
)
_SIGNAL_WORDS = re.compile(
    r"\b(wav\w*|audio|speech|spec\w*|stft|mag|mel|mic|mix|far\w*|ref|noisy|feat\w*|frames?|obs\w*)\b"
)
_ROLE_WORDS = re.compile(r"\b(in|out|(in|out)puts?|new|next|old|prev|past|present|init\w*|final)\b")
_VIEWS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast")
_PRODUCTS = re.compile("MatMul|Gemm|Conv|Einsum")
CELLS = re.compile("LSTM|GRU|RNN|^Recurrence$")  # vendors have quantised ones


@dataclass
class _Ancestry:
    """What a value is computed from."""

    products: dict[str, float] = field(default_factory=dict)  # the fewest on a path, by input
    depth: int = 0  # the most products on any path
    is_view: bool = False  # of an input


def state_pairs(
    graph: onnx.GraphProto, inputs: Sequence[onnx.ValueInfoProto], stored: set[str]
) -> dict[str, str]:
    """The output for each of `inputs` that is a state. Those in `stored` may be mere weights."""
    flow, starts = _traced(graph, [value.name for value in inputs])
    outputs = list({value.name: value for value in graph.output if value.name in flow}.values())
    fed = [value.name for value in inputs if value.name not in stored]
    deepest = max(outputs, key=lambda value: flow[value.name].depth, default=None)
    names = [value.name for value in outputs]
    shifted, derived = _shifted_series(fed, names), _derived(graph, names[1:])

    def candidates() -> Iterator[tuple[tuple[float, ...], str, str, bool]]:
        for place, given in enumerate(inputs):
            words = _words(given.name)
            is_state = given.name in starts or bool(_STATE_WORDS.search(words))
            is_signal = given.name in (*fed[:1], *stored) or bool(_SIGNAL_WORDS.search(words))
            for spot, output in enumerate(outputs):
                ancestry, theirs = flow[output.name], _words(output.name)
                if ancestry.is_view and [*ancestry.products] == [given.name]:
                    continue
                products = ancestry.products.get(given.name, math.inf)
                is_named = bool(_STATE_WORDS.search(theirs))
                is_namesake = _stem(words) == _stem(theirs) and _series(words)[0] not in shifted
                # An update takes in another input, unless it counts.
                is_update = products <= 1 and (len(ancestry.products) > 1 or _may_count(given))
                if is_state:
                    is_pair = is_namesake or is_named or products < math.inf
                else:
                    is_pair = not is_signal and (is_namesake or is_update)
                if is_pair and _fits(given, output):
                    apart = abs((len(inputs) - place) - (len(outputs) - spot))
                    # The first output is usually the model's result.
                    is_result = not spot or output.name in derived
                    rank = (not is_namesake, not is_state, products, not is_named, is_result, apart)
                    is_doubtful = output is deepest and not (is_state or is_namesake)
                    yield (is_doubtful, *rank), given.name, output.name, is_doubtful

    pairs: dict[str, str] = {}
    for _, name, output, is_doubtful in sorted(candidates()):
        is_free = name not in pairs and output not in pairs.values()
        leaves_input_and_output = set(fed) - {name, *pairs} and len(pairs) + 1 < len(outputs)
        if is_free and leaves_input_and_output and not (is_doubtful and pairs):
            pairs[name] = output
    return {value.name: pairs[value.name] for value in inputs if value.name in pairs}


def _traced(graph: onnx.GraphProto, inputs: list[str]) -> tuple[dict[str, _Ancestry], set[str]]:
    """Each value that depends on the data of an input, and the inputs that a cell starts from."""
    flow = {name: _Ancestry({name: 0}, is_view=True) for name in inputs}
    starts: set[str] = set()
    for node in graph.node:
        read = {name: flow[name] for name in names_read(node) if name in flow}
        if not read or node.op_type in SHAPE_OPS:
            continue
        is_cell = bool(CELLS.search(node.op_type))
        cost = int(is_cell or bool(_PRODUCTS.search(node.op_type)))
        given, ends = dict(enumerate(node.input)), _ends(node) if is_cell else {}
        carried = {end: given[start] for start, end in ends.items() if given.get(start) in flow}
        for name in carried.values():
            starts.update(flow[name].products if len(flow[name].products) == 1 else ())
        for place, output in enumerate(node.output):
            flow[output] = made = _Ancestry(depth=cost + max(each.depth for each in read.values()))
            made.is_view = node.op_type in _VIEWS and all(each.is_view for each in read.values())
            for name, ancestry in read.items():
                for source, products in ancestry.products.items():
                    total = products + cost * (carried.get(place) != name)
                    made.products[source] = min(total, made.products.get(source, total))
        flow.pop("", None)
    return flow, starts


def _derived(graph: onnx.GraphProto, outputs: list[str]) -> set[str]:
    """The outputs that are computed from another, as an LSTM's `h` is from its `c`."""
    nodes = list(graph.node)
    work = {
        name: {id(node) for node, _ in needed(nodes, [name]) if node.op_type not in _VIEWS}
        for name in outputs
    }
    return {name for name in work if any(other and other < work[name] for other in work.values())}


def _ends(cell: onnx.NodeProto) -> dict[int, int]:
    """For each operand that is an initial state, the result that is its final one."""
    if cell.op_type != "Recurrence":
        return {5: 1, 6: 2}
    count = min(sum(a.i for a in cell.attribute if a.name == "states"), len(cell.input))
    return {len(cell.input) - count + place: place + 1 for place in range(count)}


def _words(name: str) -> str:
    return " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)).lower()


def _stem(words: str) -> list[str]:
    """What the names of a state and its update share, as `h0` and `hN` do."""
    stem = _ROLE_WORDS.sub("", words).split()
    return stem[:-1] if stem[-1:] in (["0"], ["n"]) else stem or [words]


def _series(words: str) -> tuple[str, str]:
    """What the name shares with others that differ only in their last number, and that number."""
    *stem, last = _ROLE_WORDS.sub("", words).split() or [""]
    return (" ".join(stem), last) if last.isdigit() else (words, "")


def _shifted_series(inputs: list[str], outputs: list[str]) -> set[str]:
    """The series in which equal numbers make no pair, as for inputs 1 to 3 and outputs 0 to 2."""
    ours, theirs = ({_series(_words(name)) for name in names} for names in (inputs, outputs))
    first, second = ({stem for stem, n in rest if n} for rest in (ours - theirs, theirs - ours))
    return first & second


def _may_count(value: onnx.ValueInfoProto) -> bool:
    return all(size == 1 for size in declared_shape(value) or ())


def _fits(given: onnx.ValueInfoProto, output: onnx.ValueInfoProto) -> bool:
    ours, theirs = declared_shape(given), declared_shape(output)
    if output.type.tensor_type.elem_type not in (0, given.type.tensor_type.elem_type):
        return False
    if ours is None or theirs is None or shapes_agree(ours, theirs):
        return True
    return [size for size in ours if size != 1] == [size for size in theirs if size != 1]
