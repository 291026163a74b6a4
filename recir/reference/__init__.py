"""A plain NumPy interpreter of the IR, in float32 or float64. It shares nothing with the compiler.

Weights and states are dicts by local name, and inputs are lists in the node's order.
"""

from recir.reference.backward import vjp
from recir.reference.forward import init, run, step, tabulate

__all__ = ["init", "run", "step", "tabulate", "vjp"]
