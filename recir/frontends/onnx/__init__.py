"""An ONNX graph as one recurrence. It needs the `onnx` extra.

`load` and `suggest` are public, in `recir.onnx`. `lower` serves the command line.
"""

from recir.frontends.onnx.entry import load, lower, suggest

__all__ = ["load", "lower", "suggest"]
