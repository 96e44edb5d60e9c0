"""Batches as another language's client would send them, without the Python client's checks."""

import re

import grpc
import numpy as np
import pytest

import embank
from embank_protos.placement import shards_of
from embank_protos.v1 import shard_pb2 as pb
from tests.harness.loopback import channel_to
from tests.harness.raw_calls import Raw, attach

ROWS = 30
OWN = np.flatnonzero(shards_of(np.arange(ROWS), 3) == 0)[:3]
FOREIGN = np.flatnonzero(shards_of(np.arange(ROWS), 3) == 1)[0]
SUM, MAX = pb.QUERY_KIND_SUM, pb.QUERY_KIND_MAX
TABLE, KIND, BAGS, ENTRIES, SEEN, STEP = range(6)


class RawBatches(Raw):
    """By default two ids in a bag for "t", of 2 columns, and one id for "u", of 1 float64."""

    def table_id(self, name):
        return np.uint64(self.call(pb.DescribeRequest(name=name)).tables[0].id).astype(np.int64)

    def lines(self, count, edits):
        tables = [self.table_id("t"), self.table_id("u")]
        lines = np.array([tables, [SUM, SUM], [1, 1], [2, 1], [-1, -1], [-1, -1]])[:count]
        for line, value in (edits or {}).items():
            lines[line, 1] = self.table_id(value) if isinstance(value, str) else value
        return lines

    def push(self, edits=None, second=4.0, values=None, winners=None, **arrays):
        request = self.change()
        if values is None:
            values = np.r_[
                np.float32([1, 2, 0, 0]).view(np.uint8), np.float64([second, 0]).view(np.uint8)
            ]
        arrays = {"spans": self.lines(6, edits), "ids": OWN} | arrays
        attach(request, request.push_batch.batch, **arrays)
        attach(request, request.push_batch.blocks, values=values, winners=winners)
        return request

    def lookup(self, edits=None, **arrays):
        request = pb.LookupRequest()
        attach(request, request.batch, **{"spans": self.lines(4, edits), "ids": OWN} | arrays)
        return request


@pytest.fixture
def cluster(clusters):
    return clusters(3)


@pytest.fixture
def raw(client, cluster):
    options = {"rows": ROWS, "optimizer": embank.optim.SGD(1.0), "init": embank.init.Constant(0)}
    table = client.create_table("t", dim=2, **options)
    client.create_table("u", dim=1, dtype="float64", **options)
    client.create_table("frozen", rows=ROWS, dim=1, dtype="float64", optimizer=None)
    with channel_to(cluster.addresses[0]) as channel:
        yield RawBatches(channel, table)


def unchanged(client):
    return not any(client.table(name).read(range(ROWS)).any() for name in "tu")


def test_plain_unary_calls_push_and_look_up(raw):
    request = raw.push(weights=np.float32([1, 3, 0.5]), lengths=np.uint8([2, 1]))
    assert [raw.call(request).repeated for _ in range(2)] == [False, True]
    response = raw.call(raw.lookup({KIND: MAX}))
    blocks, payload = response.batch.blocks, response.payload
    assert list(blocks.values.shape) == [32]
    assert np.frombuffer(payload, "<f4", 4, blocks.values.offset).tolist() == [-4, -8, 0, 0]
    assert np.frombuffer(payload, "<f8", 2, blocks.values.offset + 16).tolist() == [-2, 0]
    assert np.frombuffer(payload, "<i4", 1, blocks.winners.offset).tolist() == [0]
    assert np.frombuffer(response.batch.updates, "<i8").tolist() == [1, 1]


def test_a_span_without_entries_is_no_update(raw):
    raw.call(raw.push({ENTRIES: 0}, ids=OWN[:2]))
    response = raw.call(raw.lookup())
    assert np.frombuffer(response.batch.updates, "<i8").tolist() == [1, 0]


