"""Answers that no healthy shard gives end in a clear error."""

import contextlib
import threading

import numpy as np
import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import assemble
from tests.fuzz.relay import relay
from tests.harness.memory import peak_bytes

IDS = np.array([[1, 2, 3]])
QUERY = np.ones((1, 2), np.float32)


@pytest.fixture(scope="module")
def shard():
    with embank.LocalCluster() as cluster, embank.connect(cluster.addresses) as client:
        client.create_table("t", rows=4, dim=2, optimizer=embank.optim.Adagrad())
        yield cluster.addresses[0]


@contextlib.contextmanager
def client_with(shard, edited_kind, edit):
    """`edit` changes a response in place, or returns bytes to send instead."""

    def change(kind, answer):
        if kind is not edited_kind:
            return answer
        response = kind.FromString(answer)
        return edit(response) or response.SerializeToString()

    with relay(shard, change) as address, embank.connect(address) as client:
        yield client


def no_results(response):
    response.ClearField("results")


def one_line_of_values(response):
    response.results[0].values.shape[0] = 1


def no_scanned_values(response):
    response.results[0].rows.ClearField("values")


def no_counts_of_updates(response):
    response.batch.updates = b""


@pytest.mark.parametrize(
    ("edit", "call", "message"),
    [
        (no_results, lambda table: table.read(IDS), "answered 1 queries with 0"),
        (no_results, lambda table: list(table.scan()), "answered 1 queries with 0"),
        # NumPy would broadcast it, and give every id the first one's row.
        (one_line_of_values, lambda table: table.read(IDS), r"must have shape \(3, 2\)"),
        (one_line_of_values, lambda table: table.candidate_softmax(QUERY, IDS), r"shape \(3\)"),
        (no_scanned_values, lambda table: list(table.scan()), "must have values of float32"),
        (no_counts_of_updates, lambda table: table.embedding_bag(IDS), "0 bytes of `updates`"),
    ],
)
def test_a_lookup_refuses_an_answer_of_another_form(shard, edit, call, message):
    with client_with(shard, pb.LookupResponse, edit) as client:
        table = client.table("t")
        with pytest.raises(embank.InvalidArgument, match=message):
            call(table)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (b"\xff", "not a valid DescribeResponse"),
        (pb.DescribeResponse(shards=10**6).SerializeToString(), "shard 0 of 1000000, but"),
        (pb.DescribeResponse(shard=1, shards=1).SerializeToString(), "shard 1 of 1, but"),
    ],
)
def test_connect_refuses_an_impossible_description(shard, answer, message):
    with (
        pytest.raises(embank.InvalidArgument, match=message),
        client_with(shard, pb.DescribeResponse, lambda _: answer),
    ):
        pass


def test_nonsense_in_answer_to_a_probe_leaves_the_deadline_standing(shard):
    given_up = threading.Event()

    def change(kind, answer):
        if kind is pb.LookupResponse:
            given_up.wait(120)
        return b"\xff" if kind is pb.ProbeResponse else answer

    with relay(shard, change) as address, embank.connect(address, timeout=2) as client:
        table = client.table("t")
        try:
            with pytest.raises(embank.Unavailable, match="no answer in 2 s"):
                table.read(IDS)
        finally:
            given_up.set()


def test_a_wrong_payload_size_alone_takes_no_memory():
    def read():
        with pytest.raises(embank.InvalidArgument, match="but the payload has 2 bytes"):
            assemble(pb.LookupResponse(payload_size=2**30), memoryview(b"ab"), bytes)

    assert peak_bytes(read) < 2**20


@pytest.mark.parametrize("size", [2**60, 2**64 - 1])
def test_a_payload_larger_than_any_memory_is_refused(size):
    more = pb.LookupResponse(payload=b"cd").SerializeToString()
    with pytest.raises(embank.ResourceExhausted, match=f"a payload of {size} bytes"):
        assemble(pb.LookupResponse(payload_size=size), memoryview(b"ab"), lambda: more)
