"""Tables of int8 keep their bits through restarts, a failover and a move."""

import numpy as np
import pytest

import embank
from tests.client.files.contents import contents
from tests.harness.int8_model import assert_within_half_a_step
from tests.harness.local_pairs import LocalPairs
from tests.harness.moves import move
from tests.harness.processes import Shards
from tests.harness.shared_clusters import TINY_CACHE

ROWS, DIM = 300, 19
IDS = np.arange(ROWS)
KINDS = {
    "dense": {"rows": ROWS},
    "any": {},
    "bounded": {"max_rows": 3 * ROWS},
    "dense/disk": {"rows": ROWS, "storage": "disk"},
    "any/disk": {"storage": "disk"},
    "host": {"storage": "host"},
}


def work(client, seed):
    """Writes and deletes some rows of each kind of table."""
    rng = np.random.default_rng(seed)
    for name, options in KINDS.items():
        table = client.create_table(name, dim=DIM, optimizer=None, dtype="int8", **options)
        ids, values = rng.permutation(IDS)[:90], rng.standard_normal((90, DIM), np.float32)
        values[::3] *= 2.0**-135  # Quantizing such rows a second time would change some of them.
        table.delete(rng.choice(IDS, 20))
        table.write(ids, values)
        assert_within_half_a_step(table.read(ids), values)


@pytest.fixture
def flags(tmp_path, device_name):
    return lambda name: [
        f"--data-dir={tmp_path}/{name}-{{shard}}",
        f"--device={device_name}",
        TINY_CACHE,
    ]


def test_the_log_snapshots_and_a_move_keep_the_bits(flags):
    with (
        Shards(1, flags("old")) as old,
        Shards(2, flags("new")) as new,
        embank.connect(old.addresses) as client,
    ):
        for seed, end in enumerate([old.kill, old.stop, old.stop]):
            work(client, seed)
            expected = contents(client)
            end(0)
            old.start(0)
            assert contents(client) == expected
        move(old, new)
        assert contents(client) == expected


def test_a_standby_has_the_bits_of_its_leader():
    with LocalPairs(options=[TINY_CACHE]) as pairs, embank.connect(pairs.addresses) as client:
        work(client, 0)
        expected = contents(client)
        pairs.hand_over()
        assert contents(client) == expected
