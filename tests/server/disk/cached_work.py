"""Seeded changes of every kind, for shards whose tables differ only in their `storage`."""

import numpy as np

from embank import optim
from embank_protos.codecs.modes import Sync
from embank_server.disk import compaction, increments
from embank_server.tables import disk_rows

IDS = 200
DENSE, HALF, OPEN, EVICTING, STEPPED = range(1, 6)
TABLES = {
    DENSE: {"rows": IDS, "dim": 3, "optimizer": optim.Rprop()},
    HALF: {"rows": IDS, "dim": 5, "optimizer": optim.Adam(lr=0.25), "dtype": "bfloat16"},
    OPEN: {"rows": None, "optimizer": optim.RowwiseAdagrad(), "dtype": "float64"},
    EVICTING: {"rows": None, "admit_after": 2, "max_rows": 60},
    STEPPED: {"rows": None, "optimizer": optim.Adagrad(), "mode": Sync(2)},
}


def as_if_large(monkeypatch):
    """Give small tables many row files, compaction, and snapshots of only their changes."""
    monkeypatch.setattr(disk_rows, "_LEAST_FILE_BYTES", 2048)
    monkeypatch.setattr(compaction, "_SLACK_BYTES", 0)
    monkeypatch.setattr(compaction, "_PIECE_BYTES", 1024)
    monkeypatch.setattr(increments, "_LEAST_TABLE_BYTES", 0)
    monkeypatch.setattr(increments, "_MOST_BYTES_TO_TABLES", 4)


def create_tables(shard, storage):
    for id, options in TABLES.items():
        shard.create(id, storage=storage, **options)
    for rank in range(2):
        shard.join_steps(STEPPED, rank)


def change(shard, seed):
    """One change, which depends only on the seed and the shard's state."""
    rng = np.random.default_rng(seed)
    id = int(rng.integers(1, 6))
    ids = rng.integers(IDS, size=rng.choice([1, 8, 50]))
    value, kind = float(rng.integers(-4, 5)) + 0.5, rng.random()
    if kind < 0.1:
        shard.delete(id, ids)
    elif kind < 0.25:
        shard.write(id, ids, value)
    elif id == STEPPED:
        rank = int(rng.integers(2))
        shard.push(id, ids, value, rank, shard.state.tables[id].steps.next_step(rank))
    else:
        shard.push(id, ids, value)


def compact(shard):
    while shard.disk._compaction.compact_one():
        pass


def rows_of(shard):
    """All that changes have decided, without what differs between storages and runs."""
    return [
        (table["info"].updates, table["positions"], table["rows"], table.get("held"))
        for table in shard.contents()["tables"]
    ]
