"""A table's counters for metrics. They start from 0 with the process, and are not stored."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Counts:
    """The counters that kernels keep in the table's record, in its order from `NEW_UPDATES`."""

    updates: int = 0
    rows_updated: int = 0
    rows_skipped: int = 0
    ids_looked_up: int = 0
    pushes_rejected: int = 0
    pushes_repeated: int = 0
    pushes_stale: int = 0
    rows_evicted: int = 0
    rows_deleted: int = 0
    row_cache_hits: int = 0
    row_cache_misses: int = 0


class SearchCounts:
    """The work of top-k queries. Thread-safe, since scans run side by side."""

    def __init__(self) -> None:
        self.queries = 0
        self.scores = 0
        self._lock = threading.Lock()

    def add(self, queries: int = 0, scores: int = 0) -> None:
        with self._lock:
            self.queries += queries
            self.scores += scores
