"""A table is the same on all its shards, and a client that finds otherwise says so or mends it."""

import contextlib
import warnings

import pytest

import embank
from embank import Async, Sync
from embank.tables import integrity
from embank_protos.codecs.modes import decode_mode, encode_mode
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.processes import Shards


@pytest.fixture
def cluster(clusters):
    return clusters(3)


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


def send(client, shards, **change):
    client._session.change_each(pb.ChangeRequest(**change), shards)


def set_mode(client, table, shards, mode):
    send(client, shards, set_mode=pb.SetMode(table=table._ref.id, mode=encode_mode(mode)))


def modes_by_shard(client):
    return [decode_mode(shard.tables[0].mode) for shard in client._session.cluster.describe("t")]


@pytest.mark.parametrize(
    ("old", "new"),
    [(Sync(2), Sync(1)), (Sync(2), Async()), (Sync(2), Sync(2, "sum")), (Async(), Async(3))],
)
def test_changing_a_mode_that_was_set_warns_first_at_the_callers_line(client, old, new):
    client.create_table("t", **COUNTER, update=old)
    with no_warning(), pytest.raises(UserWarning):
        client.create_table("t", **COUNTER, update=new)
    assert modes_by_shard(client) == [old] * 3
    with pytest.warns(UserWarning, match='changes the update mode of "t".*update=None') as caught:
        client.create_table("t", **COUNTER, update=new)
    assert f"from {old} to {new}" in str(caught[0].message)
    assert caught[0].filename == __file__
    assert modes_by_shard(client) == [new] * 3


def test_the_default_mode_counts_as_set_once_the_table_has_been_updated(client):
    client.create_table("first", **COUNTER, shards=1)  # So that "t" is not on shard 0.
    client.create_table("t", **COUNTER, shards=1).push(IDS, ONES)
    with pytest.warns(UserWarning, match="from Async"):
        client.create_table("t", **COUNTER, shards=1, update=Sync(1))


def test_a_first_mode_the_same_mode_and_another_timeout_give_no_warning(client):
    with no_warning():
        for mode in (None, Sync(2), Sync(2), None, Sync(2, timeout=5)):
            client.create_table("t", **COUNTER, update=mode)
    assert modes_by_shard(client) == [Sync(2, timeout=5)] * 3


@pytest.mark.filterwarnings("ignore:.*update mode")
@pytest.mark.parametrize("steps", [0, 1])
def test_a_rank_that_the_new_mode_lacks_is_told_what_changed(client, cluster, steps):
    with embank.connect(cluster.addresses, rank=1) as trainer:
        table = trainer.create_table("t", **COUNTER, update=Sync(2))
        for _ in range(steps):
            with embank.connect(cluster.addresses, rank=0) as other:
                other.push_async(other.table("t").gradient([], []))
                table.push([], [])
        client.create_table("t", **COUNTER, update=Sync(1))
        with pytest.raises(embank.InvalidArgument, match=r"mode was changed from Sync\(2\)"):
            table.push(IDS, ONES)
        assert not table.read(IDS).any()


@pytest.mark.filterwarnings("ignore:this changes the update mode")
@pytest.mark.parametrize("new", [Sync(1), Async()])
def test_a_rank_that_goes_on_alone_gets_a_warning(client, cluster, new):
    with embank.connect(cluster.addresses, rank=0) as trainer:
        table = trainer.create_table("t", **COUNTER, update=Sync(2))
        client.create_table("t", **COUNTER, update=new)
        with pytest.warns(UserWarning, match="another client has changed its update mode"):
            table.push(IDS, ONES)
        with no_warning():
            table.push(IDS, ONES)
        assert (table.read(IDS) == -2).all()


@pytest.mark.parametrize(
    "use",
    [
        lambda client, _: client.table("t"),
        lambda client, _: client.create_table("t", **COUNTER),
        lambda _, table: table.info(),
    ],
    ids=["table", "create_table", "info"],
)
@pytest.mark.parametrize("odd", [Async(), Sync(2, "sum")])
def test_shards_that_disagree_get_the_mode_of_shard_0(client, use, odd):
    table = client.create_table("t", **COUNTER, update=Sync(2))
    set_mode(client, table, [2], odd)
    use(client, table)
    assert modes_by_shard(client) == [Sync(2)] * 3


