"""Waiting and starting threads in ways that an interrupt cannot leave half done.

A signal's handler runs on the main thread, between almost any two steps of Python code, and may
raise, as that of Ctrl-C does. Locks that are written in Python do not survive that: `Condition`,
`Event`, `Semaphore`, `Future` and `Thread.start` can be left held for good, and so can all that is
built on them, such as grpcio.

Invariant: a caller's thread runs none of those. It uses `with` on a plain lock, a `SimpleQueue` or
one operation on a container, all of which are atomic, and what this file makes of them. Anything
else runs on the client's own threads, where no handler does.
"""

import _thread
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable

# A signal that comes just before a wait begins does not end it, so no wait is longer than this.
WAIT_SECONDS = 0.25


def start_thread(name: str, target: Callable[[], None]) -> None:
    """Start a daemon thread in one atomic step. Raises `RuntimeError` if there can be none."""

    def launch() -> None:
        try:
            threading.Thread(target=target, name=name, daemon=True).start()
        except RuntimeError:  # This was the last thread that the process may have.
            target()

    _thread.start_new_thread(launch, ())


class Notifier:
    """A condition variable without a lock. Each waiter has a queue of its own."""

    def __init__(self) -> None:
        self._waiters: set[queue.SimpleQueue[None]] = set()

    def notify_all(self) -> None:
        for waiter in self._waiters.copy():
            waiter.put(None)

    def wait_for(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns whether `condition` came to hold in time."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        waiter: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._waiters.add(waiter)
            while not condition():
                left = deadline - time.monotonic()
                if left <= 0:
                    return False
                with contextlib.suppress(queue.Empty):
                    waiter.get(timeout=min(left, WAIT_SECONDS))
            return True
        finally:
            self._waiters.discard(waiter)
