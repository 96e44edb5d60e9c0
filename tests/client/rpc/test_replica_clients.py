"""A client of replicas reads as any other, and is refused changes."""

import pytest

import embank
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.processes import Shards
from tests.harness.waiting import eventually


@pytest.fixture(scope="module")
def leader(tmp_path_factory):
    with Shards(1, [f"--data-dir={tmp_path_factory.mktemp('leader')}"]) as shards:
        with embank.connect(shards.addresses) as client:
            client.create_table("t", **COUNTER).write(IDS, IDS[:, None])
        yield shards.addresses[0]


@pytest.fixture(scope="module")
def replica(leader, tmp_path_factory):
    flags = [f"--replica-of={leader}", f"--data-dir={tmp_path_factory.mktemp('replica')}"]
    with Shards(1, flags) as shards:
        with embank.connect(shards.addresses) as reader:
            eventually(lambda: reader.tables() and reader.table("t").read(11) == 11, "the rows")
        yield shards


def test_it_looks_up_ranks_scans_and_saves(leader, replica, tmp_path):
    with embank.connect(replica.addresses) as reader:
        table = reader.table("t")
        assert table.embedding_bag([[1, 2, 4]], mode="sum").values.tolist() == [[7]]
        assert table.top_k([[1.0]], 2)[0].tolist() == [[11, 10]]
        assert sum(values.sum() for _, values in table.scan(batch_rows=5)) == IDS.sum()
        reader.save(tmp_path)
    with embank.connect(leader, namespace="copy") as writer:
        writer.load(tmp_path)
        assert writer.table("t").read(IDS).tolist() == IDS[:, None].tolist()
        writer.drop_table("t")


def test_each_change_is_refused_and_leaves_the_client_usable(replica):
    with embank.connect(replica.addresses) as reader:
        table = reader.table("t")
        for change in (
            lambda: table.push(IDS, ONES),
            lambda: table.push(IDS, ONES),
            lambda: table.write(IDS, ONES),
            lambda: table.delete(IDS),
            lambda: table.set_hyperparameters(lr=2.0),
            lambda: reader.create_table("new", **COUNTER),
            lambda: reader.drop_table("t"),
            reader.purge,
        ):
            with pytest.raises(embank.PermissionDenied, match="replica"):
                change()
        assert table.read(IDS).tolist() == IDS[:, None].tolist()


def test_a_replica_stands_alone_for_its_shard_in_the_list(leader, replica):
    with pytest.raises(embank.InvalidArgument, match=f"is a replica, but {leader} is not"):
        embank.connect([leader, *replica.addresses])
    with pytest.raises(embank.InvalidArgument, match="list one replica of each shard"):
        embank.connect(replica.addresses * 2)


def test_a_missing_member_is_raised_at_once_and_its_mark_is_kept(leader, replica):
    with embank.connect(leader, timeout=3600) as client:
        table = client.table("t")
        table.write(IDS, table.read(IDS))
        connection = client._session.cluster.connections[0]
        position = connection.seen[0]
        replica.kill(0)
        try:
            with pytest.raises(embank.Unavailable, match=replica.addresses[0]):
                client.purge()
            assert connection.seen[0] > position
        finally:
            replica.start(0)
