"""Sync tables that share a barrier behave as if each had its own, also across restarts."""

import threading

import numpy as np
import pytest

from embank_kernels.gradient import row_term
from embank_protos.codecs.modes import Sync
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import parse
from embank_protos.wire.payload import PayloadWriter
from embank_server.changes import step_end
from embank_server.disk.log import DiskLog
from embank_server.lookups.request import PreparedLookup
from tests.harness.raw_calls import encode_term
from tests.server.disk.driving import Driven

RANKS, TABLES, ROWS = 3, (1, 2, 3, 4), 6


class Barrier:
    """One table under SGD with lr=1, from zeros."""

    def __init__(self, mean):
        self.rows, self.mean = np.zeros(ROWS), mean
        self.round = self.step = 0
        self.held, self.left = {rank: [] for rank in range(RANKS)}, set()

    def next_step(self, rank):
        return self.step + len(self.held[rank])

    def push(self, rank, step, ids, value):
        if step == self.next_step(rank):
            self.held[rank].append(np.bincount(ids, minlength=ROWS) * value)
        self.settle()

    def leave(self, rank):
        self.left.add(rank)
        self.settle()
        if len(self.left) == RANKS:
            self.left, self.round, self.step = set(), self.round + 1, 0

    def settle(self):
        while any(self.held.values()) and all(q or r in self.left for r, q in self.held.items()):
            gradients = [queue.pop(0) for queue in self.held.values() if queue]
            self.rows -= sum(gradients) / (len(gradients) if self.mean else 1)
            self.step += 1


def push(shard, rank, gradients):
    """Each is a table, its step, the ids and their value."""
    message, payload = pb.Push(rank=rank, trainer=100 + rank), PayloadWriter()
    for table, step, ids, value in gradients:
        term = row_term(ids, np.full((len(ids), shard.state.tables[table].spec.dim), value, "f"))
        gradient = message.gradients.add(table=table, step=step)
        encode_term(gradient, payload, term)
    shard.send(payload, push=message)


def set_up(shard):
    for table in TABLES:
        mode = Sync(RANKS, reduce="sum" if table == 4 else "mean")
        shard.create(table, rows=ROWS if table % 2 else None, dim=table, mode=mode)
        for rank in range(RANKS):
            shard.join_steps(table, rank)


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_pushes_leaves_and_restarts_follows_a_barrier_a_table(
    tmp_path, device_name, seed
):
    rng, models = np.random.default_rng(seed), {table: Barrier(table != 4) for table in TABLES}
    shard, shared = Driven(tmp_path, device_name), 0
    set_up(shard)
    for _ in range(150):
        # Mostly a rank that is awaited pushes all the tables, as in training.
        rank = min(
            rng.permutation(RANKS).tolist(),
            key=lambda rank: len(models[1].held[rank]) * (rng.random() < 0.9),
        )
        members = [
            table for table in rng.permutation(TABLES).tolist() if rank not in models[table].left
        ]
        chance = rng.random()
        if chance < 0.03:
            shard.disk.close(snapshot=bool(rng.integers(2)))
            shard = Driven(tmp_path, device_name)
        elif chance < 0.06 and members:
            shard.join_steps(members[0], rank)
        elif chance < 0.12:
            for table in members[: rng.choice([1, 4, 4])]:
                model = models[table]
                leave = pb.Leave(table=table, rank=rank, trainer=100 + rank, round=model.round)
                shard.send(leave=leave)
                model.leave(rank)
        else:
            gradients = []
            for table in members[: 2 if chance < 0.15 else None]:
                step = max(0, models[table].next_step(rank) - (rng.random() < 0.02))
                gradients.append((table, step, rng.integers(ROWS, size=rng.integers(4)), 6.0))
                models[table].push(rank, *gradients[-1][1:])
            push(shard, rank, gradients)
        shared += any(table.steps.cohort for table in shard.state.all_tables())
        for table, model in models.items():
            steps = shard.state.tables[table].steps
            assert shard.read(table, range(ROWS)) == model.rows.tolist()
            expected = [model.next_step(rank) for rank in range(RANKS)]
            assert [steps.next_step(rank) for rank in range(RANKS)] == expected
        assert shard.state.memory.used == sum(table.bytes for table in shard.state.all_tables())
        for table in shard.state.all_tables():
            held = sum(
                np.count_nonzero(g) for queue in models[table.id].held.values() for g in queue
            )
            assert table.bytes - table.bytes_at(table.index.room) == held * (8 + 4 * table.spec.dim)
    shard.disk.close(snapshot=False)
    assert shared


def test_a_dropped_member_leaves_the_others_their_gradients(tmp_path, device_name):
    with Driven(tmp_path, device_name) as shard:
        set_up(shard)
        ids = np.array([2])
        push(shard, 0, [(table, 0, ids, 3.0) for table in (1, 2, 3)])
        shard.drop(1)
        for rank in (1, 2):
            push(shard, rank, [(table, 0, ids, 6.0) for table in (3, 2)])
        assert [shard.read(table, ids) for table in (2, 3)] == [[-5], [-5]]


@pytest.mark.parametrize(("owner", "name"), [(DiskLog, "append"), (step_end.joining, "join")])
def test_a_lookup_waits_neither_for_the_log_nor_for_a_steps_sum(
    tmp_path, device_name, monkeypatch, owner, name
):
    def look_up():
        request, payload = pb.LookupRequest(), PayloadWriter()
        payload.add(request.queries.add(table=1, kind=pb.QUERY_KIND_ROWS).bags.ids, np.array([2]))
        response, output = pb.LookupResponse(), PayloadWriter()
        lookup = PreparedLookup(shard.state, *parse(pb.LookupRequest, payload.whole(request)))
        lookup.run(response, output)
        _, values = parse(pb.LookupResponse, output.whole(response))
        seen.append(np.frombuffer(values, "f", 1).item())

    def meanwhile(*arguments):
        reader = threading.Thread(target=look_up, daemon=True)
        reader.start()
        reader.join(30)
        return original(*arguments)

    seen, original = [], getattr(owner, name)
    with Driven(tmp_path, device_name) as shard:
        set_up(shard)
        for rank in range(RANKS - 1):
            push(shard, rank, [(1, 0, np.array([2]), 3.0)])
        monkeypatch.setattr(owner, name, meanwhile)
        push(shard, RANKS - 1, [(1, 0, np.array([2]), 3.0)])
        look_up()
    assert seen == [0, -3]
