"""`status` and `top` name a shard that lost its data, and blame none for a change under way."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from embank.cli import observer
from embank.cli.losses import apparent_losses
from embank_protos.v1 import shard_pb2, table_pb2
from tests.client.cli.test_commands import invoke, line_of
from tests.harness.counter import COUNTER
from tests.harness.processes import Shards


def blamed(addresses):
    result = invoke(addresses, "status", "--json", "--timeout=60")
    shards = json.loads(result.stdout)["shards"]
    return result.exit_code, [shard["lost_tables"] for shard in shards]


@pytest.mark.parametrize("victim", [0, 1])
def test_the_shard_whose_disk_was_lost_is_named_until_a_checkpoint_is_loaded(victim, tmp_path):
    with Shards(2, [f"--data-dir={tmp_path}/{{shard}}"]) as shards:
        addresses = shards.addresses
        with embank.connect(addresses) as client:
            client.create_table("a", **COUNTER)
            client.create_table("b", **COUNTER, shards=1)
            client.save(tmp_path / "checkpoint")
        shards.kill(victim)
        shutil.rmtree(tmp_path / str(victim))
        shards.start(victim)

        assert blamed(addresses) == (1, [["a", "b"] if n == victim else [] for n in range(2)])
        words = f'shard {victim} ({addresses[victim]}) has lost data: it lacks "a", "b"'
        status = invoke(addresses, "status", "--timeout=60")
        assert status.exit_code == 1
        assert words in status.stdout
        assert line_of(status.stdout, f"{victim} ")[2:4] == ["lost", "data"]
        assert line_of(status.stdout, f"{1 - victim} ")[2] == "up"
        assert words in invoke(addresses, "top", "--interval=0.1", "--timeout=60").stdout

        with embank.connect(addresses) as client:
            client.load(tmp_path / "checkpoint")
        assert blamed(addresses) == (0, [[], []])


def test_tables_that_come_and_go_are_no_loss(cluster, client, tmp_path):
    def churn():
        client.create_table("t", **COUNTER)
        client.save(tmp_path)
        for _ in range(10):
            client.load(tmp_path)
            client.drop_table("t")
            client.create_table("t", **COUNTER)

    with (
        observer.Observer(",".join(cluster.addresses), 60) as watcher,
        ThreadPoolExecutor() as pool,
    ):
        churning = pool.submit(churn)
        lost = [shard.lost for _ in iter(churning.done, True) for shard in watcher.look(False)]
    churning.result()
    assert set(lost) == {()}


@pytest.mark.parametrize(("looks", "expected"), [(2, (0, [[], []])), (3, (1, [[], ["t"]]))])
def test_a_loss_counts_only_at_the_third_look(cluster, client, monkeypatch, looks, expected):
    client.create_table("t", **COUNTER)
    observe = observer.Observer._observe
    asked = []

    def too_early_or_late(self, connection, metrics):
        seen = observe(self, connection, metrics)
        if seen.described.shard == 1 and len(asked) < looks:
            asked.append(seen)
            seen.described.ClearField("tables")
        return seen

    monkeypatch.setattr(observer.Observer, "_observe", too_early_or_late)
    assert blamed(cluster.addresses) == expected


def described(number, holding):
    """`holding` is "new" for a shard with no history, "-" for no table, or "ID STAGE"."""
    shard = shard_pb2.DescribeResponse(shard=number)
    shard.mark.position = 0 if holding == "new" else 9
    if holding not in ("new", "-"):
        id, stage = holding.split()
        info = shard.tables.add(id=int(id), stage=table_pb2.Stage.Value(f"STAGE_{stage.upper()}"))
        info.spec.name = "t"
    return shard


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        # A client has died halfway through creating, dropping or loading.
        (["1 creating", "new", "new"], set()),
        (["1 filling", "1 filling", "-"], set()),
        (["1 dropping", "-", "1 ready"], set()),
        (["2 loading", "1 ready", "-"], set()),
        (["down", "1 ready", "-"], set()),
        # Disks were lost.
        (["1 ready", "-", "new"], {1, 2}),
        (["-", "1 ready", "-"], {0, 2}),
        (["new", "1 loading", "1 loading"], {0}),
        (["down", "1 ready", "new"], {2}),
        (["1 ready", "down", "-"], {2}),
    ],
)
def test_the_stages_tell_a_loss_from_an_unfinished_change(shards, expected):
    answers = [described(*shard) for shard in enumerate(shards) if shard[1] != "down"]
    assert {loss.shard for loss in apparent_losses(answers)} == expected
