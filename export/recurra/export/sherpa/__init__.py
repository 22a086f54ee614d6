"""Importing a streaming recogniser in sherpa-onnx's format."""
