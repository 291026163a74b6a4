"""Published and quantised ONNX models, on recir and ONNX Runtime."""
