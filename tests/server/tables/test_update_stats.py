"""Which updates are sampled, and which samples are recent. The metrics' tests have the gauges."""

from types import SimpleNamespace

import numpy as np
import pytest

from embank_kernels.records import Field
from embank_server.tables import update_stats
from embank_server.tables.update_stats import Sums, UpdateStats
from tests.server.disk.driving import Driven


@pytest.mark.parametrize(
    ("sampled", "recent"),
    [
        (range(1, 21), range(13, 21)),
        ([1, 2, 200, 257], [2, 200, 257]),
        ([1, 2, 3, 1000], [1000]),
        ([500, 501, 7], [7]),  # The count of updates was set back.
    ],
)
def test_recent_samples_are_the_last_eight_within_256_updates(sampled, recent):
    record = np.zeros(Field.UPDATES + 1, np.int64)
    stats = UpdateStats(SimpleNamespace(dim=4, slots={}, rule=None), record)
    for update in sampled:
        record[Field.UPDATES] = update
        stats._keep(Sums(elements=1, gradient_squares=update, move_squares=0))
    assert stats.recent() == Sums(len(recent), sum(recent), 0)


def test_a_restart_does_not_sample_the_first_updates_again(tmp_path, monkeypatch):
    def keep(stats, sums):
        sampled.append(shard.state.tables[1].updates)

    sampled = []
    monkeypatch.setattr(UpdateStats, "_keep", keep)
    monkeypatch.setattr(update_stats._turns, "after", lambda _: 1e9)  # No table's turn comes.
    with Driven(tmp_path) as shard:
        shard.create(1)
        for _ in range(40):
            shard.push(1, [0])
        assert shard.disk.snapshot()
    with Driven(tmp_path) as shard:
        for _ in range(40):
            shard.push(1, [0])
    assert sampled == [*range(1, 33), 41]
