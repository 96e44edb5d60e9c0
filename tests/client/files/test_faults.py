import concurrent.futures
import errno
import json
import os
import resource
import signal
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest

import embank
from embank.files.checkpoint.folder import MANIFEST
from embank.files.checkpoint.manifest import decode_manifest
from embank_protos.v1 import shard_pb2
from tests.client.files.contents import contents, files, manifest_of
from tests.fuzz.targets.manifests import sealed


@pytest.fixture
def table(client, tmp_path):
    """Saved with ones, and twos since."""
    table = client.create_table("t", rows=100, dim=4, optimizer=embank.optim.Rprop())
    table.write(np.arange(100), np.ones((100, 4)))
    client.save(tmp_path, extra=b"ones")
    table.write(np.arange(100), np.full((100, 4), 2))
    return table


def interrupt(activity, done, total):
    if done and activity != "checking":
        raise KeyboardInterrupt


def rewrite_manifest(folder, change):
    """Apply `change` to the fields, and keep the checksum right."""
    fields = manifest_of(folder)
    del fields["xxh3_64"]
    change(fields)
    (folder / MANIFEST).write_bytes(sealed(json.dumps(fields).encode()))


def test_damage_to_any_file_is_named_and_changes_nothing(client, table, tmp_path):
    before, random = contents(client), np.random.default_rng(0)
    assert len(files(tmp_path)) == 4
    for name, data in files(tmp_path).items():
        variants = [b"", data[:-1], data[: len(data) // 2], data + b"\n"]
        for place in (0, len(data) - 1, *random.integers(len(data), size=10)):
            variants.append(bytearray(data))
            variants[-1][place] ^= 1 << random.integers(8)
        for variant in variants:
            (tmp_path / name).write_bytes(variant)
            with pytest.raises(embank.DataLoss, match=name):
                client.load(tmp_path)
        (tmp_path / name).unlink()
        with pytest.raises(embank.NotFound if name == MANIFEST else embank.DataLoss, match=name):
            client.load(tmp_path)
        (tmp_path / name).write_bytes(data)
    assert contents(client) == before


def test_a_flip_in_any_byte_of_the_manifest_is_detected(table, tmp_path):
    data = (tmp_path / MANIFEST).read_bytes()
    for place in range(len(data)):
        flipped = data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :]
        with pytest.raises(embank.DataLoss):
            decode_manifest(flipped, tmp_path / MANIFEST)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda m: m.update(version=6), embank.InvalidArgument, "version 6.*upgrade"),
        (lambda m: m["extra"].update(name="../other"), embank.DataLoss, "not the name"),
        (lambda m: m["tables"][0]["chunks"].pop(), embank.DataLoss, "chunks hold 50"),
        (lambda m: m["tables"][0]["spec"].update(dim=5), embank.DataLoss, "weight is"),
        (lambda m: m["tables"][0]["spec"].update(rows=9), embank.DataLoss, "rows 0 to 8"),
        (lambda m: m["tables"][0]["hyperparameters"].update(lr=-1), embank.DataLoss, "lr"),
        (lambda m: m.update(tables=[3]), embank.DataLoss, MANIFEST),
    ],
)
def test_a_wrong_manifest_is_refused(client, table, tmp_path, change, error, message):
    rewrite_manifest(tmp_path, change)
    with pytest.raises(error, match=message):
        client.load(tmp_path)
    assert table.read(0)[0] == 2


