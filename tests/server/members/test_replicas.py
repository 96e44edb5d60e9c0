"""Read replicas: their lag is bounded, and nobody waits for them."""

import math

import grpc
import numpy as np
import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.waiting import eventually
from tests.server.members.counting import Counter, count_of
from tests.server.members.pairs import Member
from tests.server.members.wires import Wire


@pytest.fixture
def member(tmp_path):
    """Gives a process that has no peer, started."""
    members = []

    def start(*flags):
        members.append(Member(tmp_path / str(len(members)), flags))
        return members[-1].start()

    yield start
    for one in members:
        one.kill()


def lookup(member, **fields):
    return member.call("ShardService/Lookup", pb.LookupRequest(**fields), pb.LookupResponse)


def test_a_replica_serves_lookups_and_top_k_across_a_failover(start_pair):
    pair, old, new = start_pair()
    counter = Counter(pair)
    rows = np.random.default_rng(0).normal(size=(50, 4)).astype(np.float32)
    counter.client.create_table("items", dim=4, optimizer=None).write(np.arange(50), rows)
    replica = pair.add_replica()
    reader = pair.connect([replica])
    ids, _ = reader.table("items").top_k(rows[:3], 5)
    np.testing.assert_array_equal(ids, np.argsort(-rows[:3] @ rows.T)[:, :5])
    with pytest.raises(embank.PermissionDenied):
        reader.table("counter").push(IDS, ONES)
    pair.settled()
    old.pause()
    counter.push(3)
    eventually(lambda: count_of(reader.table("counter")) == counter.pushes, pair.events)
    assert new.metric("embank_replicas") == 1
    assert replica.metric("embank_leader") == replica.metric("embank_full_copies_total") == 0


def test_no_push_waits_for_a_replica_and_one_that_lags_refuses(member):
    leader = member("--snapshot-after=100KB")
    wire = Wire(leader.address)
    replica = member(f"--replica-of={wire.address}", "--max-lag=1")
    with embank.connect(leader.address) as client, embank.connect(replica.address) as reader:
        table = client.create_table("counter", **COUNTER)
        eventually(reader.tables, replica.events)
        wire.cut()
        pushes = 0
        while replica.metric("embank_replica_lag_seconds") <= 1 or pushes < 100:
            table.push(IDS, ONES)
            pushes += 1
        with pytest.raises(grpc.RpcError, match="over --max-lag 1 s behind"):
            lookup(replica)
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):  # And not DATA_LOSS.
            lookup(replica, seen=leader.describe().mark)
        eventually(lambda: leader.metric("embank_snapshots_total"), leader.events)
        wire.heal()
        eventually(lambda: count_of(reader.table("counter")) == pushes, replica.events)
        eventually(lambda: len(list(leader.folder.glob("log-*"))) == 1, "the old logs to go")
    wire.close()


def test_a_replica_that_lacks_a_mark_catches_up_before_it_calls_it_lost(member):
    leader = member()
    wire = Wire(leader.address)
    replica = member(f"--replica-of={wire.address}", "--max-lag=600")
    eventually(lambda: replica.standing().serves, replica.events)
    wire.cut()
    with embank.connect(leader.address) as client:
        client.create_table("counter", **COUNTER)
    mark = leader.describe().mark
    with pytest.raises(grpc.RpcError, match="has yet to get changes"):
        lookup(replica, seen=mark)
    wire.heal()
    eventually(lambda: replica.position() == mark.position, replica.events)
    assert lookup(replica, seen=mark).mark == mark
    with pytest.raises(grpc.RpcError, match="DATA_LOSS"):
        lookup(replica, seen=pb.Mark(epoch=mark.epoch, position=mark.position + 1))
    wire.close()


def test_a_replica_gets_no_change_that_the_standby_lacks(start_pair):
    pair, leader, standby = start_pair(wired=True)
    counter = Counter(pair)
    replica = pair.add_replica("--max-lag=1")
    pair.settled()
    position = leader.position()
    eventually(lambda: replica.position() == position, pair.events)
    leader.fault("hold-swaps").touch()
    pair.wires[standby].cut()
    push = counter.push_soon()
    eventually(lambda: leader.position() > position, "the push to arrive")
    eventually(lambda: not replica.standing().serves, "the replica to lag")
    assert replica.position() == position
    leader.lose()
    push.result(60)
    assert count_of(pair.connect([replica]).table("counter")) in (3, 4)
    assert replica.metric("embank_full_copies_total") == 0


def test_a_replica_keeps_its_rows_when_its_leader_comes_back_empty(member):
    leader = member()
    with embank.connect(leader.address) as client:
        client.create_table("counter", **COUNTER).push(IDS, ONES)
    replica = member(f"--replica-of={leader.address}", "--max-lag=0.5")
    eventually(lambda: replica.position() == leader.position(), replica.events)
    leader.lose()
    leader.start()
    replica.wait_for_note("so it keeps them")
    replica.stop()
    replica.flags = []
    with embank.connect(replica.start().address) as client:
        assert count_of(client.table("counter")) == 1


def test_a_replica_finds_its_own_shard_among_the_clusters_addresses(member):
    shards = [member(f"--shard={number}", "--shards=2") for number in range(2)]
    addresses = [shard.address for shard in shards]
    replicas = [
        member(f"--shard={number}", "--shards=2", f"--replica-of={','.join(addresses)}")
        for number in range(2)
    ]
    with embank.connect(addresses) as client:
        client.create_table("counter", **COUNTER).push(IDS, ONES)
    for replica, shard in zip(replicas, shards, strict=True):
        eventually(lambda r=replica, s=shard: r.position() == s.position(), replica.events)
    with embank.connect([replica.address for replica in replicas]) as reader:
        assert count_of(reader.table("counter")) == 1


@pytest.mark.parametrize(
    "flag", ["--memory-limit=100MB", "--max-call-bytes=1MiB", "--max-clients=10"]
)
def test_a_follower_with_a_lower_limit_is_refused(member, flag):
    leader = member()
    replica = member(f"--replica-of={leader.address}", flag)
    replica.wait_for_note(f"has {flag.partition('=')[0]}")
    assert replica.metric("embank_replica_lag_seconds") == math.inf
    assert not leader.standing().replicas
