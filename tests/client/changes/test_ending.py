"""How trainers and clients end: well, by a crash, by Ctrl-C, or by being forgotten."""

import contextlib
import gc
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import embank
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.waiting import eventually

START = """
import atexit, multiprocessing, signal, sys, time, embank
signal.signal(signal.SIGINT, signal.default_int_handler)

def begin():
    global client
    client = embank.connect(sys.argv[1], rank=0, timeout=3)
    table = client.table("t")
    empty = table.info().bytes
    for _ in range(3):
        client.push_async(table.gradient([0], [[1.0]]))
    while table.info().bytes == empty:  # Until the shard holds the first for its step.
        time.sleep(0.01)
    print("held", flush=True)
"""
FAILURES = {
    "crash": "begin(); 1 / 0",
    "close_at_exit": "begin(); atexit.register(client.close); 1 / 0",
    "close_in_finally": "begin()\ntry: sys.exit(1)\nfinally: client.close()",
    "child_process": """
child = multiprocessing.get_context("fork").Process(target=lambda: begin() or sys.exit(1))
child.start(); child.join(); sys.exit(child.exitcode)
""",
}


@pytest.fixture
def cluster(clusters):
    return clusters(1)


@pytest.fixture
def table(client, cluster):
    """As rank 1 has it. A step waits for ten minutes."""
    with embank.connect(cluster.addresses, rank=1) as other:
        yield other.create_table("t", **COUNTER, update=embank.Sync(2, timeout=600))


@contextlib.contextmanager
def trainer(cluster, code):
    command = [sys.executable, "-c", START + code, cluster.addresses[0]]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            assert process.stdout.readline() == "held\n"
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failing_trainer_gives_up_the_pushes_that_wait(cluster, table, failure):
    with trainer(cluster, FAILURES[failure]) as process:
        assert process.wait(60) == 1
        assert "gives up 3 unfinished push_async" in process.stderr.read()


def test_ctrl_c_ends_a_trainer_that_waits(cluster, table):
    with trainer(cluster, "begin(); client.flush()") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT


def test_a_trainer_that_ends_well_delivers_its_pushes_and_says_that_it_waits(cluster, table):
    with trainer(cluster, "begin(); del client; import gc; gc.collect()") as process:
        assert "waiting for 3 unfinished push_async" in process.stderr.readline()
        for _ in range(3):
            table.push([0], [[1.0]])
        assert process.wait(60) == 0
    assert table.read(0) == -3


def test_a_close_during_a_handled_error_still_delivers(client, cluster):
    other = embank.connect(cluster.addresses)
    table = other.create_table("t", **COUNTER)
    try:
        raise LookupError
    except LookupError:
        for _ in range(4):
            other.push_async(table.gradient(IDS, ONES))
        other.close()
    assert (client.table("t").read(IDS) == -4).all()


def test_a_block_that_ends_well_waits_though_an_outer_error_is_being_handled(cluster, table):
    late = threading.Timer(1.5, table.push, (IDS, ONES))
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with embank.connect(cluster.addresses, rank=0) as other:
            push = other.push_async(other.table("t").gradient(IDS, ONES))
            late.start()
    late.join()
    assert push.exception(60) is None


def sockets():
    links = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            links.add(str(descriptor.readlink()))
    return {link for link in links if link.startswith("socket:")}


def test_a_forgotten_client_lasts_as_long_as_it_is_needed_and_leaves_nothing(cluster, table):
    before = set(threading.enumerate()), sockets()
    kept = embank.connect(cluster.addresses, rank=0)
    own = kept.table("t")
    lookup = kept.lookup_async(embank.Rows(own, IDS)).result()[0].values
    push = kept.push_async(own.gradient(IDS, ONES))
    watchdog = kept._session.cluster.watchdog

    def outlasts_a_collection():
        gc.collect()
        then = watchdog.time
        eventually(lambda: watchdog.time > then or watchdog.stopped, "a tick")
        return not watchdog.stopped

    del kept
    assert outlasts_a_collection()
    assert (own.read(IDS) == lookup).all()
    del own
    assert outlasts_a_collection()
    table.push(IDS, ONES)
    push.result(60)
    assert (table.read(IDS) == -1).all()
    # Rank 1's client has also opened sockets since `before` was taken.
    table._table.session.close(clean=False)

    def nothing_is_left():
        gc.collect()
        return set(threading.enumerate()) <= before[0] and sockets() <= before[1]

    eventually(nothing_is_left, "the end of the client's threads and sockets")
