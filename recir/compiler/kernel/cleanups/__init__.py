"""Passes from a block to one that does the same with less. Each takes linear time."""

from collections.abc import Callable

from recir.compiler.heuristics import DEFAULTS, Heuristics
from recir.compiler.kernel.cleanups.cse import reuse
from recir.compiler.kernel.cleanups.dead import remove_dead
from recir.compiler.kernel.cleanups.licm import hoist
from recir.compiler.kernel.cleanups.outlining import cut, outline
from recir.compiler.kernel.cleanups.unswitching import unswitch
from recir.compiler.kernel.code import Block


def cleanups(heuristics: Heuristics = DEFAULTS) -> dict[str, Callable[[Block], Block]]:
    return {
        "sections": lambda block: cut(block, heuristics),
        "invariants": hoist,
        "reuse": reuse,
        "unswitch": unswitch,
        "unused": remove_dead,
        "functions": outline,
    }
