"""Runners, which put a batch through a graph: step by step, whole, or by encoding and decoding."""
