"""Exporting PyTorch modules to verified ONNX graphs, and importing ONNX models made elsewhere."""
