"""Lets a saved state fit a node that recir now writes in another way than when it was saved.

A state's file is tied to its node's fingerprint, which changes when a bundled cell is corrected or
when an importer or the lowering of documents writes other formulas. Each such change adds one
`Migration` to the end of `MIGRATIONS`, and a file of the earlier release to the tests.

In a chain, each name has a prefix such as `l2_`, so the patterns here allow for one.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from recir.errors import RecirError
from recir.formats.checkpoint_file import Checkpoint
from recir.frontends import language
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
    """It is empty for JSON that is no valid node."""
    try:
        return language.fingerprint(language.build(node))
    except RecirError:
        return ""


def _rewriting(*rules: tuple[str, str]) -> Migration:
    """Undoes a change by patterns and their replacements. A formula left empty is dropped."""

    def earlier(part: Any) -> Any:
        if isinstance(part, list):
            return list(filter(None, map(earlier, part)))
        for pattern, replacement in rules if isinstance(part, str) else ():
            part = re.sub(pattern, replacement, part)
        return part

    def undo(node: Json, _: Json) -> Json:
        return node | {
            key: earlier(node[key]) for key in ("let", "update", "readout") if key in node
        }

    return Migration(undo)


_LINK = r"\b(?:l\d+_)*"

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
    # A whole model gives NaN after an id out of range, and past its ctx.
    _rewriting(
        (rf"^{_LINK}is_valid\w*\[\] = .*", ""),
        (rf"where\({_LINK}is_valid\w*\[\], (.*), 0 / 0\)$", r"\1"),
    ),
]
