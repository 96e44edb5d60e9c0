"""Rows that count their pushes, and trainers that keep pushing to them."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.waiting import eventually


def count_of(table):
    """How many pushes the rows have had. All must have had as many."""
    values = table.read(IDS)
    assert (values == values[0]).all(), values
    return int(-values[0, 0])


class Counter:
    """A table, and how many pushes to it were acknowledged."""

    def __init__(self, pair, members=None):
        self._pair = pair
        self.client = pair.connect(members)
        self.table = self.client.create_table("counter", **COUNTER)
        self.pushes = 0
        self._lock = threading.Lock()
        self.push(3)

    def push(self, times=1, table=None):
        for _ in range(times):
            (table or self.table).push(IDS, ONES)
            with self._lock:
                self.pushes += 1

    def push_soon(self):
        """A future of one push."""
        pool = ThreadPoolExecutor(1)
        future = pool.submit(self.push)
        pool.shutdown(wait=False)
        return future

    def push_to_the_leader_alone(self):
        """A future of a push that the standby never gets. The leader cannot drop it either."""
        leader, standby = self._pair.settled()
        leader.fault("hold-swaps").touch()
        self._pair.wires[standby].cut()
        push = self.push_soon()
        eventually(lambda: leader.position() > standby.position(), "the push to arrive")
        return push

    def assert_exact(self):
        assert count_of(self.table) == self.pushes

    @contextlib.contextmanager
    def training(self, trainers=2):
        """Trainers push before, throughout and after the block. None may see an error."""
        done = threading.Event()

        def train(table):
            while not done.wait(0.002):
                self.push(table=table)
                floor = self.pushes
                assert count_of(table) >= floor, "a lookup missed an acknowledged push"

        def wait_for_more():
            target = self.pushes + 5 * trainers
            eventually(
                lambda: self.pushes >= target or any(future.done() for future in futures),
                self._pair.events,
            )

        tables = [self._pair.connect().table("counter") for _ in range(trainers)]
        with ThreadPoolExecutor(trainers) as pool:
            futures = [pool.submit(train, table) for table in tables]
            try:
                wait_for_more()
                yield wait_for_more
                wait_for_more()
            except BaseException:
                self._pair.close()
                raise
            finally:
                done.set()
        for future in futures:
            future.result()
        self.assert_exact()
