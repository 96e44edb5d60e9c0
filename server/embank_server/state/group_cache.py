"""Grouping a lookup's ids while its trainer computes the gradient, so that the push need not."""

import contextlib
import threading
from collections.abc import Iterable

import numpy as np

from embank_kernels.backends import HOST
from embank_kernels.cpu.scans import equal
from embank_kernels.dtypes import INT64, Array
from embank_kernels.types import Groups

_MOST_ENTRIES = 1 << 20  # With offsets. They take up to 40 bytes each.
_LONGEST_PAUSE = 64  # lookups


class GroupCache:
    """Remembers one lookup. Results never depend on it.

    When no push uses that lookup, as in evaluation or among many trainers, it sits out ever more.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expected: dict[int, tuple[Array, Array, Groups]] = {}  # By table.
        self._used, self._pause, self._sat_out = True, 0, 0
        equal(np.empty(0, INT64), np.empty(0, INT64))  # Compiled now, and not during some push.

    def expect(self, batches: Iterable[tuple[int, Array, Array]]) -> None:
        """Each is a table's id, and ids and offsets that a push may bring."""
        if self._sat_out < self._pause and not self._used:
            self._sat_out += 1
            return
        with self._lock, contextlib.suppress(MemoryError):
            self._pause = 0 if self._used else min(2 * self._pause + 1, _LONGEST_PAUSE)
            self._expected, self._used, self._sat_out, entries = {}, False, 0, 0
            for table, ids, offsets in batches:
                if (entries := entries + len(ids) + len(offsets)) > _MOST_ENTRIES:
                    break
                own = ids if ids.base is None else ids.copy()  # A view would keep its request.
                self._expected[table] = own, offsets, HOST.group(own, offsets)

    def group(self, table: int, ids: Array, offsets: Array) -> Groups:
        with self._lock:  # Which waits for grouping that is under way.
            expected = self._expected.get(table)
        if expected and equal(expected[0], ids) and equal(expected[1], offsets):
            self._used = True
            return expected[2]
        return HOST.group(ids, offsets)
