"""What `embank save`, `load` and `import` print, refuse and take as flags."""

import sys

import numpy as np
import pytest

import embank
from embank.cli.app import main
from embank_protos.v1 import shard_pb2
from tests.client.cli.processes import run
from tests.client.files.contents import contents, files


def test_save_and_load_move_a_cluster_with_bars_on_a_terminal(
    client, small, three_shards, command, tmp_path
):
    client.create_table("t", rows=9, dim=2, optimizer=embank.optim.Rprop()).push([1], [[1, 2]])
    assert command(client, "save", tmp_path) == f"saved to {tmp_path}\n"
    addresses = ",".join(three_shards.addresses)
    loaded = run("load", tmp_path, "--addresses", addresses, FORCE_COLOR="1", TERM="xterm")
    assert (loaded.returncode, loaded.stdout) == (0, f"loaded from {tmp_path}\n")
    assert "checking" in loaded.stderr
    assert "loading" in loaded.stderr
    assert contents(small) == contents(client)


def test_save_does_not_erase_a_checkpoint_for_an_empty_cluster(client, small, command, tmp_path):
    for name in "abc":
        client.create_table(name, rows=1, dim=1, optimizer=None)
    command(client, "save", tmp_path, "--table", "a", "--table", "b")
    before = files(tmp_path)
    with pytest.raises(embank.InvalidArgument, match="use embank load"):
        command(small, "save", tmp_path)
    assert files(tmp_path) == before
    command(small, "load", tmp_path)
    assert small.tables() == ["a", "b"]


def test_save_names_shard_0_if_it_has_lost_all_tables(client, command, tmp_path):
    table = client.create_table("t", rows=4, dim=1, optimizer=None)
    command(client, "save", tmp_path)
    before = files(tmp_path)
    drop = shard_pb2.DropTable(table=table._ref.id)
    client._session.change_each(shard_pb2.ChangeRequest(drop_table=drop), [0])
    with pytest.raises(embank.DataLoss, match='"t" is missing on shard 0 of 2'):
        command(client, "save", tmp_path)
    assert files(tmp_path) == before
    command(client, "load", tmp_path)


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
