"""Finds what is valid but probably a mistake, such as a read that is out of range."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

from recir import ir
from recir.errors import Diagnostic, caution
from recir.frontends.language.limits import used_indices
from recir.frontends.language.overruns import ReadChecker, Suspect
from recir.frontends.language.report import MAX_PER_RULE, Location, excerpt
from recir.frontends.language.scans import written_name

QUIET_KEY = "_quiet"
# `^` takes a logarithm and an exponential in float64, whatever its exponent but 2.
_CHEAPER_POWERS = {
    0.5: "sqrt(x)",
    -0.5: "1 / sqrt(x)",
    1.5: "x * sqrt(x)",
    0.25: "sqrt(sqrt(x))",
    3.0: "x * x * x",
    4.0: "(x * x) ^ 2",
    -1.0: "1 / x",
    -2.0: "1 / (x * x)",
}


class _Finding(NamedTuple):
    names: tuple[str, ...]  # any of these silences it
    text: str
    where: str
    place: Location | None = None
    column: int | None = None


def node_warnings(
    node: ir.Node,
    raw: Mapping[str, Any],
    columns: Mapping[str, Mapping[ir.Expr, int]],
    measured: Set[str],
) -> list[Diagnostic]:
    """`columns` gives, for each body by its `where`, the column of each expression.

    `measured` are the indices that `size` names.
    """
    return _unsilenced(
        itertools.chain(_in_bodies(node, columns), _unused_names(node, measured)), raw
    )


def stored_shape_warnings(
    node: ir.Node, shapes: Mapping[str, Sequence[int]], raw: Mapping[str, Any]
) -> list[Diagnostic]:
    """One for each weight, given by local name, whose stored shape contradicts its declaration.

    IR_SPEC counts only the elements, so a document stays valid, but `bind` refuses such a weight.
    Only its name silences it, since every imported node has `"_quiet": true`.
    """
    findings = (
        _Finding(
            (weight.name,),
            f"the tensor {weight.tensor!r} is stored as {list(shapes[weight.name])}, which "
            f"does not fit {weight} = {list(weight.shape)}; it would be read row-major, so "
            "transpose it, or declare its indices in the stored order",
            f"weights[{position}]",
        )
        for position, weight in enumerate(node.weights)
        if weight.name in shapes and not _fits(shapes[weight.name], weight.shape)
    )
    return _unsilenced(findings, {} if raw.get(QUIET_KEY) is True else raw)


def _unsilenced(findings: Iterator[_Finding], raw: Mapping[str, Any]) -> list[Diagnostic]:
    quiet = raw.get(QUIET_KEY)
    if quiet is True:
        return []
    listed = quiet if isinstance(quiet, list | tuple) else [quiet]
    silenced = {name for name in listed if isinstance(name, str)}
    kept = (found for found in findings if not any(name in silenced for name in found.names))
    return [
        caution(
            f'{text} (if that is meant, list "{names[0]}" in "{QUIET_KEY}")'
            + (excerpt(place.text, column) if place and column else ""),
            where,
            column,
        )
        for names, text, where, place, column in itertools.islice(kept, MAX_PER_RULE)
    ]


def _fits(stored: Sequence[int], declared: Sequence[int]) -> bool:
    """Whether merging some neighbouring dimensions and splitting others gives the other shape.

    The same sizes in another order never fit, although [2, 2, 4] can be made of [4, 2, 2] so.
    """
    given, wanted = ([size for size in shape if size != 1] for shape in (stored, declared))
    if sorted(given) == sorted(wanted):
        return given == wanted
    ours, theirs = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (stored, declared))
    # Between two cuts that the shapes share, only one of them may have further cuts.
    sides = [(cut in ours) - (cut in theirs) for cut in sorted(ours | theirs)]
    return all(left * right >= 0 for left, right in itertools.pairwise(sides))


def _in_bodies(node: ir.Node, columns: Mapping[str, Mapping[ir.Expr, int]]) -> Iterator[_Finding]:
    reads = ReadChecker(node)
    constant = {weight.name for weight in node.weights}
    for let in node.lets:
        if all(read.tensor in constant for read in ir.reads_of(let.body)):
            constant.add(let.target.name)
    for position, each in enumerate(node.assignments):
        suspects = [*reads.suspects(each.body), *_constant_reductions(each.body)]
        if position >= len(node.init):
            suspects += _costly_powers(each, constant)
        for expr, names, text in suspects:
            place = Location(each.where, each.text)
            yield _Finding(names, text, each.where, place, columns[each.where].get(expr))


def _unused_names(node: ir.Node, measured: Set[str]) -> Iterator[_Finding]:
    used = set(used_indices(node, (e for e in node.expressions if isinstance(e, ir.Reduction))))
    for index in node.indices:
        if index not in used and index.name not in measured:
            yield _Finding((index.name,), f'the index "{index.name}" is never used', "index")
    read = {
        written_name(each.tensor)
        for assignment in node.assignments
        for each in ir.reads_of(assignment.body)
        if written_name(each.tensor) != written_name(assignment.target.name)
    }
    read |= {let.target.name for let in node.guards}
    declared = [
        *(
            (each, f"inputs[{k}]", 'the input "{}" is never read')
            for k, each in enumerate(node.inputs)
        ),
        *(
            (each, f"weights[{k}]", 'the weight "{}" is never read')
            for k, each in enumerate(node.weights)
        ),
    ]
    for each in (*node.lets, *node.updates):
        is_state = each.where.rpartition(".")[2].startswith("update")
        text = (
            'the state "{}" is read by no other body' if is_state else 'the let "{}" is never read'
        )
        declared.append((each.target, each.where, text))
    for tensor, where, text in declared:
        if tensor.name not in read and ir.HIDDEN not in tensor.name:
            yield _Finding((tensor.name,), text.format(tensor.name), where)


def _constant_reductions(body: ir.Expr) -> Iterator[Suspect]:
    for expr in ir.postorder(body):
        if isinstance(expr, ir.Reduction) and expr.index not in expr.body.free:
            name = expr.index.name
            text = f'the terms of this {expr.name} do not depend on its index "{name}"'
            yield expr, (name,), text


def _costly_powers(assignment: ir.Assignment, constant: Set[str]) -> Iterator[Suspect]:
    """Finds slow powers, but not those of `constant` tensors, which are computed once."""
    varying: set[ir.Expr] = set()
    for expr in ir.postorder(assignment.body):
        is_source = isinstance(expr, ir.Read) and expr.tensor not in constant
        if is_source or not varying.isdisjoint(expr.args):
            varying.add(expr)
        if isinstance(expr, ir.Op) and expr.name == "pow" and expr in varying:
            exponent = _literal(expr.args[1])
            if exponent in _CHEAPER_POWERS:
                cheaper = f"{_CHEAPER_POWERS[exponent]}, which may round differently"
                text = f"x ^ {exponent:g} takes about ten times as long as {cheaper}"
                yield expr, (written_name(assignment.target.name),), text


def _literal(expr: ir.Expr) -> float:
    """The value of a number, which may be negated; NaN for anything else."""
    if isinstance(expr, ir.Op) and expr.name == "neg":
        return -_literal(expr.args[0])
    return expr.value if isinstance(expr, ir.Const) else math.nan