def test_a_change_of_mode_that_is_under_way_is_not_undone(client, monkeypatch):
    table = client.create_table("t", **COUNTER)
    describe = integrity.describe_table
    before = describe(client._session, "t")
    set_mode(client, table, range(3), Sync(2))
    torn = [[before[0], *describe(client._session, "t")[1:]]]
    monkeypatch.setattr(
        integrity, "describe_table", lambda *a: torn.pop() if torn else describe(*a)
    )
    changes = [shard.mark.position for shard in client._session.cluster.describe()]
    assert client.table("t").info().update == Sync(2)
    assert [shard.mark.position for shard in client._session.cluster.describe()] == changes


@pytest.mark.parametrize("known", [Async(), Sync(1)])
def test_a_push_does_not_use_a_mode_that_only_some_shards_have(client, cluster, known):
    with embank.connect(cluster.addresses, rank=0, timeout=3) as trainer:
        table = trainer.create_table("t", **COUNTER, update=known)
        set_mode(client, table, range(3), Sync(1))
        set_mode(client, table, [1], Sync(1, "sum"))
        with pytest.raises(embank.InvalidArgument, match=r"on shard 0, but Sync.*sum.* on shard 1"):
            table.push(IDS, ONES)
        assert not table.read(IDS).any()


def test_a_reader_opens_a_table_whose_shards_disagree(tmp_path):
    for name in ("writer", "reader"):
        (tmp_path / name).write_text(name)
    flags = [f"--token-file={tmp_path}/writer", f"--read-token-file={tmp_path}/reader"]
    with (
        Shards(2, flags) as shards,
        embank.connect(shards.addresses, token="writer") as writer,
        embank.connect(shards.addresses, token="reader") as reader,
    ):
        set_mode(writer, writer.create_table("t", **COUNTER), [1], Sync(2))
        assert not reader.table("t").read(IDS).any()


def test_a_table_with_another_spec_on_one_shard_is_refused(client):
    client.create_table("model", **COUNTER)
    spec = client._session.cluster.describe("model")[0].tables[0].spec
    spec.name = "t"
    for shard, seed in enumerate([1, 1, 2]):
        spec.seed = seed
        create = pb.CreateTable(table=0xA9EE, spec=spec, stage=table_pb2.STAGE_CREATING)
        send(client, [shard], create_table=create)
    send(client, range(3), set_stage=pb.SetStage(table=0xA9EE, stage=table_pb2.STAGE_READY))
    with pytest.raises(embank.DataLoss, match=r"On shard 2 of 3 .*seed is 2, not 1"):
        client.table("t")


@pytest.mark.parametrize("lost", [[0], [2], [0, 1]])
def test_every_way_to_a_lost_table_names_the_shards_that_lost_it(client, tmp_path, lost):
    tables = [client.create_table(name, **COUNTER) for name in ("t", "u", "v")]
    client.save(tmp_path, tables=["t"])
    client.create_table("t", **COUNTER, update=Sync(4))
    for table in tables:
        send(client, lost, drop_table=pb.DropTable(table=table._ref.id))
    named = "missing on " + ", ".join(rf"shard {shard} of 3 \(\S+\)" for shard in lost) + ", which"
    for call in (
        lambda: client.table("t"),
        lambda: client.create_table("t", **COUNTER),
        lambda: client.save(tmp_path),
    ):
        with pytest.raises(embank.DataLoss, match=f'"t" is {named}'):
            call()
    for call in (client.tables, client.parameters):
        with pytest.warns(UserWarning, match=f'"t" is {named}.* also lacks "u", "v"'):
            call()
    with pytest.warns(UserWarning, match=f'"u" is {named}.* also lacks "v"'):
        client.load(tmp_path)
    assert modes_by_shard(client) == [Sync(4)] * 3
    for name in ("u", "v"):
        client.drop_table(name)
    with no_warning():
        assert client.tables() == ["t"]


def test_a_table_that_is_being_created_is_no_loss(client):
    client.create_table("model", **COUNTER)
    spec = client._session.cluster.describe("model")[0].tables[0].spec
    spec.name = "t"
    send(client, [0], create_table=pb.CreateTable(table=78, spec=spec, stage="STAGE_CREATING"))
    with no_warning():
        assert client.tables() == ["model"]
