"""What follows each event, against rows that count their pushes."""

import itertools
import time

import grpc
import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from tests.harness.arbiters import KINDS, NETWORKED
from tests.harness.waiting import eventually
from tests.server.members.counting import Counter, count_of
from tests.server.members.pairs import LONG_ENOUGH

CUTS = list(itertools.product(["heartbeats", "feed", "both"], ["requests", "answers", "both"]))


def assert_refuses(member):
    with pytest.raises(grpc.RpcError) as refusal:
        member.call("ShardService/Lookup", pb.LookupRequest(), pb.LookupResponse, timeout=1)
    assert refusal.value.code().name in ("UNAVAILABLE", "DEADLINE_EXCEEDED")


def wait_for_arbiter_down(member):
    eventually(lambda: member.metric("embank_arbiter_up") == 0, member.events)


@pytest.mark.parametrize("arbiter", KINDS)
def test_pushes_outlive_the_leaders_machine_twice(start_pair, arbiter):
    pair, first, second = start_pair(arbiter)
    counter = Counter(pair)
    with counter.training() as wait_for_more:
        pair.settled()
        first.lose()
        wait_for_more()
        assert pair.recorded("leader") is second
        assert second.metric("embank_takeovers_total") == 1
        assert second.metric("embank_standby_in_sync") == 0
        first.start()
        assert pair.settled() == [second, first]
        second.lose()
    assert pair.recorded("leader") is first
    assert first.standing().term == 3


@pytest.mark.parametrize(
    ("link", "direction", "arbiter"),
    [(*cut, arbiter) for cut, arbiter in zip(CUTS, itertools.cycle(NETWORKED))],
)
def test_a_cut_link_costs_the_standby_and_no_push(start_pair, link, direction, arbiter):
    pair, leader, standby = start_pair(arbiter, wired=True)
    counter = Counter(pair)
    callers = {"heartbeats": [leader], "feed": [standby], "both": [leader, standby]}[link]
    wires = [pair.wires[caller] for caller in callers]
    directions = ["requests", "answers"] if direction == "both" else [direction]
    with counter.training() as wait_for_more:
        for wire in wires:
            wire.cut(*directions)
        eventually(lambda: not pair.recorded("standby"), pair.events)
        wait_for_more()
        eventually(lambda: all(wire.kept_back for wire in wires), "bytes on each cut wire")
        for wire in wires:
            wire.heal()
        pair.settled()[0].lose()


@pytest.mark.parametrize("arbiter", NETWORKED)
def test_a_leader_that_is_cut_off_from_both_is_replaced(start_pair, arbiter):
    pair, old, new = start_pair(arbiter, wired=True)
    counter = Counter(pair)
    wires = [pair.to_arbiter[old], *pair.wires.values()]
    with counter.training() as wait_for_more:
        for wire in wires:
            wire.cut()
        new.wait_until_leading()
        wait_for_more()
        assert pair.to_arbiter[old].kept_back
        assert old.standing().role == pb.ROLE_LEADER  # It has not heard.
        assert_refuses(old)
        for wire in wires:
            wire.heal()
        assert pair.settled() == [new, old]
    assert pair.recorded("leader") is new


@pytest.mark.parametrize(
    ("arbiter", "direction"), [("etcd", "requests"), ("kubernetes", "answers")]
)
def test_a_standby_that_is_cut_off_from_the_arbiter_leads_once_that_heals(
    start_pair, arbiter, direction
):
    pair, leader, standby = start_pair(arbiter, wired=True, flags=["--failover-after=1.5"])
    counter = Counter(pair)
    with counter.training() as wait_for_more:
        pair.settled()
        for wire in pair.to_arbiter.values():
            wire.cut(direction)
        for member in pair.members:
            wait_for_arbiter_down(member)
        wait_for_more()
        leader.lose()
        time.sleep(LONG_ENOUGH)
        assert_refuses(standby)
        pair.to_arbiter[standby].heal()
    assert pair.recorded("leader") is standby


def test_a_standby_that_is_down_is_dropped_and_comes_back_from_its_mark(start_pair):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    with counter.training() as wait_for_more:
        standby.kill()
        wait_for_more()
        assert not pair.recorded("standby")
        assert leader.metric("embank_standby_drops_total") >= 1
        assert "is not in sync" in leader.standing().note
        standby.start()
        assert pair.settled() == [leader, standby]
        assert standby.metric("embank_full_copies_total") == 0
        leader.lose()


def test_a_standby_with_a_stalled_disk_is_dropped(start_pair):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    standby.fault("slow-disk").touch()
    counter.push(5)
    assert standby.fault("stalled").exists()
    assert "it has logged no change" in leader.events()
    assert not pair.recorded("standby")
    standby.fault("slow-disk").unlink()
    pair.settled()
    leader.lose()
    counter.assert_exact()


def test_a_long_change_costs_no_standby(start_pair):
    pair, leader, standby = start_pair(flags=["--failover-after=1.5"])
    counter = Counter(pair)
    pair.settled()
    drops = leader.metric("embank_standby_drops_total")
    standby.fault("hard-change").touch()
    counter.push()
    assert not standby.fault("hard-change").exists()
    assert leader.metric("embank_standby_drops_total") == drops
    assert pair.recorded("standby") is standby


