"""The thread that keeps deadlines and runs grpcio, so that callers only block on their streams.

A client has one. Four times a second, or once with a long timeout, it calls `tick` on every call
that is being waited for, which probes or cancels it, and on every connection, whose idle streams
answer pings. In between it runs the jobs that callers hand it because an interrupt must not cut
them short.

Deadlines are on its own clock, `time`, which each tick advances by at most two periods. So while
the process is stopped, or starved, the clock all but stands still, and no shard is blamed for it.
A call's own `Deadline` is on the real clock instead, and is an alarm for which the thread wakes.

It ends when it is stopped or its owner has been collected, and then closes the connections.

Invariant: neither a tick nor a job waits for the network, since that would delay every deadline.
"""

import contextlib
import math
import queue
import time
import weakref
from collections.abc import Callable
from typing import Protocol

from embank.rpc.deadline import Deadline
from embank.rpc.interrupts import Notifier, start_thread

# A tick that comes within so long counts in full: that is ordinary scheduling delay.
_SHORTEST_PAUSE = 0.05
_LONGEST_JOB_SECONDS = 1.0


class Watched(Protocol):
    def tick(self, now: float) -> None: ...


class Watchdog:
    def __init__(self, timeout: float, owner: object = None) -> None:
        self.period = min(max(0.25, timeout / 240), 1.0, timeout / 10)
        self.time = 0.0
        self.watched: set[weakref.ref[Watched]] = set()
        self.stopped = False
        self.alarms: dict[Deadline, Callable[[], None]] = {}
        self._next_alarm = math.inf
        self._owner = weakref.ref(owner or self)
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._closers: list[Callable[[], None]] = []
        self._ended = False
        self._progress = Notifier()
        start_thread("embank-watchdog", self._run)

    def do(self, job: Callable[[], object]) -> None:
        """Have its thread run `job` soon, after those given before, unless it has stopped."""
        self._jobs.put(job)

    def set_alarm(self, deadline: Deadline, ring: Callable[[], None]) -> None:
        """Have its thread call `ring` at the deadline, unless that has left `alarms` by then."""
        deadline.on_give_up = self._wake
        self.alarms[deadline] = ring
        if deadline.at < self._next_alarm:  # Otherwise the thread wakes in time anyway.
            self._wake()

    def tick_at_least_every(self, seconds: float) -> None:
        if seconds < self.period:
            self.period = seconds
            self._wake()

    def at_end(self, close: Callable[[], None]) -> None:
        """Call `close` at the end. It must not refer to the owner, or that is never collected."""
        self._closers.append(close)

    def wait_for_jobs(self) -> None:
        done: list[bool] = []
        self.do(lambda: done.append(True))
        self.do(self._progress.notify_all)
        self._progress.wait_for(lambda: done or self._ended, _LONGEST_JOB_SECONDS)

    def stop(self) -> None:
        """Close the connections, and end the thread."""
        self.stopped = True
        self._wake()
        self._progress.wait_for(lambda: self._ended, _LONGEST_JOB_SECONDS)

    def _wake(self) -> None:
        self.do(lambda: None)

    def _run(self) -> None:
        last_tick = time.monotonic()
        try:
            while not self.stopped and self._owner() is not None:
                elapsed = time.monotonic() - last_tick
                if elapsed < self.period:
                    seconds = min(self.period - elapsed, self._ring_alarms())
                    with contextlib.suppress(queue.Empty):
                        self._jobs.get(timeout=seconds)()
                else:
                    last_tick += elapsed
                    self.time += min(elapsed, max(2 * self.period, _SHORTEST_PAUSE))
                    self._tick()
        finally:
            self.stopped = True
            while self._closers:
                self._closers.pop()()
            self._ended = True
            self._progress.notify_all()

    def _ring_alarms(self) -> float:
        """Ring the alarms that are due. Returns the seconds until the next."""
        now = time.monotonic()
        # Keep the planned wake-up even if its call has ended. The calls after it have later
        # deadlines, and so need not wake this thread.
        soonest = self._next_alarm if self._next_alarm > now else math.inf
        self._next_alarm = math.inf  # One that is set during the scan wakes the thread again.
        for deadline in self.alarms.copy():
            if (at := deadline.at) > now:
                soonest = min(soonest, at)
            elif ring := self.alarms.pop(deadline, None):
                ring()
        self._next_alarm = soonest
        return soonest - now

    def _tick(self) -> None:
        for reference in self.watched.copy():
            if watched := reference():
                watched.tick(self.time)
            else:
                self.watched.discard(reference)
