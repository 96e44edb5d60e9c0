"""The floor under a step: gRPC moving its bytes on one long-lived stream, with no work."""

import contextlib
import functools
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from benchmarks.peer_process import started
from benchmarks.workloads import AnyWorkload
from embank_protos.wire.grpc_options import CHANNEL_OPTIONS, SERVER_OPTIONS

_HEAD = 4  # A request starts with the size of the answer that it wants.


@contextlib.contextmanager
def floor(workload: AnyWorkload) -> Iterator[Callable[[int], None]]:
    """32-bit ids go out and pooled rows come back; then the ids and the gradient go out."""
    batch = workload.batches()[0]
    ids = 4 * len(batch.ids)
    rows = batch.gradient.nbytes
    calls = [
        (answer.to_bytes(_HEAD) + bytes(sent), answer)
        for sent, answer in [(ids, rows), (ids + rows, 0)]
    ]
    with started(__name__) as server:
        assert server.stdout
        address = f"127.0.0.1:{int(server.stdout.readline())}"
        with grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel:
            requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
            answers = channel.stream_stream("/Floor/Move")(iter(requests.get, None))

            def step(_: int) -> None:
                for request, size in calls:
                    requests.put(request)
                    assert len(next(answers)) == size

            try:
                yield step
            finally:
                requests.put(None)


def serve() -> None:
    zeros = functools.cache(bytes)

    def move(requests: Iterator[bytes], _: object) -> Iterator[bytes]:
        return (zeros(int.from_bytes(request[:_HEAD])) for request in requests)

    methods = {"Move": grpc.stream_stream_rpc_method_handler(move)}
    handlers = [grpc.method_handlers_generic_handler("Floor", methods)]
    server = grpc.server(ThreadPoolExecutor(1), handlers, options=SERVER_OPTIONS)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()
