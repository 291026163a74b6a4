"""An ONNX graph as one recurrence. It needs the `onnx` extra.

`load` is public, as `recir.onnx.load`. `lower` serves the command line.
"""

from recir.frontends.onnx.entry import load, lower

__all__ = ["load", "lower"]
