"""--data-dir on real server processes."""

import subprocess
import sys
import time

import grpc
import pytest

import embank
from embank_protos.wire.grpc_options import SERVICE
from embank_server.config import parse_config
from embank_server.disk import frames
from tests.harness.loopback import channel_to, free_port

# Recovers one record at a time, each when a line comes on its standard input.
SLOW_SERVER = """
import sys
from embank_server import __main__, shard

replay = shard.Shard.replay
def slow(*arguments):
    print("replaying", flush=True)
    sys.stdin.readline()
    replay(*arguments)
shard.Shard.replay = slow
__main__.main()
"""


def test_a_clean_stop_leaves_a_snapshot_and_no_log(folder, device_name):
    with embank.LocalCluster(data_dir=folder, device=device_name) as cluster:
        with embank.connect(cluster.addresses) as client:
            client.create_table("t", rows=4, dim=1, optimizer=None).write([2], [[5.0]])
        with pytest.raises(embank.Unavailable, match="in use by another shard"):
            embank.LocalCluster(data_dir=folder)
    (log,), (_,) = folder.glob("*/log-*"), folder.glob("*/snapshot-*")
    assert log.stat().st_size == frames.HEAD_BYTES
    with (
        embank.LocalCluster(data_dir=folder, device=device_name) as cluster,
        embank.connect(cluster.addresses) as client,
    ):
        assert client.table("t").read([2]).tolist() == [[5.0]]


@pytest.fixture
def recovering(start, folder):
    """A server in the middle of its recovery, and a channel to it."""
    with start() as shard:
        shard.create(1)
    address = f"127.0.0.1:{free_port()}"
    flags = [f"--listen={address}", "--metrics-listen=127.0.0.1:0", f"--data-dir={folder}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SLOW_SERVER, *flags], **pipes) as process:
        try:
            assert process.stdout.readline() == "replaying\n"
            with channel_to(address) as channel:
                yield process, channel
        finally:
            process.kill()


def test_a_shard_is_not_serving_until_it_has_recovered(recovering):
    health_pb2 = pytest.importorskip("grpc_health.v1.health_pb2")
    health_pb2_grpc = pytest.importorskip("grpc_health.v1.health_pb2_grpc")
    process, channel = recovering
    describe, states = channel.unary_unary(f"/{SERVICE}/Describe"), health_pb2.HealthCheckResponse
    health = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=60)
    assert next(health).status == states.NOT_SERVING
    with pytest.raises(grpc.RpcError, match="the shard is starting"):
        describe(b"")
    process.stdin.close()
    assert next(health).status == states.SERVING
    assert describe(b"")


def test_a_stop_during_recovery_changes_no_file(recovering, folder):
    process, _ = recovering
    before = {path: path.read_bytes() for path in folder.iterdir()}
    process.terminate()
    time.sleep(1)  # For the signal's handler; nothing shows that it has run.
    process.stdin.close()
    assert process.wait(60) == 0
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("flag", ["--fsync", "--data-dir="])
def test_flags_that_would_keep_nothing_are_refused(flag, capsys):
    with pytest.raises(SystemExit):
        parse_config([flag], {})
    assert "--data-dir" in capsys.readouterr().err.splitlines()[-1]
