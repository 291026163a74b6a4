"""An ONNX graph as one layer. It needs the `onnx` extra."""

from recir.frontends.onnx import load

__all__ = ["load"]
