"""The shard on the network: the gRPC server, authentication, and the handlers of its calls.

A handler decodes a request, calls the shard and encodes the answer. No other folder imports grpc.
"""
