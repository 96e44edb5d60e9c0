"""The threads behind `push_async` and `lookup_async`, and their futures.

`ThreadPoolExecutor` will not do. Ctrl-C can leave its locks held (see `interrupts.py`), and its
threads are joined at exit, which keeps a trainer that has crashed alive while a push waits.

Invariant: one list holds every job from its submission to its end. A job is submitted by a single
`append`, and the free places are counted from the list, so an interrupt leaks nothing.
"""

import _thread
import contextlib
import logging
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from embank.rpc.interrupts import Notifier, start_thread

T = TypeVar("T")
_OWNER_CHECK_SECONDS = 1.0
_logger = logging.getLogger(__name__)


class _FutureLock(_thread.RLock):  # type: ignore[misc]
    """Stands in for a future's `Condition`, so that entering and leaving it are atomic."""

    notifier: Notifier
    ended = False

    def notify_all(self) -> None:
        """A future calls this when it has finished or has been cancelled."""
        self.ended = True
        self.notifier.notify_all()


class Job(Future[T]):
    """A future whose methods may be interrupted."""

    def __init__(self, work: Callable[[], T], notifier: Notifier) -> None:
        super().__init__()
        self._work: Callable[[], T] | None = work
        self._lock = _FutureLock()
        self._lock.notifier = notifier
        self._condition = self._lock  # type: ignore[assignment]

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()

    def has_ended(self) -> bool:
        return self._lock.ended

    def is_claimed(self) -> bool:
        return self._work is None

    def claim(self) -> Callable[[], T] | None:
        """Take the work, or `None` if it is taken. The job then keeps no client alive."""
        work, self._work = self._work, None
        return work

    def end(self) -> None:
        """Wake its waiters, which a `cancel` that was interrupted may not have done."""
        self._lock.notify_all()

    def _wait(self, timeout: float | None) -> None:
        if not self._lock.ended and not self._lock.notifier.wait_for(self.done, timeout):
            raise TimeoutError


class Workers:
    """Begins jobs in order, on up to `threads` daemon threads. Thread-safe."""

    def __init__(self, name: str, threads: int, places: float, owner: object = None) -> None:
        """`submit` blocks while `places` jobs are pending.

        The threads end soon after `owner` is collected. They poll for that, because a finalizer
        could swallow an interrupt.
        """
        self.jobs: list[Job[Any]] = []
        self._name = name
        self._most_threads = threads
        self._places = places
        self._threads: set[int] = set()
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._ends = Notifier()
        self._lock = threading.Lock()  # For `_threads`, and for claiming jobs.
        self._stopped = False
        self._owner = None if owner is None else weakref.ref(owner)

    @property
    def pending(self) -> list[Job[Any]]:
        return [job for job in self.jobs.copy() if not job.has_ended()]

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Waits while all the places are taken."""
        if len(self.jobs) >= self._places:
            self.wait_for_place(None)
        return self.add(work)

    def wait_for_place(self, timeout: float | None) -> bool:
        """Returns whether one came free in time."""
        if len(self.jobs) < self._places or self._on_own_thread():
            return True
        return self._wait_for(lambda: len(self.pending) < self._places, timeout)

    def add(self, work: Callable[[], T]) -> Job[T]:
        """As `submit`, whether or not there is a place."""
        job = Job(work, self._ends)
        if len(self._threads) < min(self._most_threads, len(self.jobs) + 1):
            start_thread(self._name, self._serve)
        try:
            self.jobs.append(job)
        finally:
            self._wakeups.put(None)
        if self._stopped:  # The threads may have ended meanwhile.
            start_thread(self._name, self._serve)
        return job

    def withdraw(self, job: Job[Any]) -> bool:
        """Take a job out, unless it has begun. Returns whether it did."""
        with self._lock:
            if job.is_claimed():
                return False
            self.jobs.remove(job)
            job.claim()
        return True

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the jobs submitted so far. Returns whether they ended in time."""
        jobs = self.pending
        if not jobs or self._on_own_thread():
            return True
        return self._wait_for(lambda: all(job.has_ended() for job in jobs), timeout)

    def stop(self) -> None:
        """The threads end when no job is left."""
        self._stopped = True
        self._wakeups.put(None)

    def _on_own_thread(self) -> bool:
        """A future's callback runs on a worker, which cannot wait for itself."""
        return threading.get_ident() in self._threads

    def _wait_for(self, condition: Callable[[], bool], timeout: float | None) -> bool:
        self._wakeups.put(None)  # In case an interrupt kept `add` from waking a thread.
        return self._ends.wait_for(condition, timeout)

    def _serve(self) -> None:
        with self._lock:
            if len(self._threads) >= self._most_threads:  # Two callers started one each.
                return
            self._threads.add(threading.get_ident())
        while True:
            if self._run_next():
                continue
            with self._lock:
                if self._stopped and not self.jobs:
                    self._threads.remove(threading.get_ident())
                    self._wakeups.put(None)  # For the next thread to end.
                    return
            self._sleep()

    def _sleep(self) -> None:
        if self._owner is None:
            self._wakeups.get()
        elif self._owner() is None and not self._stopped:
            self.stop()
        else:
            with contextlib.suppress(queue.Empty):
                self._wakeups.get(timeout=_OWNER_CHECK_SECONDS)

    def _run_next(self) -> bool:
        with self._lock:
            # Each other thread has claimed at most one, so an unclaimed job is among these.
            for job in self.jobs[: self._most_threads]:
                if work := job.claim():
                    break
            else:
                return False
        try:
            if job.set_running_or_notify_cancel():
                try:
                    result = work()
                except BaseException as error:
                    job.set_exception(error)
                else:
                    job.set_result(result)
        except BaseException:  # A callback's, such as SystemExit. The thread must go on.
            _logger.exception("the callback of a future failed")
        job.end()
        self.jobs.remove(job)
        # An error's traceback holds this frame, which must not hold the error in turn.
        del job, work
        return True
