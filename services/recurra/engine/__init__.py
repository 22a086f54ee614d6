"""Admission, batching and streams. Knows no gRPC and no task."""
