"""Readers of a table that a rename replaces see no error, and no bag that mixes the two."""

import asyncio
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embank
import embank.torch
from embank import optim
from embank.client import session_of
from embank.init import Constant
from embank.tables import integrity, renaming
from embank.tables.handle import open_table_of
from embank_protos.v1 import shard_pb2 as pb
from tests.harness.held_renames import (
    ALL_DROPPED,
    ALL_SWITCHED,
    FIRST_SWITCHED,
    rename_and_die,
    rename_slowly,
)
from tests.harness.processes import Shards
from tests.harness.waiting import eventually

IDS = np.arange(12)
BAGS, QUERY = IDS[None], np.ones((1, 2))
KINDS = {
    "plain": {"rows": 12, "optimizer": optim.SGD()},
    "frozen": {"rows": 40, "optimizer": None, "shards": 1},
    "any_id": {"optimizer": optim.Adam(), "shards": 2},
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory, device_name):
    folder = tmp_path_factory.mktemp("renames")
    flags = [f"--data-dir={folder}/{{shard}}", f"--device={device_name}"]
    for flag, token in (("token-file", "writer"), ("read-token-file", "reader")):
        (folder / token).write_text(token * 4)
        flags.append(f"--{flag}={folder / token}")
    with Shards(3, flags) as shards:
        yield shards


@pytest.fixture
def writer(shards):
    with embank.connect(shards.addresses, token="writer" * 4) as writer:
        yield writer
        for name in writer.tables():
            writer.drop_table(name)


def connect_reader(shards):
    return embank.connect(shards.addresses, token="reader" * 4)


def create(client, name, value, kind="plain"):
    """Every element is `value`, so a mean over rows of two such tables is neither's."""
    table = client.create_table(name, dim=2, init=Constant(value), **KINDS[kind])
    table.write(IDS, np.full((12, 2), value))
    return table


def reads_of(client, table):
    """Every way of reading. Each gives an array of the table's one value."""
    features = embank.Features({"a": table, "b": client.table("beside")}, mode="mean")
    query, ids = embank.Bags(table, BAGS), torch.from_numpy(BAGS)
    bag = embank.torch.EmbeddingBag(table, mode="mean")
    collection = embank.torch.EmbeddingBagCollection({"a": table}, mode="mean")
    return [
        lambda: client.lookup(query)[0].values,
        lambda: client.lookup(embank.Rows(table, IDS), timeout=60)[0].values,
        lambda: client.lookup_async(query).result()[0].values,
        lambda: asyncio.run(client.lookup_aio(query))[0].values,
        lambda: features.lookup([BAGS, BAGS])["a"],
        lambda: features.lookup_async([BAGS, BAGS]).result()["a"],
        lambda: table.attention_bag(QUERY, BAGS).values,
        lambda: table.top_k([1, 0], 12)[1],
        lambda: table.read(IDS),
        lambda: bag(bag.prefetch(ids)).detach().numpy(),
        lambda: collection({"a": ids})["a"].detach().numpy(),
    ]


def value_of(read):
    found = read()
    value = round(float(found.flat[0]))
    np.testing.assert_allclose(found, value, rtol=1e-5)
    return value


def test_all_reads_agree_while_a_rename_is_held_between_any_two_shards(shards, writer):
    create(writer, "beside", 0)
    create(writer, "served", 1)
    kinds = ["frozen", "any_id", "plain", "any_id", "frozen", "plain"]
    with connect_reader(shards) as early:
        table = early.table("served")
        pickled = pickle.dumps(table)
        reads = reads_of(early, table)
        # The first read after a rename is the one that meets it, so they take turns at that.
        for turn, kind in zip(range(len(reads)), itertools.cycle(kinds), strict=False):
            old, new = 1 + 100 * turn, 101 + 100 * turn
            seen = []

            def read_all(count, reads=reads[turn:] + reads[:turn], seen=seen):
                (value,) = {value_of(read) for read in reads}
                seen.append(value)
                assert table.info().rows >= 12

            create(writer, "trained", new, kind)
            rename_slowly(writer, "trained", "served", read_all)
            assert seen[:ALL_SWITCHED] == [old] * ALL_SWITCHED  # So the window was open.
            assert seen == sorted(seen)
            assert seen[ALL_DROPPED - 1 :] == [new]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EMBANK_TOKEN", "reader" * 4)
        assert value_of(lambda: pickle.loads(pickled).read(IDS)) == new


