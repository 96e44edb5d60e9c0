"""After random work, each member's snapshot is the leader's, to the bit."""

import contextlib

import numpy as np
import pytest

import embank
from embank import optim
from embank_protos.v1 import table_pb2
from embank_server.disk import frames
from embank_server.disk.sections import decode_section
from tests.harness.waiting import eventually

DIM = 5
TABLES = {
    "dense": {"rows": 300, "optimizer": optim.Rprop()},
    "half": {"rows": 300, "optimizer": optim.Adam(), "dtype": "float16"},
    "any": {"optimizer": optim.Adagrad()},
    "admitting": {"optimizer": optim.Adagrad(), "admit_after": 2},
    "evicting": {"optimizer": optim.Adagrad(), "max_rows": 40},
    "expiring": {"optimizer": optim.SGD(0.1), "expire_after": 0.3},
    "stale": {"optimizer": optim.SGD(0.1), "update": embank.Async(max_staleness=1)},
}
SYNC = {"optimizer": optim.Adagrad(), "admit_after": 2, "max_rows": 60, "update": embank.Sync(2)}


class Work:
    def __init__(self, pair, seed):
        self._rng = np.random.default_rng(seed)
        self.client = pair.connect()
        self.tables = [self.client.create_table(n, dim=DIM, **more) for n, more in TABLES.items()]
        self._ranks = [pair.connect(rank=rank) for rank in range(2)]
        self._stepping = [rank.create_table("sync", dim=DIM, **SYNC) for rank in self._ranks]
        self._held = None

    def run(self, count):
        for _ in range(count):
            table = self.tables[self._rng.integers(len(self.tables))]
            kinds = [self._push, self._push, self._write, self._delete, self._step, self._set]
            self._rng.choice(kinds)(table)

    def hold_a_gradient(self):
        """Rank 0's half of a step."""
        if not self._held:
            self._held = self._ranks[0].push_async(self._stepping[0].gradient(*self._rows()))

    def end_the_step(self):
        self.hold_a_gradient()
        self._stepping[1].push(*self._rows())
        self._held.result(60)
        self._held = None

    def leave(self):
        self.end_the_step()
        for rank in self._ranks:
            rank.close()

    def _rows(self):
        ids = self._rng.integers(0, 300, self._rng.integers(1, 30))
        return ids, self._rng.normal(size=(len(ids), DIM)).astype(np.float32)

    def _push(self, table):
        ids, values = self._rows()
        (found,) = self.client.lookup(embank.Bags(table, ids.reshape(-1, 1), mode="mean"))
        for _ in range(self._rng.integers(1, 4)):  # The third is too stale for one table.
            self.client.push(found.gradient(values))

    def _write(self, table):
        table.write(*self._rows())

    def _delete(self, table):
        table.delete(self._rows()[0])
        self.client.table("sync").delete(self._rows()[0])

    def _step(self, _):
        self.end_the_step() if self._held else self.hold_a_gradient()

    def _set(self, _):
        self.tables[2].set_hyperparameters(lr=self._rng.uniform(0.01, 0.1))


def snapshot_of(member):
    """Its sections, without the clock that it read at the snapshot's moment."""
    (path,) = member.folder.glob("snapshot-*[0-9]")
    sections = []
    for frame in frames.FrameReader(path, frames.SNAPSHOT):
        kind, values, arrays = decode_section(frame)
        values.pop("time", None)
        contents = {name: array.tobytes() for name, array in arrays.items()}
        if "info" in contents:  # Protobuf writes the entries of a map in any order.
            contents["info"] = table_pb2.TableInfo.FromString(contents["info"])
            contents["info"].ClearField("bytes")  # A copy has less spare room.
        sections.append((kind, values, contents))
    return sections


@pytest.mark.parametrize("seed", range(2))
def test_the_members_are_bit_equal_after_random_work(start_pair, seed):
    pair, first, second = start_pair(flags=["--snapshot-after=200KB"])
    work = Work(pair, seed)
    work.run(120)
    work.hold_a_gradient()
    replica = pair.add_replica()
    work.run(60)
    work.hold_a_gradient()
    pair.settled()[0].lose()
    work.run(60)
    work.hold_a_gradient()
    lost = first if first.process.poll() is not None else second
    lost.start()
    work.run(120)
    leader, standby = pair.settled()
    assert standby is lost
    # A snapshot may overtake a follower while it looks for the new leader, so that it copies again.
    assert all(member.metric("embank_full_copies_total") >= 1 for member in (lost, replica))
    assert leader.metric("embank_rows_evicted_total") > 0
    assert leader.metric("embank_rows_deleted_total") > 0
    work.end_the_step()
    position = leader.position()
    work.hold_a_gradient()
    eventually(lambda: leader.position() > position, "the gradient to arrive")
    # A later eviction could fall between the members' snapshots.
    eventually(lambda: not work.tables[5].info().rows, "the rows to expire")
    with contextlib.closing(pair.connect()) as client:
        client.purge()
    sections = snapshot_of(leader)
    assert {"held", "rows", "steps"} <= {kind for kind, _, _ in sections}
    copies = [snapshot_of(standby), snapshot_of(replica)]
    work.leave()
    assert copies == [sections, sections]
