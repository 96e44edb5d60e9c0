"""Trainers go on through every kind of fault, and every table stays equal to a plain model.

In each round, every shard has a fault at the same time. Every few rounds the tables move to a new
cluster, with another fault on the way. `make soak` runs this with SOAK_FAULTS=2000. SOAK_SEED picks
other traffic and other faults, but where in a call a fault falls is left to the scheduler.
"""

import collections
import contextlib
import itertools
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from embank.resharding import ending
from tests.harness import moves
from tests.robustness import faults
from tests.robustness.clusters import Cluster
from tests.robustness.trainers import PATIENCE, Training
from tests.server.disk.faults import joined, started

FAULTS = int(os.environ.get("SOAK_FAULTS", 40))
SEED = int(os.environ.get("SOAK_SEED", 0))
_MOST_SHARDS = 3
_TRIES_TO_MOVE = 6


def deck(cards, rng):
    """Shuffles and deals them again and again, so that none repeats before all have come."""
    while True:
        yield from rng.sample(cards, len(cards))


class Run:
    def __init__(self, folder, device, stack):
        self._rng = random.Random(SEED)
        self._folders = (folder / f"cluster{number}" for number in itertools.count())
        self._device = device
        self._stack = stack
        self._decks = {
            False: deck(faults.OF_ANY_SHARD, self._rng),
            True: deck(faults.OF_ANY_SHARD + faults.OF_A_PAIR, self._rng),
        }
        self._standbys = deck([True, True, False], self._rng)
        self._steps_of_a_move = deck(moves.STEPS, self._rng)
        self._victims_of_a_move = deck(["an old shard", "a new shard", "the command"], self._rng)
        self.faults = collections.Counter()
        self.moves = 0
        self.cluster = self._new_cluster(2, has_standbys=True)
        self.training = stack.enter_context(
            contextlib.closing(Training(self.cluster.addresses, SEED))
        )

    def fault_every_shard(self):
        with ThreadPoolExecutor(_MOST_SHARDS) as pool:
            futures = [pool.submit(self._fault(self.cluster, one)) for one in self.cluster.shards]
        for future in futures:
            self.faults.update(future.result())
        self.cluster.settle()
        self.training.wait_for_steps()

    def purge(self):
        """It writes every table whole, and removes the older files."""
        with embank.connect(self.cluster.addresses, timeout=PATIENCE) as client:
            client.purge()

    def move(self):
        old = self.cluster
        count = self._rng.choice([n for n in range(1, _MOST_SHARDS + 1) if n != len(old.shards)])
        new = self._new_cluster(count, next(self._standbys))
        after = self._fault_of_a_move(old, new)
        for tries_left in reversed(range(_TRIES_TO_MOVE)):
            try:
                _move(old.addresses, new.addresses, after)
                break
            except embank.Unavailable as error:  # It was aborted, and is run again.
                print(f"the move failed: {error}")
                assert tries_left
                after = {}
                old.settle()
                new.settle()
        self.cluster = new
        self.moves += 1
        for cluster in (old, new):
            cluster.settle()
        with moves.side(old.addresses, PATIENCE) as side:
            ending.finish(side, False, print)
        self.training.wait_for_steps()
        old.remove()

    def _fault_of_a_move(self, old, new):
        """Kill the command now, or return the fault for `moves.move` to cause."""
        step, victim = next(self._steps_of_a_move), next(self._victims_of_a_move)
        print(f"moving to {len(new.shards)} shards, with a fault of {victim} after {step}")
        if victim == "the command":
            command = started(_move_and_die, old.addresses, new.addresses, step)
            if joined(command) == -signal.SIGKILL:
                self.faults["during a move: kill of the command"] += 1
            return {}
        cluster = old if victim == "an old shard" else new
        fault = self._fault(cluster, self._rng.choice(cluster.shards))
        return {step: lambda: self.faults.update(f"during a move: {name}" for name in fault())}

    def _fault(self, cluster, shard):
        fault = next(self._decks[cluster.has_standbys])
        rng = random.Random(self._rng.random())
        print(f"{self.faults.total()}: {fault.__name__} of shard {cluster.shards.index(shard)}")
        return lambda: fault(shard, rng)

    def _new_cluster(self, count, has_standbys):
        rng = random.Random(self._rng.random())
        cluster = Cluster(next(self._folders), count, has_standbys, self._device, rng)
        self._stack.callback(cluster.close)
        cluster.settle()
        return cluster


def _move(old, new, after):
    moves.move(old, new, after, max_pause=5, allow_eviction=True, timeout=PATIENCE)


def _move_and_die(old, new, step):
    _move(old, new, {step: lambda: os.kill(os.getpid(), signal.SIGKILL)})


@pytest.mark.timeout(300 + 10 * FAULTS)
def test_every_table_stays_equal_to_its_model(tmp_path, device_name):
    with contextlib.ExitStack() as stack:
        run = Run(tmp_path, device_name, stack)
        run.training.wait_for_steps()
        for rounds in itertools.count(1):
            run.fault_every_shard()
            if run.faults.total() >= FAULTS and run.moves:
                break
            if rounds % 11 == 0:
                run.purge()
            if rounds % 6 == 0:
                run.move()
        run.training.stop()
        run.training.check(run.cluster.addresses)
        for member in run.cluster.members:
            member.kill()
        for member in run.cluster.members:
            member.start()
        run.training.check(run.cluster.addresses)
    assert all(model.evictions for model in run.training.evicting)
    steps = sum(trainer.steps for trainer in run.training.trainers)
    print(f"{run.faults.total()} faults, {run.moves} moves and {steps} steps")
    for name, count in sorted(run.faults.items()):
        print(f"{count:6} {name}")
