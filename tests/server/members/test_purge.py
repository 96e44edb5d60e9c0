"""After a delete and a purge, no file of any member holds the row."""

import numpy as np
import pytest

import embank
from tests.harness.processes import Shards
from tests.harness.remnants import files_with
from tests.harness.waiting import eventually

DIM = 8
USER, OTHER = 123, 7
RNG = np.random.default_rng(0)


def train_a_user(client, **options):
    """The table, and every form that the user's row has had, as float32."""
    table = client.create_table("users", dim=DIM, optimizer=embank.optim.Adagrad(), **options)
    forms = [RNG.standard_normal(DIM, np.float32)]
    table.write([USER, OTHER], [forms[0], np.ones(DIM)])
    for _ in range(3):
        gradient = RNG.standard_normal((1, DIM), np.float32)
        table.push([USER], gradient)
        forms += [gradient[0], table.read([USER])[0], *table.state([USER]).popitem()[1]]
    return table, forms


@pytest.mark.parametrize("options", [{}, {"rows": 200}, {"max_rows": 50}], ids=str)
def test_neither_the_row_nor_its_gradients_are_left_on_any_shard(tmp_path, options):
    with (
        Shards(2, [f"--data-dir={tmp_path}/{{shard}}"]) as shards,
        embank.connect(shards.addresses) as client,
    ):
        table, forms = train_a_user(client, **options)
        client.purge()  # So that a snapshot holds the row, and then a log its gradient.
        forms.append(RNG.standard_normal(DIM, np.float32))
        table.push([USER], [forms[-1]])
        forms.append(table.read([USER])[0])
        assert table.delete([USER]) == 1
        assert {path.name[:3] for path in files_with(tmp_path, forms)} == {"log", "sna"}
        first_values = table.read([USER])
        client.purge()
        assert files_with(tmp_path, forms) == []
        for shard in range(2):
            shards.kill(shard)
            shards.start(shard)
        np.testing.assert_array_equal(table.read([USER, OTHER]), [*first_values, np.ones(DIM)])


def test_a_shard_without_a_folder_has_nothing_to_purge():
    with Shards() as shards, embank.connect(shards.addresses) as client:
        table, _ = train_a_user(client)
        client.purge()
        assert table.contains([USER]).all()


def test_it_reaches_the_standby_and_the_replicas(start_pair):
    pair, leader, standby = start_pair()
    replica = pair.add_replica()
    client = pair.connect()
    table, forms = train_a_user(client)
    eventually(lambda: files_with(replica.folder, forms), "the replica's copy")
    assert files_with(leader.folder, forms)
    assert files_with(standby.folder, forms)
    table.delete([USER])
    client.purge()
    assert files_with(pair.folder, forms) == []
    pair.settled()[0].lose()
    assert not table.contains([USER]).any()


def test_a_member_that_is_out_of_reach_is_named_also_by_the_next_leader(start_pair):
    pair, old, new = start_pair()
    replica, gone = pair.add_replica(), pair.add_replica()
    client = pair.connect()
    table, forms = train_a_user(client)
    for follower in (replica, gone):
        eventually(lambda one=follower: files_with(one.folder, forms), "each replica's copy")
    known = new.folder / "members"
    eventually(lambda: gone.address.encode() in known.read_bytes(), "the standby to list it")
    replica.pause()
    gone.lose()
    pair.settled()
    old.kill()
    table.delete([USER])
    with pytest.raises(embank.Unavailable) as refusal:
        client.purge(forget=gone.address)
    assert f"the standby {old.address} and the replica {replica.address}" in str(refusal.value)
    assert gone.address not in str(refusal.value)
    replica.resume()
    old.start()
    pair.settled()
    eventually(lambda: new.metric("embank_replicas") == 1, pair.events)
    client.purge()
    assert files_with(pair.folder, forms) == []


def test_a_snapshot_that_fails_fails_the_purge(tmp_path):
    with (
        Shards(1, [f"--data-dir={tmp_path}"]) as shards,
        embank.connect(shards.addresses) as client,
    ):
        table, forms = train_a_user(client)
        table.delete([USER])
        obstacle = tmp_path / "snapshot-0000000001.partial"
        obstacle.mkdir()
        with pytest.raises(embank.Unavailable, match="the snapshot that a purge needs has failed"):
            client.purge()
        obstacle.rmdir()
        client.purge()
        assert files_with(tmp_path, forms) == []
