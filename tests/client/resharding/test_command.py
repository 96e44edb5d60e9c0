"""`embank reshard`, as an operator runs it."""

import os
import pty
import subprocess

import numpy as np
import pytest

import embank
from tests.client.cli.processes import COMMAND, run
from tests.harness.moves import COUNTING, move, move_and_die, phases, wait_for_phase
from tests.harness.processes import Shards, metric
from tests.harness.proxy import Proxy
from tests.harness.remnants import names_found

IDS = np.arange(100)
RARE = np.random.default_rng(0).normal(size=(100, 1))


def listed(shards):
    return ",".join(shards.addresses)


def reshard(shards, *arguments, **environment):
    return run("reshard", *arguments, EMBANK_ADDRESSES=listed(shards), **environment)


def said(result, status=0):
    assert result.returncode == status, result.stderr
    return result.stdout + result.stderr


def test_a_move_from_status_to_finish(start):
    old, new = start(2), start(3)
    with embank.connect(old.addresses) as client:
        table = client.create_table("other/t", dtype="float64", **COUNTING)
        table.write(IDS, RARE)
        assert said(reshard(old, "status")) == "No move is under way.\n"

        move_and_die(old, new, "copy")
        status = said(reshard(new, "status"))
        assert f"From {listed(old)} to {listed(new)}:" in status
        assert (status.count("): copying, "), status.count("): receiving, ")) == (2, 3)
        with pytest.raises(embank.InvalidArgument, match="purge after the move"):
            client.purge()
        assert "has not been decided" in said(reshard(old, "finish"), 1)
        assert "is aborted" in said(reshard(old, "abort"))
        wait_for_phase(new, "none")

        done = said(reshard(old, "--to", listed(new), EMBANK_NAMESPACE="mine"))
        assert done.startswith(f"Moved to {listed(new)}: copied 1.")
        assert metric(new.metrics_urls, "embank_move_received_bytes_total") >= 2 * 1600
        assert 0 < metric(old.metrics_urls, "embank_move_frozen_seconds_total") < 10
        assert "too late" in said(reshard(old, "abort"), 1)
        assert f"has moved to {listed(new)}" in said(run("status", "--addresses", listed(old)))
        assert "still hold the old rows" in said(reshard(new, "status"))
        table.delete(IDS)
        with pytest.raises(embank.InvalidArgument, match="reshard finish"):
            client.purge()

        assert names_found(old.folder, {"rows": RARE})
        assert "have freed their rows" in said(reshard(old, "finish"))
        assert metric(old.metrics_urls, "embank_memory_used_bytes") == 0
        client.purge()
        assert not names_found(old.folder.parent, {"rows": RARE})
        assert "no move to finish" in said(reshard(new, "finish"))
        assert "already" in said(reshard(old, "--to", listed(new)))


def test_a_terminal_gets_a_progress_bar(start):
    old, new = start(1), start(1)
    with embank.connect(old.addresses) as client:
        client.create_table("t", rows=100, **COUNTING)
    screen, terminal = pty.openpty()
    command = [*COMMAND, "reshard", "--addresses", listed(old), "--to", listed(new)]
    subprocess.run(command, stderr=terminal, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"copying" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either --to"),
        (["status", "--to", "127.0.0.1:2"], "give either --to"),
        (["--to", " "], "--to is empty"),
        (["--to", "127.0.0.1:1"], "in both --addresses and --to"),
        (["--to", "127.0.0.1:2", "--max-pause", "nan"], "--max-pause is nan"),
        (["--to", "127.0.0.1:2", "--force"], "--force goes with"),
        (["finish", "--allow-eviction"], "go with --to"),
    ],
)
def test_wrong_arguments_are_refused_before_any_shard_is_asked(arguments, message):
    assert message in said(run("reshard", "--addresses", "127.0.0.1:1", *arguments), 1)


def test_unfit_targets_are_refused_before_anything_is_copied(start, monkeypatch):
    old, small, taken = start(1), start(2, "--memory-limit=1MiB"), start(1)

    def refused(targets, kind, message):
        with pytest.raises(kind, match=message):
            move(old, targets, {"begin": lambda: pytest.fail("it began")})
        assert phases(old) == ["none"]

    with embank.connect(old.addresses) as client, embank.connect(taken.addresses) as other:
        client.create_table("large", rows=600_000, **COUNTING)
        refused(small, embank.ResourceExhausted, r"needs 1.14\d MiB more memory on shard 0 of 2")
        refused(small.addresses[:1], embank.InvalidArgument, "missing shard 1")
        with monkeypatch.context() as patches:
            patches.setattr("embank.resharding.room._COPIES_ON_DISK", 2**40)
            refused(taken, embank.ResourceExhausted, "in the --data-dir of shard 0")
        other.create_table("theirs", **COUNTING)
        refused(taken, embank.InvalidArgument, 'has the table "theirs"')
        assert other.tables() == ["theirs"]
        with Shards(1) as forgetful:
            refused(forgetful, embank.InvalidArgument, "has no --data-dir")
        with Proxy(old.addresses[0]) as itself:
            refused([itself.address], embank.InvalidArgument, 'has the table "large"')
        client.drop_table("large")
        client.create_table("few", max_rows=1, **COUNTING)
        refused(small, embank.InvalidArgument, "must be at least 2")


def test_finish_goes_on_without_old_shards_only_by_force(start):
    old, new = start(1), start(1)
    move(old, new)
    old.close()
    assert "give --force" in said(reshard(new, "finish", "--timeout=1"), 1)
    assert "may still hold the rows" in said(reshard(new, "finish", "--timeout=1", "--force"))
    with embank.connect(new.addresses) as client:
        client.purge()
