"""Importing ONNX models that were made elsewhere."""
