"""A call's own `timeout`, which bounds its whole length, where that of `connect` bounds silence.

A lookup may wait for more than its answers: for the first connection, or for a load to end. So
`Deadline.run` puts the deadline in a context variable, and each of those waits reads it there.

Invariant: only calls that change nothing have a deadline, so giving one up leaves nothing undone.
"""

import contextlib
import contextvars
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from embank.rpc.interrupts import WAIT_SECONDS
from embank.rpc.settings import as_timeout
from embank_kernels.errors import Unavailable

T = TypeVar("T")


class DeadlinePassed(Unavailable, TimeoutError):
    """A call's own `timeout` has passed. Programs may also catch it as a `TimeoutError`."""


class Deadline:
    """`at` is on `time.monotonic`, and `timeout` is the argument that it came from."""

    def __init__(self, at: float, timeout: float) -> None:
        self.at = at
        self.on_give_up: Callable[[], None] | None = None
        self._timeout = timeout

    @classmethod
    def after(cls, timeout: float) -> "Deadline":
        """The deadline `timeout` seconds from now. It validates a caller's `timeout`."""
        seconds = as_timeout(timeout)
        return cls(time.monotonic() + seconds, seconds)

    def left(self) -> float:
        return max(self.at - time.monotonic(), 0.0)

    def give_up(self) -> None:
        """Expire the deadline at once, since the caller was cancelled. Any thread may call it."""
        self.at = -math.inf
        if wake := self.on_give_up:
            wake()

    def run(self, work: Callable[[], T]) -> T:
        """Every `Cluster.call` and `Describe` within `work` ends at this deadline."""
        context = contextvars.copy_context()  # An interrupt could skip a `reset`.
        context.run(CURRENT.set, self)
        return context.run(work)

    def error(self, what: str, why: str = "") -> DeadlinePassed:
        """The error to raise. `what` says what did not happen in time."""
        reason = f" ({why})" if why else ""
        return DeadlinePassed(
            f"{what} within this call's timeout={self._timeout:g}{reason}; "
            "pass a longer timeout, or None to wait"
        )


CURRENT: contextvars.ContextVar[Deadline | None] = contextvars.ContextVar("deadline", default=None)


def sleep_before_retry(seconds: float, what: str, why: str = "") -> None:
    """Sleep, or raise the current deadline's error as soon as it has passed."""
    deadline = CURRENT.get()
    time.sleep(min(seconds, deadline.left()) if deadline else seconds)
    if deadline and not deadline.left():
        raise deadline.error(what, why) from None


def result_by(
    job: Future[T], deadline: Deadline | None, what: str, check: Callable[[], None] = lambda: None
) -> T:
    """Wait for a job's result, but no longer than the deadline.

    The job goes on after that: if it were cancelled, calls with short timeouts might never get it
    done. `what` is for the deadline's error. `check` is polled, and may raise another.
    """
    while deadline and not job.done():
        check()
        if not deadline.left():
            raise deadline.error(what)
        with contextlib.suppress(TimeoutError):
            job.exception(min(deadline.left(), WAIT_SECONDS))
    return job.result()
