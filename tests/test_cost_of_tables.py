"""A step makes as many Python calls and kernel calls for 200 tables as for 10."""

import collections
import sys

import numpy as np
import pytest

import embank
from embank import optim
from embank_kernels.backends import open_device
from embank_server.config import Address, Config
from embank_server.disk.durability import Durability
from embank_server.disk.snapshot import Snapshot
from embank_server.metrics.collector import Metrics
from embank_server.rpc.server import Server
from embank_server.rpc.service import Service
from embank_server.shard import Shard
from embank_server.state import call_memory, working_bytes
from embank_server.state.state import State
from embank_server.tables import update_stats
from tests.harness.waiting import eventually

BATCH = 96
# It caches by the size of a message, so its number of calls depends on the sizes.
UNCOUNTED_MODULE = "embank_protos.wire.framing"
KINDS = [  # The table's options, the feature's mode, and the length of its bags.
    ({"rows": 8, "dim": 16, "optimizer": optim.Rprop()}, "sum", 1),
    ({"rows": 999, "dim": 50, "optimizer": optim.Adagrad(), "dtype": "float16"}, "mean", 6),
    ({"rows": 999, "dim": 3, "optimizer": optim.Adam(), "dtype": "float64"}, "max", 5),
    ({"dim": 8, "optimizer": optim.SGD(grad_clip=optim.ClipByNorm(1))}, "sum", 4),
    ({"rows": 999, "dim": 4, "optimizer": None}, "sum", 4),
]


