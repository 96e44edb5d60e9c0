"""The protocol as another language's client would use it, without the Python client's checks."""

import grpc
import numpy as np
import pytest

import embank
from embank_protos.v1 import arrays_pb2, rule_pb2
from embank_protos.v1 import shard_pb2 as pb
from tests.harness.loopback import channel_to
from tests.harness.raw_calls import DIM, FOREIGN, ONES, OWN, ROWS, Raw


def edited(request, path, value):
    *parents, name = path.split(".")
    message = request
    for part in parents:
        message = message[int(part)] if part.isdigit() else getattr(message, part)
    if isinstance(value, list):
        getattr(message, name)[:] = value
    else:
        setattr(message, name, value)
    return request


@pytest.fixture
def cluster(clusters):
    return clusters(3)


@pytest.fixture
def raw(client, cluster):
    table = client.create_table(
        "t", rows=ROWS, dim=DIM, optimizer=embank.optim.SGD(1.0), init=embank.init.Constant(0)
    )
    with channel_to(cluster.addresses[0]) as channel:
        yield Raw(channel, table)


def test_plain_unary_calls_push_and_look_up(raw):
    raw.call(raw.push(OWN.astype(np.int32)))
    response = raw.call(raw.lookup(offsets=[0, 2]))
    values = response.results[0].values
    assert (list(values.shape), response.results[0].updates) == ([1, DIM], 1)
    assert np.frombuffer(response.payload, "<f4", DIM, values.offset).tolist() == [-2, -2]


