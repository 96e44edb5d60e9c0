"""Importing and exporting from Python, and what the command itself prints."""

import sys

import numpy as np
import pytest

import embank
from embank.cli.app import main


def test_python_imports_and_exports_words(client, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "in.csv").write_text("n,word,x,y\n7,cat,0.5,1\n9,dog,-2,0.25\n")
    table = client.import_table("t", "~/in.csv", key="x:y", ids="word", vocab_out="~/words.txt")
    assert table.read(embank.hash_ids(["dog", "cat"])).tolist() == [[-2, 0.25], [0.5, 1]]
    for vocab in ("~/words.txt", ["cat", "dog", "unused"]):
        table.export("~/out.vec", vocab=vocab)
        assert (tmp_path / "out.vec").read_text() == "2 2\ncat 0.5 1\ndog -2 0.25\n"
    with pytest.raises(embank.InvalidArgument, match=r"ids is \[7, 9\], but must be a string"):
        client.import_table("t", "~/in.csv", ids=[7, 9])


def test_an_import_stays_in_its_namespace(client, two_shards, tmp_path):
    np.save(tmp_path / "t.npy", np.ones((3, 2)))
    with embank.connect(two_shards.addresses, namespace="run") as inside:
        for _ in ("created", "written"):
            assert inside.import_table("t", tmp_path / "t.npy").name == "t"
    assert client.tables() == ["run/t"]


def run_main(monkeypatch, cluster, *arguments):
    monkeypatch.setenv("EMBANK_ADDRESSES", ",".join(cluster.addresses))
    monkeypatch.setattr(sys, "argv", ["embank", *map(str, arguments)])
    with pytest.raises(SystemExit) as ended:
        main()
    return ended.value.code


def test_the_command_lists_tensors_one_a_line(two_shards, tmp_path, monkeypatch, capsys):
    np.savez(tmp_path / "t.npz", a=np.ones((3, 2)), b=np.ones((4, 2)))
    assert run_main(monkeypatch, two_shards, "import", "t", tmp_path / "t.npz") == 1
    lines = capsys.readouterr().err.splitlines()
    assert lines[1:] == ["  b  (4, 2) of float64", "  a  (3, 2) of float64"]


def test_a_switch_that_is_given_as_false_is_its_opposite(client, two_shards, tmp_path, monkeypatch):
    (tmp_path / "t.vec").write_text("1 2\n7 0.5 1\n")
    assert not run_main(monkeypatch, two_shards, "import", "t", tmp_path / "t.vec", "--text=false")
    assert client.table("t").read(7).tolist() == [0.5, 1]
