"""The inference service: thin gRPC adapters over one engine."""
