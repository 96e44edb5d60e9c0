"""A lookup in which one id has no row, beside the same lookup in which all have one."""

from collections.abc import Iterator

import numpy as np

import embank
from benchmarks import plain_model
from benchmarks.command import Part, main
from benchmarks.embank_steps import NEARLY_ZERO, Step, hashed, local_shards
from benchmarks.timing import Result, in_turns, times_as_long
from benchmarks.workloads import BATCHES, WORKLOADS, Workload
from embank_kernels.dtypes import Array


def lookups(*names: str) -> Iterator[Result]:
    """Through `Features`, on the workload's rows in a table without `rows`. With no push."""
    for name in names:
        workload = WORKLOADS[name]
        rows = workload.first_rows(0)
        known = workload.ids()
        one_unknown = known.copy()
        one_unknown[:, 0, workload.bags // 2, 0] = workload.rows + np.arange(BATCHES)
        with local_shards() as (_, client):
            rule = embank.optim.Rprop()
            table = client.create_table(name, dim=workload.dim, optimizer=rule, init=NEARLY_ZERO)
            table.write(hashed(np.arange(workload.rows)), rows)
            features = embank.Features({name: table})
            calls = {
                "none": _checked_lookup(features, workload, rows, known),
                "one": _checked_lookup(features, workload, rows, one_unknown),
            }
            times = in_turns(calls, turns=15, seconds=0.08)
        work = f"lookup, {name}, one unknown id against none"
        yield times_as_long(work, times["one"], times["none"], 1.1)


def _checked_lookup(features: embank.Features, workload: Workload, rows: Array, ids: Array) -> Step:
    batches = list(hashed(ids))

    def lookup(number: int) -> Array:
        return features.lookup(batches[number % BATCHES]).values

    expected = plain_model.pool(rows, ids[0].ravel(), np.diff(workload.offsets))
    np.testing.assert_allclose(lookup(0), expected, atol=1e-4)
    return lookup


PARTS = {"lookups": Part(lookups, ("small", "wide"))}

if __name__ == "__main__":
    main(PARTS, __doc__)
