"""The order of a client's changes, and what happens after a push fails.

One lock lets one change be in flight at a time. `push_async` hands pushes to a single worker
thread, and every other change first waits for those, so each shard gets the changes in the order in
which they were made.

A push that fails may have been applied on some shards. It is kept, with its sequence numbers, as
the backlog, and pushes that were already queued go behind it. The error's `retry()` sends them all
in order, and its `abandon()` discards them. A push that is interrupted, as by Ctrl-C, becomes the
backlog in the same way, and `flush` raises an error for it.

Invariant: while there is a backlog, the main sequence numbers nothing else. A shard remembers only
a client's last number, so a later one would make the retry unsafe. New pushes are refused, and
other changes use a second sequence with its own client id.
"""

import collections
import contextlib
import logging
import operator
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from embank.changes.delivery import ChangeSequence
from embank.changes.push import Push
from embank.changes.sync_ranks import SyncRanks
from embank.rpc.workers import Workers
from embank.sharding.following import following_moves
from embank.sharding.table_ref import TableRef
from embank.sharding.whereabouts import Whereabouts
from embank_kernels import errors
from embank_kernels.errors import Error, InvalidArgument, Unavailable

MOST_IN_FLIGHT = 4
_LEAVE_SECONDS = 10.0
_logger = logging.getLogger(__name__)


class _Backlog:
    """A push that failed, and those that `push_async` had accepted behind it."""

    def __init__(self, queue: "ChangeQueue", push: Push, reported: bool) -> None:
        self.pushes = collections.deque([push])
        self.failure: BaseException | None = None
        self.abandoned = False
        self.reported = reported  # Raised by `push` or `flush`. If it was not, `close` raises it.
        self._queue = queue

    @property
    def error(self) -> Error:
        """The error to raise for it, with `retry()` and `abandon()` bound to this backlog."""
        error = self.failure
        if not isinstance(error, Error):  # Such as Ctrl-C, after which shards may have the push.
            error = self.failure = Unavailable(f"interrupted by {error!r}")
        error._push = self  # noqa: SLF001
        if self.pushes:
            self.bind(error, self.pushes[0])
        return error

    def bind(self, error: Error, push: Push) -> Error:
        """Make the error's `retry()` and `abandon()` act on this backlog."""
        error.applied_shards = push.applied_shards
        error._push = self  # noqa: SLF001
        return error

    def retry(self) -> None:
        self._queue.retry(self)

    def abandon(self) -> None:
        self._queue.abandon(self)


def took_the_gradients(failure: BaseException) -> bool:
    """Whether a `push` that raised this may have been sent, or is kept for `retry()`.

    The caller must then discard its copy of the gradients, or they could be applied twice.
    """
    return not isinstance(failure, Error) or failure._push is not None  # noqa: SLF001


class _Turn:
    """Holds a lock for a `with` block, and gives it a sequence.

    An interrupt could leave the lock held if a generator or a Python `__exit__` were to release it.
    """

    def __init__(self, lock: threading.Lock, sequence: Callable[[], ChangeSequence]) -> None:
        self._lock = lock
        self._sequence = sequence

    def __enter__(self) -> ChangeSequence:
        taken: list[bool] = []
        try:
            # Acquiring and recording happen in one call into C, so no interrupt comes between them.
            taken.extend(map(self._lock.acquire, [True]))
            return self._sequence()
        except BaseException:
            if taken:
                self._lock.release()
            raise

    # `with` gets the lock's own `__exit__`, which is written in C and cannot be interrupted.
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))


