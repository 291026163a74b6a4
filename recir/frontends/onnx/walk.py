"""The walk over a graph's nodes. It goes on after a fault, so that one error can list them all."""

from __future__ import annotations

import math
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper

from recir.errors import LimitError, RecirError, UsageError
from recir.frontends.onnx import cells, control, fused, library, lists, quantised
from recir.frontends.onnx.builder import ArrayBuilder
from recir.frontends.onnx.call import (
    LOWERINGS,
    Live,
    OpCall,
    Refused,
    Unknown,
    UnsupportedOp,
    is_fixed,
)
from recir.frontends.onnx.control import Names
from recir.frontends.onnx.conversion import MOST_NODES
from recir.frontends.onnx.data_flow import (
    SHAPE_OPS,
    names_read,
    needed,
    only_measured,
    subgraphs_of,
)
from recir.frontends.onnx.integers import EXACT
from recir.frontends.onnx.lowering import (
    WEIGHT_TYPES,
    applied,
    applied_to_weights,
    call_of,
    results_of,
)
from recir.frontends.onnx.model import constant_of, initializers_of
from recir.frontends.onnx.ops import recurrent
from recir.frontends.onnx.sequences.clock import Clock
from recir.frontends.onnx.sequences.frames import at_length
from recir.frontends.onnx.sequences.loops import ByIteration, lowered_by_iteration
from recir.frontends.onnx.sequences.rules import lowered_in_time
from recir.frontends.onnx.sequences.streams import ByLength, Stream, follows_time
from recir.frontends.onnx.sequences.timing import Retry
from recir.frontends.onnx.weights import Initializer, ids_of

_TYPES = ("float32", "float16", "bfloat16", "bool")  # and NumPy's own integers
_RANDOM = ("Random", "Multinomial", "Bernoulli")
_TAKE_INT32_WEIGHTS = ("DequantizeLinear", "QLinearConv", "QGemm")
_OWN_OPS = {*SHAPE_OPS, "Constant", "Identity", "CastLike"}
_OWN_OPS |= {*cells.FORMS, *control.FORMS, *fused.FORMS, *lists.FORMS, *quantised.FORMS}


def label_of(node: onnx.NodeProto) -> str:
    name = node.name or next(filter(None, node.output), "")
    return name if node.op_type.lower() in name.lower() else f"{name} {node.op_type}"


