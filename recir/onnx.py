"""An ONNX graph as one layer. It needs the `onnx` extra."""

from recir.frontends.onnx import load, suggest

__all__ = ["load", "suggest"]
