"""Bytes on the wire, and the options that both ends give gRPC.

`payload` lays arrays out in one aligned buffer, and `framing` puts a protobuf message around that
buffer without copying it.
"""
