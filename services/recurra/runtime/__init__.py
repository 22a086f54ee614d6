"""ONNX Runtime sessions, tuning a portable graph for its device, and the state arena."""

import os

# ONNX Runtime reads this when it is first imported, which only this package does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
