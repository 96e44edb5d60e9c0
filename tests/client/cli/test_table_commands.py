"""`embank get`, `embank nearest`, `embank delete` and `embank drop`."""

import numpy as np
import pytest
from typer.testing import CliRunner

import embank
from embank.cli.app import app

WORDS = ["king", "queen", "[bold]\x1b[2J\tcafé", "-1"]
SHOWN = r"[bold]\x1b[2J\tcafé"
VECTORS = [[1, 0], [4, 3], [0, 0.1], [-2, 0]]


@pytest.fixture
def run(cluster):
    def run(*arguments):
        environment = {"EMBANK_ADDRESSES": ",".join(cluster.addresses)}
        result = CliRunner().invoke(app, [*map(str, arguments)], env=environment, color=True)
        lines = result.stdout.splitlines()
        return [*lines, str(result.exception)] if result.exception else lines

    return run


@pytest.fixture
def vocab(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS) + "\n", encoding="utf-8")
    return tmp_path / "vocab.txt"


def words_in(client, rows):
    table = client.create_table("words", rows=rows, dim=2, optimizer=embank.optim.Adagrad())
    table.write(np.arange(4) if rows else embank.hash_ids(WORDS), VECTORS)
    return table


@pytest.mark.parametrize("rows", [4, None])
def test_nearest_gives_the_other_words_as_text(client, run, vocab, rows):
    words_in(client, rows)
    command = ("nearest", "words", "king", "--text", "--vocab", vocab)
    assert run(*command) == ["queen\t0.8", f"{SHOWN}\t0", "-1\t-1"]
    assert run(*command, "-k", 2, "--metric", "l2") == [f"{SHOWN}\t1.01", "-1\t9"]


def test_an_id_may_be_negative_or_unsigned_and_one_without_a_word_is_shown(client, run, vocab):
    words_in(client, None).write([-1, -25], [[3, 4], [6, 8]])
    assert run("nearest", "words", -25, "-k", 2, "--vocab", vocab) == ["-1\t1", "queen\t0.96"]
    assert run("get", "words", -25, 2**64 - 1) == ["-25\t6.0 8.0", f"{2**64 - 1}\t3.0 4.0"]


def test_get_shows_rows_and_state_and_names_what_is_not_stored(client, run):
    table = words_in(client, None)
    table.write(embank.hash_ids(["queen"]), state={"sum": [[0.5, 2]]})
    assert run("get", "words", "--text", "--state", "queen") == ["queen\t4.0 3.0", "  sum\t0.5 2.0"]
    assert run("get", "words", "--text", "jack", WORDS[2]) == [
        f"{SHOWN}\t0.0 0.1",
        "table \"words\" has no row for 'jack'",
    ]
    assert run("nearest", "words", 12) == ['table "words" has no row for 12']


def test_a_wrong_key_is_explained(client, run, vocab):
    words_in(client, 4)
    for arguments, advice in [
        (["king"], "for a word, add --text"),
        (["4"], "has rows 0 to 3"),
        (["1", "--stat"], "no such option"),
        (["king", "--text"], "give its words with --vocab"),
        (["jack", "--text", "--vocab", vocab], "no word 'jack'"),
    ]:
        (line,) = run("get", "words", *arguments)
        assert advice in line


def test_drop_removes_one_table(client, run):
    words_in(client, 4)
    client.create_table("other", rows=1, dim=2, optimizer=None)
    assert run("drop", "words") == ['dropped "words"']
    assert client.tables() == ["other"]
    (line,) = run("drop", "words")
    assert "no table" in line


@pytest.mark.parametrize("rows", [4, None])
def test_delete_removes_the_rows_of_words(client, run, vocab, rows):
    table = words_in(client, rows)
    ids = np.arange(4) if rows else embank.hash_ids(WORDS)
    deleted = run("delete", "words", "king", "-1", "king", "--text", "--vocab", vocab)
    assert deleted == ['deleted 2 of 2 rows from table "words"']
    is_kept = np.isclose(table.read(ids), VECTORS).all(axis=1)
    assert is_kept.tolist() == [False, True, True, False]


def test_delete_counts_the_ids_that_had_a_row_and_purges(client, run):
    table = words_in(client, None)
    table.write([-5], [[1, 1]])
    assert run("delete", "words", -5, 6, "--purge") == [
        'deleted 1 of 2 rows from table "words"',
        "purged the shards' files",
    ]
    assert table.info().rows == 4


def test_a_mistyped_flag_deletes_nothing(client, run):
    table = words_in(client, None)
    for arguments in (["--text", "king", "--purg"], [embank.hash_ids("king"), "--purg"]):
        (line,) = run("delete", "words", *arguments)
        assert "option" in line
    assert table.info().rows == 4
