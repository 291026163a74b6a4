"""Which of a graph's nodes and values its outputs depend on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import onnx

SHAPE_OPS = ("Shape", "Size")


def nodes_in(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """The nodes of the graph and of all its subgraphs."""
    for node in graph.node:
        yield node
        yield from (inner for subgraph in subgraphs_of(node) for inner in nodes_in(subgraph))


def subgraphs_of(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def names_read(node: onnx.NodeProto) -> set[str]:
    """The names of a node's operands, and of what its subgraphs capture."""
    found = set(node.input)
    for graph in subgraphs_of(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(sparse.values.name for sparse in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        found |= {output.name for output in graph.output}.union(*map(names_read, graph.node)) - own
    return found - {""}


def only_measured(nodes: list[tuple[onnx.NodeProto, set[str]]], wanted: list[str]) -> set[str]:
    """The results whose values reach nothing but `Shape` and `Size`, at any distance."""
    sources = {name: reads for node, reads in nodes for name in node.output}
    sources |= {
        name: set() for node, _ in nodes if node.op_type in SHAPE_OPS for name in node.output
    }
    waiting = list(wanted)
    while waiting:
        waiting += sources.pop(waiting.pop(), ())
    return set(sources)


def needed(nodes: list[onnx.NodeProto], wanted: list[str]) -> list[tuple[onnx.NodeProto, set[str]]]:
    """The nodes that the outputs depend on, in order, each with the names that it reads."""
    makers = defaultdict(list)
    for place, node in enumerate(nodes):
        for name in node.output:
            makers[name].append(place)
    found: dict[int, set[str]] = {}
    waiting = list(wanted)
    while waiting:
        for place in makers.pop(waiting.pop(), ()):
            found[place] = names_read(nodes[place])
            waiting += found[place]
    return [(nodes[place], found[place]) for place in sorted(found)]
