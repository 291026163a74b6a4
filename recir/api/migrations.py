"""Lets a saved state fit a node that recir now writes in another way than when it was saved.

A state's file is tied to its node's fingerprint, which changes when a bundled cell is corrected or
when an importer or the lowering of documents writes other formulas. Each such change adds one
`Migration` to the end of `MIGRATIONS`, and a file of the earlier release to the tests.

In a chain, each name has a prefix such as `l2_`, so the patterns here allow for one.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from recir import ir
from recir.errors import RecirError
from recir.formats.checkpoint_file import Checkpoint
from recir.frontends import language
from recir.frontends.language.source import without_prose
from recir.runtime.base import Arrays

Json = dict[str, Any]


class Migration(NamedTuple):
    """One change to the nodes that recir writes.

    `undo` takes a node as it is written since the change, and the node in the file. It returns the
    first as it was written before, and leaves any other kind of node as it is. Where a change
    cannot be undone formula by formula, it returns the file's node if that is the same model, as
    far as its inputs, outputs and weights tell.

    `convert` is for a change that renames or reshapes the state. It takes the file, with the state
    as it was before the change, and the node after it, and returns that node's state.
    """

    undo: Callable[[Json, Json], Json]
    convert: Callable[[Checkpoint, Json], Arrays] = lambda saved, node: saved.state


def migrated(saved: Checkpoint, node: Json, fingerprint: str) -> Checkpoint:
    """`saved` as a state of `node`, if it is of that node or an earlier form of it; else as is."""
    # The recir that wrote the file may have computed fingerprints in another way.
    theirs = _fingerprint(saved.node) or saved.fingerprint
    earlier, found, remaining = node, fingerprint, list(MIGRATIONS)
    undone: list[tuple[Migration, Json]] = []
    while found != theirs:
        if not remaining:
            return saved
        migration, later = remaining.pop(), earlier
        if (earlier := migration.undo(later, saved.node)) != later:
            undone.append((migration, later))
            found = _fingerprint(earlier)
    for migration, later in reversed(undone):
        saved = dataclasses.replace(saved, node=later, state=migration.convert(saved, later))
    return dataclasses.replace(saved, node=node, fingerprint=fingerprint)


def _fingerprint(node: Json) -> str:
    """The node's fingerprint, or an empty string if the JSON is no valid node."""
    try:
        return language.fingerprint(ir.with_fault_state(language.build(node)))
    except RecirError:
        return ""


def _rewriting(*rules: tuple[str, str]) -> Migration:
    """Undoes a change by patterns and their replacements. A formula left empty is dropped."""

    def earlier(part: Any) -> Any:
        if isinstance(part, list):
            return list(filter(None, map(earlier, part)))
        if isinstance(part, dict):  # an inner recurrence
            return undo(part, part)
        for pattern, replacement in rules if isinstance(part, str) else ():
            part = re.sub(pattern, replacement, part)
        return part

    def undo(node: Json, _: Json) -> Json:
        return node | {
            key: earlier(node[key]) for key in ("init", "let", "update", "readout") if key in node
        }

    return Migration(undo)


_LINK = r"\b(?:l\d+_)*"
_OF_BOUNDS = rf"{_LINK}(outside|within|element|lane|group)\d+_\d+\b"


def _as_first_imported(node: Json, saved: Json) -> Json:
    """The file's node, if it has the same graph, as the importer of 0.1.0 lowered that.

    That importer named an index `i16` where this one has `i_16`, and left out empty weights. It
    also inlined some lets, so their formulas are no guide, but the graph's names for them are.
    """

    def is_import(raw: Json, joint: str) -> bool:
        sizes = without_prose(raw["index"]).items()
        if not sizes:
            return "_quiet" in raw and ("weights" in raw) == bool(joint)
        return any(re.fullmatch(rf"{_LINK}i{joint}{size}_*", name) for name, size in sizes)

    if not (_fingerprint(saved) and is_import(saved, "") and is_import(node, "_")):
        return node
    then, now = language.build(saved), language.build(node)
    is_same = (
        [(t.value, t.shape) for t in then.inputs] == [(t.value, t.shape) for t in now.inputs]
        and {(o.name, math.prod(o.shape)) for o in then.outputs}
        == {(o.name, math.prod(o.shape)) for o in now.outputs}
        and list(map(_label, then.updates)) == list(map(_label, now.updates))
        and all(
            old.shape == new.shape or _is_counter(old, new)
            for old, new in zip(then.states, now.states, strict=True)
        )
        and set(map(_label, then.lets)) <= set(map(_label, now.lets))
    )
    return saved if is_same else node


