"""The steps of docs/upgrading.md, there and back, under trainers that keep running."""

import contextlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import embank
from tests.harness.processes import TODAY, Shards, metric
from tests.harness.waiting import eventually
from tests.release import counting_trainer
from tests.release.counting_trainer import IDS, RANKS

TRAINERS = [(mode, rank) for mode, ranks in RANKS.items() for rank in range(ranks)]
HEAD_BYTES = 40
SEGMENTS_VERSION = 6

# It has over 1 MiB on each shard, so today's snapshots leave its unchanged rows in segments.
CREATE_LARGE = """
import sys, embank
with embank.connect(sys.argv[1]) as client:
    rule, zeros = embank.optim.SGD(lr=1.0), embank.init.Constant(0)
    table = client.create_table("large", rows=20_000, dim=64, optimizer=rule, init=zeros)
    table.push(range(20_000), [[1.0] * 64] * 20_000)
"""
SUM_LARGE = """
import sys, embank
with embank.connect(sys.argv[1]) as client:
    print(client.table("large").read(range(20_000)).sum(dtype=float))
"""


class Job:
    """An `Async` trainer and two `Sync` ranks. Each ends with an error if a row is ever wrong."""

    def __init__(self, shards, folder):
        self._shards, self._folder = shards, folder
        self._processes = []
        for mode, rank in TRAINERS:
            self._steps_file(mode, rank).touch()

    @contextlib.contextmanager
    def running(self, python, env):
        """The trainers go on from their last step, and stop cleanly when the block ends."""
        command = [*python, counting_trainer.__file__, ",".join(self._shards.addresses)]
        with contextlib.ExitStack() as stack:
            self._processes = []
            for mode, rank in TRAINERS:
                arguments = [self._folder, mode, str(rank)]
                process = subprocess.Popen([*command, *arguments], env=os.environ | env)
                self._processes.append(stack.enter_context(process))
                stack.callback(process.kill)
            self.wait_for_steps()
            yield
            (self._folder / "stop").touch()
            assert [process.wait(120) for process in self._processes] == [0] * len(TRAINERS)
            (self._folder / "stop").unlink()

    @contextlib.contextmanager
    def within_a_sync_step(self):
        """Meanwhile the shards hold rank 0's gradients, and rank 1 has yet to push."""
        held = self._folder / "sync-1.held"
        held.with_suffix(".hold").touch()
        self._wait(held.exists, "rank 1 to pause")
        self._wait(lambda: all(map(_waits_for_a_rank, self._shards.metrics_urls)), "rank 0's push")
        yield
        held.unlink()

    def steps(self, mode, rank=0):
        return self._steps_file(mode, rank).stat().st_size

    def wait_for_steps(self):
        """Until every trainer has made whole steps that began after this call."""
        goals = {trainer: self.steps(*trainer) + 5 for trainer in TRAINERS}
        self._wait(lambda: all(self.steps(*each) >= goals[each] for each in TRAINERS), "steps")

    def _steps_file(self, mode, rank):
        return self._folder / f"{mode}-{rank}.steps"

    def _wait(self, check, what):
        def check_while_running():
            assert all(process.poll() is None for process in self._processes), "a trainer ended"
            return check()

        eventually(check_while_running, what)


def _waits_for_a_rank(url):
    return all(metric([url], "embank_sync_ranks_missing", table=f"sync_{kind}") for kind in IDS)


def manifest_version(folder):
    return int.from_bytes((folder / "manifest").read_bytes()[8:16], "little")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("is_step_open", [False, True], ids=["at_any_moment", "within_a_step"])
def test_every_push_counts_once_through_an_upgrade_and_back(release, tmp_path, is_step_open):
    old = {"command": release.server, "env": release.env}
    new = {"command": TODAY, "env": {}}
    flags = [f"--data-dir={tmp_path}/{{shard}}"]

    def restart(shard, ending, *, command, env, more_flags=()):
        with job.within_a_sync_step() if is_step_open else contextlib.nullcontext():
            if ending == signal.SIGKILL:
                shards.kill(shard)
            else:
                assert shards.stop(shard) == 0
            shards.command, shards.env, shards.flags = command, env, [*flags, *more_flags]
            shards.start(shard)
        job.wait_for_steps()

    with Shards(2, flags, **old) as shards:
        addresses = ",".join(shards.addresses)
        release.run("-c", CREATE_LARGE, addresses)
        job = Job(shards, tmp_path)

        with job.running(release.python, release.env):
            for shard in range(2):
                restart(shard, signal.SIGTERM, **old)
            for folder in (tmp_path / "0", tmp_path / "1"):
                assert list(folder.glob("snapshot-*"))
                assert any(log.stat().st_size > HEAD_BYTES for log in folder.glob("log-*"))

            restart(0, signal.SIGTERM, **new)
            with pytest.raises(embank.InvalidArgument, match="upgrade the shards first"):
                embank.connect(addresses)
            restart(1, signal.SIGKILL, **new)

        with job.running([sys.executable], {}), embank.connect(addresses) as client:
            client.table("large").push([0, 1], np.ones((2, 64)))

        with job.running(release.python, release.env):
            for shard in range(2):
                restart(shard, signal.SIGTERM, **new, more_flags=["--whole-snapshots"])
                assert manifest_version(tmp_path / str(shard)) == SEGMENTS_VERSION
            for shard in range(2):
                restart(shard, signal.SIGTERM, **old)
        assert float(release.run("-c", SUM_LARGE, addresses)) == -(20_000 + 2) * 64

        # Each trainer has compared its tables with the model after its last step, too.
        assert job.steps("sync", 0) == job.steps("sync", 1)
