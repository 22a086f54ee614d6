"""ONNX Runtime sessions, graph optimisation and quantisation, devices, and the state arena."""

import os

# ONNX Runtime reads this when it is first imported, which only this package does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
