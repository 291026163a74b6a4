"""Published streaming models, on recir, ONNX Runtime, OpenVINO and tract."""
