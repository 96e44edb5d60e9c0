"""The memory of tables and held gradients. A change that would pass the limit is refused."""

import contextlib
from collections.abc import Callable, Iterator

from embank_kernels.errors import ResourceExhausted
from embank_protos.limits import size_text
from embank_server.state.call_memory import CallMemory
from embank_server.state.memory_rule import MemoryRule
from embank_server.state.spare_room import SpareRoom


class Memory:
    def __init__(self, rule: MemoryRule, in_tables: Callable[[], int]) -> None:
        self.rule = rule
        self.limit = rule.limit
        self.calls = CallMemory(rule, lambda: self.used)
        self.spare_room = SpareRoom()
        self.reserved = 0
        self.in_snapshot = 0  # The part of `reserved` for the copies of a running snapshot.
        # `RowCache.require_on_host`, which may refuse more rows of host tables on a GPU shard.
        self.require_on_host: Callable[[int, str], None] = lambda size, what: None
        self._in_tables = in_tables

    @property
    def used(self) -> int:
        return self._in_tables() + self.reserved

    def require(self, size: int, what: str) -> None:
        """Refuse unless `size` more bytes fit. Raises `Crowded` if calls have borrowed them."""
        if size <= 0:
            return
        if (used := self.used) + size > self.limit:
            raise ResourceExhausted(
                f"{what} needs {size_text(size)} of memory on this shard, but {size_text(used)} of "
                f"its limit of {size_text(self.limit)} (--memory-limit) is in use"
            )
        self.calls.leave_room(size, what)

    def take_for_snapshot(self, size: int) -> None:
        """Count `size` bytes against the limit until they are given back, or refuse."""
        with self.calls.lock:
            self._add_reserved(size, "a snapshot")
            self.in_snapshot += size
        self.calls.announce(size)

    def give_back_from_snapshot(self, size: int) -> None:
        with self.calls.lock:
            self.reserved -= size
            self.in_snapshot -= size

    @contextlib.contextmanager
    def reserve(self, size: int, what: str) -> Iterator[None]:
        """Count `size` bytes against the limit for the length of the block, or refuse."""
        self._add_reserved(size, what)
        try:
            self.calls.announce(size)
            yield
        finally:
            with self.calls.lock:
                self.reserved -= size

    def _add_reserved(self, size: int, what: str) -> None:
        with self.calls.lock:
            self.require(size, what)
            self.reserved += size
