"""A gRPC server whose `Describe` ends with OK and no message."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from embank_protos.wire.grpc_options import SERVICE


@contextlib.contextmanager
def mute_server():
    """Gives its address."""
    methods = {"Describe": grpc.unary_stream_rpc_method_handler(lambda *_: iter(()))}
    handler = grpc.method_handlers_generic_handler(SERVICE, methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()
