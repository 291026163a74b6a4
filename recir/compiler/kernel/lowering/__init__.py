"""From a plan to the kernel IR. It decides nothing, and nothing else in `kernel` knows of plans."""

from recir.compiler.kernel.lowering.kernel import lower, signature_of, stages

__all__ = ["lower", "signature_of", "stages"]
