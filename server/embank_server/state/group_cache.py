"""Grouping a lookup's ids while its trainer computes the gradient, so that the push need not.

Each stream of lookups announces what its trainer may push, and groups it once the answer has left.
A push that brings exactly those bags takes the groups, or waits for them if they are under way.
Results never depend on the cache.
"""

import collections
import contextlib
import threading
from collections.abc import Hashable

import numpy as np

from embank_kernels.cpu.batched import grouping
from embank_kernels.cpu.scans import equal
from embank_kernels.dtypes import INT64
from embank_kernels.types import SpanGroups, Spans

_MOST_ENTRIES = 1 << 21  # With bags, over all trainers. They take up to 40 bytes each.
_MOST_A_STREAM = 4  # Lookups that a trainer may make ahead of their pushes.
_LONGEST_PAUSE = 64  # lookups
_IDS_IN_A_KEY = 16


class Expected:
    """The bags of one lookup."""

    def __init__(self, spans: Spans, with_entries: bool) -> None:
        self.with_entries = with_entries
        self.spans: Spans | None = spans
        self.key = _key(spans)
        self.size = len(spans.ids) + len(spans.offsets)
        self.used = False
        self._groups: SpanGroups | None = None
        self._lock = threading.Lock()

    def prepare(self) -> None:
        with self._lock, contextlib.suppress(MemoryError):
            if spans := self.spans:
                self._groups = grouping.group(spans, self.with_entries)

    def take(self) -> SpanGroups | None:
        """Hand over the groups, waiting if they are under way. `None` if they were not begun."""
        with self._lock:
            groups = self._groups
            self.spans = None
            self._groups = None
        return groups


class GroupCache:
    """Thread-safe. When it is full, lookups that have waited longest make room."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expected: dict[Hashable, Expected] = {}
        self._size = 0
        equal(np.empty(0, INT64), np.empty(0, INT64))  # Compiled now, and not during some push.

    def group(self, spans: Spans, with_entries: bool = False) -> SpanGroups:
        """As `grouping.group`."""
        expected = self._expected.get(_key(spans))
        known = expected.spans if expected and expected.with_entries >= with_entries else None
        if expected and known and all(map(equal, known[:3], spans[:3])):
            expected.used = True
            if groups := self.remove(expected):
                return groups
        return grouping.group(spans, with_entries)

    def add(self, expected: Expected) -> None:
        with self._lock:
            gone = [self._forget(expected.key)] if expected.key in self._expected else []
            while self._size + expected.size > _MOST_ENTRIES:
                gone.append(self._forget(next(iter(self._expected))))
            self._expected[expected.key] = expected
            self._size += expected.size
        for old in gone:
            old.take()

    def remove(self, expected: Expected) -> SpanGroups | None:
        with self._lock:
            if self._expected.get(expected.key) is expected:
                self._forget(expected.key)
        return expected.take()

    def _forget(self, key: Hashable) -> Expected:
        expected = self._expected.pop(key)
        self._size -= expected.size
        return expected


class Lookahead:
    """One stream's share of the cache.

    When pushes do not reuse the grouping, as in evaluation, it backs off exponentially, up to 64
    lookups.
    """

    def __init__(self, cache: GroupCache) -> None:
        self._cache = cache
        self._recent: collections.deque[Expected] = collections.deque()
        self._pause = 0
        self._skipped = 0

    def expect(self, spans: Spans, with_entries: bool = False) -> Expected | None:
        """Announce a lookup before its answer leaves. Call `prepare` on the result afterwards."""
        recent = self._recent
        if recent and recent[-1].used:
            self._pause = 0
        if self._skipped < self._pause or len(spans.ids) + len(spans.offsets) > _MOST_ENTRIES:
            self._skipped += 1
            return None
        self._skipped = 0
        if len(recent) == _MOST_A_STREAM and not (oldest := recent.popleft()).used:
            self._cache.remove(oldest)
            if not any(expected.used for expected in recent):
                self._pause = min(2 * self._pause + 1, _LONGEST_PAUSE)
        recent.append(Expected(spans, with_entries))
        self._cache.add(recent[-1])
        return recent[-1]

    def close(self) -> None:
        while self._recent:
            self._cache.remove(self._recent.pop())


def _key(spans: Spans) -> Hashable:
    """A cheap key from a sample of the ids. It tells nearly all batches apart."""
    ids = spans.ids
    return len(ids), len(spans.offsets), ids[:: len(ids) // _IDS_IN_A_KEY + 1].tobytes()