def test_an_interrupted_save_leaves_the_folder_as_it_was(client, table, tmp_path):
    before = files(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        client.save(tmp_path, progress=interrupt)
    assert files(tmp_path) == before


def test_a_disk_that_takes_no_more_leaves_the_folder_as_it_was(client, table, tmp_path):
    before, limits = files(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for write in (client.save, lambda folder: table.export(folder / "t.npz")):
        with pytest.raises(embank.ResourceExhausted, match=str(tmp_path)):  # noqa: PT012
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
            try:
                write(tmp_path)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert files(tmp_path) == before


def test_a_failure_at_any_sync_leaves_a_whole_checkpoint(client, table, tmp_path, monkeypatch):
    fsync = os.fsync
    calls = []
    outcomes = []

    def failing(descriptor):
        calls.append("folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file")
        if len(calls) > len(outcomes):
            raise OSError(errno.EIO, "Input/output error")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    for _ in range(6):
        calls.clear()
        table.write([0], [[2] * 4])
        with pytest.raises(embank.Unavailable, match="Input/output error"):
            client.save(tmp_path, extra=b"twos")
        outcomes.append((client.load(tmp_path), table.read(0)[0]))
    assert calls == ["file"] * 4 + ["folder"] * 2
    assert outcomes == [(b"ones", 1)] * 5 + [(b"twos", 2)]


def test_the_next_save_clears_up_after_a_killed_one(client, two_shards, table, tmp_path):
    before = files(tmp_path).keys()
    program = (
        "import os, sys, embank\n"
        "def die(activity, done, total):\n"
        "    if done == total: os.kill(os.getpid(), 9)\n"
        "embank.connect(sys.argv[2:]).save(sys.argv[1], progress=die)"
    )
    killed = subprocess.run([sys.executable, "-c", program, tmp_path, *two_shards.addresses])
    assert killed.returncode == -signal.SIGKILL
    assert (left := files(tmp_path).keys()) > before
    assert client.load(tmp_path) == b"ones"

    mine = ["notes.txt", "manifest.json", "model.safetensors", "embank-best.safetensors"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    client.save(tmp_path)
    assert left & files(tmp_path).keys() == {MANIFEST}
    assert [files(tmp_path)[name] for name in mine] == [b"mine"] * 4


def test_files_have_the_mode_of_the_umask(client, table, tmp_path):
    former = os.umask(0o027)
    try:
        client.save(tmp_path, extra=b"")
        table.export(tmp_path / "t.safetensors")
    finally:
        os.umask(former)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o640}


def test_saves_to_one_folder_take_turns(client, table, tmp_path):
    start, order = threading.Barrier(4), []

    def save(number):
        start.wait()
        client.save(tmp_path, extra=bytes([number]), progress=lambda *_: order.append(number))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(4)))
    assert np.count_nonzero(np.diff(order)) == 3
    assert client.load(tmp_path) == bytes(order[-1:])
    assert len(files(tmp_path)) == 4


def test_a_save_spares_the_files_that_a_load_is_reading(client, small, table, tmp_path):
    assert small.load(tmp_path, progress=lambda *_: client.save(tmp_path, extra=b"2")) == b"ones"
    assert small.table("t").read(0)[0] == 1
    assert small.load(tmp_path) == b"2"


def test_an_interrupted_load_stops_use_and_saves_until_it_is_run_again(
    client, two_shards, table, tmp_path
):
    before = files(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        client.load(tmp_path, progress=interrupt)
    with embank.connect(two_shards.addresses, timeout=2) as impatient:
        for use in (lambda: impatient.table("t"), lambda: impatient.save(tmp_path)):
            with pytest.raises(embank.NotFound, match="run the load again"):
                use()
    assert files(tmp_path) == before
    client.load(tmp_path)
    assert table.read(0)[0] == 1


@pytest.mark.parametrize("shard", [0, 1])
def test_a_table_that_a_shard_has_lost_stops_a_save_and_can_be_loaded(
    client, table, tmp_path, shard
):
    before, drop = files(tmp_path), shard_pb2.DropTable(table=table._ref.id)
    client._session.change_each(shard_pb2.ChangeRequest(drop_table=drop), [shard])
    with pytest.raises(embank.DataLoss, match=f'"t" is missing on shard {shard}'):
        client.save(tmp_path)
    assert files(tmp_path) == before
    client.load(tmp_path)
    assert (table.read(np.arange(100)) == 1).all()
