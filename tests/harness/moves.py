"""Moves that a test can interrupt after any step, and trainers that count their pushes meanwhile.

As a program it runs one move, and kills itself after a step: `moves.py STEP SOURCES TARGETS PAUSE`.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import embank
from embank.resharding.mover import Mover
from embank.resharding.side import Side
from embank.rpc.settings import read_settings
from embank.rpc.watchdog import Watchdog
from embank_protos.codecs.sites import phase_name
from embank_protos.v1 import move_pb2 as pb
from tests.harness.needs import REPOSITORY
from tests.harness.waiting import eventually

STEPS = ("begin", "copy", "level", "freeze of shard 0", "freeze", "seal", "decide")
_METHODS = {"copy": "_catch_up"}

COUNTING = {"dim": 1, "optimizer": embank.optim.SGD(1.0), "init": embank.init.Constant(0)}


@contextlib.contextmanager
def watchdog(timeout=20):
    dog = Watchdog(timeout)
    try:
        yield dog
    finally:
        dog.stop()


def settings_of(shards, timeout=20):
    return read_settings(getattr(shards, "addresses", shards), timeout, None, None, None, "")


def move(old, new, after=None, max_pause=20, allow_eviction=False, timeout=20, say=print):
    """`after` has a function for some of `STEPS`, to call when that is first taken."""
    after = dict(after or {})

    def reached(step):
        after.pop(step, lambda: None)()

    def follow(owner, name, then):
        method = getattr(owner, name)

        def followed(*arguments, **options):
            result = method(*arguments, **options)
            then(*arguments)
            return result

        setattr(owner, name, followed)

    def sent(step, shards=None, timeout=None):
        if step.step == pb.Move.STEP_FREEZE and shards == [0]:
            reached("freeze of shard 0")

    with watchdog(timeout) as dog:
        settings = settings_of(old, timeout), settings_of(new, timeout)
        mover = Mover(*settings, dog, max_pause, allow_eviction, None, say)
        follow(mover._sources, "send", sent)
        for step in set(STEPS) - {"freeze of shard 0"}:
            follow(mover, _METHODS.get(step, f"_{step}"), lambda *_, step=step: reached(step))
        return mover.run()


def move_and_die(old, new, step, max_pause=20):
    """In a process of its own, which is killed after that step."""
    arguments = [step, ",".join(old.addresses), ",".join(new.addresses), str(max_pause)]
    ended = subprocess.run([sys.executable, "-m", __name__, *arguments], cwd=REPOSITORY)
    assert ended.returncode == -signal.SIGKILL


@contextlib.contextmanager
def side(shards, timeout=20):
    with watchdog(timeout) as dog:
        yield Side(settings_of(shards, timeout), dog)


def phases(shards):
    with side(shards) as reached:
        return [phase_name(look.move.phase) for look in reached.look()]


def wait_for_phase(shards, phase):
    eventually(
        lambda: set(phases(shards)) == {phase},
        lambda: f"the phase {phase}, but the shards are in {phases(shards)}",
        seconds=20,
    )


class Trainers:
    """Each pushes ones to random ids of two tables, and counts what was acknowledged."""

    IDS = 600

    def __init__(self, addresses, count=2):
        self.clients = [embank.connect(addresses, timeout=30) for _ in range(count)]
        self.clients[0].create_table("dense", rows=self.IDS, **COUNTING)
        self.clients[0].create_table("any", **COUNTING)
        self._counts = np.zeros((count, self.IDS))
        self._pushes = [0] * count
        self._done = threading.Event()
        self._pool = ThreadPoolExecutor(count)
        self._futures = [self._pool.submit(self._train, number) for number in range(count)]
        self.wait_for_more()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        try:
            if kind is None:
                self.wait_for_more()
                self._done.set()
                for future in self._futures:
                    future.result()
                self.assert_exact(self.clients[0])
        finally:
            self._done.set()
            for client in self.clients:
                client.__exit__(RuntimeError, None, None)
            self._pool.shutdown()

    def assert_exact(self, client):
        for name in ("dense", "any"):
            rows = client.table(name).read(np.arange(self.IDS))
            np.testing.assert_array_equal(-rows[:, 0], self._counts.sum(axis=0))

    def wait_for_more(self):
        wanted = [pushes + 3 for pushes in self._pushes]

        def have_pushed():
            for future in self._futures:
                if future.done():
                    future.result()
            return all(map(int.__ge__, self._pushes, wanted))

        eventually(have_pushed, "three more pushes by each trainer", seconds=20)

    def _train(self, number):
        client, own = self.clients[number], self._counts[number]
        tables = [client.table("dense"), client.table("any")]
        features = embank.Features(dict(enumerate(tables)))
        random = np.random.default_rng(number)
        while not self._done.wait(0.001):
            ids = random.integers(0, self.IDS, 40)
            floor = self._counts.sum(axis=0)[ids]
            found = features.lookup(np.stack([ids, ids]))
            assert (-found.values >= floor[:, None]).all(), "a lookup missed an acknowledged push"
            client.push(found.gradient(np.ones((40, 2))))
            own += np.bincount(ids, minlength=self.IDS)
            self._pushes[number] += 1


if __name__ == "__main__":
    _, last_step, sources, targets, pause = sys.argv
    move(sources, targets, {last_step: lambda: os.kill(os.getpid(), signal.SIGKILL)}, float(pause))
