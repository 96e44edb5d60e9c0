"""Every kind of call finds a shard's new leader, and rows that count their pushes stay exact."""

import asyncio
import contextlib
import multiprocessing
import pickle
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from embank.rpc import members
from tests.client.rpc.going_direct import go_direct
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.local_pairs import LocalPairs, killed, paused
from tests.harness.processes import metric
from tests.harness.proxy import Proxy
from tests.harness.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")

UNPICKLING = """
import pickle, sys
table = pickle.load(sys.stdin.buffer)
table.push([0], [[1.0]])
print(table.read(0)[0])
"""
FAULTS = {
    "handed over": lambda pairs: pairs.handed_over(),
    "killed": lambda pairs: killed(*pairs.leaders()),
    "paused": lambda pairs: paused(*pairs.leaders()),
}


@pytest.fixture(scope="module")
def pairs():
    with LocalPairs(2) as pairs:
        yield pairs


@pytest.fixture
def client(pairs):
    """It is given the leaders alone, and a timeout that would never end a call."""
    with embank.connect([leader.address for leader in pairs.leaders()], timeout=3600) as client:
        yield client
        for name in client.tables():
            client.drop_table(name)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_of_call_finds_the_new_leaders_by_itself(pairs, client, fault, tmp_path):
    fixed = client.create_table("fixed", **COUNTER)
    fixed.write(IDS, IDS[:, None])
    counter = client.create_table("counter", **COUNTER)

    def save(own, table):
        own.save(tmp_path, tables=["fixed"])
        return True

    def push(own, table):
        counters[0].push(IDS, ONES)
        return True

    def rows(found):
        return found[0].values.tolist() == [[7]]

    def aio(own, table):
        return rows(asyncio.run(own.lookup_aio(embank.Rows(table, [7]))))

    calls = [
        push,
        save,
        aio,
        lambda own, table: table.read(IDS).tolist() == IDS[:, None].tolist(),
        lambda own, table: sum(values.sum() for _, values in table.scan(batch_rows=2)) == IDS.sum(),
        lambda own, table: table.info().rows == len(IDS),
        lambda own, table: table.top_k([[1.0]], 2)[0].tolist() == [[11, 10]],
        lambda own, table: rows(own.lookup(embank.Rows(table, [7]), timeout=120)),
    ]
    with contextlib.ExitStack() as stack:
        # A client for each, so that none is led by another's search.
        addresses = client._session.settings.addresses
        owns = [stack.enter_context(embank.connect(addresses, timeout=3600)) for _ in calls]
        tables = [own.table("fixed") for own in owns]
        counters = [own.table("counter") for own in owns[:4]]
        for own, table in zip(owns[:4], counters, strict=True):
            go_direct(own, table)
        threads = stack.enter_context(ThreadPoolExecutor(len(calls)))
        with FAULTS[fault](pairs):
            futures = [threads.submit(*each) for each in zip(calls, owns, tables, strict=True)]
            assert [future.result(120) for future in futures] == [True] * len(calls)
            assert (counter.read(IDS) == -1).all()
    fixed.write(IDS, ONES)
    client.load(tmp_path)
    assert fixed.read(IDS).tolist() == IDS[:, None].tolist()


def test_pushes_from_many_threads_are_each_applied_once(pairs, client):
    table = client.create_table("t", **COUNTER)
    stop = threading.Event()
    pushes = []

    def train():
        while not stop.is_set():
            table.push(IDS, ONES)
            pushes.append(1)
            assert (table.read(IDS) <= -1).all()

    def go_on():
        goal = len(pushes) + 8
        eventually(lambda: len(pushes) > goal or any(each.done() for each in trainers), "pushes")

    with ThreadPoolExecutor(4) as threads:
        trainers = [threads.submit(train) for _ in range(4)]
        try:
            for fault in ("handed over", "handed over", "killed"):
                go_on()
                with FAULTS[fault](pairs):
                    go_on()
        finally:
            stop.set()
    for trainer in trainers:
        trainer.result()
    assert (table.read(IDS) == -len(pushes)).all()


@pytest.mark.parametrize("fault", ["handed over", "paused"])
def test_a_rank_that_waits_for_its_step_moves_with_the_leader(pairs, client, fault):
    table = client.create_table("t", **COUNTER, update=embank.Sync(2))
    empty = table.info().bytes
    with (
        embank.connect(pairs.addresses, rank=0) as first,
        embank.connect(pairs.addresses, rank=1) as second,
    ):
        waiting = first.push_async(first.table("t").gradient(IDS, ONES))
        eventually(lambda: table.info().bytes > empty, "the first rank's push")
        with FAULTS[fault](pairs):
            assert not waiting.done()
            second.table("t").push(IDS, 3 * ONES)
            waiting.result(120)
            assert (table.read(IDS) == -2).all()