class Calls:
    """Counts the calls of embank's own functions and kernels, on each side."""

    def __init__(self):
        self.counts = collections.Counter()
        self.busy = set()

    def count(self, side, frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if event == "call" and module.startswith("embank") and module != UNCOUNTED_MODULE:
            self.counts[side, frame.f_code.co_qualname] += 1
        elif event == "c_call" and argument.__name__ == "kernel":
            self.counts[side, "kernel"] += 1

    def watching(self, handler):
        """A stream's handler that is counted, and is busy until it asks for its next request."""

        def watched(frames, context):
            def requests():
                for frame in frames:
                    self.busy.add(context)
                    sys.setprofile(lambda *event: self.count("shard", *event))
                    yield frame
                    sys.setprofile(None)
                    self.busy.remove(context)

            try:
                yield from handler(requests(), context)
            finally:
                sys.setprofile(None)
                self.busy.discard(context)

        return watched

    def of(self, call, *arguments):
        sys.setprofile(lambda *event: self.count("client", *event))
        try:
            return call(*arguments)
        finally:
            sys.setprofile(None)
            eventually(lambda: not self.busy, "an idle shard")


@pytest.fixture
def calls(monkeypatch):
    calls = Calls()
    streaming = Service._streaming
    monkeypatch.setattr(Service, "_streaming", lambda *args: calls.watching(streaming(*args)))
    # A direct stream makes more reads for a longer message.
    monkeypatch.setenv("EMBANK_DIRECT_STREAMS", "0")
    monkeypatch.setattr(call_memory, "_TOO_SMALL_TO_COUNT", 0)  # Small calls skip the budget.
    monkeypatch.setattr(working_bytes, "_SHORT_PAYLOAD", 0)  # They are not measured either.
    # Updates are sampled for metrics by the clock. Here each table is sampled just once.
    monkeypatch.setattr(update_stats, "FIRST_UPDATES", 1)
    monkeypatch.setattr(update_stats._turns, "after", lambda _: 1e9)
    return calls


@pytest.fixture(params=[1, 2], ids=["1shard", "2shards"])
def shards(request, calls, tmp_path):
    """Shards in this process, so that their calls can be counted. They keep a log."""
    started = []
    for number in range(request.param):
        listen = Address("127.0.0.1", 0)
        folder = tmp_path / str(number)
        config = Config(shard=number, shards=request.param, listen=listen, data_dir=folder)
        shard = Shard(State(config, open_device("cpu")))
        disk = Durability(shard, folder, lambda: False)
        # The check of free disk space walks all tables on a timer, so turn it off.
        disk._room._stale_at = float("inf")
        disk._room.measure = lambda: None
        server = Server(config, Service(shard, Metrics(shard)))
        server.accept()
        started.append((server, disk))
    yield started
    for server, disk in started:
        server.drain()
        disk.close(snapshot=False)


@pytest.fixture
def addresses(shards):
    return [str(server.address) for server, _ in shards]


def count_a_step(client, calls, count, update):
    kinds = [KINDS[number % len(KINDS)] for number in range(count)]
    rng = np.random.default_rng(0)
    tables = {
        f"{count}/{number}": client.create_table(f"{count}/{number}", update=update, **options)
        for number, (options, _, _) in enumerate(kinds)
    }
    modes = {name: mode for name, (_, mode, _) in zip(tables, kinds, strict=True)}
    features = embank.Features(tables, mode=modes)
    lengths = np.array([np.full(BATCH, length) for _, _, length in kinds])
    lengths[1 :: len(KINDS), 0] = 0
    for step in range(3):  # Each brings ids that are new to the tables without `rows`.
        ids = [
            rng.integers(options.get("rows", 50), size=own.sum())
            + (50 * step if "rows" not in options else 0)
            for (options, _, _), own in zip(kinds, lengths, strict=True)
        ]
        calls.counts.clear()
        found = calls.of(features.lookup, np.concatenate(ids), lengths)
        calls.of(client.push, calls.of(found.gradient, np.ones_like(found.values)))
    return dict(calls.counts)


@pytest.mark.parametrize("update", [embank.Async(max_staleness=5), embank.Sync(1)], ids=str)
def test_a_step_makes_the_same_calls_for_any_number_of_tables(addresses, calls, update):
    counts = []
    for count in (10, 200):
        with embank.connect(addresses, rank=0) as client:
            counts.append(count_a_step(client, calls, count, update))
    few, many = counts
    assert few["shard", "kernel"] > 0
    assert few["client", "kernel"] > 0
    assert few["shard", "Pending._add_rows"] == len(addresses)
    assert many == few


def test_shards_make_the_same_calls_for_any_number_of_cached_disk_tables(addresses, calls):
    def count_a_repeated_step(client, count):
        options = {"dim": 4, "optimizer": optim.SGD(), "storage": "disk"}
        tables = [
            client.create_table(f"{count}/{number}", rows=[999, None][number % 2], **options)
            for number in range(count)
        ]
        features = embank.Features({table.name: table for table in tables})
        ids = np.tile(np.arange(2 * BATCH).reshape(BATCH, 2), (count, 1, 1))
        for _ in range(4):
            calls.counts.clear()
            found = calls.of(features.lookup, ids)
            calls.of(client.push, calls.of(found.gradient, np.ones_like(found.values)))
        return {key: number for key, number in calls.counts.items() if key[0] == "shard"}

    with embank.connect(addresses) as client:
        few, many = (count_a_repeated_step(client, count) for count in (10, 200))
    assert few["shard", "lines_to_update"] == len(addresses)
    assert many == few


@pytest.mark.parametrize("update", [embank.Async(), embank.Sync(1)], ids=str)
def test_shards_make_the_same_calls_for_any_number_of_tables_during_a_snapshot(
    shards, addresses, calls, monkeypatch, update
):
    def count_a_step_in_a_snapshot(client, count):
        options = {"dim": 4, "optimizer": optim.Rprop(), "update": update}
        tables = [
            client.create_table(f"{count}/{number}", rows=[4000, None][number % 2], **options)
            for number in range(count)
        ]
        for table in tables[1::2]:
            table.write(np.arange(4000), np.ones((4000, 4), np.float32))
        features = embank.Features({table.name: table for table in tables})
        ids = np.tile(np.arange(2 * BATCH).reshape(BATCH, 2), (count, 1, 1))
        counted = {}

        def step_and_write(running, copy, check_wanted):
            if not counted:
                for shift in (0, 2 * BATCH):
                    calls.counts.clear()
                    found = calls.of(features.lookup, ids // 2 + shift)
                    calls.of(client.push, calls.of(found.gradient, np.ones_like(found.values)))
                counted.update(calls.counts)
            write_table(running, copy, check_wanted)

        monkeypatch.setattr(Snapshot, "_write_table", step_and_write)
        _, disk = shards[0]
        assert disk.snapshot()
        return {key: number for key, number in counted.items() if key[0] == "shard"}

    write_table = Snapshot._write_table
    counts = []
    for count in (10, 200):
        with embank.connect(addresses, rank=0) as client:
            counts.append(count_a_step_in_a_snapshot(client, count))
    few, many = counts
    assert few["shard", "stash_rows"] == 1
    assert many == few
