"""`embank up --data-dir` starts a dead shard again, and `--port` fixes the addresses."""

import contextlib
import os
import re
import signal
import socket

import pytest

import embank
from embank.cli.scrape import scrape
from embank.local import supervisor
from embank.local.shards import LocalShards
from tests.client.cli.processes import assert_ended, run, started, wait_until_up
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.waiting import eventually

METRICS_OFFSET = 2400


def two_free_ports():
    """The first of them. They lie below the ports that the system hands out."""
    for port in range(20_000 + os.getpid() % 4000 * 2, 30_000, 2):
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for offset in (0, 1, METRICS_OFFSET, METRICS_OFFSET + 1):
                held.enter_context(socket.create_server(("127.0.0.1", port + offset)))
            return port
    pytest.fail("found no free ports")


def wait_until_back(process, shard):
    """The shard's new process id."""
    for line in process.stderr:
        if found := re.match(rf"shard {shard} is back: .*, pid (\d+)", line):
            return int(found[1])
    pytest.fail("the cluster has ended")


def test_a_trainer_goes_on_with_exact_counts_through_kills_and_a_restart_of_the_whole(tmp_path):
    port = two_free_ports()
    command = ("up", "--shards=2", f"--data-dir={tmp_path}", f"--port={port}")
    addresses = f"127.0.0.1:{port},127.0.0.1:{port + 1}"
    with contextlib.ExitStack() as stack:
        process = stack.enter_context(started(*command))
        printed, pids = wait_until_up(process, 2)
        assert printed == addresses
        client = stack.enter_context(embank.connect(addresses))
        table = client.create_table("t", **COUNTER)
        for victims in ([1], [0, 1]):
            pushes = [client.push_async(table.gradient(IDS, ONES)) for _ in range(2)]
            for shard in victims:
                os.kill(pids[shard], signal.SIGKILL)
            table.push(IDS, ONES)
            for push in pushes:
                push.result()
            if victims == [1]:
                pids[1] = wait_until_back(process, 1)
        assert table.read(IDS).tolist() == (-6 * ONES).tolist()
        metrics = scrape(f"http://127.0.0.1:{port + 1 + METRICS_OFFSET}/metrics")
        assert metrics.total("embank_shard") == 1

        process.terminate()
        assert process.wait(60) == 0
        again = stack.enter_context(started(*command))
        table.push(IDS, ONES)
        assert table.read(IDS).tolist() == (-7 * ONES).tolist()
        client.close()
        again.terminate()
        assert again.wait(60) == 0


def test_a_shard_with_a_damaged_folder_ends_the_cluster_with_the_cause(tmp_path):
    with started("up", "--shards=2", f"--data-dir={tmp_path}") as process:
        _, pids = wait_until_up(process, 2)
        (tmp_path / "shard-1" / "manifest").unlink()
        os.kill(pids[1], signal.SIGKILL)
        assert process.wait(60) == 1
        last_line = process.stderr.read().splitlines()[-1]
    assert re.match("DataLoss: the cluster stops.*shard 1: .*manifest is missing", last_line)
    assert_ended(pids)


def test_failed_starts_back_off_and_end_only_when_they_come_in_a_row(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "_FIRST_PAUSE_SECONDS", 0.1)
    monkeypatch.setattr(supervisor, "_LONGEST_PAUSE_SECONDS", 0.3)
    monkeypatch.setattr(supervisor, "_STABLE_SECONDS", 3600)
    monkeypatch.setattr(supervisor, "_MOST_FAILED_STARTS", 2)
    with contextlib.closing(LocalShards(1, "cpu", tmp_path)) as shards:
        (shard,) = shards.processes
        address = shard.address
        url = shard.metrics_url
        said = []
        watcher = supervisor.Supervisor(shard, said.append)

        def poll_until(words):
            eventually(lambda: watcher.poll() or (said and words in said[-1]), words)

        def kill_and_take_its_port():
            os.kill(shard.pid, signal.SIGKILL)
            eventually(shard.ending, "the shard's end")
            return socket.create_server(("127.0.0.1", int(address.rpartition(":")[2])))

        with kill_and_take_its_port():
            poll_until("the port is taken")
        poll_until("is back")
        assert (shard.address, shard.metrics_url) == (address, url)
        assert scrape(url).total("embank_shards") == 1

        with (
            kill_and_take_its_port(),
            pytest.raises(embank.Unavailable, match="2 starts in a row failed: shard 0: cannot"),
        ):
            poll_until("what it never says")
    pauses = [line.partition("starting it again")[2] for line in said if "again" in line]
    assert pauses == ["", " in 0.1 s", " in 0.2 s", " in 0.3 s"]


def test_a_port_that_leaves_no_room_for_the_other_shards_is_refused():
    result = run("up", "--shards=3", "--port=65534")
    assert result.returncode == 1
    assert re.search("--port is 65534.* 65533", result.stderr.replace(",", ""))
