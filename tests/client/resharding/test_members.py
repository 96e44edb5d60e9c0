"""Moves between shards that have standbys, replicas, tokens and TLS."""

import os
import signal

import numpy as np
import pytest

import embank
from embank.resharding import mover
from tests.client.resharding.endings import finish
from tests.harness.local_pairs import LocalPairs, killed
from tests.harness.moves import COUNTING, Trainers, move, phases, side, wait_for_phase
from tests.harness.waiting import eventually

IDS = np.arange(100)
ONES = np.ones((100, 1))


def test_a_failover_forgets_neither_the_freeze_nor_the_commit():
    with LocalPairs(1, failover_after=1.5) as old, LocalPairs(1, failover_after=1.5) as new:
        first_members = [old.addresses[0]], [new.addresses[0]]  # The others are learnt.

        def fail_over(pairs, phase):
            with killed(pairs.roles()[0]):
                assert phases(pairs) == [phase]
            pairs.roles()

        with Trainers(first_members[0]) as trainers:
            with pytest.raises(embank.Unavailable, match=r"failed over.* Nothing has moved"):
                move(*first_members, {"copy": old.hand_over})
            wait_for_phase(new, "none")
            old.roles()
            faults = {
                "copy": new.hand_over,
                "seal": lambda: fail_over(old, "frozen"),
                "decide": lambda: fail_over(old, "retired"),
            }
            move(*first_members, faults, max_pause=60)
        leader = new.roles()[0]
        os.kill(leader.pid, signal.SIGKILL)
        with embank.connect(old.addresses) as late:
            trainers.assert_exact(late)


def test_a_replica_says_that_the_tables_have_moved_and_its_readers_follow(start, caplog):
    old, new = start(1), start(2)
    replica = start(1, f"--replica-of={old.addresses[0]}")
    with embank.connect(old.addresses) as client:
        client.create_table("t", **COUNTING).write(IDS, ONES)
    with embank.connect(replica.addresses) as reader:
        eventually(reader.tables, "the replica's table")
        table = reader.table("t")

        def read_through_the_freeze():
            wait_for_phase(replica, "frozen")
            assert (table.read(IDS) == 1).all()

        move(old, new, {"seal": read_through_the_freeze})
        wait_for_phase(replica, "retired")
        with side(replica) as reached:
            assert "start new replicas" in reached.describe(0).standing.note
        assert (table.read(IDS) == 1).all()
        assert "new replicas" in caplog.text
    finish(old)
    assert phases(replica) == ["finished"]


def test_tokens_and_tls_go_along_and_are_checked_first(start, tmp_path, monkeypatch):
    trustme = pytest.importorskip("trustme")
    monkeypatch.setattr(mover, "_SECONDS_TO_REACH_DECIDER", 1)
    for name in ("writer", "reader", "stranger"):
        (tmp_path / name).write_text(f"{name}-secret")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "crt")
    issued.private_key_pem.write_to_path(tmp_path / "key")
    flags = [f"--tls-cert={tmp_path}/crt", f"--tls-key={tmp_path}/key"]
    flags += [f"--token-file={tmp_path}/writer", f"--read-token-file={tmp_path}/reader"]
    trusting = [*flags, f"--peer-ca={tmp_path}/ca"]
    monkeypatch.setenv("EMBANK_TLS_CA", str(tmp_path / "ca"))
    monkeypatch.setenv("EMBANK_TOKEN", "writer-secret")
    old, new = start(2, *trusting), start(1, *trusting)
    with (
        Trainers(old.addresses) as trainers,
        embank.connect(old.addresses, token="reader-secret") as reader,
    ):
        for other_flags, kind, message in (
            ([*trusting, f"--token-file={tmp_path}/stranger"], embank.Unauthenticated, "token"),
            (
                [*trusting, f"--read-token-file={tmp_path}/stranger"],
                embank.InvalidArgument,
                "read-only token",
            ),
            (flags, embank.Unavailable, "cannot ask old shard 0.* --peer-ca"),
        ):
            with pytest.raises(kind, match=message):
                move(old, start(1, *other_flags))
        with monkeypatch.context() as patches:
            patches.setenv("EMBANK_TOKEN", "reader-secret")
            with pytest.raises(embank.PermissionDenied):
                move(old, new)
        move(old, new)
        trainers.wait_for_more()
        assert reader.tables() == ["any", "dense"]
