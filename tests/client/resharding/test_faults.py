"""The command, a source or a target dies after each step, and other things that go wrong."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from embank.client import session_of
from embank.resharding import ending, mover
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank_protos.codecs.chunks import Chunk
from embank_protos.codecs.rules import encode_hyperparameters
from embank_protos.codecs.sites import STEERING_SECONDS
from embank_protos.v1 import move_pb2, table_pb2
from embank_protos.v1 import shard_pb2 as pb
from tests.client.resharding.endings import abort, finish
from tests.harness.local_pairs import paused
from tests.harness.moves import (
    COUNTING,
    STEPS,
    Trainers,
    move,
    move_and_die,
    phases,
    side,
    wait_for_phase,
)
from tests.harness.processes import metric
from tests.harness.waiting import eventually

IDS = np.arange(100)
ONES = np.ones((100, 1), np.float32)


def table_names(shards):
    with side(shards) as reached:
        return {info.spec.name for look in reached.look_at_tables() for info in look.tables}


def assert_only_the_old_serve(old, new):
    wait_for_phase(old, "none")
    wait_for_phase(new, "none")
    assert table_names(new) == set()


def assert_only_the_new_serve(old, new):
    wait_for_phase(old, "retired")
    wait_for_phase(new, "none")


def test_the_command_is_killed_after_each_step_and_a_rerun_finishes(start):
    old, new = start(2), start(3)
    with Trainers(old.addresses) as trainers:
        for step in STEPS[:-1]:
            move_and_die(old, new, step, max_pause=1.5)
            trainers.wait_for_more()
            if step in ("begin", "copy"):  # After "level", the next run has to abort by itself.
                assert phases(new) == ["receiving"] * 3
                abort(old)
            if step != "level":
                assert_only_the_old_serve(old, new)
        move_and_die(old, new, "decide")
        assert_only_the_new_serve(old, new)
        assert move(old, new) is None


@pytest.mark.parametrize(("victim", "shard"), [("old", 0), ("old", 1), ("new", 1)])
def test_a_shard_is_killed_after_each_step_and_a_rerun_finishes(start, victim, shard):
    old = start(2)
    with Trainers(old.addresses) as trainers:
        for step in STEPS:
            new = start(2)
            shards = old if victim == "old" else new

            def restart(shards=shards):
                shards.kill(shard)
                shards.start(shard)

            # From the first round until the last, a source's tracker is needed.
            if victim == "old" and step not in ("begin", "seal", "decide"):
                with pytest.raises(embank.Unavailable, match=r"restarted.* Nothing has moved"):
                    move(old, new, {step: restart})
                assert_only_the_old_serve(old, new)
                trainers.wait_for_more()
                move(old, new)
            else:
                move(old, new, {step: restart})
            assert_only_the_new_serve(old, new)
            trainers.wait_for_more()
            old.close()
            old = new


@pytest.mark.parametrize("step", ["copy", "freeze", "seal", "decide"])
def test_a_target_that_stays_down_holds_nobody_up_before_the_commit(start, step):
    old, new = start(1), start(2)
    with Trainers(old.addresses) as trainers:
        said = []
        is_committed = step in ("seal", "decide")
        with contextlib.nullcontext() if is_committed else pytest.raises(embank.Unavailable):
            move(old, new, {step: lambda: new.kill(1)}, max_pause=1, timeout=1.5, say=said.append)
        if not is_committed:
            assert "keeps its copy of the rows" in said[-1]
            trainers.wait_for_more()
        new.start(1)
        move(old, new)
        assert_only_the_new_serve(old, new)


def test_of_two_commands_that_race_one_moves_the_tables(start):
    old, *others = start(2), start(1), start(3)
    together = threading.Barrier(2)

    def race(new):
        together.wait()
        try:
            return move(old, new, {"copy": lambda: time.sleep(1)})
        except (embank.AlreadyExists, embank.InvalidArgument) as error:
            return error

    with Trainers(old.addresses), ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(race, others))
        (winner,) = [n for n, outcome in enumerate(outcomes) if isinstance(outcome, mover.Outcome)]
        assert_only_the_new_serve(old, others[winner])
        assert table_names(others[1 - winner]) == set()
        with pytest.raises(embank.InvalidArgument, match=r"have moved to .* already"):
            move(old, others[1 - winner])


def test_a_second_command_leaves_a_living_one_alone(start):
    old, new = start(1), start(2)

    def second():
        with pytest.raises(embank.AlreadyExists, match="another command"):
            move(old, new)

    assert move(old, new, {"copy": second})


@pytest.mark.parametrize("step", ["begin", "level", "freeze of shard 0", "freeze", "seal"])
def test_a_stale_command_can_neither_write_nor_commit(start, step):
    old, new = start(2), start(1)
    is_overtaken, may_end = threading.Event(), threading.Event()

    def wait_in_the_copy():
        is_overtaken.set()
        assert may_end.wait(20)

    with Trainers(old.addresses) as trainers, ThreadPoolExecutor(1) as pool:
        second = []

        def be_overtaken():
            abort(old)
            second.append(pool.submit(move, old, new, {"copy": wait_in_the_copy}))
            assert is_overtaken.wait(20)

        with pytest.raises(embank.InvalidArgument, match="the move was aborted"):
            move(old, new, {step: be_overtaken})
        assert (phases(old), phases(new)) == (["copying"] * 2, ["receiving"])
        trainers.wait_for_more()
        may_end.set()
        assert second[0].result(20)


def test_throttling_and_levelling_lapse_without_the_command(start):
    old, new = start(1), start(2)
    with embank.connect(old.addresses, rank=0) as client:
        table = client.create_table("t", update=embank.Sync(1), **COUNTING)
        table.push(IDS, ONES)
        move_and_die(old, new, "level")
        with side(old) as sources:
            limit = move_pb2.Barrier(tables=[sources.look_at_tables()[0].tables[0].id], step=1)
            steer = move_pb2.Move(step=move_pb2.Move.STEP_STEER, push_interval=1, limits=[limit])
            steer.id = sources.describe(0).move.id
            steered = time.monotonic()
            sources.send(steer)
        table.push(IDS, ONES)
        assert time.monotonic() - steered >= STEERING_SECONDS
        delayed = metric(old.metrics_urls, "embank_move_delay_seconds_total")
        for _ in range(20):
            table.push(IDS, ONES)
        assert metric(old.metrics_urls, "embank_move_delay_seconds_total") < delayed + 1 < 7
        assert metric(old.metrics_urls, "embank_pushes_rejected_total") == 0


def test_trainers_that_outrun_the_copy_are_slowed_until_it_catches_up(start, monkeypatch):
    old, new = start(1), start(2)
    monkeypatch.setattr(mover, "_LAST_ROUND_SECONDS", 0)
    monkeypatch.setattr(mover, "_LAST_ROUND_BYTES", 2000)
    copy_round = mover.Mover._copy_round

    def slowly(self, looks):
        size, seconds = copy_round(self, looks)
        time.sleep(size / 200_000)
        if not self._steering.push_interval:
            trainers.wait_for_more()
        return size, seconds + size / 200_000

    monkeypatch.setattr(mover.Mover, "_copy_round", slowly)
    with Trainers(old.addresses) as trainers:
        move(old, new)
    assert metric(old.metrics_urls, "embank_move_delay_seconds_total") > 0


@pytest.mark.parametrize(("max_pause", "is_slowed_fully"), [(20, False), (3.5, True)])
def test_pushes_are_delayed_beyond_a_rounds_time_only_to_keep_within_max_pause(
    start, monkeypatch, max_pause, is_slowed_fully
):
    old, new = start(1), start(2)
    copy_round = mover.Mover._copy_round
    intervals = []

    def never_shorter(self, looks):
        copy_round(self, looks)
        intervals.append(self._steering.push_interval)
        return 10**7, 0.9

    monkeypatch.setattr(mover.Mover, "_copy_round", never_shorter)
    with embank.connect(old.addresses) as client:
        client.create_table("t", **COUNTING).write(IDS, ONES)
    move(old, new, max_pause=max_pause)
    assert (max(intervals) >= 0.9) == is_slowed_fully


def test_frozen_and_sealed_shards_wait_for_old_shard_0_and_never_presume(start):
    old, new = start(2), start(1)
    with embank.connect(old.addresses, timeout=1) as client:
        client.create_table("first", shards=1, **COUNTING)
        table = client.create_table("t", shards=1, **COUNTING)
        table.write(IDS, ONES)
        assert table.info().rows_per_shard == [0, 100]
        move_and_die(old, new, "seal", max_pause=1)
        with paused(old.processes[0]):
            with pytest.raises(embank.Unavailable, match="waits for shard 0"):
                table.read(IDS)
            with (
                pytest.raises(embank.Unavailable, match="waits for shard 0"),
                embank.connect(new.addresses, timeout=1) as early,
            ):
                early.tables()
            assert metric(old.metrics_urls[1:], "embank_move_phase", phase="frozen") == 1
            assert phases(new) == ["sealed"]
        assert_only_the_old_serve(old, new)
        assert (table.read(IDS) == 1).all()
    assert metric(old.metrics_urls, "embank_move_aborts_total") == 2


@pytest.mark.parametrize("way_out", ["abort", "finish"])
def test_an_old_shard_0_that_comes_back_empty_decides_nothing(start, way_out):
    old, new = start(2, "--cluster=same"), start(1)
    with embank.connect(old.addresses) as client:
        client.create_table("t", **COUNTING).write(IDS, ONES)
    move_and_die(old, new, "seal")
    for act in (abort, finish):
        with pytest.raises(embank.InvalidArgument):
            act(new, force=True)  # Shard 0 still answers.
    old.kill(0)
    (old.folder / "0").rename(old.folder / "lost")
    old.start(0)
    time.sleep(0.5)
    assert (phases(old), phases(new)) == (["none", "frozen"], ["sealed"])
    for act, shards in (abort, old), (finish, new):
        with pytest.raises(embank.InvalidArgument, match="--force"):
            act(shards)
    if way_out == "abort":
        abort(old, force=True)
        abort(new, force=True)
        assert_only_the_old_serve(old, new)
    else:
        finish(new, force=True)
        with embank.connect(new.addresses) as client:
            assert (client.table("t").read(IDS) == 1).all()
            client.purge()


def test_a_sealed_shard_is_not_emptied_by_force_if_another_knows_of_the_commit(start):
    old, new = start(1), start(2)
    with embank.connect(old.addresses) as client:
        client.create_table("t", **COUNTING).write(IDS, ONES)
    move(old, new, {"seal": lambda: new.kill(1)}, timeout=1)
    old.close()
    new.start(1)
    with pytest.raises(embank.InvalidArgument, match="too late"):
        abort(new, force=True)
    with side(new, timeout=1) as reached:
        ending.finish(reached, True, print)
    with embank.connect(new.addresses) as client:
        assert (client.table("t").read(IDS) == 1).all()


def test_the_cut_waits_for_a_load_and_a_dead_one_is_refused_at_once(start, tmp_path, monkeypatch):
    monkeypatch.setattr(mover, "_SECONDS_BETWEEN_FREEZES", 0)
    monkeypatch.setattr(mover, "_SECONDS_OF_A_STALLED_LOAD", 1.5)
    old, new = start(2), start(1)
    with embank.connect(old.addresses) as client, ThreadPoolExecutor(1) as pool:
        table = client.create_table("t", **COUNTING)
        catalog = Catalog(session_of(client))
        spec = table._ref.spec
        with pytest.raises(ZeroDivisionError):
            catalog.replace(spec, (), None, lambda _: 1 / 0)
        with pytest.raises(embank.InvalidArgument, match='"t" is incomplete'):
            move(old, new, {"begin": lambda: pytest.fail("it began")})

        def fill_slowly(loading):
            for id in IDS:
                bulk.write(session_of(client), loading, Chunk(IDS[id : id + 1], ONES[:1], {}))
                time.sleep(0.03)

        load = pool.submit(catalog.replace, spec, (), None, fill_slowly)
        said = []
        move(old, new, say=said.append)
        assert said == ['waiting, since "t" is being loaded']
        load.result()
        assert (table.read(IDS) == 1).all()


def set_lr(client, table, lr, shards):
    change = pb.SetHyperparameters(table=table._ref.id, values=encode_hyperparameters({"lr": lr}))
    session_of(client).change_each(pb.ChangeRequest(set_hyperparameters=change), shards)


def test_shards_that_differ_are_tried_three_times_and_the_difference_is_named(start, monkeypatch):
    monkeypatch.setattr(mover, "_SECONDS_BETWEEN_FREEZES", 0)
    old, new = start(2), start(1)
    with Trainers(old.addresses) as trainers, embank.connect(old.addresses, rank=0) as client:
        table = client.create_table("t", **COUNTING)
        id = table._ref.id
        change_each = session_of(client).change_each
        sync = table_pb2.UpdateMode(synchronous={"trainers": 2, "timeout_seconds": 9})

        def refused(difference):
            said = []
            with pytest.raises(embank.Unavailable, match=f"3 tries: {difference}"):
                move(old, new, say=said.append)
            assert len(said) == 2
            assert_only_the_old_serve(old, new)
            trainers.wait_for_more()

        set_lr(client, table, 2.0, [1])
        refused('lr of "t" is 1.0 on shard 0, but 2.0 on shard 1')
        set_lr(client, table, 2.0, [0])
        change_each(pb.ChangeRequest(set_mode=pb.SetMode(table=id, mode=sync)), [0])
        refused('the update mode of "t" is Sync')
        change_each(pb.ChangeRequest(set_mode=pb.SetMode(table=id, mode=sync)), [1])
        change_each(pb.ChangeRequest(join_steps=pb.JoinSteps(table=id, trainer=5)), [1])
        refused('the ranks of "t" differ between shards 0 and 1')
        dropping = pb.SetStage(table=id, stage=table_pb2.STAGE_DROPPING)
        change_each(pb.ChangeRequest(set_stage=dropping), [0])
        refused('"t" is still dropping on shard 0')
        move(old, new, {"copy": lambda: client.drop_table("t")})


def test_a_schedule_that_is_always_between_two_shards_does_not_keep_the_tables(start, monkeypatch):
    monkeypatch.setattr(mover, "_SECONDS_BETWEEN_FREEZES", 0)
    old, new = start(2), start(1)
    with embank.connect(old.addresses) as client:
        table = client.create_table("t", **COUNTING)
        set_lr(client, table, 2.0, [0])
        move(old, new, say=lambda _: set_lr(client, table, 3.0, [0]))
        assert table.info().hyperparameters["lr"] == 3


def test_an_interrupt_aborts_the_move(start):
    old, new = start(1), start(2)

    def interrupt():
        raise KeyboardInterrupt

    with Trainers(old.addresses):
        with pytest.raises(KeyboardInterrupt):
            move(old, new, {"seal": interrupt})
        assert (phases(old), phases(new)) == (["none"], ["none"] * 2)
        with pytest.raises(embank.InvalidArgument, match=r"frozen for over 0.3 s \(--max-pause\)"):
            move(old, new, {"seal": lambda: time.sleep(0.6)}, max_pause=0.3)
        eventually(lambda: not table_names(new), "the targets to drop their tables")
