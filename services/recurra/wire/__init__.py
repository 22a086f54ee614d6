"""Between the core types and gRPC, for both ends of a connection."""
