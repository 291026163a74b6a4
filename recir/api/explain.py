"""What a node means and how it is compiled, for people and for scripts."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import Any

from recir.api.core import core_of
from recir.api.description import Description
from recir.compiler.analysis.products import shares_weights
from recir.compiler.dump import index_name, outline
from recir.compiler.plan import Loop, Plan, walk
from recir.compiler.planner import Planner
from recir.compiler.program import Statement
from recir.compiler.schedule.parallel import shared_loops
from recir.ir import Assignment, Expr, Index, Node, Op, Reduction, postorder, reads_of
from recir.ir.text import spell

LEGEND = "x#1 is a part of x, s' is s after the token, s'' its copy back to s"

_BYTES = 4


def facts(rec: Description) -> dict[str, Any]:
    node = core_of(rec).node
    planner = core_of(rec).options.kernels_for(node).planner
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
            "loops": list(outline(planner.step.nests, planner.step.program)),
            "decisions": [
                *_decisions(planner.step),
                *planner.step.program.notes,
                _thread_decision(planner, planner.step),
            ],
        },
        "run": {
            "loops": list(outline(planner.run.nests, planner.run.program)),
            "decisions": [*_run_decisions(planner.run), _thread_decision(planner, planner.run)],
        },
        "batch": _batch_decision(planner),
    }


def explain(rec: Description) -> str:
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
    """The nest's statements and their formulas, such as `s', y (update[0], readout)`."""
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
        inner = sum(each[arg] for arg in expr.args) + isinstance(expr, Op | Reduction)
        each[expr] = inner * (expr.index.size if isinstance(expr, Reduction) else 1)
    return each[assignment.body] * assignment.target.numel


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


def _run_decisions(plan: Plan) -> list[str]:
    assert plan.tokens is not None
    lines = [f"tokens are taken in blocks of {plan.tokens.size}"]
    for nest in plan.nests:
        placed = list(walk([nest]))
        carried = [path for s, path in placed if s.name in plan.program.state_of]
        if any(statement.lane == plan.tokens for statement, _ in placed):
            lines.append(f"with tokens as lanes: {nest_title(nest)}")
            continue
        if not carried:
            jam = max(loop.jam for _, path in placed for loop in path)
            shared = f", {jam} tokens for each load of a weight" if jam > 1 else ""
            lines.append(f"parallel over tokens{shared}: {nest_title(nest)}")
            continue
        outer = [loop.along for loop in carried[0]]
        names = ", ".join(index.name for index in outer[: outer.index(plan.tokens)])
        tiled = f"with time inside the loop over {names}" if names else "with time outermost"
        lines.append(f"sequential, {tiled}: {nest_title(nest)}")
    return lines


def _thread_decision(planner: Planner, plan: Plan) -> str:
    threaded = planner.threaded(plan)
    if threaded is None:
        return "one stream uses one thread: too little of its work is in large independent loops"
    names = dict.fromkeys(index_name(loop.along) for loop in shared_loops(threaded.nests))
    return f"one stream can use up to {threaded.parts} threads, along {', '.join(names)}"


def _batch_decision(planner: Planner) -> str:
    plan = planner.batch
    if plan is None:
        return "a batch runs stream by stream"
    if plan.spec.stream_lanes:
        return "a batch takes its lanes from its streams"
    program, machine = plan.program, plan.choices.machine
    names = (s.name for s in program.statements if shares_weights(program, s, machine))
    return f"a batch shares each load of a weight between streams in {', '.join(names)}"
