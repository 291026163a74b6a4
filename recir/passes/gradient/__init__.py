"""The backward program of a forward one."""

from recir.passes.gradient.autodiff import differentiate
from recir.passes.gradient.sums import gradient_name

__all__ = ["differentiate", "gradient_name"]
