"""The serving example as users run it."""

import numpy as np
import pytest

import embank
from serving import Copy
from tests.client.files.imported import rows_of
from tests.examples.running import run
from tests.harness.needs import data_file


def recalls(result):
    """Of the model, and of the most popular movies."""
    assert result.returncode == 0, result.stderr
    return [float(line.split()[-1]) for line in result.stdout.splitlines()[-3:-1]]


def test_it_beats_popularity_on_movielens():
    model, popularity = recalls(run("serving", data_file("movielens/ratings.csv")))
    assert model > popularity > 0


def test_it_finds_each_clubs_movies_and_forgets_a_user(tmp_path):
    lines = [f"{user},{user % 20 * 100 + movie},4" for user in range(200) for movie in range(12)]
    (path := tmp_path / "ratings.csv").write_text("\n".join(["user,item,rating", *lines]))
    result = run("serving", path, "--batch", 256, "--shards", 2, "--forget", 7)
    model, popularity = recalls(result)
    assert model > 0.9
    assert popularity < 0.2
    assert result.stdout.endswith("user 7: deleted 1 row; 0 left in training, 0 in serving\n")


@pytest.mark.parametrize("cluster", [3], indirect=True)
def test_a_copy_follows_pushes_deletes_and_a_replaced_table(cluster, client):
    def create(name, ids):
        table = client.create_table(name, dim=2, optimizer=embank.optim.SGD())
        table.push(ids, np.ones((len(ids), 2)))
        return table

    source = create("t", range(10))
    with embank.connect(cluster.addresses, namespace="serving") as serving:
        copy = Copy(source, serving)
        assert copy.catch_up() == 10
        source.push([3, 20], np.ones((2, 2)))
        source.delete([4])
        assert copy.catch_up() == 2
        assert rows_of(copy.table) == rows_of(source)
        create("other", [5, 30, 31])
        client.rename_table("other", "t", replace=True)
        assert copy.catch_up() == 3
        assert rows_of(copy.table) == rows_of(source)


def test_too_few_ratings_are_refused_in_one_line(tmp_path):
    (path := tmp_path / "ratings.csv").write_text("userId,movieId,rating\n1,1,5\n")
    result = run("serving", path)
    assert result.returncode == 1
    assert result.stderr == f"error: {path}: too few ratings to hold some out\n"
