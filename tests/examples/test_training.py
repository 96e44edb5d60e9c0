"""The examples as users run them, against real shards."""

import importlib.util

import numpy as np
import pytest

import embank
from tests.examples.running import run
from tests.harness.needs import data_file, need


def last_score(result):
    assert result.returncode == 0, result.stderr
    return float(result.stdout.split()[-1])


@pytest.fixture(scope="module")
def addresses(device_name):
    with embank.LocalCluster(2, device=device_name) as cluster:
        yield ",".join(cluster.addresses)


@pytest.fixture
def ratings(tmp_path):
    """Of rank two, with no noise, so that biases alone would leave an error of about 1.4."""
    rng = np.random.default_rng(0)
    scores = 3 + rng.standard_normal((40, 2)) @ rng.standard_normal((2, 30))
    rows = (f"{10 * u},{10**12 + m},{score:.2f}" for (u, m), score in np.ndenumerate(scores))
    (tmp_path / "ratings.csv").write_text("\n".join(["user,item,rating", *rows]))
    return tmp_path / "ratings.csv"


@pytest.mark.parametrize(
    ("optimizer", "least"),
    [("rprop", 0.885), ("rprop-minibatch", 0.89), ("adagrad", 0.89)],
)
def test_recipes_learn_banking77(addresses, optimizer, least):
    files = data_file("banking77/train.csv"), data_file("banking77/test.csv")
    flags = "--optimizer", optimizer, "--addresses", addresses, "--name", optimizer
    assert last_score(run("text_classifier", *files, *flags)) >= least


@pytest.mark.parametrize("optimizer", ["rprop", "rprop-minibatch", "adagrad"])
def test_recipes_learn_movielens(addresses, optimizer):
    flags = "--optimizer", optimizer, "--addresses", addresses, "--name", optimizer
    assert last_score(run("movielens", data_file("movielens/ratings.csv"), *flags)) <= 0.872


def test_the_comparison_finds_soft_rprop_good_at_a_large_batch():
    names = "movielens/ratings.csv", "banking77/train.csv", "banking77/test.csv"
    flags = "--optimizers", "soft-rprop", "--batches", 4096
    result = run("compare_optimizers", *map(data_file, names), *flags)
    assert result.returncode == 0, result.stderr
    label, rmse, accuracy = result.stdout.splitlines()[-1].strip("| ").split(" | ")
    assert label == "`SoftRprop()`"
    assert float(rmse) < 0.872
    assert float(accuracy) > 0.885


def test_the_limits_are_measured_on_any_files(ratings, tmp_path):
    (texts := tmp_path / "texts.csv").write_text("text,label\nhello,a\ngoodbye,b\n")
    result = run("soft_rprop_limits", ratings, texts, texts)
    assert result.returncode == 0, result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:]]
    assert [np.isfinite([float(row[2]), float(row[4])]).all() for row in rows] == [True] * 5
    last = rows[-1]
    assert last[0].startswith("ill-conditioned")
    assert float(last[2]) > 1000 * float(last[4])


def test_movielens_starts_a_cluster_and_finds_planted_factors(ratings):
    assert last_score(run("movielens", ratings, "--shards", 1)) < 0.4


def test_jax_finds_planted_factors(addresses, ratings):
    if not importlib.util.find_spec("jax"):
        need("JAX")
    flags = "--addresses", addresses, "--batch", 64, "--epochs", 20
    assert last_score(run("jax_ratings", ratings, *flags)) < 0.4


def test_a_second_run_leaves_the_first_runs_tables_alone(addresses, ratings):
    flags = "--addresses", addresses, "--epochs", 1
    last_score(run("movielens", ratings, *flags))
    with embank.connect(addresses) as client:
        table = client.table("movielens/user_factors")
        before = table.read(np.arange(40))
        second = run("movielens", ratings, *flags)
        np.testing.assert_array_equal(table.read(np.arange(40)), before)
    assert second.returncode == 1
    assert "pass --name" in second.stderr


def test_text_classifier_learns_word_order_from_the_users_columns(addresses, tmp_path):
    def write(name, words):
        rows = (f"{word} dog bites man;old\n{word} man bites dog;news\n" for word in words)
        (tmp_path / name).write_text("".join(["story;kind\n", *rows]))
        return tmp_path / name

    files = write("train.csv", ["a", "the", "one"]), write("test.csv", ["unseen", "that"])
    flags = "--text-column", "story", "--class-column", "kind", "--addresses", addresses
    assert last_score(run("text_classifier", *files, *flags)) == 1


def test_a_bad_file_is_one_line(tmp_path):
    train, test = tmp_path / "train.csv", tmp_path / "test.csv"
    train.write_text("text,label\nhello,a\n")
    test.write_text("text,label\nhello,A\n")
    result = run("text_classifier", train, test)
    assert result.returncode == 1
    assert result.stderr == f"error: {test}: class 'A' has no example in {train}\n"


def test_text_classifier_learns_thai_that_has_no_spaces(addresses, tmp_path):
    def write(name, openings):
        rows = (f"{opening}บัตรหาย,lost\n{opening}โอนเงิน,transfer\n" for opening in openings)
        (tmp_path / name).write_text("".join(["text,label\n", *rows]), "utf-8")
        return tmp_path / name

    files = write("train.csv", ["ฉัน", "วันนี้", "เพื่อน"]), write("test.csv", ["แม่", "เมื่อวาน"])
    flags = "--addresses", addresses, "--name", "thai", "--epochs", 10
    assert last_score(run("text_classifier", *files, *flags)) == 1
