"""What each call holds of a pool of memory, and whether the pool admits another.

A trainer that is stopped, or behind a slow link, holds its bytes for long. After `_SLOW_SECONDS` on
the wire its call no longer fills its pool, so others go past it.

Nothing here locks. `call_memory.py` does.
"""

import collections
import threading
import time
from collections.abc import Callable

# Raises if the caller has gone or the shard is stopping. Whatever waits calls it now and then.
StillWanted = Callable[[], None]

_SLOW_SECONDS = 0.5
# Under overload every call is slow, so only so many pools' worth of those that move are passed.
_MOST_SLOW_POOLS = 2


class Claim:
    """What one stream's current call holds.

    `still_wanted` raises if the call should give up waiting, and `hang_up` ends the stream.
    """

    def __init__(self, still_wanted: StillWanted, hang_up: Callable[[], object]) -> None:
        self.still_wanted = still_wanted
        self.hang_up = hang_up
        self.in_use = 0  # For work. The claim holds at least this, unless it is too small to count.
        self.lacks_room = False  # It is first in the queue for work, and the room is held.
        self.turn = threading.Event()
        # While a request or an answer moves: when it began, and when its current message did.
        self.wire: tuple[float, float] | None = None

    def await_message(self) -> None:
        """Note that the stream now waits for a message to arrive or to leave."""
        now = time.monotonic()
        self.wire = (self.wire[0] if self.wire else now, now)

    def seconds_on_wire(self) -> tuple[float, float]:
        """How long the whole transfer has taken so far, and how long its current message has."""
        now = time.monotonic()
        began, message_began = self.wire or (now, now)
        return now - began, now - message_began


class Pool:
    """The bytes that claims hold for one purpose, and the claims that wait for some."""

    def __init__(self) -> None:
        self.bytes = 0
        self.held: dict[Claim, int] = {}
        self.queue: collections.deque[Claim] = collections.deque()

    def admits(self, claim: Claim, size: int, limit: int) -> bool:
        """Whether the claim may hold so much in all."""
        others = self.bytes - self.held.get(claim, 0)
        if others and others + size > limit:
            others -= self._bytes_to_pass(limit)
        return not others or others + size <= limit

    def _bytes_to_pass(self, limit: int) -> int:
        """The bytes of stalled and slow calls, which do not count against `limit`."""
        stalled = 0
        slow = [0]
        for claim, held in self.held.items():
            transfer, message = claim.seconds_on_wire()
            if message > _SLOW_SECONDS:
                stalled += held
            elif transfer > _SLOW_SECONDS:
                slow.append(held)
        return stalled + min(sum(slow), max(_MOST_SLOW_POOLS * limit, *slow))

    def set(self, claim: Claim, size: int) -> None:
        self.bytes += size - self.held.pop(claim, 0)
        if size:
            self.held[claim] = size
