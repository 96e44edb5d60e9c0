"""What /metrics says while a shard replays its log."""

import subprocess
import sys

import embank
from embank.cli.scrape import scrape
from tests.client.cli.processes import run
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.loopback import free_port
from tests.harness.processes import Shards
from tests.harness.waiting import eventually

# Pauses after the first push that it replays, until its standard input ends.
PAUSING_SERVER = """
import sys
from embank_server import __main__, shard

replay = shard.Shard.replay
def pausing(self, record):
    replay(self, record)
    if any(table.updates for table in self.state.all_tables()):
        print("replayed", flush=True)
        sys.stdin.read()
shard.Shard.replay = pausing
__main__.main()
"""


def test_a_recovering_shard_says_so_and_no_counter_falls_when_it_has_finished(tmp_path):
    with (
        Shards(1, [f"--data-dir={tmp_path}"]) as shards,
        embank.connect(shards.addresses) as client,
    ):
        table = client.create_table("t", **COUNTER)
        for _ in range(3):
            table.push(IDS, ONES)
    address, metrics = shards.addresses[0], f"127.0.0.1:{free_port()}"
    url = f"http://{metrics}/metrics"
    flags = [f"--listen={address}", f"--metrics-listen={metrics}", f"--data-dir={tmp_path}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", PAUSING_SERVER, *flags], **pipes) as process:
        try:
            assert process.stdout.readline() == "replayed\n"
            during = scrape(url)
            status = run("status", f"--addresses={address}", "--timeout=2")
            process.stdin.close()
            eventually(lambda: scrape(url).total("embank_recovering") == 0, "the recovery's end")
            after = scrape(url)
        finally:
            process.kill()

    assert status.returncode == 1
    assert "is starting, and serves once it has recovered" in status.stderr
    assert during.total("embank_recovering") == 1
    assert during.total("embank_shards") == 1
    assert during.total("embank_memory_used_bytes") == ONES.size * 4
    assert during.total("embank_log_bytes") is None
    assert after.total("embank_log_bytes") > 0
    assert after.total("embank_updates_total", table="t") == 0
    counters = [s for s in during.samples if s.name.endswith(("_total", "_count", "_bucket"))]
    assert counters
    for sample in counters:
        assert after.total(sample.name, **sample.labels) >= sample.value, sample
