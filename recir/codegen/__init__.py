"""From a plan to numba source. It decides nothing, and no text of the node's gets into it but names."""

from recir.codegen.kernel import HEADER, KernelSource, generate

__all__ = ["HEADER", "KernelSource", "generate"]
