"""A client's connections and threads, and how they survive a fork.

Sockets, threads and sequence numbers belong to the process that made them, and are kept together in
a `_Process`. A fork hook takes it from every session in the child, which connects again on first
use and registers as a new client. It keeps the open tables and how far it has seen each shard's
history come.

Invariant: a child never uses, closes or frees its parent's connections. Using them would mix two
processes' bytes and sequence numbers, and closing them would cancel the parent's calls.
"""

import atexit
import concurrent.futures
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from embank.changes.delivery import Delivery, to_each
from embank.changes.gradient import BatchGradient, TableGradient
from embank.changes.push import Push
from embank.changes.queue import MOST_IN_FLIGHT, ChangeQueue
from embank.rpc.settings import Settings
from embank.rpc.shards import Cluster, Requests
from embank.sharding.table_list import TableLists
from embank.sharding.table_ref import TableRef
from embank_kernels.errors import InvalidArgument, Unavailable
from embank_protos.v1 import shard_pb2 as pb

T = TypeVar("T")


class _Process:
    """The connections, the change queue and the lookup threads of one process."""

    def __init__(self, settings: Settings) -> None:
        self.cluster = Cluster(settings)
        try:
            self.queue = ChangeQueue(self.cluster)
        except BaseException:
            self.cluster.close()
            raise
        self.lookups = concurrent.futures.ThreadPoolExecutor(MOST_IN_FLIGHT, "embank-lookup")
        self.free_places = threading.Semaphore(2 * MOST_IN_FLIGHT)

    def close(self) -> None:
        self.cluster.close()
        self.queue.stop()
        self.lookups.shutdown(wait=False)


class Session:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.table_refs: dict[int, TableRef] = {}  # By lineage.
        self.table_lists = TableLists(functools.partial(_check_own, self.table_refs))
        self._own: _Process | None = _Process(settings)
        self._seen = [connection.seen for connection in self._own.cluster.connections]
        self.shards = self._own.cluster.size
        self._closed = False
        self._lock = threading.Lock()
        _sessions.add(self)
        _register_before_fork()

    @property
    def cluster(self) -> Cluster:
        return (self._own or self._reconnect()).cluster

    @property
    def queue(self) -> ChangeQueue:
        return (self._own or self._reconnect()).queue

    def check_own(self, table: TableRef) -> None:
        """Refuse a table that another client opened, or that this one dropped."""
        _check_own(self.table_refs, table)

    def prepare_push(self, gradients: Sequence[TableGradient | BatchGradient]) -> Push:
        return Push(self.cluster, self.queue.ranks, self.table_lists, gradients)

    def change(self, requests: Requests) -> dict[int, pb.ChangeResponse]:
        with self.queue.turn() as sequence:
            return Delivery(sequence, requests).send()

    def change_each(
        self, request: pb.ChangeRequest, shards: Iterable[int] | None = None
    ) -> dict[int, pb.ChangeResponse]:
        """Send one request to some shards, or to all."""
        return self.change(to_each(range(self.shards) if shards is None else shards, request))

    def in_background(self, lookup: Callable[[], T]) -> "concurrent.futures.Future[T]":
        own = self._own or self._reconnect()
        own.free_places.acquire()
        future = own.lookups.submit(lookup)
        future.add_done_callback(lambda _: own.free_places.release())
        return future

    def close(self, clean: bool) -> None:
        own = self._own
        try:
            if own and clean:
                own.queue.finish()
        finally:
            self._closed = True
            self._own = None
            if own:
                own.close()

    def prepare_fork(self) -> None:
        """In the parent, before a fork."""
        if own := self._own:
            for connection in own.cluster.connections:
                connection.streams.prepare_fork()

    def leave_to_parent(self) -> None:
        """In the child, after a fork. The lock is new, since another thread may have held it."""
        if self._own:
            self._seen = [connection.seen for connection in self._own.cluster.connections]
            _inherited.append(self._own)
        self._own = None
        self._lock = threading.Lock()

    def _reconnect(self) -> _Process:
        with self._lock:
            if self._closed:
                raise Unavailable("the client is closed")
            if self._own is None:
                own = _Process(self.settings)
                for connection, seen in zip(own.cluster.connections, self._seen, strict=True):
                    connection.seen = seen
                self._own = own
            return self._own


def _check_own(refs: dict[int, TableRef], table: TableRef) -> None:
    if refs.get(table.lineage) is not table:
        table.check_alive()
        raise InvalidArgument(
            f"{table.spec.label} was opened by another client; open it with client.table(name)"
        )


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
# Never freed, since that would cancel calls on the parent's sockets.
_inherited: list[_Process] = []


def _before_fork() -> None:
    for session in list(_sessions):
        session.prepare_fork()


@functools.cache
def _register_before_fork() -> None:
    """Call this once a channel exists, so that our hook runs before gRPC's.

    Hooks run in reverse order of registration, and gRPC registers its own with the first channel.
    """
    os.register_at_fork(before=_before_fork)


def _after_fork() -> None:
    for session in _sessions:
        session.leave_to_parent()


@atexit.register
def _close_all() -> None:
    for session in list(_sessions):
        session.close(clean=False)


os.register_at_fork(after_in_child=_after_fork)