def _is_counter(old: ir.Tensor, new: ir.Tensor) -> bool:
    """The importer counted tokens in two floats, which are digits in base 2^24."""
    return (old.shape, new.shape, new.is_integer) == ((2,), (), True)


def _label(assignment: ir.Assignment) -> str:
    name = assignment.label or assignment.target.name.partition(ir.HIDDEN)[0]
    return re.sub(f"^{_LINK}", "", name)


def _by_position(saved: Checkpoint, node: Json) -> Arrays:
    """The importer numbers the states that it derives along with the lets.

    It held integers as floats, and had no guards.
    """
    now, state = language.build(node), dict(saved.state)
    pairs = list(zip(language.build(saved.node).states, now.states, strict=True))
    taken = {new: state.pop(old.name) for old, new in pairs if old.name in state}
    for new in (new for old, new in pairs if _is_counter(old, new) and new in taken):
        taken[new] = np.asarray(taken[new].astype(np.float64) @ [2**24, 1])
    for tensor, array in taken.items():
        is_whole = tensor.is_integer and ((array == np.trunc(array)) & (abs(array) < 2**63)).all()
        state[tensor.name] = array.astype(np.int64) if is_whole else array
    if now.guards:
        state[ir.FAULT] = np.zeros(() if saved.batch is None else saved.batch, saved.dtype)
    return state


def _with_float_position(node: Json, saved: Json) -> Json:
    """A whole model as it was when its position was two floats, which are digits in base 2^23."""
    if not any(re.fullmatch(f"{_LINK}has_room", name) for name in node.get("guards", ())):
        return node
    updates = []
    for formula in node["update"]:
        if found := re.fullmatch(rf"({_LINK}position)\[\] = \1\[\] \+ int\(1\)", formula):
            low, high = f"{found[1]}[]", f"{found[1]}_high[]"
            updates.append(f"{low} = where({low} - 8388606, 0, {low} + 1)")
            formula = f"{high} = where({low} - 8388606, {high} + 1, {high})"
        updates.append(formula)
    older = {
        key: value for key, value in node.items() if key not in ("guards", "integers", "names")
    }
    return _rewriting(
        (rf"^{_LINK}(is_id|has_room)\[\] = .*", ""),
        (rf"float\(({_LINK}position)\[\]\)", r"\1[] + 8388608 * \1_high[]"),
    ).undo(older | {"dialect": ir.DIALECT, "update": updates}, saved)


def _integer_position(saved: Checkpoint, node: Json) -> Arrays:
    state = dict(saved.state)
    for name in node["integers"]:
        low, high = state[name], state.pop(f"{name}_high")
        state[name] = np.array(low.astype(np.int64) + (high.astype(np.int64) << 23))
    return state | {ir.FAULT: np.zeros_like(low)}


def _without_bounds(node: Json, saved: Json) -> Json:
    """A chain as it was before it had guards for the bounds of its inner layers' inputs."""
    guards = node.get("guards", {})
    kept = {name: text for name, text in guards.items() if not re.match(_OF_BOUNDS, name)}
    if kept == guards:
        return node
    index = {name: size for name, size in node["index"].items() if not re.match(_OF_BOUNDS, name)}
    return _rewriting((f"^{_OF_BOUNDS}.*", "")).undo(node | {"index": index, "guards": kept}, saved)


def _with_fault(saved: Checkpoint, node: Json) -> Arrays:
    return {
        ir.FAULT: np.zeros(() if saved.batch is None else saved.batch, saved.dtype)
    } | saved.state


MIGRATIONS = [
    # rg_lru has a relu under its square root.
    _rewriting((rf"sqrt\(relu\((1 - exp\(2 \* {_LINK}la\[\w+,\w+\]\))\)\)", r"sqrt(\1)")),
    # The filters divide their coefficients by a0.
    _rewriting(
        (rf"^{_LINK}Kn\[\w+,\w+\] = {_LINK}K\[\w+,\w+\] / {_LINK}K\[(\w+,3|1,0)\]$", ""),
        (rf"({_LINK}K)n\[", r"\1["),
    ),
    # rls restarts P when it has grown too large.
    _rewriting(
        (rf"^{_LINK}(power|spread|lost)\[{_LINK}o\] = .*", ""),
        (rf"where\({_LINK}lost\[0\], (?:\w+\[\w+\]|where\(.*power\[0\]\)), (.*)\)$", r"\1"),
    ),
    # A whole model has guards, and its position is an integer.
    Migration(_with_float_position, _integer_position),
    # An imported graph keeps a let for each of its ops.
    Migration(_as_first_imported, _by_position),
    # A chain has guards for the preconditions on the inputs of its inner layers.
    Migration(_without_bounds, _with_fault),
]
