import pytest

import embank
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
