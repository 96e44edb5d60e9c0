"""Bytes on the wire: messages around an aligned payload of arrays, and gRPC's options."""
