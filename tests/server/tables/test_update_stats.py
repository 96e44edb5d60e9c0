"""Which samples count as recent. The gauges themselves are tested with the metrics."""

from types import SimpleNamespace

import numpy as np
import pytest

from embank_kernels.records import Field
from embank_server.tables.update_stats import Sums, UpdateStats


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
