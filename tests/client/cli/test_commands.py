"""`embank status` and `embank top`."""

import json
import os
import pty
import signal
import subprocess

import numpy as np
import pytest
from prometheus_client.samples import Sample
from typer.testing import CliRunner

import embank
from embank import optim
from embank.cli.activity import Activity
from embank.cli.app import app
from embank.cli.observer import Observation, metrics_url
from embank.cli.scrape import Scrape
from embank_protos.v1 import shard_pb2 as pb
from tests.client.cli.processes import COMMAND
from tests.harness.loopback import free_port


def invoke(addresses, *arguments):
    environment = {"EMBANK_ADDRESSES": ",".join(addresses), "COLUMNS": "80"}
    return CliRunner().invoke(app, arguments, env=environment, catch_exceptions=False)


def line_of(text, start):
    (line,) = (line for line in text.splitlines() if line.startswith(start))
    return line.split()


@pytest.fixture
def items(client):
    """After two updates, of which the second flipped every sign."""
    table = client.create_table("items", rows=1000, dim=4, optimizer=optim.Rprop())
    for sign in (1, -1):
        table.push(np.arange(10), np.full((10, 4), sign, np.float32))
    return table


@pytest.fixture
def down():
    """An address that is ours, and that nothing listens on."""
    return f"127.0.0.1:{free_port()}"


def test_status_gives_json(cluster, client, items):
    client.create_table("frozen", rows=2, dim=3, optimizer=None, dtype="float16")
    report = json.loads(invoke(cluster.addresses[::-1], "status", "--json").stdout)
    assert [shard["address"] for shard in report["shards"]] == cluster.addresses
    assert [shard["metrics_url"] for shard in report["shards"]] == cluster.metrics_urls
    frozen, trained = report["tables"]
    assert (frozen["optimizer"], frozen["dtype"], frozen["bytes"]) == (None, "float16", 12)
    assert trained["hyperparameters"]["etas"] == [0.5, 1.2]
    assert (trained["rows_per_shard"], trained["updates"]) == ([500, 500], 2)


def test_status_shows_the_rest_when_a_shard_is_down(cluster, items, down):
    result = invoke([down, cluster.addresses[0]], "status", "--timeout=0.3")
    assert result.exit_code == 1
    assert line_of(result.stdout, "?") == ["?", down, "down"]
    assert (
        " ".join(line_of(result.stdout, "items")) == "items 500 4 float32 23.44 KiB Rprop Async 2"
    )


def test_status_refuses_part_of_a_cluster_and_no_cluster(cluster, down):
    with pytest.raises(embank.InvalidArgument, match="missing shard 1"):
        invoke(cluster.addresses[:1], "status")
    with pytest.raises(embank.Unavailable, match=r"no answer in 0\.1 s"):
        invoke([down], "status", "--timeout=0.1")


def test_top_prints_one_view_into_a_pipe(cluster, items):
    view = invoke(cluster.addresses, "top", "--interval=0.1").stdout
    assert "2 of 2 shards up" in view
    assert line_of(view, "items") == ["items", "1k", "0", "0", "0", "50%", "0%", "0%"]


def test_top_redraws_a_terminal_and_gives_it_back(cluster, items):
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [*COMMAND, "top", "--interval=0.1", "--addresses", ",".join(cluster.addresses)],
        stdout=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        try:
            shown = b""
            while "····█·····".encode() not in shown:  # Every step is 0.005.
                items.push(np.arange(10), np.zeros((10, 4)))
                shown += os.read(screen, 1 << 16)
            process.send_signal(signal.SIGINT)
            while b"\x1b[?1049l" not in shown:  # Leaves the alternate screen.
                shown += os.read(screen, 1 << 16)
            assert process.wait(30) == 0
        finally:
            process.kill()
            os.close(screen)


def test_rates_and_quantiles_come_from_differences_and_survive_a_restart():
    def look(time, updates, calls):
        samples = [Sample("embank_updates_total", {"table": "t"}, updates)]
        for bound, count in zip(("0.001", "0.003", "+Inf"), calls, strict=True):
            labels = {"method": "Lookup", "le": bound}
            samples.append(Sample("embank_rpc_duration_seconds_bucket", labels, count))
        return [Observation("a:1", time, metrics=Scrape(samples))]

    first = look(0, 100, (50, 50, 50))
    activity = Activity(first, look(2, 140, (52, 60, 60)))
    assert activity.tables["t"].rates["updates_total"] == [20]
    assert activity.calls["a:1", "Lookup"].quantile(0.6) == pytest.approx(0.002)
    assert Activity(first, look(2, 6, (0, 0, 0))).tables["t"].rates["updates_total"] == [3]


@pytest.mark.parametrize(
    ("bound", "host"), [("0.0.0.0", "shard"), ("[::]", "shard"), ("other", "other")]
)
def test_metrics_are_sought_on_the_shards_host(bound, host):
    described = pb.DescribeResponse(metrics_address=f"{bound}:9470")
    assert metrics_url("shard:7070", described) == f"http://{host}:9470/metrics"


def test_status_and_top_show_the_shards_of_a_table_that_is_on_some(cluster, client, items):
    for name in ("left", "right"):
        client.create_table(name, rows=10, dim=4, optimizer=None, shards=1)
    tables = json.loads(invoke(cluster.addresses, "status", "--json").stdout)["tables"]
    assert [(table["shards"], table["rows_per_shard"], table["stage"]) for table in tables] == [
        ([0, 1], [500, 500], "ready"),
        ([0], [10, 0], "ready"),
        ([1], [0, 10], "ready"),
    ]
    names = ("items", "left", "right")
    view = invoke(cluster.addresses, "status").stdout
    assert [line_of(view, name)[-1] for name in names] == ["all", "0", "1"]
    view = invoke(cluster.addresses, "top", "--interval=0.1").stdout
    assert [line_of(view, name)[-1] for name in names] == ["2", "1", "1"]
