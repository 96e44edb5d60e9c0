"""The order of a client's changes, and what happens after a push fails.

One lock lets one change be in flight at a time. `push_async` hands pushes to a single worker
thread, and every other change first waits for those, so each shard gets the changes in the order in
which they were made.

A push that fails may have been applied on some shards. It is kept, with its sequence numbers, as
the backlog, and pushes that were already queued go behind it. The error's `retry()` sends them all
in order, and its `abandon()` discards them.

Invariant: while there is a backlog, the main sequence numbers nothing else. A shard remembers only
a client's last number, so a later one would make the retry unsafe. New pushes are refused, and
other changes use a second sequence with its own client id.
"""

import collections
import concurrent.futures
import contextlib
import threading
import warnings
from collections.abc import Iterator

from embank.changes.delivery import ChangeSequence
from embank.changes.push import Push
from embank.changes.sync_ranks import SyncRanks
from embank.rpc.shards import Cluster
from embank_kernels import errors
from embank_kernels.errors import Error, InvalidArgument, Unavailable

MOST_IN_FLIGHT = 4
_LEAVE_SECONDS = 10.0


class _Backlog:
    """A push that failed, and those that `push_async` had accepted behind it."""

    def __init__(self, queue: "ChangeQueue", push: Push, error: Error) -> None:
        self.pushes = collections.deque([push])
        self.error = error
        self.abandoned = False
        self.reported = False  # Raised by `push` or `flush`. If it was not, `close` raises it.
        self._queue = queue

    def bind(self, error: Error, push: Push) -> Error:
        """Make the error's `retry()` and `abandon()` act on this backlog."""
        error.applied_shards = push.applied_shards
        error._push = self  # noqa: SLF001
        return error

    def retry(self) -> None:
        self._queue.retry(self)

    def abandon(self) -> None:
        self._queue.abandon(self)


class ChangeQueue:
    def __init__(self, cluster: Cluster) -> None:
        self.ranks = SyncRanks(cluster.settings.rank)
        self._sequence = ChangeSequence(cluster)
        self._side_sequence = ChangeSequence(cluster)  # For other changes during a backlog.
        self._lock = threading.Lock()
        self._backlog: _Backlog | None = None
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "embank-push")
        self._worker_thread: threading.Thread | None = None
        self._free_places = threading.Semaphore(MOST_IN_FLIGHT)
        self._queued: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._sequence.name_cluster()

    @contextlib.contextmanager
    def turn(self) -> Iterator[ChangeSequence]:
        """Hold the lock for a change other than a push, once the queued pushes are done."""
        self._wait_for_queued()
        with self._lock:
            yield self._side_sequence if self._backlog else self._sequence

    def push(self, push: Push) -> None:
        self._wait_for_queued()
        with self._lock:
            self.check_no_backlog()
            self._deliver(push, reported=True)

    def push_async(self, push: Push) -> "concurrent.futures.Future[None]":
        self.check_no_backlog()
        self._free_places.acquire()
        future = self._worker.submit(self._deliver_queued, push)
        self._queued.append(future)
        future.add_done_callback(self._dequeue)
        return future

    def flush(self) -> None:
        self._wait_for_queued()
        if backlog := self._backlog:
            backlog.reported = True
            raise backlog.error

    def retry(self, backlog: _Backlog) -> None:
        self._wait_for_queued()
        with self._lock:
            if backlog.abandoned:
                raise InvalidArgument("the push has been abandoned")
            while backlog.pushes:
                try:
                    backlog.pushes[0].deliver(self._sequence, is_retry=True)
                except Error as error:
                    backlog.error = backlog.bind(error, backlog.pushes[0])
                    raise
                backlog.pushes.popleft()
            if self._backlog is backlog:
                self._backlog = None

    def abandon(self, backlog: _Backlog) -> None:
        self._wait_for_queued()
        with self._lock:
            if self._backlog is backlog:
                backlog.pushes[0].forget_steps()
                backlog.pushes.clear()
                backlog.abandoned = True
                self._backlog = None

    def check_no_backlog(self) -> None:
        if backlog := self._backlog:
            raise type(backlog.error)(
                "nothing was sent, because an earlier push is unfinished: call retry() or "
                f"abandon() on its error, which flush() raises again. It was: {backlog.error}"
            ) from backlog.error

    def finish(self) -> None:
        """On a clean close: wait for queued pushes, and leave the Sync tables."""
        self._wait_for_queued()
        if self._backlog and not self._backlog.reported:
            raise self._backlog.error
        # With a push unfinished or in flight this is no clean end, so the rank stays a member.
        if self._backlog or not self._lock.acquire(blocking=False):
            return
        try:
            timeout = min(self._sequence.cluster.settings.timeout, _LEAVE_SECONDS)
            gone = (errors.NotFound, errors.PermissionDenied, InvalidArgument)
            for table in self.ranks.tables_to_leave():
                with contextlib.suppress(*gone):
                    self.ranks.leave(self._sequence, table, timeout)
        except Error as error:
            warnings.warn(f"this rank could not leave its Sync tables: {error}", stacklevel=4)
        finally:
            self._lock.release()

    def stop(self) -> None:
        self._worker.shutdown(wait=False)

    def _wait_for_queued(self) -> None:
        # A future's callback runs on the worker, which cannot wait for itself.
        if self._queued and threading.current_thread() is not self._worker_thread:
            concurrent.futures.wait(self._queued.copy())

    def _dequeue(self, future: "concurrent.futures.Future[None]") -> None:
        self._queued.remove(future)
        self._free_places.release()

    def _deliver_queued(self, push: Push) -> None:
        self._worker_thread = threading.current_thread()
        with self._lock:
            if backlog := self._backlog:
                backlog.pushes.append(push)
                message = (
                    f"this push waits behind one that failed; retry() sends both: {backlog.error}"
                )
                raise backlog.bind(type(backlog.error)(message), push)
            self._deliver(push, reported=False)

    def _deliver(self, push: Push, reported: bool) -> None:
        try:
            push.deliver(self._sequence, is_retry=False)
        except BaseException as failure:
            if isinstance(failure, Error):
                error = failure
            else:  # Such as Ctrl-C, after which shards may have the push as well.
                error = Unavailable(f"interrupted by {failure!r}")
            self._backlog = _Backlog(self, push, error)
            self._backlog.reported = reported
            self._backlog.bind(error, push)
            raise
