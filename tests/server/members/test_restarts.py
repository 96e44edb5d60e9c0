"""Which folder may lead when members start again."""

import shutil
import time

import grpc
import pytest

from tests.harness.arbiters import NETWORKED
from tests.harness.waiting import eventually
from tests.server.members.counting import Counter, count_of
from tests.server.members.pairs import LONG_ENOUGH


def kill_both(pair):
    """Neither gets to act on the other's end."""
    for member in pair.members:
        member.pause()
    for member in pair.members:
        member.kill()


def log_of(member):
    return max(member.folder.glob("log-*"))


def cut_log(member, size):
    """As a power cut may."""
    assert log_of(member).stat().st_size > size
    with log_of(member).open("r+b") as log:
        log.truncate(size)


@pytest.mark.parametrize("cut", ["leader", "standby"])
def test_of_two_recorded_folders_the_further_on_leads(start_pair, cut):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    behind, ahead = (leader, standby) if cut == "leader" else (standby, leader)
    size = log_of(behind).stat().st_size
    counter.push(3)
    pair.settled()
    kill_both(pair)
    cut_log(behind, size)
    for member in pair.members:
        member.flags.append("--failover-after=30")  # However slow a start is, they meet.
    assert pair.start().settled() == [ahead, behind]
    counter.assert_exact()


@pytest.mark.parametrize("survivor", [0, 1], ids=["leader", "standby"])
def test_one_recorded_folder_is_enough(start_pair, survivor):
    pair, *members = start_pair()
    counter = Counter(pair)
    pair.settled()
    kill_both(pair)
    members[survivor].start()
    counter.push()
    counter.assert_exact()
    assert pair.recorded("leader") is members[survivor]


def test_a_folder_that_the_record_does_not_name_never_leads(start_pair):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    standby.kill()
    counter.push(3)
    leader.kill()
    standby.start().wait_for_note("may lack changes that were answered")
    time.sleep(LONG_ENOUGH)
    assert not standby.leads()
    leader.start()
    assert pair.settled() == [leader, standby]
    counter.assert_exact()


@pytest.mark.parametrize("arbiter", NETWORKED)
@pytest.mark.parametrize("empty", [0, 1], ids=["leader", "standby"])
def test_a_member_that_restarts_empty_is_not_promoted(start_pair, empty, arbiter):
    pair, *members = start_pair(arbiter)
    counter = Counter(pair)
    emptied, other = members[empty], members[1 - empty]
    pair.settled()
    other.pause()
    emptied.lose()
    emptied.start().wait_for_note("may lack changes that were answered")
    time.sleep(LONG_ENOUGH)
    assert not emptied.leads()
    other.resume()
    assert pair.settled() == [other, emptied]
    other.lose()
    counter.assert_exact()


def test_a_running_standby_goes_before_a_leader_that_is_back_at_once(start_pair):
    pair, leader, standby = start_pair(flags=["--failover-after=600"])
    counter = Counter(pair)
    leader.kill()
    leader.start()
    assert pair.settled() == [standby, leader]
    assert leader.metric("embank_full_copies_total") == 0
    counter.assert_exact()


def test_a_lone_leader_resumes(start_pair):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    standby.kill()
    with counter.training():
        term = leader.standing().term
        leader.kill()
        leader.start()
    assert leader.standing().term == term + 1


def test_a_lone_leader_that_lost_its_tail_does_not_overwrite_the_better_standby(start_pair):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    size = log_of(leader).stat().st_size
    counter.push(3)
    pair.settled()
    standby.kill()
    eventually(lambda: not pair.recorded("standby"), pair.events)
    leader.kill()
    cut_log(leader, size)
    pair.start()
    leader.wait_for_note("its folder has lost changes")
    time.sleep(LONG_ENOUGH)
    assert not any(member.leads() for member in pair.members)
    with pytest.raises(grpc.RpcError, match="give --force"):
        standby.promote()
    assert "are lost" in standby.promote(force=True).message
    assert pair.settled() == [standby, leader]
    counter.assert_exact()


def test_a_shard_with_data_gets_a_standby(make_pair):
    pair = make_pair()
    old, new = pair.members
    flags, old.flags = old.flags, ["--cluster=ours"]
    old.start()
    counter = Counter(pair, [old])
    new.start().wait_for_note("runs without --peer")
    assert old.stop() == 0
    old.flags += flags
    old.start()
    assert pair.settled() == [old, new]
    assert new.metric("embank_full_copies_total") == 1
    assert new.describe().cluster == "ours"
    old.lose()
    assert count_of(pair.connect().table("counter")) == counter.pushes


def test_a_folder_that_went_on_without_its_peer_is_not_overwritten(start_pair):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    pair.settled()
    kill_both(pair)
    flags, leader.flags = leader.flags, []
    leader.start()
    counter.push(3)
    leader.stop()
    standby.start().wait_until_leading()  # The record knows nothing of those pushes.
    leader.flags = flags
    leader.start().wait_for_note("so it keeps them")
    standby.lose()
    leader.promote(force=True)
    counter.assert_exact()


@pytest.mark.parametrize("was_dropped", [False, True])
def test_a_copy_of_the_leaders_folder_never_leads(start_pair, was_dropped):
    pair, leader, standby = start_pair()
    counter = Counter(pair)
    standby.lose()
    if was_dropped:
        counter.push()
    shutil.copytree(leader.folder, standby.folder)
    standby.flags.append("--failover-after=0.2")
    standby.start().wait_for_note("are copies of one")
    time.sleep(LONG_ENOUGH)
    assert pair.recorded("leader") is leader
    counter.push()

    leader.kill()
    standby.kill()
    standby.start().wait_for_note("this may be a copy")
    time.sleep(LONG_ENOUGH)
    assert not standby.leads()
    standby.lose()
    pair.start().settled()
    counter.assert_exact()
