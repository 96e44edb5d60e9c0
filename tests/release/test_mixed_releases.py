"""What is newer than release 0.1 is refused clearly where the two meet, and nothing else is."""

import json
import os
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest

import embank
from embank.init import Constant
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.grpc_options import SERVICE
from tests.harness.loopback import channel_to
from tests.harness.processes import Shards

IDS, ONES = np.arange(12), np.ones((12, 2))
READ = """
import sys, embank
with embank.connect(sys.argv[1]) as client:
    if sys.argv[2:]:
        client.load(sys.argv[2])
    print([float(client.table(name).read(range(12)).sum()) for name in client.tables()])
"""


@pytest.fixture
def cluster(clusters):
    return clusters(3)


def create(client, name, shards=None, rows=12):
    optimizer = embank.optim.SGD(lr=1.0)
    return client.create_table(
        name, rows=rows, dim=2, optimizer=optimizer, init=Constant(0), shards=shards
    )


def test_the_old_client_is_refused_for_placed_tables_alone(release, cluster, client, tmp_path):
    client.save(tmp_path / "saved", tables=[create(client, "moved", 1)])
    client.drop_table("moved")
    asked = {"moved": None, "placed": 2, "spread": None, "wide": 3}
    tables = [create(client, name, shards) for name, shards in asked.items()]
    script = Path(__file__).with_name("placed_client.py")
    command = [*release.python, script, ",".join(cluster.addresses), tmp_path / "saved"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | release.env, **pipes) as old:
        old.stdout.readline()
        client.load(tmp_path / "saved")
        report = json.loads(old.communicate("\n", timeout=240)[0])
    for call, error in report["refused"].items():
        assert error.startswith("InvalidArgument"), call
        assert "of the 3 shards, which a client of protocol 0, such as embank 0.1" in error, call
    assert set(asked) <= set(report["tables"])
    assert "has format version 2, but this embank reads up to 1" in report["load"]
    assert [np.unique(table.read(IDS)).tolist() for table in tables] == [[0], [0], [-1], [-1]]


def test_the_old_client_loads_a_checkpoint_with_nothing_new(release, cluster, client, tmp_path):
    create(client, "t").push(IDS, ONES)
    client.save(tmp_path)
    client.drop_table("t")
    assert json.loads(release.run("-c", READ, ",".join(cluster.addresses), tmp_path)) == [-24]


def test_old_shards_are_refused_at_connect_and_refuse_a_batch(release):
    with release.shards() as shards, channel_to(shards.addresses[0]) as channel:
        with pytest.raises(embank.InvalidArgument, match=r"protocol 0.*upgrade the shards first"):
            embank.connect(shards.addresses)
        change = channel.unary_unary(
            f"/{SERVICE}/Change", pb.ChangeRequest.SerializeToString, pb.ChangeResponse.FromString
        )
        registered = change(pb.ChangeRequest(register=pb.Register()), timeout=30)
        push = pb.ChangeRequest(client=registered.client, number=1, push_batch={}, protocol=1)
        with pytest.raises(grpc.RpcError, match="holds no change that this shard knows") as refusal:
            change(push, timeout=30)
        assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def train_and_end(flags, count, end):
    with Shards(1, flags) as shards:
        with embank.connect(shards.addresses) as client:
            create(client, "dense", count).push(IDS, ONES)
            create(client, "open", rows=None).push(IDS, ONES)
        getattr(shards, end)(0)


@pytest.mark.parametrize(("count", "end", "file"), [(None, "kill", "log"), (1, "stop", "snapshot")])
def test_an_old_shard_refuses_a_folder_by_its_version(release, tmp_path, count, end, file):
    flags = [f"--data-dir={tmp_path}"]
    train_and_end(flags, count, end)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(RuntimeError, match=rf"{file}-\d+ has format version 2"):
        release.shards(1, flags)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_an_old_shard_opens_a_folder_after_a_clean_stop(release, tmp_path):
    flags = [f"--data-dir={tmp_path}"]
    train_and_end(flags, None, "stop")
    with release.shards(1, flags) as shards:
        assert json.loads(release.run("-c", READ, shards.addresses[0])) == [-24, -24]
