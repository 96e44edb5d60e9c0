"""Full copies that are cut short, files that are kept for a follower, and older formats."""

import numpy as np
import pytest

from tests.harness.waiting import eventually
from tests.server.members.counting import Counter, count_of


def take_a_snapshot(counter, leader):
    """The leader has --snapshot-after=100KB."""
    before = leader.metric("embank_snapshots_total")
    ballast = counter.client.create_table("ballast", rows=1000, dim=64, optimizer=None)
    ballast.write(np.arange(1000), np.ones((1000, 64), np.float32))
    eventually(lambda: leader.metric("embank_snapshots_total") > before, leader.events)


def start_a_copy(start_pair, fault):
    """The standby has three pushes, and has stalled in a copy of a leader that has five."""
    pair, leader, standby = start_pair(flags=["--snapshot-after=100KB"])
    counter = Counter(pair)
    standby.kill()
    counter.push(2)
    take_a_snapshot(counter, leader)
    standby.fault(fault).touch()
    standby.start()
    eventually(standby.fault("stalled").exists, standby.events)
    return pair, leader, standby, counter


@pytest.mark.parametrize(("fault", "pushes"), [("slow-copy", 3), ("slow-load", 5)])
def test_a_member_killed_in_a_copy_has_the_old_data_or_the_new(start_pair, fault, pushes):
    pair, leader, standby, _ = start_a_copy(start_pair, fault)
    standby.kill()
    standby.fault(fault).unlink()
    leader.kill()
    standby.start().promote(force=True)
    assert count_of(pair.connect([standby]).table("counter")) == pushes


@pytest.mark.parametrize("victim", ["leader", "standby"])
def test_a_copy_that_is_cut_short_is_made_again(start_pair, victim):
    pair, leader, standby, counter = start_a_copy(start_pair, "slow-copy")
    counter.push()
    member = leader if victim == "leader" else standby
    member.kill()
    standby.fault("slow-copy").unlink()
    member.start()
    assert pair.settled() == [leader, standby]
    leader.lose()
    counter.assert_exact()


@pytest.mark.parametrize("is_disk_short", [False, True])
def test_files_are_kept_for_a_replica_while_the_disk_allows(start_pair, is_disk_short):
    pair, leader, _ = start_pair(flags=["--snapshot-after=100KB"])
    counter = Counter(pair)
    replica = pair.add_replica()
    copy = pair.connect([replica]).table("counter")
    (first_log,) = leader.folder.glob("log-*")
    replica.fault("slow-disk").touch()
    counter.push()
    eventually(replica.fault("stalled").exists, replica.events)
    counter.push()
    take_a_snapshot(counter, leader)
    counter.push()
    assert first_log.exists()
    if is_disk_short:
        leader.fault("short-disk").touch()
        eventually(lambda: not first_log.exists(), leader.events)
    replica.fault("slow-disk").unlink()
    eventually(lambda: count_of(copy) == counter.pushes, replica.events)
    assert replica.metric("embank_full_copies_total") == is_disk_short
    eventually(lambda: not first_log.exists(), leader.events)


def test_a_standby_that_cannot_read_a_change_is_dropped_and_told_to_upgrade(make_pair):
    pair = make_pair()
    for member in pair.members:
        member.fault("old-format").touch()
    leader, standby = pair.start().settled()
    counter = Counter(pair)
    assert leader.metric("embank_standby_drops_total") == 0
    counter.client.create_table("other", rows=1, dim=1, optimizer=None).delete([0])
    counter.push()
    assert leader.metric("embank_standby_drops_total") == 1
    standby.wait_for_note("reads up to 3; upgrade it")
    standby.stop()
    standby.fault("old-format").unlink()
    standby.start()
    pair.settled()
    leader.lose()
    counter.assert_exact()
