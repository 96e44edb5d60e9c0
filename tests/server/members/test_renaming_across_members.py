"""A standby and a replica hold a rename at any step."""

import contextlib

import embank
from embank.init import Constant
from tests.harness.held_renames import rename_and_die
from tests.harness.waiting import eventually
from tests.server.members.pairs import Pair


def test_a_new_leader_finishes_a_rename_and_a_replica_serves_throughout(tmp_path):
    with contextlib.closing(Pair(tmp_path)) as pair:
        leader, standby = pair.start().settled()
        client = pair.connect()
        for name, value in (("served", 1), ("trained", 2)):
            client.create_table(name, rows=4, dim=1, optimizer=None, init=Constant(value))
        rename_and_die(client, "trained", "served", changes=1)
        with embank.connect(pair.add_replica().address) as reader:  # It starts from a copy.
            table = reader.table("served")
            assert table.read([3]) == 1
            leader.kill()
            standby.promote(force=True)
            standby.wait_until_leading()
            client.rename_table("trained", "served", replace=True)
            eventually(lambda: table.read([3]) == 2, pair.events)
            assert reader.tables() == client.tables() == ["served"]
