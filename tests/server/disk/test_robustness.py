"""Trainers in both modes go on through kills and broken connections, and end as a plain model does.

`make soak-kills` runs this with SOAK_KILLS=200. SOAK_SEED picks other traffic and other faults.
"""

import collections
import contextlib
import itertools
import os
import random
import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

import numpy as np
import pytest

import embank
from tests.harness.proxy import Proxy
from tests.server.disk.faults import FaultyShard

SHARDS, TRAINERS, ROWS, DIM = 2, 3, 300, 4
ALL_IDS = np.arange(ROWS)
FAR = 10**15 + 7  # Spreads ids over the int64 range, for tables without `rows`.
ZERO = embank.init.Constant(0.0)

# Each point with the most arrivals that it may wait for. A fault in recovery follows one that
# leaves something to recover.
EPISODES = [
    [("before the log write", 40)],
    [("mid-write of the log", 40)],
    [("after the log write", 40), ("mid-recovery, in the log", 1)],
    [("before the answer", 40)],
    [("before a snapshot's moment", 1)],
    [("mid-snapshot", 30)],
    [("before a snapshot is adopted", 1)],
    [("before the manifest is replaced", 2)],
    [("before old files are removed", 1), ("mid-recovery, in the snapshot", 2)],
    [("after a snapshot", 2)],
    [("at any moment", 60)],
]
POINTS = [point for episode in EPISODES for point, _ in episode]
KILLS = int(os.environ.get("SOAK_KILLS", len(POINTS)))
SEED = int(os.environ.get("SOAK_SEED", 0))


class RpropModel:
    def __init__(self):
        self.weight, self.prev = np.zeros((2, ROWS, DIM), np.float32)
        self.step_size, self.etas = np.full((ROWS, DIM), 0.01, np.float32), (0.5, 1.2)

    def update(self, *batches):
        ids, values = map(np.concatenate, zip(*batches, strict=True))
        summed, rows = np.zeros_like(self.weight), np.unique(ids)
        np.add.at(summed, ids, values)
        agreement = summed[rows] * self.prev[rows]
        factor = np.select([agreement < 0, agreement > 0], self.etas, 1).astype(np.float32)
        self.step_size[rows] = np.clip(self.step_size[rows] * factor, 1e-6, 50)
        self.prev[rows] = np.where(agreement < 0, 0, summed[rows])
        self.weight[rows] -= np.sign(self.prev[rows]) * self.step_size[rows]

    def check(self, table, ids):
        np.testing.assert_array_equal(table.read(ids), self.weight)
        state = table.state(ids)
        np.testing.assert_array_equal(state["prev"], self.prev)
        np.testing.assert_array_equal(state["step_size"], self.step_size)


def batch(*key):
    """Small whole numbers, so that sums are exact in any order."""
    rng = np.random.default_rng([SEED, *key])
    return rng.integers(ROWS, size=24), rng.integers(-3, 4, (24, DIM)).astype(np.float32)


def train_async(addresses, number, done):
    """Pushes to a table that all share, and to its own, whose updates have one order."""
    model, pushed = RpropModel(), np.zeros((ROWS, DIM), np.float32)
    with embank.connect(addresses) as client:
        sgd, rprop = embank.optim.SGD(lr=1.0), embank.optim.Rprop()
        shared = client.create_table("shared", rows=ROWS, dim=DIM, optimizer=sgd, init=ZERO)
        storage = "disk" if number else "memory"
        own = client.create_table(
            f"own{number}", dim=DIM, optimizer=rprop, init=ZERO, storage=storage
        )
        for step in itertools.count():
            if step % 7 == 3:
                model.etas = (0.5, 1.1 + step % 5 / 10)
                own.set_hyperparameters(etas=model.etas)
            ids, values = batch(0, number, step)
            np.testing.assert_array_equal(own.read(ids * FAR), model.weight[ids])
            client.push(shared.gradient(ids, values), own.gradient(ids * FAR, values))
            model.update((ids, values))
            np.add.at(pushed, ids, values)
            if done.is_set():
                break
    return model, pushed


