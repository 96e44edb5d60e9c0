"""Sync steps across a move."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from embank import optim
from tests.harness.moves import COUNTING, move, phases
from tests.harness.waiting import eventually

IDS = np.arange(200)
ONES = np.ones((200, 1))
KINDS = {
    "dense": {"rows": 200, "optimizer": optim.Rprop()},
    "any": {"optimizer": optim.Adam(grad_clip=optim.ClipByNorm(1.0))},
    "placed": {"optimizer": optim.Adagrad(0.1), "shards": 1},
    "admitting": {"optimizer": optim.SGD(0.1), "admit_after": 4},
}


class Run:
    """Three ranks, whose gradients depend on the rows. The last leaves early in each round."""

    def __init__(self, addresses):
        self._addresses = addresses
        self.steps = [0] * 3

    def train(self, rank, goes_on):
        with embank.connect(self._addresses, rank=rank, timeout=20) as client:
            tables = [
                client.create_table(name, dim=4, update=embank.Sync(3, timeout=30), **kind)
                for name, kind in KINDS.items()
            ]
            random = np.random.default_rng(rank)
            round = 0
            while goes_on(rank, round):
                for step in range(4 if rank == 2 else 12):
                    ids = random.choice(IDS, 30)
                    found = client.lookup(*(embank.Rows(table, ids) for table in tables))
                    # Before its first step, a rank that has left reads rows that still change.
                    rows = [each.values * (step > 0) for each in found]
                    gradients = [
                        each.gradient(np.sin(values + rank))
                        for each, values in zip(found, rows, strict=True)
                    ]
                    client.push(*gradients[:3])
                    client.push(gradients[3])
                    self.steps[rank] += 1
                for table in tables:
                    table.leave()
                round += 1

    def contents(self):
        with embank.connect(self._addresses) as client:
            return {
                name: (client.table(name).read(IDS), client.table(name).state(IDS))
                for name in KINDS
            }


def test_a_run_that_was_moved_gives_the_same_bits_as_one_that_was_not(start):
    still, two, three, one = start(1), start(2), start(3), start(1)
    decided = {}  # Whether each round is run. The first rank to ask decides for all.
    lock = threading.Lock()
    has_moved = threading.Event()

    def until_moved(rank, round):
        with lock:
            return decided.setdefault(round, not has_moved.is_set())

    def wait_for_steps():
        wanted = moved.steps[0] + 15
        eventually(lambda: moved.steps[0] > wanted or ranks[0].done(), "more steps")

    with ThreadPoolExecutor(3) as pool:
        moved = Run(two.addresses)
        ranks = [pool.submit(moved.train, rank, until_moved) for rank in range(3)]
        try:
            for old, new in (two, three), (three, one):
                wait_for_steps()
                move(old, new)
            wait_for_steps()
        finally:
            has_moved.set()
        for rank in ranks:
            rank.result()
        expected = Run(still.addresses)
        list(pool.map(expected.train, range(3), [lambda _, round: decided[round]] * 3))
    assert moved.steps == expected.steps
    np.testing.assert_equal(moved.contents(), expected.contents())


def test_there_is_no_cut_until_a_dead_rank_returns_and_others_train_on(start):
    old, new = start(2), start(3)
    said = []
    with (
        embank.connect(old.addresses, rank=0) as first,
        embank.connect(old.addresses, rank=0) as unrelated,
        ThreadPoolExecutor(1) as pool,
    ):
        table = first.create_table("t", update=embank.Sync(2, reduce="sum"), **COUNTING)
        other = unrelated.create_table("other", update=embank.Sync(1), **COUNTING)
        waiting = first.push_async(table.gradient(IDS, ONES))
        eventually(lambda: table.info().bytes, "a held gradient")
        moving = pool.submit(move, old, new, max_pause=2, say=said.append)
        eventually(lambda: said, "the command to name a rank")
        assert said == ['waiting, since step 0 of "t" waits for rank 1']
        for _ in range(5):
            other.push(IDS, ONES)
        assert phases(old) == ["copying"] * 2
        with embank.connect(old.addresses, rank=1) as second:
            second.table("t").push(IDS, 2 * ONES)
            waiting.result(20)
            moving.result(20)
            waiting = first.push_async(table.gradient(IDS, ONES))
            second.table("t").push(IDS, 2 * ONES)
            waiting.result(20)
        np.testing.assert_array_equal(table.read(IDS), -6 * ONES)
        np.testing.assert_array_equal(other.read(IDS), -5 * ONES)
        table.push(IDS, ONES)  # The other rank has left, on the new shards.


def test_ranks_keep_their_owners_and_one_that_waits_for_the_next_round_follows(start):
    old, new = start(2), start(1)
    clients = [embank.connect(old.addresses, rank=rank) for rank in (0, 0, 1)]
    fenced, first, second = (
        client.create_table("t", update=embank.Sync(2, reduce="sum"), **COUNTING)
        for client in clients
    )
    second.leave()
    fenced.push(IDS, ONES)
    first.push(IDS, ONES)
    waiting = clients[2].push_async(second.gradient(IDS, ONES))
    move(old, new)
    with pytest.raises(embank.PermissionDenied, match="taken rank 0"):
        fenced.push(IDS, ONES)
    first.push(IDS, ONES)
    assert not waiting.done()
    first.leave()
    first.push(IDS, ONES)
    waiting.result(20)
    np.testing.assert_array_equal(first.read(IDS), -5 * ONES)
    for client in clients:
        client.close()


def test_a_step_ends_though_its_rank_must_first_push_a_table_that_rests(start):
    """Rank 0 opens each step of "a" early, and rank 1 comes to it only after a step of "b"."""
    old, new = start(2), start(1)
    steps = [0] * 3
    last = [10**9]

    def train(rank, names, seconds):
        with embank.connect(old.addresses, rank=rank, timeout=20) as client:
            mode = embank.Sync(3, reduce="sum", timeout=20)
            tables = {name: client.create_table(name, update=mode, **COUNTING) for name in "ab"}
            for name in set(tables) - set(names):
                tables[name].leave()
            while steps[rank] < last[0]:
                time.sleep(seconds)
                for name in names:
                    tables[name].push(IDS, ONES)
                steps[rank] += 1

    with ThreadPoolExecutor(3) as pool:
        ranks = pool.map(train, range(3), ["a", "ba", "b"], [0, 0.2, 0.2])
        try:
            eventually(lambda: steps[1] > 2, "three steps")
            move(old, new, max_pause=3, say=pytest.fail)
        finally:
            last[0] = max(steps) + 3
        list(ranks)
    with embank.connect(new.addresses) as client:
        for name in "ab":
            np.testing.assert_array_equal(client.table(name).read(IDS), -2 * last[0] * ONES)
