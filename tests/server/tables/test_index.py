"""Tables without `rows`, in one process, against a plain model."""

import dataclasses
import functools

import numpy as np
import pytest

from embank_kernels.backends import open_device
from embank_kernels.cpu.hashmap import HashMap
from embank_kernels.dtypes import BFLOAT16, FLOAT32
from embank_kernels.errors import ResourceExhausted
from embank_kernels.init import Normal
from embank_protos import placement
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec
from embank_server.changes.room import make_room
from embank_server.disk import table_arrays
from embank_server.state.memory import Memory
from embank_server.state.memory_rule import MemoryRule
from embank_server.tables import admission, hash_index
from embank_server.tables.table import Table

LIMIT = 1 << 26
RULE = MemoryRule(LIMIT, LIMIT, 2**40)
PLAIN = TableSpec("t", 2, None, FLOAT32, False, Normal(), 1, None)
OPTIONS = [
    {},
    {"max_rows": 300},
    {"max_rows": 20},
    {"expire_after": 9.0},
    {"admit_after": 3},
    {"admit_after": 2, "max_rows": 100, "expire_after": 19.0},
]
MOST_WAITING = 400


@pytest.fixture(autouse=True)
def few_may_wait(monkeypatch):
    bounded = functools.partial(admission.Admission, most=MOST_WAITING)
    monkeypatch.setattr(admission, "Admission", bounded)


@pytest.fixture
def device(device_name):
    device = open_device(device_name)
    with device.call():
        yield device


class Model:
    def __init__(self, admit_after=1, max_rows=10**9, expire_after=1e9):
        self.admit_after, self.max_rows, self.expire_after = admit_after, max_rows, expire_after
        self.positions, self.updated, self.waiting = {}, {}, {}
        self.changes = self.evicted = 0

    def place(self, ids, now, admit_all):
        """The ids' positions, or None if they cannot fit."""
        unknown = [id for id in ids if id not in self.positions]
        pushes = {id: self.waiting.get(id, 0) + 1 for id in unknown}
        waiting = {id: n for id, n in (self.waiting | pushes).items() if n < self.admit_after}
        if admit_all:
            waiting = {id: n for id, n in waiting.items() if id not in pushes}
        waiting = dict(list(waiting.items())[:MOST_WAITING])
        own = [id for id in ids if id not in waiting]
        if len(own) > self.max_rows:
            return None
        self.waiting, self.changes = waiting, self.changes + 1
        others = sorted(
            self.positions.keys() - own, key=lambda id: (self.updated[id], self.positions[id])
        )
        self.evict(others[: max(0, len(others) + len(own) - self.max_rows)])
        free = iter(sorted(set(range(len(others) + len(own))) - set(self.positions.values())))
        for id in own:
            if id not in self.positions:
                self.positions[id] = next(free)
            self.updated[id] = (now, self.changes)
        return [self.positions.get(id, -1) for id in ids]

    def expire(self, now):
        self.evict([id for id in self.positions if now - self.updated[id][0] >= self.expire_after])

    def evict(self, ids):
        self.evicted += len(ids)
        for id in ids:
            del self.positions[id], self.updated[id]


def new_table(device, fill=True, **options):
    table = Table(1, 1, dataclasses.replace(PLAIN, **options), 0, 1)
    table.allocate(device, LIMIT, fill)
    return table


def changes(seed, count, ids_in_all=None):
    """Ids, a time that often stands still, and whether it is a write."""
    rng, now = np.random.default_rng(seed), 1.0
    edges = [-(2**63), -1, 0, 2**63 - 1]
    known = np.array([*edges, *rng.integers(-(2**63), 2**63 - 1, 900)])
    for _ in range(count):
        now += 2 * rng.integers(2)
        pool = known[: rng.choice([40, len(known)])] if ids_in_all is None else range(ids_in_all)
        yield rng.choice(pool, rng.integers(36), replace=False), now, rng.random() < 0.2


def change(table, ids, now, admit_all):
    """Expire, then place the ids and set their rows to the time. None if they are refused."""
    table.expire(now)
    try:
        make_room(Memory(RULE, lambda: table.bytes), [(table, [ids])], admit_all=admit_all)
    except ResourceExhausted:
        return None
    positions = table.place(ids, now, admit_all)
    own = positions[positions >= 0]
    table.storage.write(own, Chunk(own, np.full((len(own), 2), now, FLOAT32), {}))
    return positions.tolist()


