"""Passes from a block to one that does the same with less. Each takes linear time."""

from collections.abc import Callable

from recir.kernel.cleanups.dead import remove_dead
from recir.kernel.cleanups.hoist import hoist
from recir.kernel.cleanups.reuse import reuse
from recir.kernel.cleanups.sections import cut, outline
from recir.kernel.code import Block

__all__ = ["CLEANUPS"]

CLEANUPS: dict[str, Callable[[Block], Block]] = {
    "sections": cut,
    "invariants": hoist,
    "reuse": reuse,
    "unused": remove_dead,
    "functions": outline,
}
