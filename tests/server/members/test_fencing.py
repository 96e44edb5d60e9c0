"""The gate, the lease and swaps that land late. Three tests run again without their guard."""

import json
import time

import grpc
import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from tests.harness.arbiters import KINDS, NETWORKED
from tests.harness.counter import IDS, ONES
from tests.harness.waiting import eventually
from tests.server.members.counting import Counter, count_of
from tests.server.members.pairs import FAILOVER_AFTER, LONG_ENOUGH


class Violation(AssertionError):
    """What a guard is there to prevent has happened."""


def lose_a_leader_whose_push_is_not_copied(pair, leader, standby):
    counter = Counter(pair)
    push = counter.push_to_the_leader_alone()
    leader.wait_for_held_swap()
    leader.lose()
    push.result(60)
    if count_of(pair.connect().table("counter")) != counter.pushes:
        raise Violation("an acknowledged push was lost")


def resume_a_leader_that_has_been_replaced(pair, old, new):
    counter = Counter(pair)
    client = pair.connect([old])
    stranded = client.table("counter")
    stranded.push(IDS, 0 * ONES)
    pair.settled()
    old.pause()
    for wire in (*pair.wires.values(), pair.to_arbiter[old]):
        wire.cut()
    new.wait_until_leading()
    # A push that the old one found in its socket would hold its gate shut, whatever its lease.
    counter.push(3, pair.connect([new]).table("counter"))
    assert pair.recorded("leader") is new
    old.resume()
    try:
        stale = client.lookup(embank.Rows(stranded, IDS), timeout=1)
    except embank.Unavailable:
        pass
    else:
        raise Violation(f"a replaced leader answered with {stale}")
    position = old.position()
    push = client.push_async(stranded.gradient(IDS, ONES))
    eventually(lambda: old.position() > position, "the push to arrive")
    assert not push.done()
    for wire in (*pair.wires.values(), pair.to_arbiter[old]):
        wire.heal()
    push.result(60)
    counter.pushes += 1
    assert pair.settled() == [new, old]
    assert old.metric("embank_full_copies_total") == 1
    counter.assert_exact()


def land_a_take_over_late(pair, leader, standby):
    counter = Counter(pair)
    pair.settled()
    for member in pair.members:
        member.fault("hold-swaps").touch()
    pair.wires[leader].cut()
    version, text = standby.wait_for_held_swap()
    pair.wires[leader].heal()
    time.sleep(LONG_ENOUGH)
    if leader.standing().serves:
        raise Violation("the leader has a lease, though its standby may lead at any moment")
    push = counter.push_soon()
    assert pair.place.open().swap(version, text, 5)
    for member in pair.members:
        member.fault("hold-swaps").unlink()
    push.result(60)
    assert pair.settled() == [standby, leader]
    counter.assert_exact()


def test_no_push_is_answered_before_the_standby_has_it(start_pair):
    lose_a_leader_whose_push_is_not_copied(*start_pair(wired=True))


@pytest.mark.parametrize("arbiter", NETWORKED)
def test_a_leader_paused_past_a_take_over_answers_no_lookup_and_no_push(start_pair, arbiter):
    resume_a_leader_that_has_been_replaced(*start_pair(arbiter, wired=True))


@pytest.mark.parametrize("arbiter", KINDS)
def test_a_standby_acknowledges_nothing_while_its_take_over_may_land(start_pair, arbiter):
    land_a_take_over_late(*start_pair(arbiter, wired=True))


@pytest.mark.parametrize(
    ("fault", "scenario", "arbiter"),
    [
        ("no-gate", lose_a_leader_whose_push_is_not_copied, "file"),
        ("no-lease", resume_a_leader_that_has_been_replaced, "etcd"),
        ("no-fence", land_a_take_over_late, "file"),
    ],
)
def test_each_of_those_fails_without_its_guard(start_pair, fault, scenario, arbiter):
    pair, leader, standby = start_pair(arbiter, wired=True)
    for member in pair.members:
        member.fault(fault).touch()
    with pytest.raises(Violation):
        scenario(pair, leader, standby)


@pytest.mark.parametrize("arbiter", KINDS)
def test_a_leader_waits_for_a_standby_whose_add_may_land(start_pair, arbiter):
    pair, leader, standby = start_pair(arbiter, wired=True)
    counter = Counter(pair)
    standby.stop()
    leader.fault("hold-swaps").touch()
    standby.start()
    version, text = leader.wait_for_held_swap()
    assert json.loads(text)["standby"]["address"] == standby.address
    pair.wires[standby].cut()
    push = counter.push_soon()
    time.sleep(LONG_ENOUGH)
    assert not pair.recorded("standby")  # As the leader reads it too, again and again.
    assert not push.done()
    assert pair.place.open().swap(version, text, 5)
    leader.lose()
    push.result(60)
    counter.assert_exact()


@pytest.mark.parametrize("arbiter", KINDS)
def test_a_swap_that_leaves_the_members_as_they_were_still_fences(start_pair, arbiter):
    pair, leader, standby = start_pair(arbiter)
    counter = Counter(pair)
    standby.stop()
    before = pair.record()
    leader.fault("hold-swaps").touch()
    standby.start()
    version, text = leader.wait_for_held_swap()
    standby.kill()
    leader.wait_for_note("the swap timed out")
    time.sleep(FAILOVER_AFTER)
    leader.fault("hold-swaps").unlink()
    counter.push()
    after = pair.record()
    assert (after["leader"], "standby" in after) == (before["leader"], False)
    assert int(after["serial"]) > int(before["serial"])
    assert not pair.place.open().swap(version, text, 5)


def test_a_drop_that_lands_late_is_undone_by_an_add(start_pair):
    pair, leader, standby = start_pair(flags=["--failover-after=1.5"])
    counter = Counter(pair)
    pair.settled()
    leader.fault("hold-swaps").touch()
    standby.pause()
    version, text = leader.wait_for_held_swap()
    standby.resume()
    counter.push()
    assert pair.place.open().swap(version, text, 5)
    leader.fault("hold-swaps").unlink()
    eventually(lambda: pair.recorded("standby") is standby, pair.events)
    leader.lose()
    counter.assert_exact()


def test_a_deposed_leader_does_not_take_a_newer_mark_for_a_loss(start_pair):
    pair, old, new = start_pair("etcd", wired=True)
    counter = Counter(pair)
    pair.settled()
    for wire in (*pair.wires.values(), pair.to_arbiter[old]):
        wire.cut()
    counter.push(3)
    request = pb.LookupRequest(seen=new.describe().mark)
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        old.call("ShardService/Lookup", request, pb.LookupResponse, timeout=1)
    pair.to_arbiter[old].heal()
    eventually(lambda: old.standing().role == pb.ROLE_STANDBY, pair.events)
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        old.call("ShardService/Lookup", request, pb.LookupResponse)
