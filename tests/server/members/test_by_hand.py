"""A pair without an arbiter, in which neither member acts alone, and `Promote`."""

import time

import grpc
import pytest

from tests.server.members.counting import Counter
from tests.server.members.pairs import FAILOVER_AFTER, LONG_ENOUGH


def test_a_standby_leads_only_when_it_is_forced(start_pair):
    pair, old, new = start_pair(None)
    counter = Counter(pair)
    with counter.training() as wait_for_more:
        old.kill()
        time.sleep(LONG_ENOUGH)
        assert not new.leads()
        with pytest.raises(grpc.RpcError, match="If you have stopped"):
            new.promote()
        assert new.promote(force=True).standing.serves
        wait_for_more()
        old.start()
        assert pair.settled() == [new, old]


def test_a_leader_waits_for_its_standby_or_for_the_operator(start_pair):
    pair, leader, standby = start_pair(None)
    counter = Counter(pair)
    for release in (standby.start, leader.promote):
        standby.kill()
        push = counter.push_soon()
        leader.wait_for_note("calls wait for it")
        time.sleep(FAILOVER_AFTER)
        assert not push.done()
        release()
        push.result(60)
    counter.assert_exact()


def test_members_that_restart_meet_again(start_pair):
    pair, leader, _ = start_pair(None)
    counter = Counter(pair)
    with counter.training():
        leader.lose()
        leader.start()
        assert pair.settled()[1] is leader


@pytest.mark.parametrize("arbiter", [None, "file"])
def test_promote_and_sigterm_hand_over(start_pair, arbiter):
    pair, first, second = start_pair(arbiter, flags=["--failover-after=600"])
    counter = Counter(pair)
    with counter.training() as wait_for_more:
        assert "leads already" in first.promote().message
        assert "Nothing was lost" in second.promote().message
        assert pair.settled() == [second, first]
        wait_for_more()
        assert second.stop() == 0
        assert first.leads()
    assert first.metric("embank_full_copies_total") == 0


def test_force_is_refused_while_the_leader_answers(start_pair):
    pair, leader, standby = start_pair(wired=True)
    pair.wires[leader].cut()
    leader.wait_for_note("is not in sync")
    time.sleep(LONG_ENOUGH)
    with pytest.raises(grpc.RpcError, match="still leads"):
        standby.promote(force=True)
    assert pair.recorded("leader") is leader