def test_alone_wait_holds_changes_and_serves_lookups(start_pair):
    pair, leader, standby = start_pair(flags=["--alone=wait"])
    counter = Counter(pair)
    standby.kill()
    leader.wait_for_note("changes wait")  # The record changes before the leader hears of it.
    assert not pair.recorded("standby")
    push = counter.push_soon()
    time.sleep(LONG_ENOUGH)
    assert not push.done()
    assert count_of(pair.connect().table("counter")) == counter.pushes
    standby.start()
    push.result(60)
    leader.lose()
    counter.assert_exact()
    push = counter.push_soon()
    assert "goes on alone" in standby.promote().message
    push.result(60)
    counter.assert_exact()


def test_alone_wait_answers_a_push_that_was_under_way_once_it_has_two_copies(start_pair):
    pair, leader, standby = start_pair(flags=["--alone=wait"])
    counter = Counter(pair)
    before = leader.position()
    leader.fault("late-swaps").touch()
    standby.kill()
    eventually(lambda: not pair.recorded("standby"), pair.events)
    push = counter.push_soon()
    eventually(lambda: leader.position() > before, "the push to arrive")
    leader.fault("late-swaps").unlink()
    leader.wait_for_note("changes wait")
    time.sleep(LONG_ENOUGH)
    assert not push.done()
    assert count_of(pair.connect().table("counter")) == counter.pushes + 1
    standby.start()
    push.result(60)
    leader.lose()
    counter.assert_exact()


@pytest.mark.parametrize("arbiter", NETWORKED)
def test_an_arbiter_that_is_down_matters_only_if_a_member_fails_too(start_pair, arbiter):
    pair, leader, standby = start_pair(arbiter, wired=True, flags=["--failover-after=1.5"])
    counter = Counter(pair)
    with counter.training() as wait_for_more:
        with pair.place.server.stopped():
            for member in pair.members:
                wait_for_arbiter_down(member)
            wait_for_more()
            assert leader.standing().in_sync
            leader.lose()
            time.sleep(LONG_ENOUGH)
            assert_refuses(standby)
        wait_for_more()
    assert pair.recorded("leader") is standby


def test_a_leader_that_cannot_drop_its_standby_waits_for_it(start_pair):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    with pair.place.server.stopped():
        standby.pause()
        push = counter.push_soon()
        wait_for_arbiter_down(leader)
        time.sleep(LONG_ENOUGH)
        assert not push.done()
        assert not leader.standing().serves
        standby.resume()
        push.result(60)
    counter.assert_exact()


def test_an_old_leader_follows_from_its_mark_after_a_hand_over(start_pair):
    pair, old, new = start_pair()
    counter = Counter(pair)
    with counter.training():
        pair.settled()
        assert old.stop() == 0
        assert new.leads()  # With no wait for its silence.
    old.start()
    assert pair.settled() == [new, old]
    assert old.metric("embank_full_copies_total") == 0
    new.lose()
    counter.assert_exact()


def test_an_old_leader_with_a_change_of_its_own_gets_a_full_copy(start_pair):
    pair, old, new = start_pair(wired=True)
    counter = Counter(pair)
    push = counter.push_to_the_leader_alone()
    old.kill()
    pair.wires[new].close()
    push.result(60)
    old.fault("hold-swaps").unlink()
    new.flags.append(f"--peer={old.address}")
    new.stop()
    pair.start()
    assert pair.settled() == [new, old]
    assert old.metric("embank_full_copies_total") == 1
    new.lose()
    counter.assert_exact()


def test_a_standby_that_stops_is_dropped_at_once(start_pair):
    pair, leader, standby = start_pair(flags=["--failover-after=600"])
    counter = Counter(pair)
    with counter.training():
        assert standby.stop() == 0
        assert not pair.recorded("standby")
    assert "it is stopping" in leader.events()


def test_both_may_be_stopped_at_once(start_pair):
    pair, _, _ = start_pair()
    counter = Counter(pair)
    for member in pair.members:
        member.process.terminate()
    assert [member.process.wait(60) for member in pair.members] == [0, 0]
    pair.start().settled()
    counter.push()
    counter.assert_exact()


@pytest.mark.parametrize("arbiter", KINDS)
def test_a_deleted_record_is_written_again(start_pair, arbiter):
    pair, leader, standby = start_pair(arbiter)
    counter = Counter(pair)
    with counter.training():
        pair.place.delete()
        eventually(lambda: "has lost its record" in leader.events(), pair.events)
        eventually(lambda: pair.recorded("standby") is standby, pair.events)
        leader.lose()
    assert pair.recorded("leader") is standby


def test_without_a_record_nobody_leads_alone_and_the_further_on_wins(start_pair):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    standby.kill()
    counter.push(3)
    leader.kill()
    pair.place.delete()
    standby.start().wait_for_note("must meet its peer")
    time.sleep(LONG_ENOUGH)
    assert_refuses(standby)
    leader.start()
    assert pair.settled() == [leader, standby]
    counter.assert_exact()


def test_a_record_from_a_backup_is_not_believed(start_pair):
    pair, old, new = start_pair()
    counter = Counter(pair)
    new.kill()
    counter.push()
    backup = pair.place.read()
    new.start()
    pair.settled()
    old.stop()
    counter.push(3)
    new.kill()
    register = pair.place.open()
    assert register.swap(register.read(5).version, backup, 5)
    new.start().wait_for_note("must meet its peer")
    old.start()
    assert pair.settled() == [new, old]
    counter.assert_exact()


def test_a_client_hears_of_the_loss_of_both_folders(start_pair):
    pair, _, _ = start_pair()
    counter = Counter(pair)
    for member in pair.members:
        member.lose()
    pair.start()
    pair.members[0].wait_for_note("If that data is lost for good")
    pair.members[0].promote(force=True)
    with pytest.raises(embank.DataLoss):
        counter.push()
