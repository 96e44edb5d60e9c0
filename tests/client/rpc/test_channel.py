"""What the channel hands on when a call ends unusually."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from embank.rpc.channel import Channel, Ended
from embank.rpc.settings import read_settings
from embank.rpc.watchdog import Watchdog
from embank_protos.wire.grpc_options import SERVICE


def test_a_call_that_ends_well_without_an_answer_has_failed():
    methods = {"Describe": grpc.unary_stream_rpc_method_handler(lambda *_: iter(()))}
    handler = grpc.method_handlers_generic_handler(SERVICE, methods)
    server = grpc.server(ThreadPoolExecutor(1), [handler])
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    watchdog = Watchdog(60)
    channel = Channel(address, read_settings(address, 60, None, None, None), watchdog)
    watchdog.at_end(channel.close)
    try:
        with pytest.raises(Ended):
            channel.receive(channel.ask("Describe", b"", 60))
    finally:
        watchdog.stop()
        server.stop(None).wait()
