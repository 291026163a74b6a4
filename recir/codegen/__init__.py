"""From a plan to numba source. It decides nothing, and takes only names from the node's text."""

from recir.codegen.kernel import HEADER, KernelSource, generate

__all__ = ["HEADER", "KernelSource", "generate"]
