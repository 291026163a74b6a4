"""The kernel check: before a kernel is used, its machine code has to give the reference's bits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from recir.errors import CompilerError
from recir.ir import Index
from recir.runtime.kernels import Kernel
from recir.runtime.weights import Weights

if TYPE_CHECKING:
    from recir.runtime.check.trials import Trials


class Checker:
    """Hands out kernels that have passed. A pass is cached with the digest of the machine code."""

    def __init__(self, weights: Weights | None = None) -> None:
        """`weights` are a layer's own, which serve where generated ones would be too large."""
        self._weights = weights
        self._passed: dict[Kernel, Kernel] = {}
        self._trials: dict[frozenset[Index], Trials] = {}  # by the indices that they cut short

    def passed(self, kernel: Kernel) -> Kernel:
        """`kernel`, or else a plainer one for the same job, whose interface may differ."""
        found = self._passed.get(kernel)
        if found is None:
            try:
                found = kernel.certified(self._try)
            except CompilerError as fault:
                found = self.passed(kernel.fallback(fault))
            self._passed[kernel] = self._passed[found] = found
        return found

    def _try(self, kernel: Kernel) -> None:
        from recir.runtime.check import caches, trials  # a warm start does not import them

        owner, short = kernel.owner, frozenset[Index]()
        if not kernel.plan.spec.is_row_major:
            short = caches.long_indices(owner.node, owner.states)
        if short not in self._trials:
            self._trials[short] = trials.Trials(owner, self._weights, short)
        self._trials[short].run(kernel)
