"""Ctrl-C at each point of a call in turn. The client must go on, and count every push once."""

import contextlib
import gc
import sys
import threading
import time

import numpy as np
import pytest

import embank
from embank.changes.delivery import Delivery
from embank.rpc import streams
from embank.rpc.workers import Workers
from tests.client.rpc.ctrl_c import at_each_point
from tests.client.rpc.going_direct import go_direct
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.waiting import eventually

# An interrupt may lose a socket, which is then closed by being collected.
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")


class Trainer:
    def __init__(self, client, update=None):
        self.client = client
        self.table = client.create_table("t", **COUNTER, update=update)
        self.count = 0

    def push(self):
        self.table.push(IDS, ONES)

    def push_async(self):
        return self.client.push_async(self.table.gradient(IDS, ONES))

    def lookup_async(self):
        return self.client.lookup_async(embank.Rows(self.table, IDS))

    def check(self, added=(0, 1)):
        """The interrupted push counts on all shards or on none, and the next counts once."""
        try:
            self.client.flush()
        except embank.Unavailable as error:
            error.retry()
        self.push_async().result(60)
        (rows,) = self.lookup_async().result(60)
        (count,) = np.unique(-rows.values)
        assert count - self.count - 1 in added
        self.count = count


@pytest.fixture
def cluster(clusters):
    return clusters(2)


@pytest.fixture
def channel_client(client, cluster, monkeypatch):
    """Its calls all go through grpcio, as they do under TLS."""
    monkeypatch.setenv("EMBANK_DIRECT_STREAMS", "0")
    with embank.connect(cluster.addresses, rank=0) as own:
        yield own


def test_an_interrupted_push_on_the_channel_counts_on_all_shards_or_none(channel_client):
    trainer = Trainer(channel_client, embank.Sync(1, timeout=20))
    trainer.check(added=[0])
    at_each_point(trainer.push, trainer.check)


def test_an_interrupted_push_on_direct_streams_counts_on_all_shards_or_none(client, monkeypatch):
    monkeypatch.setattr(streams, "_SECONDS_BETWEEN_OPENINGS", 0)
    trainer = Trainer(client)
    at_each_point(trainer.push, trainer.check, lambda: go_direct(client, trainer.table))


def test_the_client_goes_on_after_an_interrupted_background_call_or_wait(channel_client):
    trainer = Trainer(channel_client)

    def step():
        trainer.push_async()
        trainer.lookup_async().result()
        channel_client.flush()

    at_each_point(step, trainer.check)


def test_an_interrupted_submit_or_cancel_keeps_the_other_jobs_in_order():
    workers = Workers("test", threads=1, places=2)
    ran = []

    def fill():
        ran.clear()
        for number in range(2):
            workers.submit(lambda number=number: time.sleep(0.002) or ran.append(number))

    def check():
        workers.submit(lambda: ran.append("last")).result(60)
        assert ran in ([0, 1, "last"], [0, 1, 2, "last"])
        assert workers.wait(60)

    at_each_point(lambda: workers.submit(lambda: ran.append(2)).cancel(), check, fill)
    workers.stop()


@pytest.mark.parametrize("way_out", ["retry", "abandon"])
def test_an_interrupted_retry_or_abandon_can_be_repeated(channel_client, monkeypatch, way_out):
    trainer = Trainer(channel_client, embank.Sync(1, timeout=20))
    trainer.check(added=[0])
    send = Delivery.send
    errors = []

    def lose_the_answer(delivery):
        send(delivery)
        raise embank.Unavailable("lost")

    def fail():
        with monkeypatch.context() as patch:
            patch.setattr(Delivery, "send", lose_the_answer)
            with pytest.raises(embank.Unavailable, match="lost") as failure:
                trainer.push()
        errors.append(failure.value)

    def finish():
        getattr(errors[-1], way_out)()

    at_each_point(finish, lambda: finish() or trainer.check(added=[1]), fail)


def test_the_client_goes_on_after_an_interrupted_change_or_listing(channel_client):
    trainer = Trainer(channel_client)

    def change():
        trainer.table.set_hyperparameters(lr=1.0)
        channel_client.tables()

    at_each_point(change, lambda: trainer.check(added=[0]))


def test_connecting_and_closing_leave_no_thread(clusters):
    addresses = clusters(1).addresses
    before = set(threading.enumerate())
    at_each_point(lambda: embank.connect(addresses).close(), lambda: gc.collect(0))

    def left():
        gc.collect()
        return set(threading.enumerate()) - before

    eventually(lambda: not left(), lambda: f"the end of {left()}")


def test_a_caller_runs_no_lock_that_is_written_in_python(client, cluster, monkeypatch):
    monkeypatch.setenv("EMBANK_DIRECT_STREAMS", "0")
    modules = set()

    def work():
        with embank.connect(cluster.addresses, rank=0) as own:
            trainer = Trainer(own, embank.Sync(1))
            trainer.push()
            trainer.table.write(IDS, trainer.table.read(IDS))
            trainer.check()
            own.drop_table("t")

    def note(frame, event, _):
        # Making a future makes a `Condition`, which is never used.
        if event == "call" and frame.f_code.co_name not in ("__init__", "RLock"):
            modules.add(frame.f_globals["__name__"].partition(".")[0])

    work()  # This compiles the kernels.
    gc.collect()
    with contextlib.ExitStack() as stack:
        stack.callback(sys.setprofile, None)
        sys.setprofile(note)
        work()
    assert "embank" in modules
    assert not modules & {"grpc", "threading"}
