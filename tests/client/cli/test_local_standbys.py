"""`LocalCluster(standby=True)` and `embank up --standby`."""

import os
import re
import signal

import pytest

import embank
from tests.client.cli.processes import assert_ended, press_ctrl_c, started, wait_until_up
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.processes import metric


def test_a_folder_gains_standbys_and_keeps_what_either_member_took(tmp_path):
    with embank.LocalCluster(data_dir=tmp_path) as alone, embank.connect(alone.addresses) as client:
        client.create_table("t", **COUNTER).push(IDS, ONES)
    options = ["--failover-after=3"]
    with embank.LocalCluster(data_dir=tmp_path, options=options, standby=True) as cluster:
        assert [metric([url], "embank_leader") for url in cluster.metrics_urls] == [1, 0]
        assert metric(cluster.metrics_urls[:1], "embank_standby_in_sync") == 1
        with embank.connect(cluster.addresses) as client:
            os.kill(cluster.pids[0], signal.SIGKILL)
            client.table("t").push(IDS, ONES)
        cluster.check()
    with pytest.raises(embank.InvalidArgument, match="standby=True"):
        embank.LocalCluster(data_dir=tmp_path)
    for pushes in (2, 3):
        cluster = embank.LocalCluster(data_dir=tmp_path, standby=True)
        with cluster, embank.connect(cluster.addresses) as client:
            assert (client.table("t").read(IDS) == -pushes).all()
            client.table("t").push(IDS, ONES)
    with pytest.raises(embank.Unavailable, match=r"a member of shard 0 has ended.*, and a member"):
        cluster.check()


def test_up_tells_how_to_cause_a_failover_reports_it_and_mends_the_pair(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with started("up", "--standby") as process:

        def read_until(pattern):
            for line in process.stderr:
                if found := re.match(pattern, line):
                    return found
            pytest.fail("the cluster has ended")

        addresses, pids = wait_until_up(process, 2)
        victim = int(read_until(r"To see a failover.*: kill -9 (\d+)")[1])
        with embank.connect(addresses) as client:
            table = client.create_table("t", **COUNTER)
            assert list(tmp_path.glob("embank-*/shard-0-peer"))
            os.kill(victim, signal.SIGKILL)
            table.push(IDS, ONES)
            read_until(f"shard 0 has failed over: {addresses.split(',')[1]} leads now")
            read_until("shard 0 has its standby again")
            assert (table.read(IDS) == -1).all()
        press_ctrl_c(process)
        assert process.wait(60) == 0
    assert_ended(pids)
    assert not list(tmp_path.glob("embank-*"))
