"""The shard on the network: decode, call, encode. Only this package imports grpc."""
