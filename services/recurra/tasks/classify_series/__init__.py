"""Classes of sequences of measurements."""
