"""The inference service: gRPC adapters over one engine."""