class Walk:
    def __init__(
        self, builder: ArrayBuilder, opset: int, clock: Clock, on_node: Callable[[], None]
    ) -> None:
        self.builder, self.opset, self.clock, self._on_node = builder, opset, clock, on_node
        self._missing: Counter[str] = Counter()
        self._refusal: RecirError | None = None
        self._visited = self._expanding = 0
        self._stored: dict[str, np.ndarray] = {}

    def graph(
        self,
        graph: onnx.GraphProto,
        given: Names,
        outer: Names | None = None,
        wanted: list[str] | None = None,
    ) -> list[Any]:
        """The outputs, or those wanted. `given` has the inputs, and `outer` what is captured."""
        names = ChainMap({**self._initializers(graph, given), **given}, outer or {})
        return self._nodes(graph.node, names, wanted or [output.name for output in graph.output])

    def stored(self, name: str, values: np.ndarray, is_bias: bool = False) -> np.ndarray:
        """An initializer, as a weight if its type is that of one. Subgraphs may repeat a name."""
        known = self._stored.get(name)
        if known is not None:
            is_same = (known.dtype, known.shape) == (values.dtype, values.shape)
            if is_same and known.tobytes() == values.tobytes():
                return known
            return self.stored(f"{name}'", values, is_bias)
        is_weight = values.dtype.name in WEIGHT_TYPES and values.size and "{i}" not in name
        is_weight = is_weight or (is_bias and np.abs(values).max(initial=0) in range(EXACT))
        initializer = Initializer(name, values, is_fixed=not is_weight)
        self.builder.program.initializers.append(initializer)
        self._stored[name] = self.builder.weight(initializer) if is_weight else values
        return self._stored[name]

    def _initializers(self, graph: onnx.GraphProto, given: Names) -> dict[str, np.ndarray]:
        """The initializers that the graph reads."""
        found = initializers_of(graph)
        read = {o.name for o in graph.output}.union(*map(names_read, graph.node if found else ()))
        biases = {
            n for node in graph.node if node.op_type in _TAKE_INT32_WEIGHTS for n in node.input
        }
        return {
            name: self.stored(name, values, values.dtype == np.int32 and name in biases)
            for name, values in found.items()
            if name in read and name not in given
        }

    def check_type(self, value: Any) -> None:
        if isinstance(value, Live | Stream):
            dtype = value.dtype
            if dtype.name not in _TYPES and dtype.kind not in "iu":
                self._missing[f"the type {'string' if dtype.kind == 'O' else dtype.name}"] += 1

    def raise_faults(self, hint: str) -> None:
        if any(what.startswith("the type") for what in self._missing):
            hint = ""  # it would keep outputs of that type
        if self._missing:
            listed = ", ".join(f"{what} ({count})" for what, count in self._missing.most_common())
            raise UsageError(f"the graph uses what recir does not support: {listed}{hint}")
        if self._refusal:
            raise UsageError(f"{self._refusal}{hint}") from self._refusal.__cause__

    def _nodes(self, nodes: Iterable[onnx.NodeProto], names: ChainMap, wanted: list[str]) -> list:
        waiting = needed([*quantised.marked([*fused.with_counts(list(nodes))], wanted)], wanted)
        measured = only_measured(waiting, wanted)
        while waiting:
            later = []
            # Small recurrent cells wait until nothing else can run, and then run side by side.
            groups: dict[Any, list[onnx.NodeProto]] = defaultdict(list)
            for node, reads in waiting:
                if not all(name in names for name in reads):
                    later.append((node, reads))
                elif measured.issuperset(node.output) and (cut := self._shape_only(node, names)):
                    names[node.output[0]] = cut
                elif key := self._group_key(node, names):
                    groups[key].append(node)
                else:
                    self._visit([node], names)
            for group in groups.values():
                self._visit(group, names)
            if len(later) == len(waiting):
                wanted = sorted(later[0][1])
                break
            waiting = later
        for name in wanted:
            if name not in names:
                raise UsageError(f"the graph is damaged: it reads {name!r}, which nothing gives")
        return [names[name] for name in wanted]

    def _shape_only(self, node: onnx.NodeProto, names: Names) -> Live | None:
        """Zeros in place of a fixed part of a sequence, for a result whose values nothing reads.

        Keras runs a masked cell on the first token, only to learn the shape of its output.
        """
        operands = _operands(node, names)
        is_known = all(isinstance(each, np.ndarray | ByLength | None) for each in operands[1:])
        if _op_of(node) not in ("Gather", "Slice") or len(node.output) != 1 or not is_known:
            return None
        with suppress(Exception):  # lowering the node will name what is wrong with it
            call = OpCall(self.builder, node, self.opset, operands, {})
            one, other = (
                library.inferred(node, self.opset, at_length(call, k).operands)[0] for k in (0, 1)
            )
            if isinstance(operands[0], Stream) and one == other and one[1] is not None:
                return Live(np.zeros(one[1], np.int64), operands[0].dtype)
        return None

    def _group_key(self, node: onnx.NodeProto, names: Names) -> Any:
        operands = _operands(node, names)
        plain = all(isinstance(operand, Live | np.ndarray | None) for operand in operands)
        if _op_of(node) in recurrent.CELLS and plain and not is_fixed(operands):
            return recurrent.group_key(node, operands)
        return None

    def _visit(self, group: list[onnx.NodeProto], names: ChainMap) -> None:
        self._visited += len(group)
        if self._visited > MOST_NODES:
            raise LimitError(f"the graph has more than {MOST_NODES:,} nodes to run")
        if not self._expanding:
            self.builder.label = " + ".join(map(label_of, group))
        node, operands = group[0], _operands(group[0], names)
        live = any(not is_fixed(o) and o != Unknown(False) for o in _flat(operands))
        unknown = Unknown((live or any(subgraphs_of(node))) and node.op_type not in SHAPE_OPS)
        results: list[list[Any]] = [[unknown] * len(each.output) for each in group]
        with self._recording_faults(group):
            if any(isinstance(operand, Unknown) for operand in _flat(operands)):
                self._count_unsupported([node], live)
            elif len(group) > 1:
                calls = [call_of(self.builder, n, self.opset, _operands(n, names)) for n in group]
                results = list(map(results_of, calls, recurrent.side_by_side(calls)))
            else:
                results = [self._lowered(node, operands, names)]
        for each, values in zip(group, results, strict=True):
            for name, value in zip(each.output, values, strict=False):
                if name in names.maps[0]:
                    raise UsageError(f"the graph is damaged: it defines {name!r} twice")
                if name:
                    self.check_type(value)
                    names[name] = value
            self._on_node()

    @contextmanager
    def _recording_faults(self, group: list[onnx.NodeProto]) -> Iterator[None]:
        """Notes what goes wrong with a node. In a function's body, that is the caller's fault."""
        node = group[0]
        title = f"{_op_of(node)} node {node.name or next(filter(None, node.output), '')!r}"
        if self._expanding:
            yield
            return
        self.clock.node = title
        try:
            yield
        except UnsupportedOp as fault:
            self._missing[f"{_op_of(node)} {fault}".strip()] += len(group)
        except Refused as fault:
            self._refusal = self._refusal or UsageError(f"{fault.culprit or title} {fault}")
        except LimitError as error:
            raise LimitError(f"{title}: {error}") from None
        except (RecirError, Retry):
            raise
        except Exception as error:  # onnx and NumPy raise many kinds for operands that do not fit
            found = UsageError(f"{title} is not valid: {str(error).strip() or repr(error)}")
            found.__cause__ = error
            self._refusal = self._refusal or found

    def _count_unsupported(self, nodes: Iterable[onnx.NodeProto], live: bool) -> None:
        """Counts the unsupported ops among nodes that cannot be lowered."""
        for node in nodes:
            op = _op_of(node)
            # A function that failed once is taken to fail again.
            is_function = _is_composite(op, self.opset) and op not in self._missing
            known = op in LOWERINGS or op in _OWN_OPS or is_function
            if not known and (live or library.schema_of(op, self.opset) is None):
                self._missing[op] += 1
            for graph in subgraphs_of(node):
                self._count_unsupported(graph.node, False)

    def _lowered(self, node: onnx.NodeProto, operands: list[Any], names: Names) -> list[Any]:
        op = _op_of(node)
        if op in cells.FORMS:
            return cells.FORMS[op](self, node, operands, names)
        if op in quantised.FORMS:
            return quantised.lowered(self, op, node, operands)
        if op in fused.FORMS:
            return [fused.FORMS[op](self, library.attributes_of(node, self.opset), operands)]
        if library.schema_of(op, self.opset) is None or op.startswith(_RANDOM):
            raise UnsupportedOp("")
        if op == "Constant" and [a.name for a in node.attribute] == ["value"]:
            return [constant_of(node.attribute[0].t)]
        if op == "Identity":
            return operands
        if op == "CastLike":
            to = helper.np_dtype_to_tensor_dtype(operands[1].dtype)
            node, operands = helper.make_node("Cast", [], node.output, to=to), operands[:1]
        elif op == "Range":  # runtimes take a list of one number for a scalar
            operands = [o.reshape(()) if isinstance(o, np.ndarray) else o for o in operands]
        elif op == "Pad" and len(operands) > 3 and isinstance(operands[3], np.ndarray):
            operands[3] = operands[3].astype(np.int64)  # onnx's inference reads no int32 axes
        elif op == "STFT" and len(operands[0].shape) == 2:  # as PyTorch's older exporter has it
            operands[0] = control.apply(self, "Unsqueeze", operands[0], np.array([2], np.int64))
        elif op in SHAPE_OPS:
            return [self._measured(node, operands[0])]
        elif op in control.FORMS:
            return control.FORMS[op](self, node, operands, names)
        elif op in lists.FORMS:
            return [lists.FORMS[op](self, library.attributes_of(node, self.opset), operands)]
        elif _is_composite(op, self.opset) and not all(map(_is_literal, operands)):
            return self._expanded(node, operands)
        return self.apply(node, operands)

    def apply(self, node: onnx.NodeProto, operands: Sequence[Any]) -> list[Any]:
        if any(isinstance(operand, ByIteration) for operand in operands):
            return lowered_by_iteration(self.clock, node, self.opset, list(operands))
        if any(map(follows_time, operands)):
            return lowered_in_time(self.clock, node, self.opset, list(operands))
        if is_fixed(list(operands)) and any(ids_of(operand) is not None for operand in operands):
            return applied_to_weights(self.builder, node, self.opset, operands)
        return applied(self.builder, node, self.opset, operands)

    def _measured(self, node: onnx.NodeProto, operand: Any) -> Any:
        given = library.attributes_of(node, self.opset)
        span = slice(given.get("start"), given.get("end"))
        return self.clock.measured(
            operand, math.prod if node.op_type == "Size" else lambda shape: shape[span]
        )

    def _expanded(self, node: onnx.NodeProto, operands: list[Any]) -> list[Any]:
        library.inferred(node, self.opset, operands)
        function, opset = library.function_of(node, self.opset, operands)
        given = dict.fromkeys(function.input) | dict(zip(function.input, operands, strict=False))
        pairs = zip(function.output, node.output, strict=False)
        wanted = [inner for inner, outer in pairs if outer]
        self.opset, opset, self._expanding = opset, self.opset, self._expanding + 1
        try:
            found = iter(self._nodes(function.node, ChainMap(given), wanted))
        except (UnsupportedOp, onnx.shape_inference.InferenceError):
            raise UnsupportedOp("") from None
        finally:
            self.opset, self._expanding = opset, self._expanding - 1
        return [next(found) if name else None for name in node.output]


def _is_literal(operand: Any) -> bool:
    return is_fixed(operand) and ids_of(operand) is None


def _is_composite(op: str, opset: int) -> bool:
    """Whether the op is lowered as the function that the standard defines it by."""
    return op not in LOWERINGS and op != "Range" and library.has_function(op, opset)


def _op_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _operands(node: onnx.NodeProto, names: Names) -> list[Any]:
    return [names[name] if name else None for name in node.input]


def _flat(operands: list[Any]) -> Iterator[Any]:
    return (item for o in operands for item in (o if isinstance(o, list) else [o]))
