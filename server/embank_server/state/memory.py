"""Two memory budgets. Past the one for tables a change is refused; past the other a call waits."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

from embank_kernels.errors import ResourceExhausted
from embank_protos.limits import size_text

_TOO_SMALL_TO_COUNT = 64 << 10
POLL_SECONDS = 0.25  # How soon a waiting call notices that its caller has gone.


class Memory:
    def __init__(self, limit: int, in_tables: Callable[[], int]) -> None:
        self.limit = limit
        self._in_tables = in_tables
        self._reserved = 0
        self._lock = threading.Lock()

    @property
    def used(self) -> int:
        return self._in_tables() + self._reserved

    def require(self, size: int, what: str) -> None:
        """Refuse unless `size` more bytes fit."""
        if size > 0 and (used := self.used) + size > self.limit:
            raise ResourceExhausted(
                f"{what} needs {size_text(size)} of memory on this shard, but {size_text(used)} of "
                f"its limit of {size_text(self.limit)} (--memory-limit) is in use"
            )

    @contextlib.contextmanager
    def reserve(self, size: int, what: str) -> Iterator[None]:
        """Count `size` bytes against the limit for the length of the block, or refuse."""
        with self._lock:
            self.require(size, what)
            self._reserved += size
        try:
            yield
        finally:
            with self._lock:
                self._reserved -= size


class InFlight:
    """A FIFO semaphore on the bytes of calls in progress. One above the limit runs alone."""

    def __init__(self, limit: int) -> None:
        self.bytes = 0
        self._limit = limit
        self._changed = threading.Condition()
        self._queue: collections.deque[object] = collections.deque()

    def acquire(self, size: int, still_wanted: Callable[[], None]) -> int:
        """Wait for room, and return what to `release`. `still_wanted` raises to give up."""
        if size < _TOO_SMALL_TO_COUNT:
            return 0
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
            try:
                while self._queue[0] is not ticket or not self._has_room(size):
                    self._changed.wait(POLL_SECONDS)
                    still_wanted()
                self.bytes += size
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
        return size

    def _has_room(self, size: int) -> bool:
        return self.bytes == 0 or self.bytes + size <= self._limit

    def release(self, size: int) -> None:
        if size:
            with self._changed:
                self.bytes -= size
                self._changed.notify_all()
