"""The retrieval example as users run it."""

import numpy as np

from ratings import Ratings
from retrieval import RECENT, in_time_order
from tests.examples.running import run
from tests.harness.needs import data_file


def recalls(result):
    """Of the model, and of the most popular movies."""
    assert result.returncode == 0, result.stderr
    return [float(line.split()[-1]) for line in result.stdout.splitlines()[-2:]]


def test_it_beats_popularity_on_movielens():
    model, popularity = recalls(run("retrieval", data_file("movielens/ratings.csv")))
    assert model > popularity > 0


def test_it_learns_users_who_watch_a_series_in_order(tmp_path):
    starts = np.random.default_rng(0).integers(0, 200, 300)
    lines = [
        f"{user},{(start + day) % 200 * 1000},4,{day}"
        for day in reversed(range(12))
        for user, start in enumerate(starts)
    ]
    (path := tmp_path / "ratings.csv").write_text("\n".join(["user,item,rating,timestamp", *lines]))
    model, popularity = recalls(run("retrieval", path, "--batch", 256, "--shards", 1))
    assert model > 0.9
    assert popularity < 0.2


def test_a_history_holds_only_that_users_earlier_movies():
    users, movies, times = np.array([[2, 1, 2, 1, 2], [10, 20, 30, 40, 50], [3, 2, 1, 1, 2]])
    events = in_time_order(Ratings(users, movies, np.ones(5), times), np.random.default_rng(0))
    assert events.movies.tolist() == [3, 1, 2, 4, 0]
    expected = [[], [3], [], [2], [4, 2]]
    padded = [history + [-1] * (RECENT - len(history)) for history in expected]
    assert events.histories(np.arange(5)).tolist() == padded


def test_too_few_ratings_are_refused_in_one_line(tmp_path):
    (path := tmp_path / "ratings.csv").write_text("userId,movieId,rating\n1,1,5\n1,2,3\n")
    result = run("retrieval", path)
    assert result.returncode == 1
    assert result.stderr == f"error: {path}: some user must have 7 ratings\n"