VALUES = "push.gradients.0.values"
BAD = {
    "takes 16 bytes": lambda r: edited(r.push(), "payload", r.push().payload[:-1]),
    "multiples of 8": lambda r: edited(r.push(), f"{VALUES}.offset", 4),
    "from offset 18446744073709551608": lambda r: edited(r.push(), f"{VALUES}.offset", 2**64 - 8),
    "has shape": lambda r: edited(r.push(), f"{VALUES}.shape", [2**62, 2**62]),
    "ids takes": lambda r: edited(r.push(), "push.gradients.0.bags.ids.shape", [2**61]),
    "no known type": lambda r: edited(r.push(), f"{VALUES}.dtype", 99),
    "has type float64": lambda r: r.push(values=np.ones((2, DIM))),
    "has type float32": lambda r: r.push(ids=np.zeros(2, np.float32)),
    "belongs to shard 1": lambda r: r.push(ids=[OWN[0], FOREIGN[0]]),
    r"ids\[0\] is .*belongs to shard 1": lambda r: r.lookup(FOREIGN),
    "but this is shard 0 of 3": lambda r: r.write(FOREIGN),
    r"ids\[1\] is -1": lambda r: r.push(ids=[OWN[0], -1]),
    r"ids\[0\] is 4611686018427387904": lambda r: r.lookup([2**62]),
    r"ids\[1\] is 30": lambda r: r.write([OWN[0], ROWS]),
    "is nan": lambda r: r.push(values=ONES * np.float32("nan")),
    "is inf": lambda r: r.write(values=ONES * np.float32("inf")),
    "must not decrease": lambda r: r.lookup(offsets=[0, -(2**63), 2]),
    "only 2 ids": lambda r: r.lookup(offsets=[0, 2**63 - 1, 2]),
    "last offset": lambda r: r.lookup(offsets=[0, 1]),
    "offsets is empty": lambda r: r.lookup(offsets=np.empty(0, np.int64)),
    "bags of 3": lambda r: edited(r.lookup(), "queries.0.bags.bag_size", 3),
    "weights has shape": lambda r: r.lookup(weights=np.ones(1, np.float32)),
    "queries is missing": lambda r: r.lookup(kind=pb.QUERY_KIND_DOT),
    "kind is 77": lambda r: r.lookup(kind=77),
    r"winners\[0, 0\] is 5": lambda r: r.push(winners=np.full((2, DIM), 5, np.int32)),
    "payload_size is 1000": lambda r: edited(r.push(), "payload_size", 1000),
    "needs a `client`": lambda r: edited(r.push(), "client", 0),
    "has 4097 gradients": lambda r: r.change(push=pb.Push(gradients=[{"table": r.id}] * 4097)),
    "holds no change": lambda r: r.change(),
    "dim is 4000000000": lambda r: r.create(lambda s: edited(s, "dim", 4 * 10**9)),
    "rows is 18446744073709551615": lambda r: r.create(lambda s: edited(s, "rows", 2**64 - 1)),
    "dtype is int64": lambda r: r.create(lambda s: edited(s, "dtype", arrays_pb2.D_TYPE_INT64)),
    "letters": lambda r: r.create(lambda s: edited(s, "name", "../\n" * 9000)),
    "unknown operation 99": lambda r: r.create(lambda s: edited(s, "rule.nodes.0.op", 99)),
    "cycle": lambda r: r.create(
        lambda s: s.rule.nodes.add(op=rule_pb2.OP_ABS, args=[len(s.rule.nodes)])
    ),
    "slot .* is number 2, but there are only 2": lambda r: r.create(
        lambda s: s.rule.nodes.add(op=rule_pb2.OP_OPERAND, value=2)
    ),
    "scalar .* is number nan": lambda r: r.create(
        lambda s: s.rule.nodes.add(op=rule_pb2.OP_SCALAR, value=float("nan"))
    ),
    "nodes, but the limit is 1000": lambda r: r.create(
        lambda s: s.rule.nodes.extend([rule_pb2.Node(op=rule_pb2.OP_CONSTANT)] * 1000)
    ),
    "17 slots": lambda r: r.create(lambda s: s.rule.slots.extend([rule_pb2.Slot()] * 17)),
    "requires lr >= 0": lambda r: r.change(
        set_hyperparameters=pb.SetHyperparameters(
            table=r.id, values=[rule_pb2.Hyperparameter(name="lr", values=[-1])]
        )
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_request_is_refused_and_changes_nothing(raw, client, message):
    with pytest.raises(grpc.RpcError, match=message) as refusal:
        raw.call(BAD[message](raw))
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert ("embank-reason", "REASON_INVALID_ARGUMENT") in refusal.value.trailing_metadata()
    assert client.tables() == ["t"]
    assert not raw.table.read(range(ROWS)).any()


def test_a_push_with_one_bad_gradient_applies_none(raw, client):
    other = client.create_table("other", rows=ROWS, dim=DIM + 1, optimizer=embank.optim.SGD())
    request = raw.push()
    request.push.gradients.append(request.push.gradients[0])
    for table, message in ((raw.id, "two gradients"), (other._ref.id, "has shape")):
        request.push.gradients[1].table = table
        with pytest.raises(grpc.RpcError, match=message):
            raw.call(request)
    assert not raw.table.read(range(ROWS)).any()


def test_absurd_sizes_are_refused_by_name_before_memory_is_taken(raw, client):
    wide = client.create_table("wide", rows=ROWS, dim=65_536, optimizer=None)
    empty_bags = raw.lookup(np.empty(0, np.int64), np.zeros(1_000_000, np.int32))
    for request in (
        edited(empty_bags, "queries.0.table", wide._ref.id),
        edited(raw.push(), "payload_size", 2**63),
    ):
        with pytest.raises(grpc.RpcError, match="limit is 2 GiB") as refusal:
            raw.call(request)
        assert refusal.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED


def test_a_stream_reports_errors_in_band_and_goes_on(raw):
    whole = raw.push()
    first = edited(raw.push(), "payload", whole.payload[:5])
    first.payload_size = len(whole.payload)
    rest = pb.ChangeRequest(payload=whole.payload[5:])
    unknown = pb.ChangeRequest(
        client=1, number=1, payload_size=first.payload_size, payload=first.payload
    )
    unknown.seen.position = 2**60  # Refused before its second message is read.
    answers = raw.stream(b"\xff garbage", unknown, rest, first, rest)
    reasons = [answer.failure.reason for answer in answers]
    assert reasons == [pb.REASON_INVALID_ARGUMENT, pb.REASON_DATA_LOSS, pb.REASON_UNSPECIFIED]
    assert (raw.table.read(OWN) == -1).all()


def test_a_push_cut_short_is_not_applied(raw):
    request = raw.push()
    request.payload_size = len(request.payload) + 8
    assert raw.stream(request)[0].failure.reason == pb.REASON_INVALID_ARGUMENT
    assert not raw.table.read(OWN).any()


def test_a_number_is_applied_once_and_in_order(raw):
    first, second = raw.push(), raw.push()
    assert [raw.call(request).repeated for request in (second, second)] == [False, True]
    with pytest.raises(grpc.RpcError, match="comes after change 2"):
        raw.call(first)
    assert (raw.table.read(OWN) == -1).all()


def test_copies_of_a_running_call_apply_it_once(raw):
    ids = np.full(400_000, OWN[0])
    data = raw.push(ids, np.ones((len(ids), DIM), np.float32)).SerializeToString()
    call = raw.channel.unary_unary("/embank.v1.ShardService/Change")
    futures = [call.future(data) for _ in range(6)]
    repeated = sorted(pb.ChangeResponse.FromString(future.result()).repeated for future in futures)
    assert repeated == [False] + [True] * 5
    assert (raw.table.read(OWN[0]) == -len(ids)).all()


def test_damaged_requests_never_fault_the_shard(raw):
    rng, codes = np.random.default_rng(0), set()
    winners, weights = np.zeros((1, DIM), np.int32), np.ones(2, np.float32)
    for _ in range(300):
        for name, request in (
            ("Change", raw.push(OWN, ONES[:1], [0, 2], weights=weights, winners=winners)),
            ("Lookup", raw.lookup(offsets=[0, 1, 2], weights=weights)),
        ):
            request.ClearField("number" if name == "Change" else "call")
            data = np.frombuffer(request.SerializeToString(), np.uint8).copy()
            data[rng.integers(0, len(data), 2)] = rng.integers(0, 256, 2)
            intact = raw.change().SerializeToString() if name == "Change" else b""
            try:
                raw.channel.unary_unary(f"/embank.v1.ShardService/{name}")(data.tobytes() + intact)
            except grpc.RpcError as error:
                codes.add(error.code().name)
    assert "INVALID_ARGUMENT" in codes
    assert codes.isdisjoint({"INTERNAL", "UNKNOWN", "UNAVAILABLE"})
