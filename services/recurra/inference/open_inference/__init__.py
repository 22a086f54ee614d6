"""The Open Inference Protocol, with Triton's streaming call and sequences."""
