"""A recurrence as a PyTorch module. It needs the `torch` extra."""

from recir.errors import missing_extra

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise missing_extra("torch", "torch") from error

from recir.torch._module import Recurrence
from recir.torch._stand_in import from_module

__all__ = ["Recurrence", "from_module"]
