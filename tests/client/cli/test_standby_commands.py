"""`status`, `top` and `promote` on shards with standbys and replicas."""

import json

import pytest

import embank
from embank.cli.activity import Activity
from embank.cli.observer import Observer
from tests.client.cli.test_commands import invoke, line_of
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.local_pairs import LocalPairs, killed
from tests.harness.processes import Shards
from tests.harness.waiting import eventually


@pytest.fixture(scope="module")
def pairs():
    """A dead leader is not replaced here, unless a test does that."""
    with LocalPairs(failover_after=600) as pairs:
        with embank.connect(pairs.addresses) as client:
            client.create_table("t", **COUNTER)
        yield pairs


def report(addresses, timeout=60):
    result = invoke(addresses, "status", "--json", f"--timeout={timeout}")
    return result.exit_code, json.loads(result.stdout)


def test_status_finds_both_members_from_either_and_counts_rows_once(pairs):
    leader, standby = pairs.roles()
    for addresses in ([leader.address], [standby.address], pairs.addresses):
        code, found = report(addresses)
        assert (code, found["faults"], found["warnings"]) == (0, [], [])
        shown = [(each["address"], each["role"], each["serves"]) for each in found["shards"]]
        assert shown == [(leader.address, "leader", True), (standby.address, "standby", False)]
        assert [table["rows_per_shard"] for table in found["tables"]] == [[12]]
    term = str(found["shards"][0]["term"])
    text = invoke(pairs.addresses, "status", "--timeout=60").stdout
    assert line_of(text, f"0      {leader.address}")[2:7] == ["up", "leader", term, "in", "sync"]


def test_promote_hands_over_and_top_follows(pairs):
    leader, standby = pairs.roles()
    with Observer(leader.address, 60) as observer, embank.connect(leader.address) as client:
        before = observer.first_look(metrics=True)
        term = before[0].standing.term
        result = invoke([], "promote", standby.address)
        assert result.stdout.startswith(f"{standby.address} leads in term {term + 1}.")
        client.table("t").push(IDS, ONES)
        assert pairs.roles() == [standby, leader]
        now = observer.look(metrics=True)
    assert [(each.address, each.speaks) for each in now] == [
        (standby.address, True),
        (leader.address, False),
    ]
    assert Activity(before, now).tables["t"].gauges["table_rows"] == [12]
    view = invoke([leader.address], "top", "--interval=0.1", "--timeout=60").stdout
    assert "1 of 1 shards up" in view
    assert f"leader, term {term + 1}" in " ".join(line_of(view, f"0 {standby.address}"))


def test_status_tells_of_no_leader(pairs):
    leader, standby = pairs.roles()
    with killed(leader):
        result = invoke(pairs.addresses, "status", "--timeout=2")
        assert result.exit_code == 1
        assert line_of(result.stdout, f"0      {leader.address}")[2:] == ["down"]
        assert "shard 0 has no leader: " in result.stdout
        assert "no tables" not in result.stdout
        with pytest.raises(embank.Error, match="--force"):
            invoke([], "promote", standby.address)


def test_status_tells_of_one_copy_after_a_forced_promotion():
    with LocalPairs(failover_after=1) as pairs, embank.connect(pairs.addresses) as client:
        table = client.create_table("t", **COUNTER)
        leader, standby = pairs.roles()
        with killed(standby):
            table.push(IDS, ONES)
            leader.terminate()
            leader.wait()
        with pytest.raises(embank.Error, match="--force"):
            invoke([], "promote", standby.address)
        assert invoke([], "promote", standby.address, "--force").exit_code == 0
        code, found = report(pairs.addresses, timeout=2)
    assert (code, found["faults"]) == (0, [])
    [warning] = found["warnings"]
    assert warning.startswith(f"shard 0 has one copy: {standby.address} leads")
    assert [table["rows"] for table in found["tables"]] == [12]


def test_status_shows_a_replica_with_its_lag_and_when_it_is_gone(pairs, tmp_path):
    pairs.roles()
    flags = [f"--replica-of={','.join(pairs.addresses)}", f"--data-dir={tmp_path}"]
    with Shards(1, flags) as replica:
        eventually(lambda: report(replica.addresses)[0] == 0, "the replica to serve")
        for addresses in (pairs.addresses, replica.addresses, pairs.addresses + replica.addresses):
            _, found = report(addresses)
            shown = found["shards"][-1]
            assert (shown["address"], shown["role"]) == (replica.addresses[0], "replica")
            assert shown["lag_seconds"] >= 0
            assert [table["rows"] for table in found["tables"]] == [12]
        with pytest.raises(embank.Error, match="replica"):
            invoke([], "promote", replica.addresses[0])
    gone = [f"the replica {replica.addresses[0]} does not follow shard 0"]
    eventually(lambda: report(pairs.addresses, 2)[1]["warnings"] == gone, "the warning")
    assert report(pairs.addresses)[0] == 0


def test_promote_refuses_a_shard_without_a_peer_and_a_list(cluster):
    with pytest.raises(embank.Error, match="peer"):
        invoke([], "promote", cluster.addresses[0])
    with pytest.raises(embank.InvalidArgument, match="must be that of one member"):
        invoke([], "promote", ",".join(cluster.addresses))
