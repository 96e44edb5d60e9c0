"""Importing and exporting from Python."""

import numpy as np
import pytest

import embank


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
