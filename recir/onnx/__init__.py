"""An ONNX graph as one recurrence. It needs the `onnx` extra.

`load` is public. `lower` serves the command line, and every module in here is internal.
"""

from recir.onnx.entry import load, lower

__all__ = ["load", "lower"]
