"""What a scrape needs of a shard, and that the manual lists what it gives."""

import re

from embank.cli.scrape import scrape
from embank_kernels.backends import open_device
from embank_protos.v1 import shard_pb2 as pb
from embank_server.config import Address, Config
from embank_server.metrics.collector import Metrics
from embank_server.shard import Shard
from embank_server.state.standing import MemberCounts
from embank_server.state.state import State
from tests.harness.needs import REPOSITORY
from tests.server.disk.driving import Driven


def test_a_scrape_is_answered_while_an_update_holds_the_locks():
    state = State(Config(), open_device("cpu"))
    metrics = Metrics(Shard(state))
    metrics.observe_call("Change", "OK", 0.002, 100, 0)
    metrics.observe_call("Change", "NOT_FOUND", 0.02, 11, 0)
    address = metrics.serve(Address("127.0.0.1", 0))
    with state.creating, state.lock.exclusive:
        seen = scrape(f"http://{address}/metrics")
    assert seen.total("embank_received_bytes_total", method="Change") == 111
    assert seen.total("embank_rpc_duration_seconds_bucket", le="0.0025") == 1
    assert seen.total("embank_rpc_duration_seconds_bucket", le="0.025") == 2


def test_the_manual_lists_exactly_the_metrics_that_there_are(tmp_path):
    other = Address("127.0.0.1", 1)
    every_role = Config(peer=other, arbiter="file://arbiter", replica_of=(other,))
    metrics = Metrics(Shard(State(every_role, open_device("cpu"))))
    metrics.watch(lambda: pb.Standing(role=pb.ROLE_LEADER), MemberCounts())
    text = b"".join(metrics.render(openmetrics=False))
    with Driven(tmp_path) as with_a_disk_table:
        with_a_disk_table.create(1, storage="disk")
        text += b"".join(Metrics(with_a_disk_table.shard).render(openmetrics=False))
    names = set(re.findall(r"^# TYPE (embank_\w+)", text.decode(), re.MULTILINE))
    manual = (REPOSITORY / "docs" / "metrics.md").read_text()
    assert set(re.findall(r"`(embank_\w+)`", manual)) - {"embank_cluster"} == names