class ChangeQueue:
    """Orders one client's changes, and keeps a failed push until it is retried or abandoned."""

    def __init__(self, whereabouts: Whereabouts) -> None:
        cluster = whereabouts.cluster
        self.ranks = SyncRanks(cluster.settings)
        self.worker = Workers("embank-push", threads=1, places=MOST_IN_FLIGHT)
        self._whereabouts = whereabouts
        self._main = ChangeSequence(cluster)
        self._side = ChangeSequence(cluster)  # For other changes during a backlog.
        self._lock = threading.Lock()
        self._backlog: _Backlog | None = None
        cluster.watchdog.at_end(self.worker.stop)
        self._main.name_cluster()

    def turn(self) -> contextlib.AbstractContextManager[ChangeSequence]:
        """Hold the lock for a change other than a push, once the queued pushes are done."""
        self.worker.wait()
        return _Turn(self._lock, self._sequence_for_others)

    def push(self, push: Push) -> None:
        if self.worker.jobs:
            self.worker.wait()
        with self._lock:
            self.check_no_backlog()
            self._deliver(push, reported=True)

    def push_async(self, push: Push) -> Future[None]:
        self.check_no_backlog()
        return self.worker.submit(lambda: self._deliver_queued(push))

    def flush(self) -> None:
        self.worker.wait()
        if backlog := self._backlog:
            backlog.reported = True
            raise backlog.error

    def retry(self, backlog: _Backlog) -> None:
        self.worker.wait()
        with self._lock:
            if backlog.abandoned:
                raise InvalidArgument("the push has been abandoned")
            while backlog.pushes:
                try:
                    backlog.pushes[0].deliver(self._sequence, is_retry=True)
                except Error as error:
                    backlog.failure = backlog.bind(error, backlog.pushes[0])
                    raise
                backlog.pushes.popleft()
            if self._backlog is backlog:
                self._backlog = None

    def abandon(self, backlog: _Backlog) -> None:
        self.worker.wait()
        with self._lock:
            if self._backlog is backlog:
                # In this order, it can be called again wherever an interrupt cuts it short.
                backlog.abandoned = True
                if backlog.pushes:
                    backlog.pushes[0].forget_steps()
                self._backlog = None
                backlog.pushes.clear()

    def check_no_backlog(self) -> None:
        if backlog := self._backlog:
            raise type(backlog.error)(
                "nothing was sent, because an earlier push is unfinished: call retry() or "
                f"abandon() on its error, which flush() raises again. It was: {backlog.error}"
            ) from backlog.error

    def wait_or_warn(self, seconds: float | None) -> bool:
        """Wait for the queued pushes before a close. Returns whether they ended in time."""
        if self.worker.wait(seconds):
            return True
        _logger.warning(
            "embank: the trainer is failing, so it gives up %d unfinished push_async; "
            "shards that have one keep it",
            len(self.worker.pending),
        )
        return False

    def finish(self, seconds: float | None) -> None:
        """On a close: wait for queued pushes, and leave the Sync tables. `seconds` bounds each."""
        if not self.wait_or_warn(seconds):
            return
        if self._backlog and not self._backlog.reported:
            raise self._backlog.error
        # With a push unfinished or in flight this is no clean end, so the rank stays a member.
        if self._backlog or self._lock.locked():
            return
        timeout = min(self._main.cluster.settings.timeout, seconds or _LEAVE_SECONDS)
        gone = (errors.NotFound, errors.PermissionDenied, InvalidArgument)
        try:
            with self._lock:
                for table in self.ranks.tables_to_leave():
                    with contextlib.suppress(*gone):
                        self.leave(table, timeout)
        except Error as error:
            warnings.warn(f"this rank could not leave its Sync tables: {error}", stacklevel=4)

    def leave(self, table: TableRef, timeout: float | None = None) -> None:
        """Leave a `Sync` table. The caller holds the lock, and there is no backlog."""
        following_moves([table], lambda: self.ranks.leave(self._sequence(), table, timeout))

    def _sequence(self) -> ChangeSequence:
        """The main sequence, which starts anew after a move. The caller holds the lock."""
        if self._main.cluster is not (cluster := self._whereabouts.cluster):
            self._side = ChangeSequence(cluster)
            self._main = ChangeSequence(cluster)
        return self._main

    def _sequence_for_others(self) -> ChangeSequence:
        main = self._sequence()
        return self._side if self._backlog else main

    def _deliver_queued(self, push: Push) -> None:
        with self._lock:
            if backlog := self._backlog:
                backlog.pushes.append(push)
                message = (
                    f"this push waits behind one that failed; retry() sends both: {backlog.error}"
                )
                raise backlog.bind(type(backlog.error)(message), push)
            self._deliver(push, reported=False)

    def _deliver(self, push: Push, reported: bool) -> None:
        # Made beforehand, so that no call, and hence no interrupt, comes before it is recorded.
        backlog = _Backlog(self, push, reported)
        try:
            push.deliver(self._sequence, is_retry=False)
        except BaseException as failure:
            backlog.failure = failure
            self._backlog = backlog
            if isinstance(failure, Error):
                backlog.bind(failure, push)
            raise
