"""Lookups in the background that have a deadline: those with a `timeout`, and all of asyncio's.

They have threads of their own, so that none waits behind a lookup that may never end, and those
belong to the session, so that starting one never waits for a connection.

A future cannot be failed on time while it is queued, since its callbacks need a thread. So a
`lookup_async` is never queued: its caller waits for a place, and it then gets a thread.
A `lookup_aio` is queued without limit, and its event loop withdraws it when its time is up.

Invariant: a lookup that has a thread ends by its deadline, or soon after that is given up.
"""

import contextlib
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from embank.rpc.call import Call
from embank.rpc.deadline import Deadline, DeadlinePassed
from embank.rpc.interrupts import Notifier
from embank.rpc.watchdog import Watchdog
from embank.rpc.workers import Job, Workers

T = TypeVar("T")
_AT_ONCE = 8
# Only a safety limit. Callers that race for the last free place each get a thread.
_MOST_THREADS = 1024


class TimedLookups:
    """Thread-safe, and for any number of event loops."""

    def __init__(self) -> None:
        self._of_futures = Workers("embank-lookup", _MOST_THREADS, places=_AT_ONCE, owner=self)
        self._of_loops = Workers("embank-lookup", _AT_ONCE, places=math.inf, owner=self)
        # Without it, two callers could rely on the same idle thread.
        self._adding = threading.RLock()
        # Set once connected. An error names the shards that its calls are waiting for.
        self.watchdog: Watchdog | None = None

    def submit(self, lookup: Callable[[], T], deadline: Deadline) -> Future[T]:
        """Start a lookup once a place is free. If none is by the deadline, the future fails."""
        if self._of_futures.wait_for_place(deadline.left()):
            with self._adding:
                return self._of_futures.add(lambda: self._run(lookup, deadline))
        failed = Job(lookup, Notifier())
        failed.claim()
        failed.set_exception(self._not_begun(deadline))
        return failed

    async def result(self, lookup: Callable[[], T], deadline: Deadline) -> T:
        """Queue a lookup, and await it. Cancelling the task gives the lookup up."""
        import asyncio  # Only programs that use it need it.

        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop is closed.
                loop.call_soon_threadsafe(ended.set)

        def expire() -> None:
            if self._of_loops.withdraw(job):
                job.set_exception(self._not_begun(deadline))

        job = self._of_loops.add(lambda: self._run(lookup, deadline))
        timer = loop.call_later(deadline.left(), expire)
        try:
            job.add_done_callback(wake)
            await ended.wait()
        except BaseException:
            deadline.give_up()
            self._of_loops.withdraw(job)
            raise
        finally:
            timer.cancel()
        return job.result()

    def stop(self) -> None:
        self._of_futures.stop()
        self._of_loops.stop()

    def wait(self, timeout: float) -> None:
        self._of_futures.wait(timeout)
        self._of_loops.wait(timeout)

    def _run(self, lookup: Callable[[], T], deadline: Deadline) -> T:
        if not deadline.left():
            raise self._not_begun(deadline)
        return deadline.run(lookup)

    def _not_begun(self, deadline: Deadline) -> DeadlinePassed:
        watched = self.watchdog.watched.copy() if self.watchdog else ()
        calls = [reference() for reference in watched]
        labels = sorted({call.label for call in calls if isinstance(call, Call)})
        why = f", which wait for {' and '.join(labels)}" if labels else ""
        return deadline.error("the lookup was not sent", f"it was queued behind others{why}")
