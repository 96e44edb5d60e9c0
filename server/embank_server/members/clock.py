"""Time as members reckon it."""

import functools
import time
from collections.abc import Callable

# A lease must run out while the machine is suspended, which the monotonic clock may not.
now: Callable[[], float] = (
    functools.partial(time.clock_gettime, time.CLOCK_BOOTTIME)
    if hasattr(time, "CLOCK_BOOTTIME")
    else time.monotonic
)

TICK_SECONDS = 0.02  # Of a member's loop.
LEASE_SHARE = 2 / 3  # Of the standby's --failover-after.
_STALL_SECONDS = 0.3


class Stalls:
    """Keeps a process that has itself been paused from blaming its peer for the silence."""

    def __init__(self) -> None:
        self._last = now()
        self._until = 0.0

    def has_just_woken(self) -> bool:
        """Call it at every tick. It stays true for as long as an answer needs to come."""
        moment = now()
        if moment - self._last > _STALL_SECONDS:
            self._until = moment + _STALL_SECONDS
        self._last = moment
        return moment < self._until

    def was_busy(self) -> None:
        """The time since the last tick went on a call, in which other threads ran."""
        self._last = now()
