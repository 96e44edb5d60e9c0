"""The routing function, against its description in table.proto."""

import re
from pathlib import Path

import numpy as np
import pytest

from embank_protos import placement

PROTO = (Path(placement.__file__).parent / "v1" / "table.proto").read_text()


def plain_shard(id, shards):
    id %= 2**64
    x = id // shards
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return (id % shards + (x ^ x >> 31) % shards) % shards


def test_the_vectors_in_the_protocol_hold():
    vectors = np.array(re.findall(r"//   (-?\d+): (\d), (\d), (\d)", PROTO)).astype(np.int64)
    assert len(vectors) == 8
    for column, shards in enumerate((2, 3, 8), 1):
        assert (placement.shards_of(vectors[:, 0].copy(), shards) == vectors[:, column]).all()


@pytest.mark.parametrize("shards", [1, 3, 8, 1000])
def test_routing_follows_the_formula(shards):
    ids = np.random.default_rng(shards).integers(-(2**63), 2**63, 500)
    assert placement.shards_of(ids, shards).tolist() == [plain_shard(int(id), shards) for id in ids]


@pytest.mark.parametrize("rows", [1, 2, 3, 100, 101])
def test_the_shards_hold_each_row_once_and_densely(rows):
    held = [placement.ids_of(np.arange(placement.rows_on(rows, s, 3)), s, 3) for s in range(3)]
    assert sorted(np.concatenate(held)) == list(range(rows))
    assert all((placement.shards_of(ids, 3) == shard).all() for shard, ids in enumerate(held))


@pytest.mark.parametrize("stride", [2, 1000, 1024, 2**32])
def test_ids_that_share_a_stride_spread_evenly(stride):
    counts = np.bincount(placement.shards_of(np.arange(20_000) * stride, 4))
    assert np.abs(counts / 5000 - 1).max() < 0.05
