"""Bytes that are no protobuf message at all."""

import grpc
import pytest

from tests.harness.loopback import channel_to


@pytest.mark.parametrize("name", ["Describe", "Probe", "Lookup", "Change", "Softmax"])
def test_each_call_refuses_them_as_invalid(clusters, name):
    with channel_to(clusters(1).addresses[0]) as channel, pytest.raises(grpc.RpcError) as refused:
        channel.unary_unary(f"/embank.v1.ShardService/{name}")(b"\xff")
    assert refused.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert refused.value.details() == f"the message is not a valid {name}Request"
