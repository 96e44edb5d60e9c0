"""The thread that keeps deadlines, so that callers can block on their own streams."""

import threading
import time
from typing import Protocol


class Watched(Protocol):
    def tick(self, now: float) -> None: ...


class Watchdog:
    def __init__(self, timeout: float) -> None:
        self.watched: set[Watched] = set()
        self._period, self._stopped = min(0.25, timeout / 10), threading.Event()
        threading.Thread(target=self._run, name="embank-watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _run(self) -> None:
        while not self._stopped.wait(self._period):
            for watched in self.watched.copy():
                watched.tick(time.monotonic())
