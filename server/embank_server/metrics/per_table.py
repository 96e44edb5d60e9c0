"""The metrics that have the label `table`. They are read at each scrape, under no lock."""

import math
from collections.abc import Iterator

from embank_server.metrics.family import TableFamily, table_label
from embank_server.state.state import State
from embank_server.tables.table import Table

# By the field of `Counts`.
_COUNTERS = {
    "updates": "Updates applied.",
    "rows_updated": "Rows changed, once for each update.",
    "rows_skipped": "Rows left as they were because their new values were not finite.",
    "rows_evicted": "Rows evicted by max_rows or expire_after.",
    "rows_deleted": "Rows deleted, or put back to their first values in a table with rows.",
    "ids_looked_up": "Ids that lookups asked this shard for.",
    "pushes_rejected": "Pushes refused with an error.",
    "pushes_repeated": "Pushes that arrived again, and were not applied again.",
    "pushes_stale": "Pushes dropped for being older than max_staleness.",
}
# By the field of `SearchCounts`.
_SEARCH_COUNTERS = {
    "queries": "Top-k queries answered.",
    "scores": "Rows that top-k scans have passed, once for each query.",
}
_GAUGES = {
    "table_rows": "Rows stored.",
    "table_bytes": "Memory of rows, slots, index and held gradients.",
    "table_held": "1 if this shard holds a part of the table, and 0 if only others do.",
    "gradient_rms": "Root mean square of the summed gradient's elements, over recent updates.",
    "update_rms": "Root mean square of the weights' moves, over recent updates.",
    "rprop_sign_flip_ratio": "Share of elements whose gradient changed sign, over recent updates.",
    "rprop_steps_at_min_ratio": "Share of step sizes at their lower bound, over recent updates.",
    "rprop_steps_at_max_ratio": "Share of step sizes at their upper bound, over recent updates.",
    "rprop_min_step_size": "The lower bound of Rprop's step sizes.",
    "rprop_max_step_size": "The upper bound of Rprop's step sizes.",
    "sync_step_wait_seconds": "How long a Sync step has waited since its first push, or 0.",
    "sync_ranks_missing": "Ranks that a Sync step is waiting for.",
}


def table_metrics(state: State) -> list[TableFamily]:
    counters = {
        field: TableFamily(f"embank_{field}", "counter", description)
        for field, description in _COUNTERS.items()
    }
    searches = {
        field: TableFamily(f"embank_top_k_{field}", "counter", description)
        for field, description in _SEARCH_COUNTERS.items()
    }
    gauges = {
        key: TableFamily(f"embank_{key}", "gauge", description)
        for key, description in _GAUGES.items()
    }
    step_sizes = TableFamily(
        "embank_rprop_step_size", "histogram", "Step sizes of sampled rows, after an update."
    )
    staleness = TableFamily(
        "embank_push_staleness", "histogram", "Updates between a lookup and its push."
    )
    tables = {table_label(table.spec.name): table for table in state.all_tables()}
    for label, table in tables.items():
        counts = table.counts
        for field, counter in counters.items():
            counter.add(label, getattr(counts, field))
        for field, counter in searches.items():
            counter.add(label, getattr(table.searches, field))
        for key, value in _gauges(table, state):
            gauges[key].add(label, value)
        staleness.add_histogram(label, table.stats.staleness())
        if table.stats.step_sizes:
            step_sizes.add_histogram(label, table.stats.step_sizes)
    return [*counters.values(), *searches.values(), *gauges.values(), step_sizes, staleness]


def _gauges(table: Table, state: State) -> Iterator[tuple[str, float]]:
    yield "table_rows", table.index.count
    yield "table_bytes", table.bytes
    yield "table_held", int(table.is_held)
    if bounds := table.stats.step_size_bounds(table.hyperparameters):
        yield "rprop_min_step_size", bounds[0]
        yield "rprop_max_step_size", bounds[1]
    if recent := table.stats.recent():
        yield "gradient_rms", math.sqrt(recent.gradient_squares / recent.elements)
        yield "update_rms", math.sqrt(recent.move_squares / recent.elements)
        if table.stats.counts_flips:
            yield "rprop_sign_flip_ratio", recent.flips / recent.elements
        if bounds:
            yield "rprop_steps_at_min_ratio", recent.at_min / recent.elements
            yield "rprop_steps_at_max_ratio", recent.at_max / recent.elements
    if steps := table.steps:
        pushed = len(steps.held)
        yield "sync_step_wait_seconds", state.now() - steps.opened if pushed else 0
        yield "sync_ranks_missing", steps.trainers - pushed - len(steps.left) if pushed else 0
