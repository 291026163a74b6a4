"""The backward program of a forward one."""

from recir.compiler.autodiff.reverse import differentiate
from recir.compiler.autodiff.sums import gradient_name

__all__ = ["differentiate", "gradient_name"]
