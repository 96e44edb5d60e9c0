"""examples/dlrm.py under torchrun, on loopback."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np

import embank
from dlrm import area_under_curve
from tests.harness.loopback import free_port
from tests.harness.needs import REPOSITORY, data_file


def start(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    loopback = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [*launcher, *loopback, "--", REPOSITORY / "examples" / "dlrm.py", *arguments]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=environment
    )


def finish(job):
    with job:
        lines = job.stdout.read().splitlines()
    assert job.returncode == 0
    return lines


def kill_trainers(job):
    for pid in Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split():
        os.kill(int(pid), signal.SIGKILL)


def test_the_area_counts_pairs_in_order_and_ties_as_halves():
    scores, clicks = np.array([1.0, 2.0, 2.0, 3.0]), np.array([0, 1, 0, 1])
    assert area_under_curve(scores, clicks) == 3.5 / 4


def test_it_learns_movielens_on_a_cluster_of_its_own():
    files = data_file("movielens/ratings.csv"), "--movies", data_file("movielens/movies.csv")
    assert float(finish(start(*files))[-1].split()[-1]) > 0.77


def test_a_killed_job_resumes_and_ends_as_one_that_was_not(tmp_path, device_name):
    rng, ratings = np.random.default_rng(0), tmp_path / "ratings.csv"
    users, movies = rng.integers(-20, 20, (2, 1001))
    stars = np.clip(np.round(3.5 + (users + movies) / 15), 1, 5)
    lines = (f"{u * 2**58},{m},{s}\n" for u, m, s in zip(users, movies, stars, strict=True))
    ratings.write_text("userId,movieId,rating\n" + "".join(lines))

    with embank.LocalCluster(2, device=device_name) as cluster:

        def job(name):
            flags = "--addresses", ",".join(cluster.addresses), "--checkpoint", tmp_path / name
            # The last batch is one rating, so one rank has none.
            return start(ratings, *flags, "--name", name, "--epochs", 8, "--batch", 50)

        with job("whole") as undisturbed, job("killed") as killed:
            assert killed.stdout.readline().startswith("epoch 1:")
            kill_trainers(killed)
            assert killed.wait() != 0
            first, *resumed = finish(job("killed"))
            whole = finish(undisturbed)

        done = int(first.removeprefix("resuming after epoch "))
        assert 1 <= done < 8
        assert resumed == whole[done:]
        assert float(whole[-1].split()[-1]) > 0.9
        with embank.connect(cluster.addresses) as client:
            rows = [client.table(f"{name}/movie").read(movies) for name in ("whole", "killed")]
        np.testing.assert_array_equal(*rows)