def test_a_reader_that_opens_it_midway_gets_the_old_rows_until_the_last_switch(shards, writer):
    create(writer, "served", 1, "any_id")
    create(writer, "trained", 101, "frozen")
    seen = []

    def open_and_read(count):
        with connect_reader(shards) as late:
            assert "served" in late.tables()
            seen.append(value_of(lambda: late.table("served").embedding_bag(BAGS).values))

    rename_slowly(writer, "trained", "served", open_and_read)
    assert seen == [1] * (ALL_SWITCHED - 1) + [101] * (ALL_DROPPED - ALL_SWITCHED + 1)


def test_reading_threads_never_go_back_or_mix_tables_through_quick_renames(shards, writer):
    create(writer, "beside", 0)
    create(writer, "served", 1)
    renames = 12
    for number, kind in zip(range(1, renames + 1), itertools.cycle(KINDS), strict=False):
        create(writer, f"next{number}", 1 + 100 * number, kind)
    done = threading.Event()
    started = []

    def read_throughout(client):
        reads = reads_of(client, client.table("served"))
        reads.append(lambda: client.table("served").read(IDS))
        started.append(client)
        seen = []
        while not done.is_set():
            seen += map(value_of, reads)
        return [*seen, value_of(reads[0])]

    with connect_reader(shards) as reader, ThreadPoolExecutor(3) as threads:
        readers = [threads.submit(read_throughout, own) for own in (reader, reader, writer)]
        try:
            eventually(lambda: len(started) == 3, "the readers")
            for number in range(1, renames + 1):
                writer.rename_table(f"next{number}", "served", replace=True)
        finally:
            done.set()
        for seen in (own.result() for own in readers):
            assert seen == sorted(seen)
            assert {value % 100 for value in seen} == {1}
            assert seen[-1] == 1 + 100 * renames


def test_following_a_rename_takes_as_many_calls_for_any_number_of_features(
    shards, writer, monkeypatch
):
    for number in range(20):
        create(writer, f"t{number}", 1)
    with connect_reader(shards) as reader:
        features = embank.Features({name: reader.table(name) for name in reader.tables()})
        create(writer, "trained", 2)
        writer.rename_table("trained", "t7", replace=True)
        cluster = session_of(reader).cluster
        calls = []
        describe = cluster.describe
        monkeypatch.setattr(
            cluster, "describe", lambda *a, **k: calls.append(a) or describe(*a, **k)
        )
        assert features.lookup(np.zeros((20, 1), int))["t7"].tolist() == [[2, 2]]
        assert len(calls) == 2


def test_a_reader_waits_for_replicas_that_show_the_steps_out_of_order(shards, writer, monkeypatch):
    """Here a shard plays a replica that is ahead of the others."""
    session = session_of(writer)
    replaced = open_table_of(create(writer, "served", 1)).ref.id
    create(writer, "trained", 2)
    rename_and_die(writer, "trained", "served", FIRST_SWITCHED)
    session.change_each(pb.ChangeRequest(drop_table=pb.DropTable(table=replaced)), [1])
    rename = session.cluster.describe("trained")[0].tables[0].rename
    monkeypatch.setattr(
        integrity, "sleep_before_retry", lambda *_: renaming.finish(session, rename)
    )
    with connect_reader(shards) as reader:
        assert value_of(lambda: reader.table("served").read(IDS)) == 2


@pytest.mark.parametrize("end", ["kill", "stop"])  # The log has it, or a snapshot.
def test_shards_that_restart_midway_go_on_serving(shards, writer, end):
    create(writer, "served", 1)
    create(writer, "trained", 2, "any_id")
    with connect_reader(shards) as reader:
        table = reader.table("served")
        rename_and_die(writer, "trained", "served", FIRST_SWITCHED)
        for shard in (0, 1):
            getattr(shards, end)(shard)
            shards.start(shard)
        assert value_of(lambda: table.embedding_bag(BAGS).values) == 1
        writer.rename_table("trained", "served", replace=True)
        assert value_of(lambda: table.embedding_bag(BAGS).values) == 2
        assert reader.tables() == ["served"]
