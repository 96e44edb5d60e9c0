"""The thread that keeps deadlines, so that callers can block on their own streams.

A client has one. At least four times a second it calls `tick` on every call that is being waited
for, which probes or cancels it, and on every shard's streams, which answer pings while idle.

Invariant: `tick` never waits for the network, since that would delay every other deadline.
"""

import threading
import time
import weakref
from typing import Protocol


class Watched(Protocol):
    def tick(self, now: float) -> None: ...


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self.watched: set[Watched] = set()
        self._weakly_watched: list[weakref.ref[Watched]] = []
        self._period = min(0.25, timeout / 10)
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="embank-watchdog", daemon=True).start()

    def watch_while_alive(self, watched: Watched) -> None:
        self._weakly_watched.append(weakref.ref(watched))

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(self._period):
            self._tick()

    def _tick(self) -> None:
        for watched in (*self.watched.copy(), *(reference() for reference in self._weakly_watched)):
            if watched:
                watched.tick(time.monotonic())
