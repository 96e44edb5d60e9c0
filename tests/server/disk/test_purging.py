"""After a delete and a purge, a search of the data folders' bytes finds nothing of the rows."""

import concurrent.futures
import contextlib
import os
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

import embank
from embank import optim
from embank.cli.app import app
from embank.client import session_of
from tests.harness.held_renames import ALL_SWITCHED, Died, rename_and_die
from tests.harness.processes import Shards
from tests.harness.remnants import names_found
from tests.harness.waiting import eventually
from tests.server.disk.faults import FaultyShard

DIM = 8
RARE_IDS = np.random.default_rng(0).integers(2**62, size=12)  # Some for every shard.
KEPT_ID = 15
KINDS = {
    "plain": {},
    "admitting": {"admit_after": 2},
    "evicting": {"max_rows": 90},
    "all": {"admit_after": 2, "max_rows": 90, "expire_after": 1e9},
    "half": {"dtype": "float16"},
    "placed": {"shards": 2},
    "rows": {"rows": 16},
}


class Secrets(dict):
    """Random rows, by what they are."""

    def __init__(self):
        self._rng = np.random.default_rng(1)

    def new(self, name, rows=12):
        self[name] = self._rng.normal(size=(rows, DIM)).astype(np.float32)
        return self[name]


def create(client, name, **options):
    return client.create_table(name, dim=DIM, optimizer=optim.Adam(), seed=1, **options)


def ids_in(table):
    return np.arange(12) if table.name == "rows" else RARE_IDS


@pytest.fixture(scope="module")
def three(tmp_path_factory, device_name):
    """A cluster, and the folder of its data folders."""
    folder = tmp_path_factory.mktemp("three")
    with Shards(3, [f"--data-dir={folder}/{{shard}}", f"--device={device_name}"]) as shards:
        yield shards, folder


@pytest.mark.parametrize(("count", "end"), [(1, "purge"), (3, "purge"), (1, "clean stop")])
def test_no_file_holds_a_deleted_row_and_a_restart_does_not_bring_it_back(
    tmp_path, device_name, count, end
):
    secrets = Secrets()
    kept = secrets.new("kept", rows=1)
    secrets["ids"] = RARE_IDS
    flags = [f"--data-dir={tmp_path}/{{shard}}", f"--device={device_name}"]
    with (
        Shards(count, flags) as shards,
        embank.connect(shards.addresses, rank=0) as client,
        embank.connect(shards.addresses, rank=1) as late,
    ):
        tables = [create(client, name, **options) for name, options in KINDS.items()]
        for table in tables:
            table.write([KEPT_ID], kept)
            table.write(ids_in(table), secrets.new(f"written to {table.name}"))
            table.push(ids_in(table), secrets.new(f"pushed to {table.name}"))
            secrets[f"slot of {table.name}"] = table.state(ids_in(table))["exp_avg"]
            if table.name != "half":  # Files have its master copy.
                secrets[f"trained {table.name}"] = table.read(ids_in(table))
        step = embank.Sync(2, reduce="sum", timeout=0.05)
        held = [
            client.create_table(name, dim=DIM, optimizer=optim.SGD(lr=1.0), update=step, rows=rows)
            for name, rows in (("held", None), ("held/rows", 16))
        ]
        doomed = {table: ids_in(table) for table in tables}
        doomed |= {held[0]: RARE_IDS, held[1]: np.arange(12)}
        first = [table.read([*doomed[table], KEPT_ID]) for table in held]
        gradients = [
            table.embedding_bag(np.append(doomed[table], KEPT_ID)[:, None], mode="sum").gradient(
                np.concatenate([secrets.new(f"{table.name} gradient"), kept])
            )
            for table in held
        ]
        with pytest.raises(embank.StepTimeout) as timeout:
            client.push(*gradients)
        timeout.value.abandon()
        assert {name for name in secrets if "pushed" in name} <= names_found(tmp_path, secrets)
        client.purge()  # So that a snapshot holds all this, and the log what follows.
        for table in tables:
            table.push(ids_in(table), secrets.new(f"pushed later to {table.name}"))
        waiting = create(client, "waiting", admit_after=3)
        waiting.push(RARE_IDS, secrets.new("not admitted"))
        expiring = create(client, "expiring", expire_after=0.05)
        expiring.write(RARE_IDS, secrets.new("expired"))
        eventually(lambda: not expiring.info().rows, "the rows to expire")
        create(client, "dropped").write(RARE_IDS, secrets.new("dropped"))
        client.drop_table("dropped")
        doomed[waiting] = RARE_IDS
        for table, ids in doomed.items():
            table.delete(ids)
        replaced = {name for name in secrets if name.startswith(("written", "pushed to"))}
        assert names_found(tmp_path, secrets) == secrets.keys() - replaced

        if end == "purge":
            client.purge()
        else:
            assert shards.stop(0) == 0
        assert names_found(tmp_path, secrets) == {"kept"}

        for shard in range(count):
            shards.kill(shard)
            shards.start(shard)
        for table in tables:
            fresh = create(client, "fresh", **KINDS[table.name])
            assert np.array_equal(table.read(doomed[table]), fresh.read(doomed[table]))
            assert table.info().rows == KINDS[table.name].get("rows", 1)
            client.drop_table("fresh")
        late.push(*(late.table(table.name).gradient([KEPT_ID], kept) for table in held))
        for table, rows in zip(held, first, strict=True):
            rows[-1] -= 2 * kept[0]
            assert np.array_equal(table.read([*doomed[table], KEPT_ID]), rows)
        client.purge()
        assert names_found(tmp_path, secrets) == {"kept"}


