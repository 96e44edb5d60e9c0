"""How much top-k queries have asked of a table, for metrics."""

import threading


class SearchCounts:
    """Thread-safe, since scans run side by side."""

    def __init__(self) -> None:
        self.queries = 0
        self.scores = 0
        self._lock = threading.Lock()

    def add(self, queries: int = 0, scores: int = 0) -> None:
        with self._lock:
            self.queries += queries
            self.scores += scores
