"""A lookup's own timeout, in every way of waiting, and lookups from asyncio.

Each client would wait for an hour, so only the lookup's own timeout can end a wait.
"""

import asyncio
import contextlib
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import embank
from embank.rpc.call import LOOKUP, Call
from embank.rpc.deadline import Deadline
from embank.rpc.watchdog import Watchdog
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadWriter
from tests.client.rpc.ctrl_c import at_each_point
from tests.harness.processes import Shards
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually

HOUR = 3600
ROWS = np.arange(64, dtype=np.float32).reshape(32, 2)
IDS = np.arange(32)
LATE = r"timeout=0\.05"


@pytest.fixture(scope="module")
def shards():
    with Shards(2) as shards:
        with embank.connect(shards.addresses) as client:
            fill(client)
        yield shards


@pytest.fixture
def client(shards):
    with embank.connect(shards.addresses, timeout=HOUR) as client:
        yield client


@pytest.fixture
def table(client):
    return client.table("t")


def fill(client, name="t"):
    table = client.create_table(name, rows=32, dim=2, optimizer=None)
    table.write(IDS, ROWS)
    return table


@contextlib.contextmanager
def stopped(process):
    """Unlike `local_pairs.paused`, it waits until the process has stopped."""
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(process.pid, os.WUNTRACED)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def calls_in_flight(client):
    """Those that wait for shard 1."""
    watched = [reference() for reference in client._session.cluster.watchdog.watched.copy()]
    return sum(isinstance(call, Call) and call.label.startswith("shard 1") for call in watched)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def ways(client, table):
    """Every way to look up some ids with a timeout."""
    features = embank.Features({"f": table})

    def rows(ids):
        return embank.Rows(table, ids)

    return [
        lambda ids, **t: client.lookup(rows(ids), **t)[0].values,
        lambda ids, **t: client.lookup_async(rows(ids), **t).result()[0].values,
        lambda ids, **t: asyncio.run(client.lookup_aio(rows(ids), **t))[0].values,
        lambda ids, **t: features.lookup([ids], **t).values,
        lambda ids, **t: features.lookup_async([ids], **t).result().values,
        lambda ids, **t: asyncio.run(features.lookup_aio([ids], **t)).values,
    ]


def check_times_out_and_goes_on(client, table, outage, prepare=lambda: None):
    for look_up in ways(client, table):
        prepare()
        with outage():
            start = time.monotonic()
            with pytest.raises(embank.Unavailable, match=LATE) as failure:
                look_up(IDS, timeout=0.05)
            assert time.monotonic() - start >= 0.05
        assert isinstance(failure.value, TimeoutError)
        # The late answer has the same shape, so only its values could tell it from this one.
        np.testing.assert_array_equal(look_up(IDS[::-1], timeout=HOUR), ROWS[::-1])


@pytest.mark.parametrize("direct", ["1", "0"], ids=["direct", "channel"])
def test_a_stopped_shards_late_answer_reaches_no_call(shards, monkeypatch, direct):
    monkeypatch.setenv("EMBANK_DIRECT_STREAMS", direct)
    monkeypatch.setattr("embank.rpc.streams._SECONDS_BETWEEN_OPENINGS", 0)
    monkeypatch.setattr(Watchdog, "_tick", lambda _: None)
    with embank.connect(shards.addresses, timeout=HOUR) as client:
        table = client.table("t")
        idle = client._session.cluster.connections[1].streams._direct[LOOKUP.path]

        def go_direct():
            while direct == "1" and not idle:
                table.read(IDS)

        check_times_out_and_goes_on(client, table, lambda: stopped(shards.processes[1]), go_direct)


def test_the_error_names_the_shard_that_is_late_and_the_argument(shards, client, table):
    table.read(IDS)
    with stopped(shards.processes[1]), pytest.raises(embank.Unavailable) as failure:
        client.lookup(embank.Rows(table, IDS), timeout=1)
    late = f"shard 1 of 2 ({shards.addresses[1]}) gave no answer within this call's timeout=1;"
    assert str(failure.value).startswith(late)
    assert str(pickle.loads(pickle.dumps(failure.value))) == str(failure.value)


def test_any_call_of_the_cluster_ends_with_the_deadline_around_it(shards, client):
    requests = {1: (pb.LookupRequest(), PayloadWriter())}
    with stopped(shards.processes[1]), pytest.raises(TimeoutError, match=r"shard 1 of 2.*timeout"):
        Deadline.after(0.05).run(lambda: client._session.cluster.call(LOOKUP, requests))