IN_BOTH = {
    'table "u": its kind is 9': {"edits": {KIND: 9}},
    'table "u": its kind is -1': {"edits": {KIND: -1}},
    'table "u": it has -1 bags': {"edits": {BAGS: -1}},
    'table "u": it has 1 bags and -3 entries': {"edits": {ENTRIES: -3}},
    'table "u": it has 9223372036854775807 bags': {"edits": {BAGS: 2**63 - 1}},
    'table "u": it has 1 bags and 2147483646 entries': {"edits": {ENTRIES: 2**31 - 2}},
    'table "u": there are 3 ids, which do not make 2 equal bags': {
        "edits": {BAGS: 2, ENTRIES: 3},
        "ids": OWN[[0] * 5],
    },
    'table "u": the batch has more bags than entries': {
        "edits": {BAGS: 2**20, ENTRIES: 0},
        "ids": OWN[:2],
    },
    'table "u": there are 1 ids, which do not make 0 equal': {"edits": {BAGS: 0}},
    'table "t": its lengths add up to 1, but it has 2 ids': {"lengths": np.uint8([1, 2])},
    r'table "u": lengths\[1\] is -1': {"edits": {BAGS: 2}, "lengths": np.int32([2, 2, -1])},
    r'table "u": ids\[0\] is 30, but the table has rows 0 to 29': {"ids": np.r_[OWN[:2], ROWS]},
    r'table "t": ids\[1\] is -1': {"ids": np.int32([OWN[0], -1, OWN[0]])},
    r'table "u": ids\[0\] is .* belongs to shard 1': {"ids": np.r_[OWN[:2], FOREIGN]},
    r"ids has shape \(2,\), but must have shape \(3\)": {"ids": OWN[:2]},
    "ids has type float32": {"ids": np.zeros(3, np.float32)},
    "ids is missing": {"ids": None},
    r"lengths has shape \(3,\)": {"lengths": np.uint8([1, 1, 1])},
    r"weights has shape \(2,\)": {"weights": np.ones(2)},
    "weights has type float16": {"weights": np.ones(3, np.float16)},
    r"spans has shape \(5, 2\)": {"spans": np.zeros((5, 2), np.int64)},
}
IN_A_PUSH = {
    'table "u": its kind is 1': {"edits": {KIND: pb.QUERY_KIND_ROWS}},
    r'table "u": gradient\[0, 0\] is nan': {"second": np.nan},
    r"table \"t\": the gradient's weights\[1\] is inf": {"weights": np.float64([1, 1e39, 1])},
    r'table "u": winners\[0, 0\] is 1': {"edits": {KIND: MAX}, "winners": np.int32([1])},
    r'table "u": winners\[0, 0\] is -3': {"edits": {KIND: MAX}, "winners": np.int32([-3])},
    'table "u": seen_updates is -2': {"edits": {SEEN: -2}},
    'table "u": step is -7': {"edits": {STEP: -7}},
    'table "frozen": it is frozen': {"edits": {TABLE: "frozen"}},
    'table "t": the push has two gradients for it': {"edits": {TABLE: "t"}},
    "winners is missing": {"edits": {KIND: MAX}},
    r"winners has shape \(1,\)": {"winners": np.int32([0])},
    r"values has shape \(24,\), but must have shape \(32\)": {"values": np.zeros(24, np.uint8)},
    "there are 0 spans": {"spans": np.zeros((6, 0), np.int64)},
}
CASES = [(call, message) for message in IN_BOTH for call in ("lookup", "push")]


@pytest.mark.parametrize(("call", "message"), CASES + [("push", message) for message in IN_A_PUSH])
def test_a_bad_batch_is_refused_and_changes_nothing(raw, client, call, message):
    with pytest.raises(grpc.RpcError) as refusal:
        raw.call(getattr(raw, call)(**(IN_BOTH | IN_A_PUSH)[message]))
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert re.search(message, refusal.value.details())
    assert unchanged(client)


@pytest.mark.parametrize(
    ("edits", "code", "message"),
    [
        ({TABLE: 77}, "NOT_FOUND", "with id 77 does not exist"),
        ({STEP: 0}, "FAILED_PRECONDITION", 'table "u": its update mode is Async'),
        ({BAGS: 2**31 - 2, ENTRIES: 0}, "RESOURCE_EXHAUSTED", "limit is 2 GiB"),
    ],
)
def test_other_refusals_have_their_own_codes(raw, client, edits, code, message):
    with pytest.raises(grpc.RpcError) as refusal:
        raw.call(raw.push(edits))
    assert refusal.value.code().name == code
    assert message in refusal.value.details()
    assert unchanged(client)


def test_hyperparameters_of_many_tables_are_set_together_or_not_at_all(raw, client):
    def request(*rates):
        change = raw.change()
        for name, lr in rates:
            table = change.set_many_hyperparameters.tables.add(
                table=int(raw.table_id(name)) % 2**64
            )
            table.values.add(name="lr", values=[lr])
        return change

    for rates, message in (
        ((("t", 2), ("u", -1)), 'table "u": SGD requires lr >= 0'),
        ((("t", 2), ("frozen", 2)), 'table "frozen": it is frozen'),
        ((("t", 2), ("t", 3)), 'table "t": the request names it twice'),
    ):
        with pytest.raises(grpc.RpcError) as refusal:
            raw.call(request(*rates))
        assert message in refusal.value.details()
        assert client.table("t").info().hyperparameters["lr"] == 1
    raw.call(request(("t", 2), ("u", 3)))
    assert [client.table(name).info().hyperparameters["lr"] for name in "tu"] == [2, 3]


def test_damaged_batches_never_fault_the_shard(raw):
    rng, codes = np.random.default_rng(0), set()
    arrays = {"lengths": np.uint8([2, 1]), "weights": np.ones(3, np.float32)}
    push, lookup = (
        raw.push({KIND: MAX}, winners=np.int32([0]), **arrays),
        raw.lookup({KIND: MAX}, **arrays),
    )
    push.ClearField("number")
    for _ in range(400):
        for name, request in (("Change", push), ("Lookup", lookup)):
            data = np.frombuffer(request.SerializeToString(), np.uint8).copy()
            data[rng.integers(0, len(data), 2)] = rng.choice([0, 1, 2, 3, 127, 128, 255], 2)
            intact = raw.change().SerializeToString() if name == "Change" else b""
            try:
                raw.channel.unary_unary(f"/embank.v1.ShardService/{name}")(data.tobytes() + intact)
            except grpc.RpcError as error:
                codes.add(error.code().name)
    assert "INVALID_ARGUMENT" in codes
    assert codes.isdisjoint({"INTERNAL", "UNKNOWN", "UNAVAILABLE"})
