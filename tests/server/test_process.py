"""`embank-server` as a process: flags, standard services, and how it ends."""

import os
import subprocess
import sys

import pytest

import embank
from embank_server.config import Address, Config, Share, parse_config
from tests.harness.loopback import channel_to
from tests.harness.processes import Shards


@pytest.fixture(scope="module")
def shards():
    with Shards() as shards:
        yield shards


def test_the_defaults_are_loopback_and_most_of_memory():
    assert parse_config([], {}) == Config()
    assert (Config().listen, Config().memory_limit) == (Address("127.0.0.1", 7070), Share(0.8))


def test_each_flag_is_also_a_variable_and_the_flag_wins():
    variables = {"EMBANK_SHARDS": "4", "EMBANK_SHARD": "1", "EMBANK_MEMORY_LIMIT": "8GiB"}
    variables |= {"EMBANK_INSECURE": "true", "EMBANK_PORT": "tcp://embank:7070"}
    config = parse_config(["--shard", "3", "--listen", "[::1]:9"], variables)
    assert (config.shard, config.shards, config.memory_limit) == (3, 4, 8 << 30)
    assert (config.insecure, str(config.listen)) == (True, "[::1]:9")


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--shard=2", "--shards=2"], {}, "must be below --shards"),
        (["--listen=7070"], {}, "not HOST:PORT"),
        (["--memory-limit=lots"], {}, "not a size"),
        ([], {"EMBANK_THREADS": "0"}, "EMBANK_THREADS"),
    ],
)
def test_a_wrong_flag_is_named(flags, variables, message, capsys):
    with pytest.raises(SystemExit):
        parse_config(flags, variables)
    assert message in capsys.readouterr().err


def test_reflection_describes_the_service(shards):
    reflection = pytest.importorskip("grpc_reflection.v1alpha.proto_reflection_descriptor_database")
    with channel_to(shards.addresses[0]) as channel:
        database = reflection.ProtoReflectionDescriptorDatabase(channel)
        assert "grpc.health.v1.Health" in database.get_services()
        (service,) = database.FindFileContainingSymbol("embank.v1.ShardService").service
        assert "LookupStream" in [method.name for method in service.method]


def test_a_port_in_use_and_an_unknown_device_stop_the_start(shards):
    with pytest.raises(embank.Unavailable, match="cannot listen"):
        embank.LocalCluster(options=[f"--listen={shards.addresses[0]}"])
    with pytest.raises(embank.InvalidArgument, match="tpu"):
        embank.LocalCluster(device="tpu")


def test_sigterm_ends_a_shard_cleanly_while_a_rank_waits():
    with Shards() as shards, embank.connect(shards.addresses, rank=0, timeout=2) as client:
        sgd = embank.optim.SGD()
        table = client.create_table("t", rows=1, dim=1, optimizer=sgd, update=embank.Sync(2))
        client.push_async(table.gradient([0], [[1]]))
        assert shards.stop(0) == 0
        with pytest.raises(embank.Unavailable):
            client.flush()


def test_a_local_cluster_ends_with_a_parent_that_is_killed():
    script = "import embank; c = embank.LocalCluster(); print(*c.pids, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        pid = int(parent.stdout.readline())
        os.kill(pid, 0)
        parent.kill()
        assert parent.stderr.read() == b""  # The shard shares this pipe, so it ends with the shard.


def test_importing_embank_loads_neither_torch_nor_cupy():
    script = "import embank, sys; print({'torch', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(("limit", "warns"), [("100%", True), ("1%", False)])
def test_a_limit_that_leaves_no_room_for_calls_is_warned_of(limit, warns):
    flags = ["--listen=127.0.0.1:0", f"--memory-limit={limit}"]
    command = [sys.executable, "-m", "embank_server", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as shard:
        first_line = shard.stderr.readline()
        shard.terminate()
        shard.communicate()
    assert ("leaves too little for the shard and its calls" in first_line) == warns
