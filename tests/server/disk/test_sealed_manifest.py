"""A folder's manifest whose checksums are right and whose content is wrong."""

import pytest

import embank
from tests.fuzz import data_folders


@pytest.mark.parametrize(
    "fields",
    [
        b"{",
        b"\xe8",
        b"1.5",
        b'{"shard": 0}',
        b'{"shard": 0, "shards": 1, "logs": 1, "more": 1}',
        b'{"shard": 0, "shards": 1, "logs": 1, "snapshot": []}',
        b'{"shard": 0, "shards": 1, "logs": -1}',
        b'{"shard": 0, "shards": 1, "logs": 1, "cluster": 5}',
    ],
)
def test_it_stops_the_start(folder, fields):
    stored = data_folders.stored_folders("log")[0]
    head, _ = data_folders.split_file(stored.files["manifest"])
    manifest = data_folders.join_file(head, [[fields, b""]])
    with pytest.raises(embank.DataLoss, match="manifest is damaged: it is not a manifest"):
        data_folders.start(folder, stored, {"manifest": manifest})
