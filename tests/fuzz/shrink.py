"""Makes a failing case as small as will still fail in the same way."""

import ast
import copy
from dataclasses import replace

import recir

_BODIES = ("init", "let", "update", "readout")


def shrink(case, fault, fault_of):
    """The smaller case and its fault."""
    kind, position, stuck = fault.split(":")[0], 0, 0
    # It carries on from the last success, since what failed to shrink once mostly will again.
    while stuck < len(options := list(_smaller(case))):
        option = options[position % len(options)]
        valid = all(d.severity != "error" for d in recir.check(option.node))
        if valid and (found := fault_of(option)) and found.split(":")[0] == kind:
            case, fault, stuck = option, found, 0
        else:
            position, stuck = position % len(options) + 1, stuck + 1
    return case, fault


def _smaller(case):
    if len(case.checks) > 1:
        yield from (replace(case, checks=(name,)) for name in case.checks)
    for field, plain in {"schedule": {}, "special": 0, "stored": "F32", "lowered": False}.items():
        if getattr(case, field) != plain:
            yield replace(case, **{field: plain})
    for key in case.schedule:
        yield replace(case, schedule=_without(case.schedule, key))
    yield from (replace(case, node=node) for node in _smaller_nodes(case.node))
    for field in "tokens", "streams":
        yield from (replace(case, **{field: n}) for n in _fewer(getattr(case, field)))


def _smaller_nodes(node):
    yield from _smaller_sections(node)
    for at in range(len(node["in"])):
        yield node | {key: node[key][:at] + node[key][at + 1 :] for key in ("in", "inputs")}
    for key in "weights", "index":
        yield from (node | {key: _without(node[key], name)} for name in node[key])
    for index, size in node["index"].items():
        yield from (node | {"index": node["index"] | {index: n}} for n in _fewer(size))


def _smaller_sections(part):
    """Of a node or an inner recurrence. The last bodies come first, and free the earlier ones."""
    for key in reversed(_BODIES):
        entries = part.get(key, [])
        if isinstance(entries, str):
            yield from (part | {key: text} for text in _simpler(entries))
            continue
        for at, entry in reversed(list(enumerate(entries))):
            before, after = entries[:at], entries[at + 1 :]
            yield part | {key: before + after}
            simpler = _simpler(entry) if isinstance(entry, str) else _smaller_sections(entry)
            yield from (part | {key: [*before, other, *after]} for other in simpler)


def _simpler(assignment):
    """A body is a Python expression too, but for `^` and a read without subscripts."""
    target, body = assignment.split(" = ")
    tree = ast.parse(body.replace("^", "**").replace("[]", "[()]"), mode="eval").body
    for other in _pruned(tree):
        yield f"{target} = {ast.unparse(other).replace('**', '^').replace('[()]', '[]')}"


def _pruned(tree):
    """The tree with one part replaced by 1 or by an operand."""
    if isinstance(tree, ast.Constant | ast.Name):
        return
    if not isinstance(tree, ast.Tuple):
        yield ast.Constant(1)
    fields = [(name, value) for name, value in ast.iter_fields(tree) if name != "func"]
    if isinstance(tree, ast.BinOp | ast.UnaryOp | ast.Call):
        yield from (
            child
            for child in ast.iter_child_nodes(tree)
            if isinstance(child, ast.expr) and child is not getattr(tree, "func", None)
        )
    for name, value in fields:
        if isinstance(value, ast.expr):
            yield from (_with(tree, name, less) for less in _pruned(value))
        elif isinstance(value, list):
            for at, item in enumerate(value):
                for less in _pruned(item):
                    yield _with(tree, name, [*value[:at], less, *value[at + 1 :]])


def _with(tree, field, value):
    other = copy.copy(tree)
    setattr(other, field, value)
    return other


def _without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


def _fewer(count):
    return sorted(n for n in {1, 2, count // 2} if 0 < n < count)