def test_a_long_wait_asks_only_the_standby_and_seldom(pairs, client, monkeypatch):
    table = client.create_table("t", **COUNTER, update=embank.Sync(2))
    leader, standby = pairs.roles()
    asked = []
    on_answer = members.Members._on_answer

    def record(self, member, asked_at, answer):
        asked.append((member.address, asked_at))
        on_answer(self, member, asked_at, answer)

    def times(member):
        return [at for address, at in asked if address == member.address]

    with (
        embank.connect(pairs.addresses, rank=0) as first,
        embank.connect(pairs.addresses, rank=1) as second,
    ):
        own = first.table("t")
        monkeypatch.setattr(members.Members, "_on_answer", record)
        began = time.monotonic()
        waiting = first.push_async(own.gradient(IDS, ONES))
        eventually(lambda: len(times(standby)) >= 3, "three questions")
        gaps = np.diff([began, *times(standby)])
        assert not times(leader)
        second.table("t").push(IDS, ONES)
        waiting.result(120)
    assert gaps.min() >= members.SILENCE_SECONDS
    assert (table.read(IDS) == -1).all()


def test_lookups_too_short_to_count_as_silence_still_move_on(pairs, client):
    table = client.create_table("t", **COUNTER)
    table.push(IDS, ONES)
    failures = []

    def look_up():
        try:
            return client.lookup(embank.Rows(table, IDS), timeout=0.2)
        except embank.Unavailable as error:
            failures.append(str(error))

    with paused(pairs.roles()[0]):
        [found] = eventually(look_up, "a lookup from the new leader")
    assert (found.values == -1).all()
    assert all(member.address in failures[0] for member in pairs.members(0))


def test_connect_takes_both_members_or_either_in_any_order(pairs, client):
    client.create_table("t", **COUNTER)
    (a, b), (c, d) = ([member.address for member in pairs.roles(shard)] for shard in range(2))
    lists = [[d, b], [b, c], [d, c, b], [b, d, c, a]]
    for addresses in lists:
        with embank.connect(addresses) as own:
            own.table("t").push(IDS, ONES)
    assert (client.table("t").read(IDS) == -len(lists)).all()
    with pytest.raises(embank.InvalidArgument, match="missing shard 1"):
        embank.connect([a, b])
    with pytest.raises(embank.InvalidArgument, match="shard 0 of 2 is listed twice"):
        embank.connect([a, a, c])


@pytest.mark.parametrize("fault", [killed, paused])
def test_connect_waits_for_no_member_but_the_next_leader(pairs, client, fault):
    table = client.create_table("t", **COUNTER)
    with fault(pairs.roles()[0]), embank.connect(pairs.addresses, timeout=3600) as own:
        own.table("t").push(IDS, ONES)
    assert (table.read(IDS) == -1).all()


def test_listed_addresses_win_also_if_one_answers_only_later(pairs, client):
    table = client.create_table("t", **COUNTER)
    leader, standby = pairs.roles()
    with Proxy(leader.address) as front, Proxy(standby.address) as back:
        back.refusing = True
        addresses = [back.address, front.address, pairs.roles(1)[0].address]
        with embank.connect(addresses) as own:
            shard = own._session.cluster.connections[0]
            back.refusing = False
            eventually(lambda: len(shard.members.listed) == 2, "the standby's first answer")
            counter = own.table("t")
            pairs.hand_over()
            counter.push(IDS, ONES)
            assert shard.members.current.address == back.address
            assert standby.address not in shard.label
    assert (table.read(IDS) == -1).all()


def test_children_and_pickles_follow_when_the_only_listed_member_is_gone(pairs, client):
    table = client.create_table("t", **COUNTER)
    pickled = pickle.dumps(table)
    with killed(*pairs.leaders()):
        child = multiprocessing.get_context("fork").Process(target=table.push, args=([0], [[1.0]]))
        child.start()
        child.join(120)
        assert child.exitcode == 0
        command = [sys.executable, "-c", UNPICKLING]
        assert float(subprocess.check_output(command, input=pickled, timeout=120)) == -2


def test_the_error_names_both_members_and_what_they_wait_for():
    with LocalPairs(failover_after=600) as pairs:
        leader, standby = pairs.roles()
        with embank.connect(leader.address, timeout=2) as client, killed(leader):
            with pytest.raises(embank.Unavailable, match="no answer in 2 s") as failure:
                client.tables()
            note = client._session.cluster.connections[0].members.known[1].standing.note
    assert f"{leader.address} is out of reach" in str(failure.value)
    assert f"{standby.address} stands by in term 1" in str(failure.value)
    assert note in str(failure.value)


def test_the_peer_is_reached_with_the_token_and_tls(tmp_path, monkeypatch):
    trustme = pytest.importorskip("trustme")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    (tmp_path / "token").write_text("secret")
    files = {"tls-cert": "pem", "tls-key": "pem", "tls-client-ca": "ca", "token-file": "token"}
    for name, file in {"CA": "ca", "CERT": "pem", "KEY": "pem"}.items():
        monkeypatch.setenv(f"EMBANK_TLS_{name}", str(tmp_path / file))
    with LocalPairs(
        options=[f"--{flag}={tmp_path / file}" for flag, file in files.items()]
    ) as pairs:
        with pytest.raises(embank.Unauthenticated):
            pairs.hand_over()
        monkeypatch.setenv("EMBANK_TOKEN", "secret")
        leader, standby = pairs.roles()
        with embank.connect(leader.address) as client:
            table = client.create_table("t", **COUNTER)
            pairs.hand_over()
            table.push(IDS, ONES)
            assert (table.read(IDS) == -1).all()
        assert metric([standby.metrics_url], "embank_leader") == 1
