"""PyTorch building blocks that export to ONNX with free batch and time axes."""