def test_a_shard_that_is_working_does_not_extend_the_timeout(shards, monkeypatch):
    working = pb.ProbeResponse(working=True).SerializeToString()
    with embank.connect(shards.addresses, timeout=HOUR) as client:
        query = embank.Rows(client.table("t"), IDS)
        monkeypatch.setattr(Call, "tick", lambda call, _: call._on_probe_answered(working))
        with stopped(shards.processes[1]), pytest.raises(TimeoutError, match=r"timeout=1\.2"):
            client.lookup(query, timeout=1.2)


def test_an_unreachable_shard_times_out(shards):
    with (
        Proxy(shards.addresses[1]) as proxy,
        embank.connect([shards.addresses[0], proxy.address], timeout=HOUR) as client,
    ):
        table = client.table("t")
        proxy.refusing = True
        proxy.cut()
        for look_up in ways(client, table):
            with pytest.raises(TimeoutError, match=LATE):
                look_up(IDS, timeout=0.05)
        proxy.refusing = False
        np.testing.assert_array_equal(table.read(IDS), ROWS)


def test_it_times_out_under_tls_and_while_the_shard_restarts(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    issued.private_key_pem.write_to_path(tmp_path / "key")
    files = {"tls-cert": "cert", "tls-key": "key", "data-dir": "data"}
    with (
        Shards(1, [f"--{flag}={tmp_path / name}" for flag, name in files.items()]) as shards,
        embank.connect(shards.addresses, timeout=HOUR, tls=embank.TLS(tmp_path / "ca")) as client,
    ):
        table = fill(client)
        check_times_out_and_goes_on(client, table, lambda: stopped(shards.processes[0]))
        shards.kill(0)
        query = embank.Rows(table, IDS)
        with pytest.raises(TimeoutError, match=LATE):
            client.lookup(query, timeout=0.05)
        patient = client.lookup_async(query, timeout=HOUR)
        shards.start(0)
        np.testing.assert_array_equal(patient.result()[0].values, ROWS)


def test_it_bounds_the_wait_for_a_load(shards, client, tmp_path):
    table = fill(client, "loaded")
    client.save(tmp_path, tables=["loaded"])
    loading, go_on = threading.Event(), threading.Event()

    def progress(activity, done, _):
        if activity.lower().startswith("load") and done:
            loading.set()
            go_on.wait()

    with embank.connect(shards.addresses) as other, ThreadPoolExecutor(1) as threads:
        load = threads.submit(other.load, tmp_path, progress=progress)
        try:
            assert loading.wait(60)
            for look_up in ways(client, table):
                with pytest.raises(TimeoutError, match=LATE):
                    look_up(IDS, timeout=0.05)
        finally:
            go_on.set()
        load.result()
    np.testing.assert_array_equal(ways(client, table)[0](IDS, timeout=HOUR), ROWS)


def test_it_bounds_the_first_connection_of_an_unpickled_client(shards):
    with embank.connect(shards.addresses, timeout=HOUR) as first:
        saved = pickle.dumps((first, first.table("t")))
    client, table = pickle.loads(saved)
    with client:
        with stopped(shards.processes[1]):
            for look_up in ways(client, table):
                with pytest.raises(TimeoutError, match=LATE):
                    look_up(IDS, timeout=0.05)
        np.testing.assert_array_equal(ways(client, table)[2](IDS), ROWS)


@pytest.mark.parametrize("others", [None, HOUR], ids=["without", "with"])
def test_lookup_async_times_out_behind_eight_others(shards, client, table, others):
    query = embank.Rows(table, IDS)
    with stopped(shards.processes[1]):
        patient = [client.lookup_async(query, timeout=others) for _ in range(8)]
        with pytest.raises(embank.Unavailable, match=LATE):
            client.lookup_async(query, timeout=0.05).result()
    for future in patient:
        np.testing.assert_array_equal(future.result()[0].values, ROWS)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1", True])
def test_a_wrong_timeout_is_refused(client, table, timeout):
    for look_up in ways(client, table):
        with pytest.raises(embank.InvalidArgument, match=r"timeout is .*, but must be"):
            look_up(IDS, timeout=timeout)


def test_thousands_are_pending_while_the_loop_runs_and_queueing_counts(shards, client, table):
    async def main():
        with stopped(shards.processes[1]):
            queries = [embank.Rows(table, np.roll(IDS, shift)) for shift in range(2000)]
            tasks = [asyncio.create_task(client.lookup_aio(query)) for query in queries]
            await until(lambda: calls_in_flight(client) == 8)
            with pytest.raises(TimeoutError, match=LATE + ".*queued behind others.*shard 1 of 2"):
                await client.lookup_aio(queries[0], timeout=0.05)
            assert not any(task.done() for task in tasks)
        return await asyncio.gather(*tasks)

    for shift, [found] in enumerate(asyncio.run(main())):
        np.testing.assert_array_equal(found.values, np.roll(ROWS, shift, axis=0))


def test_cancelling_frees_the_threads_and_the_queue(shards, client, table):
    async def main():
        query = embank.Rows(table, IDS)
        with stopped(shards.processes[1]):
            tasks = [asyncio.create_task(client.lookup_aio(query)) for _ in range(50)]
            await until(lambda: calls_in_flight(client) == 8)
            for task in tasks:
                task.cancel()
            await until(lambda: not client._session.timed_lookups._of_loops.jobs)
            assert all(task.cancelled() for task in tasks)
        return await client.lookup_aio(embank.Rows(table, IDS[::-1]))

    np.testing.assert_array_equal(asyncio.run(main())[0].values, ROWS[::-1])


def test_closing_the_client_fails_those_that_are_pending(shards, client, table):
    async def main():
        query = embank.Rows(table, IDS)
        with stopped(shards.processes[1]):
            tasks = [asyncio.create_task(client.lookup_aio(query)) for _ in range(200)]
            await until(lambda: calls_in_flight(client) == 8)
            client.close()
            return await asyncio.gather(*tasks, client.lookup_aio(query), return_exceptions=True)

    errors = {(type(error), str(error)) for error in asyncio.run(main())}
    assert errors == {(embank.Unavailable, "the client is closed")}


def test_features_copy_their_arguments_before_they_wait(shards, client, table):
    features = embank.Features({"f": table})

    async def main():
        ids, lengths, weights = IDS.copy(), np.ones(32, int), np.full(32, 2.0)
        with stopped(shards.processes[1]):
            tasks = [
                asyncio.create_task(features.lookup_aio(ids, lengths, weights)) for _ in range(20)
            ]
            await asyncio.sleep(0)
            ids[:] = lengths[:] = weights[:] = 0
        with pytest.raises(embank.InvalidArgument, match=r"feature 'f'.*ids\[0, 0\] is 32"):
            await features.lookup_aio([[32]])
        return await asyncio.gather(*tasks)

    for found in asyncio.run(main()):
        np.testing.assert_array_equal(found.values, 2 * ROWS)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # An interrupt may lose a socket.
@pytest.mark.parametrize("way", [0, 1], ids=["blocking", "async"])
def test_ctrl_c_at_any_point_leaves_timeouts_working(shards, client, table, way):
    look_up = ways(client, table)[way]
    at_each_point(
        lambda: look_up(IDS, timeout=HOUR),
        lambda: np.testing.assert_array_equal(look_up(IDS[::-1], timeout=HOUR), ROWS[::-1]),
    )
    with stopped(shards.processes[1]), pytest.raises(TimeoutError, match=LATE):
        look_up(IDS, timeout=0.05)


def test_a_client_that_is_dropped_ends_its_threads(shards):
    before = set(threading.enumerate())
    client = embank.connect(shards.addresses)
    for look_up in ways(client, client.table("t")):
        look_up(IDS, timeout=HOUR)
    del client, look_up

    def ended():
        gc.collect()
        return not any("embank" in thread.name for thread in set(threading.enumerate()) - before)

    eventually(ended, "the threads' end")


FORKED = """
import os, sys, embank
client = embank.connect(sys.argv[1])
query = embank.Rows(client.table("t"), [3])
client.lookup_async(query, timeout=60).result()
import asyncio
asyncio.run(client.lookup_aio(query))
if not os.fork():
    print(asyncio.run(client.lookup_aio(query, timeout=60))[0].values.tolist(), flush=True)
    os._exit(0)
os.wait()
"""


def test_a_forked_child_has_threads_of_its_own(shards):
    command = [sys.executable, "-c", FORKED, ",".join(shards.addresses)]
    assert subprocess.check_output(command, text=True, timeout=120) == "[[6.0, 7.0]]\n"


def test_importing_embank_does_not_import_asyncio():
    # grpcio imports it for itself, so it is barred only after that.
    program = "import sys, grpc; sys.modules['asyncio'] = None; import embank"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_shard_is_not_blamed_for_time_that_ran_out_before_it_was_asked(client, table):
    with pytest.raises(TimeoutError, match=r"this process did not have its request to shard 0"):
        client.lookup(embank.Rows(table, IDS), timeout=1e-9)