def train_sync(addresses, rank, last_step):
    model, mode = RpropModel(), embank.Sync(TRAINERS, reduce="sum", timeout=90)
    with embank.connect(addresses, rank=rank) as client:
        table = client.create_table(
            "sync", rows=ROWS, dim=DIM, optimizer=embank.optim.Rprop(), init=ZERO, update=mode
        )
        for step in itertools.count():
            table.push(*batch(1, rank, step))
            model.update(*(batch(1, each, step) for each in range(TRAINERS)))
            np.testing.assert_array_equal(table.read(ALL_IDS), model.weight)
            if last_step():
                break
    return model


def agreement_to_stop(done):
    """A function that gives every rank the same answer in a step."""
    answers = []
    barrier = threading.Barrier(TRAINERS, lambda: answers.append(done.is_set()), timeout=90)

    def last_step():
        barrier.wait()
        return answers[-1]

    return last_step


def plan_faults():
    """For each shard, the points and counts of its deaths."""
    rng, plans, episodes = random.Random(SEED), [[] for _ in range(SHARDS)], []
    while sum(map(len, plans)) < KILLS:
        episodes = episodes or rng.sample(EPISODES, len(EPISODES))
        min(plans, key=len).extend((point, rng.randint(1, most)) for point, most in episodes.pop())
    return plans


def inject(shard, proxy, plan):
    fired = []
    for point, count in plan:
        shard.start(point, count)
        proxy.drop_next_answer()
        fired.append(shard.wait_for_fault())
    shard.start()
    return fired


@pytest.mark.timeout(120 + 10 * KILLS)
def test_every_acknowledged_push_is_there_exactly_once(tmp_path, device_name):
    plans, done = plan_faults(), threading.Event()
    with ThreadPoolExecutor(SHARDS + 2 * TRAINERS) as pool, contextlib.ExitStack() as stack:
        stack.callback(done.set)
        shards, proxies = [], []
        for number in range(SHARDS):
            flags = [f"--shard={number}", f"--shards={SHARDS}", f"--device={device_name}"]
            flags += [f"--data-dir={tmp_path / str(number)}", "--snapshot-after=100KiB"]
            flags += ["--row-cache=4KiB", "--threads=1"]
            if number == 1:
                flags.append("--fsync")
            shard = FaultyShard(flags)
            shards.append(stack.enter_context(contextlib.closing(shard)))
            proxies.append(stack.enter_context(Proxy(shard.address)))
        addresses, last_step = [proxy.address for proxy in proxies], agreement_to_stop(done)
        faults = [pool.submit(inject, *each) for each in zip(shards, proxies, plans, strict=True)]
        free = [pool.submit(train_async, addresses, n, done) for n in range(TRAINERS)]
        ranks = [pool.submit(train_sync, addresses, n, last_step) for n in range(TRAINERS)]
        while not all(future.done() for future in faults):
            for future in wait([*faults, *free, *ranks], 0.1, FIRST_EXCEPTION).done:
                future.result()
        fired = [future.result() for future in faults]
        done.set()
        free, ranks = ([future.result() for future in futures] for futures in (free, ranks))

        assert fired == [[point for point, _ in plan] for plan in plans]
        assert set(itertools.chain(*fired)) == set(POINTS)
        assert all(proxy.dropped_answers for proxy in proxies)
        check_final_state([shard.address for shard in shards], free, ranks[0])
        for shard in shards:
            assert shard.stop() == 0
            shard.start()
        check_final_state([shard.address for shard in shards], free, ranks[0])
    print(dict(collections.Counter(itertools.chain(*fired))))
    print(f"{sum(proxy.dropped_answers for proxy in proxies)} answers dropped")


def check_final_state(addresses, free, sync_model):
    with embank.connect(addresses) as client:
        total = sum(pushed for _, pushed in free)
        np.testing.assert_array_equal(client.table("shared").read(ALL_IDS), -total)
        for number, (model, _) in enumerate(free):
            model.check(client.table(f"own{number}"), ALL_IDS * FAR)
        sync_model.check(client.table("sync"), ALL_IDS)