@pytest.mark.parametrize(
    "point", ["mid-snapshot", "before the manifest is replaced", "before old files are removed"]
)
def test_a_purge_outlives_a_crash_at_any_point(tmp_path, point):
    secrets = Secrets()
    with (
        contextlib.closing(FaultyShard([f"--data-dir={tmp_path}"])) as shard,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        shard.start()
        with embank.connect(shard.address) as client:
            table = client.create_table("t", dim=DIM, optimizer=None)
            table.write(RARE_IDS, secrets.new("deleted"))
            table.write([KEPT_ID], secrets.new("kept", rows=1))
            assert shard.stop() == 0
            shard.start(point)
            table.delete(RARE_IDS)
            purged = pool.submit(client.purge)
            shard.wait_for_fault()
            assert names_found(tmp_path, secrets) == {"deleted", "kept"}
            shard.start()
            purged.result()
            assert names_found(tmp_path, secrets) == {"kept"}


def test_a_snapshot_that_fails_is_an_error_and_the_next_purge_tries_again(three):
    shards, folder = three
    secrets = Secrets()
    with embank.connect(shards.addresses) as client:
        table = create(client, "t")
        table.write(RARE_IDS, secrets.new("deleted"))
        table.delete(RARE_IDS)
        os.rename(folder / "1", folder / "away")
        try:
            with pytest.raises(embank.Unavailable, match=r"shard 1.*the snapshot .* has failed"):
                client.purge()
        finally:
            os.rename(folder / "away", folder / "1")
        assert names_found(folder, secrets) == {"deleted"}
        client.purge()
        assert not names_found(folder, secrets)


def drop_and_die(client, name):
    session = session_of(client)
    send = session.change_each

    def send_all_but_drops(request, shards):
        if request.HasField("drop_table"):
            raise Died
        send(request, shards)

    with mock.patch.object(session, "change_each", send_all_but_drops), pytest.raises(Died):
        client.drop_table(name)


def test_the_command_reaches_what_a_drop_or_a_rename_left_in_any_namespace(three):
    shards, folder = three
    secrets = Secrets()
    with embank.connect(shards.addresses, namespace="one") as client:
        tables = {name: create(client, name) for name in ("served", "trained", "dropped")}
        for name, table in tables.items():
            table.write(RARE_IDS, secrets.new(name))
        rename_and_die(client, "trained", "served", ALL_SWITCHED)
        drop_and_die(client, "dropped")
        assert names_found(folder, secrets) == secrets.keys()
        environment = {"EMBANK_ADDRESSES": ",".join(shards.addresses), "EMBANK_NAMESPACE": "other"}
        result = CliRunner().invoke(app, ["purge", "--forget", "127.0.0.1:1"], env=environment)
        assert result.stdout == "purged the shards' files\n"
        assert names_found(folder, secrets) == {"trained"}
        assert np.array_equal(tables["served"].read(RARE_IDS), secrets["trained"])
