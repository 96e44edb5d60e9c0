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
        """Whether this process was paused so recently that its peer's answer may be on its way.

        Call it at every tick.
        """
        moment = now()
        if moment - self._last > _STALL_SECONDS:
            self._until = moment + _STALL_SECONDS
        self._last = moment
        return moment < self._until

    def was_busy(self) -> None:
        """Do not count the time since the last tick as a pause: it was spent in a call."""
        self._last = now()
