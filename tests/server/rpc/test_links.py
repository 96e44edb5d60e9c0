"""What a shard's link to another raises when a call ends unusually."""

import contextlib

import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from embank_server.config import Config
from embank_server.rpc.links import Links
from tests.harness.mute_server import mute_server


def test_a_call_that_ends_well_without_an_answer_is_unavailable():
    with (
        mute_server() as address,
        contextlib.closing(Links(Config()).connect(address)) as link,
        pytest.raises(embank.Unavailable, match="it gave no answer"),
    ):
        link.describe(pb.DescribeRequest(), 60)
