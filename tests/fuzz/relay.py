"""A server in front of a real shard, which alters the shard's answers. They must be small."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.message import DecodeError

from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import SERVER_OPTIONS, SERVICE
from tests.harness.loopback import channel_to


@contextlib.contextmanager
def relay(address, change):
    """Yields its own address. `change(kind, answer)` gives the bytes to answer with."""

    def forward(name, frame):
        request = getattr(pb, f"{name}Request").FromString(frame)
        # A mutated mark or name would have every later call refused.
        request.ClearField("seen")
        request.ClearField("to")
        frame = request.SerializeToString()
        try:
            answer = channel.unary_unary(f"/{SERVICE}/{name}")(frame)
        except grpc.RpcError:  # A stream is slower to open, but has the failure as a message.
            (answer,) = channel.stream_stream(f"/{SERVICE}/{name}Stream")(iter([frame]))
        return change(getattr(pb, f"{name}Response"), answer)

    def streaming(name):
        def handle(frames, context):
            with contextlib.suppress(grpc.RpcError):
                for frame in frames:
                    answer = forward(name, frame)
                    yield answer
                    if _promises_more(name, answer):
                        return  # Or the client would wait for its timeout.

        return grpc.stream_stream_rpc_method_handler(handle)

    handlers = {f"{name}Stream": streaming(name) for name in ("Lookup", "Change", "Softmax")}
    handlers["Describe"] = grpc.unary_unary_rpc_method_handler(
        lambda frame, context: forward("Describe", frame)
    )
    handlers["Probe"] = grpc.unary_unary_rpc_method_handler(
        lambda frame, context: change(pb.ProbeResponse, b"")
    )
    generic = grpc.method_handlers_generic_handler(SERVICE, handlers)
    server = grpc.server(ThreadPoolExecutor(32), [generic], options=SERVER_OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    with channel_to(address) as channel:
        server.start()
        try:
            yield f"127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


def _promises_more(name, answer):
    try:
        return getattr(pb, f"{name}Response").FromString(answer).payload_size > 0
    except DecodeError:
        return False
