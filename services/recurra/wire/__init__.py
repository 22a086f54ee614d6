"""Conversions between Recurra's types and protobuf or gRPC, for both ends of a connection."""
