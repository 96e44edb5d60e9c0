"""Starting the tables' trackers, and stopping those that nobody wants or that do not fit.

A table is tracked from its first round until no round has been started for `KEPT_SECONDS`. Trackers
use the memory that the tables leave of the limit, and never cause a refusal: when rows need that
memory, the trackers that were used longest ago stop. Their readers then get every row.
"""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from embank_protos.codecs.cursors import Cursor
from embank_server.state.memory import Memory
from embank_server.tables.table import Table
from embank_server.tables.tracker import BYTES_A_POSITION, LAST_ROUND, Tracker

KEPT_SECONDS = 48 * 3600.0  # So a daily export may miss a day.
# What trackers may take even beside full tables: this share of the limit, or so many bytes.
_SHARE_OF_LIMIT, _LEAST_BYTES = 64, 16 << 20
_POLL_SECONDS = 1.0


class Trackers:
    """Thread-safe. It has a thread of its own while any table is tracked."""

    def __init__(
        self,
        tables: Callable[[], list[Table]],
        shared: AbstractContextManager[object],
        memory: Memory,
    ) -> None:
        self._tables = tables
        self._shared = shared
        self._memory = memory
        self._lock = threading.Lock()  # Held, before `shared`, to start, seal or stop a tracker.
        self._is_watching = False

    def start_round(self, table: Table) -> Cursor:
        """Start a round, under no lock. If no tracker fits, no shard will know the cursor."""
        with self._lock:
            if table.tracker is None or table.tracker.round == LAST_ROUND:
                self._start(table)
            if (tracker := table.tracker) is None:
                return Cursor()
            with self._shared:
                cursor = tracker.seal()
            tracker.fold()
            return cursor

    def _start(self, table: Table) -> None:
        fits = self._excess(self._tracked()) + table.index.capacity * BYTES_A_POSITION <= 0
        tracker = Tracker(table.record) if fits else None
        with self._shared:
            table.track(tracker)
        if tracker and not self._is_watching:
            threading.Thread(target=self._watch, name="embank-trackers", daemon=True).start()
            self._is_watching = True

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock:
                self._stop_unwanted()
                if not self._tracked():
                    self._is_watching = False
                    return

    def _stop_unwanted(self) -> None:
        tracked = self._tracked()
        excess = self._excess(tracked)
        oldest_wanted = time.monotonic() - KEPT_SECONDS
        for table, tracker in sorted(tracked, key=lambda pair: pair[1].sealed_at):
            if excess <= 0 and tracker.sealed_at > oldest_wanted:
                return
            excess -= tracker.bytes
            with self._shared:
                table.track(None)

    def _tracked(self) -> list[tuple[Table, Tracker]]:
        return [(table, table.tracker) for table in self._tables() if table.tracker]

    def _excess(self, tracked: list[tuple[Table, Tracker]]) -> int:
        """The bytes by which these trackers exceed what trackers may take."""
        limit = self._memory.limit
        allowed = max(limit - self._memory.used, limit // _SHARE_OF_LIMIT, _LEAST_BYTES)
        return sum(tracker.bytes for _, tracker in tracked) - allowed
