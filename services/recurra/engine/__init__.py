"""The batching engine: admission, scheduling and stream state, with no gRPC and no task code."""