def everything(table):
    arrays = table.index.export_state() | table_arrays.export_rows(
        table, np.arange(table.index.capacity)
    )
    return {name: array.tobytes() for name, array in arrays.items()}


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_positions_admissions_and_evictions_follow_the_model(device, options):
    table, model, refusals = new_table(device, **options), Model(**options), 0
    for ids, now, admit_all in changes(0, 400):
        evicted = model.evicted
        model.expire(now)
        assert table.index.is_due(now) == (model.evicted > evicted)
        expected = model.place(ids.tolist(), now, admit_all)
        refusals += expected is None
        assert change(table, ids, now, admit_all) == expected
        stored, positions = table.index.stored(0, table.index.capacity)
        assert dict(zip(stored.tolist(), positions.tolist(), strict=True)) == model.positions
        assert table.index.find(stored).tolist() == positions.tolist()
        assert table.index.count == len(model.positions)
    assert table.counts.rows_evicted == model.evicted
    assert bool(model.evicted) == bool(options.keys() - {"admit_after"})
    assert bool(refusals) == (options.get("max_rows") == 20)
    assert table.index.room.waiting <= MOST_WAITING


@pytest.mark.parametrize("options", [*OPTIONS, {"rows": 50, "dtype": BFLOAT16}], ids=str)
def test_a_copy_taken_while_the_table_changes_replays_to_the_same_bits(device, options):
    table, log = new_table(device, **options), list(changes(1, 200, options.get("rows")))
    for record in log[:30]:
        change(table, *record)
    state, saved = table.index.export_state(), {}

    def save(positions):
        for position in set(positions.tolist()) & set(range(state["capacity"].item())):
            if position not in saved:
                saved[position] = table_arrays.export_rows(table, np.array([position]))

    table.watcher = save
    handed_out = [change(table, *record) for record in log[30:]]
    save(np.arange(table.index.capacity))

    copy = new_table(device, fill=False, **options)
    table_arrays.import_state(copy, state)
    for position, arrays in saved.items():
        table_arrays.import_rows(copy, np.array([position]), arrays)
    copy.index.finish_import()
    assert [change(copy, *record) for record in log[30:]] == handed_out
    assert everything(copy) == everything(table)


def test_a_large_table_evicts_in_order_and_expires_in_batches(device):
    rows, rng = 3 * hash_index.MOST_EXPIRED, np.random.default_rng(2)
    table = new_table(device, max_rows=rows, expire_after=100.0)
    for ids in np.array_split(np.arange(rows), 50):
        change(table, ids, 1.0, False)
    parts = np.array_split(rng.permutation(rows), 8)
    for ids in parts:
        change(table, ids, 2.0, False)
    change(table, -1 - np.arange(len(parts[0])), 3.0, False)
    assert [(table.index.find(ids) >= 0).mean() for ids in parts] == [0] + 7 * [1]
    table.expire(102.5)
    assert table.index.count == rows - hash_index.MOST_EXPIRED
    while table.index.is_due(102.5):
        table.expire(102.5)
    assert sorted(-1 - table.index.stored(0, rows)[0]) == list(range(len(parts[0])))


def test_the_room_for_several_updates_holds_whatever_they_admit(device):
    table, ids = new_table(device, admit_after=2), np.arange(10)
    table.grow(table.index.room_for(ids, admit_all=False, updates=2))
    assert table.place(ids, 1.0, False).tolist() == [-1] * 10
    assert table.place(ids, 1.0, False).tolist() == list(range(10))


def test_a_map_grows_past_its_hint():
    ids, hashmap = np.random.default_rng(3).permutation(5000) - 2500, HashMap(10)
    for start in range(0, len(ids), 50):
        hashmap.grow(start + 50)
        hashmap.add(ids[start : start + 50], np.arange(start, start + 50))
    assert hashmap.find(ids).tolist() == list(range(len(ids)))


@pytest.mark.parametrize("stride", [1, 1000, 1024, 2**32, 2**44])
def test_ids_of_one_stride_and_one_shard_spread_over_the_buckets(stride):
    ids = np.arange(1 << 18) * stride
    ids = ids[placement.shards_of(ids, 4) == 1][: 1 << 15]
    hashmap = HashMap(len(ids))
    hashmap.grow(len(ids))
    hashmap.add(ids, np.arange(len(ids)))
    # Thrown at random, half as many ids as buckets leave exp(-1/2) of them empty.
    assert np.mean(hashmap._heads == 0) == pytest.approx(np.exp(-0.5), abs=0.01)
