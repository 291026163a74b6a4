"""What a node means and how it is compiled, for people and for scripts."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from recir.ir import Assignment, Expr, Index, Node, Op, Sum, postorder, reads_of
from recir.ir.text import spell
from recir.passes import dependence
from recir.passes.fusion import shares_weights
from recir.passes.nests import Loop, Nests, Plan, walk
from recir.passes.program import STREAM, TIME, Kind, Statement, count

if TYPE_CHECKING:
    from recir.api.recurrence import Recurrence

LEGEND = "x#1 is a part of x, s' is s after the token, s'' its copy back to s"

_BYTES = 4
_AXES = {TIME: "token", STREAM: "stream"}


def facts(rec: Recurrence) -> dict[str, Any]:
    node, planner = rec._ir, rec._options.kernels_for(rec._ir).planner
    operation, where = node.rounding_cause or (None, None)
    state = sum(tensor.numel for tensor in node.states)
    traffic = {
        "inputs": sum(rec.input_widths),
        "weights": sum(tensor.numel for tensor in node.weights),
        "state read": state,
        "state written": state,
        "output": rec.out_width,
    }
    symbolic = rec.shapes()
    return {
        "shapes": [
            {"name": t.name, "kind": kind, "shape": list(t.shape), "symbolic": symbolic.get(t.name)}
            for kind, tensors in (
                ("input", node.inputs),
                ("weight", node.weights),
                ("let", [let.target for let in node.lets]),
                ("state", node.states),
                ("readout", [node.readout.target]),
            )
            for t in tensors
        ],
        "class": "EXACT" if operation is None else "ROUNDING",
        "cause": operation
        and {"operation": "^" if operation == "pow" else operation, "where": where},
        "state_reads": list(_state_reads(node)),
        "operations_per_token": sum(map(_operations, (*node.lets, *node.updates, node.readout))),
        "bytes_per_token": {name: elements * _BYTES for name, elements in traffic.items()},
        "step": {
            "loops": list(_outline(planner.step.nests)),
            "decisions": [*_decisions(planner.step), *planner.step.program.notes],
        },
        "run": {
            "loops": list(_outline(planner.run.nests)),
            "decisions": _run_decisions(planner.run),
        },
        "batch": _batch_decision(planner.batch),
    }


def explain(rec: Recurrence) -> str:
    found = facts(rec)
    cause, traffic = found["cause"], found["bytes_per_token"]
    reason = (
        f"{cause['where']} uses {cause['operation']}" if cause else "every engine gives these bits"
    )
    if rec.flush_subnormals:
        reason += "; but subnormals are flushed, so results are not exact"
    width = max(len(entry["name"]) for entry in found["shapes"])
    sections = {
        "Shapes": [
            f"{e['kind']:8}{e['name']:{width}}  {e['shape']!s:18}{e['symbolic'] or ''}".rstrip()
            for e in found["shapes"]
        ],
        "Class": [f"{found['class']}: {reason}"],
        "State reads": [
            f"{read['where']} reads {read['read']} {read['sees']} the token"
            for read in found["state_reads"]
        ],
        "Per token": [
            f"{found['operations_per_token']:,} operations as written",
            f"{sum(traffic.values()):,} bytes: "
            + ", ".join(f"{k} {n:,}" for k, n in traffic.items()),
        ],
        f"Loops of a step ({LEGEND})": found["step"]["loops"],
        "Schedule of a step": found["step"]["decisions"],
        "Schedule of a run": [*found["run"]["decisions"], found["batch"]],
    }
    return "\n\n".join(
        f"{title}\n" + textwrap.indent("\n".join(lines or ["none"]), "  ")
        for title, lines in sections.items()
    )


def nest_title(nest: Loop | Statement) -> str:
    """Such as `s', y (update[0], readout)`."""
    statements = [statement for statement, _ in walk([nest])]
    names = ", ".join(statement.name for statement in statements)
    origins = ", ".join(dict.fromkeys(statement.origin for statement in statements))
    return " ".join(textwrap.shorten(t, 70, placeholder=" ...") for t in (names, f"({origins})"))


def _state_reads(node: Node) -> Iterator[dict[str, str]]:
    states = {tensor.name for tensor in node.states}
    for assignment in (*node.lets, *node.updates, node.readout):
        sees = "after" if assignment is node.readout else "before"
        for read in reads_of(assignment.body):
            if read.tensor in states:
                yield {"where": assignment.where, "read": spell(read), "sees": sees}


def _operations(assignment: Assignment) -> int:
    each: dict[Expr, int] = {}
    for expr in postorder(assignment.body):
        inner = sum(each[arg] for arg in expr.args) + isinstance(expr, Op | Sum)
        each[expr] = inner * (expr.index.size if isinstance(expr, Sum) else 1)
    return each[assignment.body] * assignment.target.numel


def _outline(nests: Nests, indent: str = "") -> Iterator[str]:
    for item in nests:
        if isinstance(item, Statement):
            sign = "=" if item.over is None else "+="
            how = " (transposed)" if item.kind is Kind.TRANSPOSE else ""
            yield _plain(f"{indent}{spell(item.target)} {sign} {spell(item.body)}{how}")
            continue
        remarks = [
            item.blocks and f"in vectors of {item.blocks.width}",
            item.jam > 1 and f"{item.jam} at a time",
            item.unrolled and not item.blocks and "unrolled",
            item.reverse and "backwards",
            item.alternates and "backwards on every other token",
        ]
        names = ", ".join(map(_index_name, (item.along, *item.merged)))
        yield f"{indent}for {', '.join([names, *(r for r in remarks if isinstance(r, str))])}:"
        yield from _outline(item.body, f"{indent}  ")


def _decisions(plan: Plan) -> Iterator[str]:
    placed = list(walk(plan.nests))
    lanes: dict[Index | None, list[str]] = {}
    for statement, _ in placed:
        lanes.setdefault(statement.lane, []).append(statement.name)
    for lane, names in lanes.items():
        if lane is None:
            yield f"no lane index for {', '.join(names)}: no free index is worth a vector"
        else:
            yield f"the lane index is {lane.name} for {', '.join(names)}"
    for nest in plan.nests:
        if isinstance(nest, Loop) and len(nest.statements) > 1:
            yield f"fused over {nest.along.name}: {nest_title(nest)}"
    for (a, b), found in dependence.conflicts(plan.program, [s for s, _ in placed]).items():
        (first, path), (second, other_path) = placed[a], placed[b]
        if path and path[:1] != other_path[:1] and count(first.loops) > 1:
            why = _obstacle(first, second, path[0], found)
            yield f"{second.name} is not fused with {first.name}: {why}"


def _obstacle(
    first: Statement, second: Statement, loop: Loop, found: list[dependence.Conflict]
) -> str:
    index = loop.along
    for write, read in found:
        if not dependence.is_pointwise((write, read), index):
            if write is second.target:
                return f"it overwrites {spell(read)}, which every {index.name} has to read first"
            return f"it reads {spell(read)}, which may come from any {index.name}"
    if {first.descends(index), second.descends(index)} == {True, False}:
        return f"one of them shifts a state in place, for which {index.name} has to descend"
    if index not in second.free:
        return f"it sums over {index.name}"
    if (index == first.lane) != (index == second.lane):
        return f"only one of them has {index.name} as its lane index"
    return "the schedule, or a statement that has to run between them, keeps them apart"


def _run_decisions(plan: Plan) -> list[str]:
    assert plan.time is not None
    lines = [f"tokens are taken in blocks of {plan.time.size}"]
    for nest in plan.nests:
        placed = list(walk([nest]))
        carried = [path for s, path in placed if s.name in plan.program.state_of]
        if not carried:
            jam = max(loop.jam for _, path in placed for loop in path)
            shared = f", {jam} tokens for each load of a weight" if jam > 1 else ""
            lines.append(f"parallel over tokens{shared}: {nest_title(nest)}")
            continue
        outer = [loop.along for loop in carried[0]]
        names = ", ".join(index.name for index in outer[: outer.index(plan.time)])
        tiled = f"with time inside the loop over {names}" if names else "with time outermost"
        lines.append(f"sequential, {tiled}: {nest_title(nest)}")
    loops = (loop for _, path in walk(plan.nests) for loop in path)
    split = next((loop.along.name for loop in loops if loop.shared), None)
    if split is None:
        return [*lines, "one stream uses one thread: no index splits most of its work"]
    return [*lines, f"one stream can use up to {plan.parts} threads, along {split}"]


def _batch_decision(plan: Plan | None) -> str:
    if plan is None:
        return "a batch runs stream by stream"
    if plan.mirrored:
        return "a batch takes its lanes from its streams"
    names = (s.name for s in plan.program.statements if shares_weights(plan.program, s))
    return f"a batch shares each load of a weight between streams in {', '.join(names)}"


def _plain(text: str) -> str:
    """Without what tells a weight's packings apart, and without the axis of tokens."""
    return re.sub(rf"@\d+|{TIME},?", "", text)


def _index_name(index: Index) -> str:
    return _AXES.get(index.name, index.name)
