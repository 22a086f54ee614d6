"""The inference service over HTTP, on the same engine as its gRPC calls."""
