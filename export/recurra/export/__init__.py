"""PyTorch to ONNX, and the check that both agree."""
