"""The parts of the public HTTP API that the inference service and the console share."""
