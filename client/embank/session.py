"""A client's connections and threads, and how they survive a fork or a pickle.

Sockets, threads and sequence numbers belong to the process that made them, and are kept together in
a `_Process`. A fork hook takes it from every session in the child, which connects again on first
use and registers as a new client. It keeps the open tables and how far it has seen each shard's
history come.

A pickle holds a session's `Ticket`. In the process that made it, that leads back to the session
while it is open. Elsewhere it gives one new session, which has no rank and connects on first use.

When a session is dropped unclosed, the watchdog closes the connections and ends their threads once
nothing refers to its `Whereabouts`. Tables, pending futures and an unfinished push's error all do.

Invariant: a child never uses, closes or frees its parent's connections. Using them would mix two
processes' bytes and sequence numbers, and closing them would cancel the parent's calls.
"""

import atexit
import contextvars
import dataclasses
import functools
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from embank.changes import ending
from embank.changes.delivery import Delivery, to_each
from embank.changes.gradient import BatchGradient, TableGradient
from embank.changes.push import Push
from embank.changes.queue import MOST_IN_FLIGHT, ChangeQueue
from embank.rpc.deadline import CURRENT, Deadline, result_by
from embank.rpc.interrupts import WAIT_SECONDS
from embank.rpc.settings import Settings
from embank.rpc.shards import Cluster, Requests
from embank.rpc.ticket import Ticket
from embank.rpc.timed_lookups import TimedLookups
from embank.rpc.workers import Workers
from embank.sharding.table_list import TableLists
from embank.sharding.table_ref import TableRef
from embank.sharding.whereabouts import Whereabouts
from embank_kernels.errors import InvalidArgument, Unavailable
from embank_protos.codecs.status import Moved
from embank_protos.v1 import shard_pb2 as pb

T = TypeVar("T")

# See `Session.on_one_cluster`.
_PINNED = contextvars.ContextVar[tuple["Session", Cluster] | None]("pinned", default=None)


class _Process:
    """The connections, the change queue and the lookup threads of one process."""

    def __init__(self, whereabouts: Whereabouts) -> None:
        self.whereabouts = whereabouts
        self.watchdog = whereabouts.watchdog
        try:
            self.queue = ChangeQueue(whereabouts)
        except BaseException:
            whereabouts.close()
            raise
        self.lookups = Workers("embank-lookup", MOST_IN_FLIGHT, places=2 * MOST_IN_FLIGHT)
        self.watchdog.at_end(self.lookups.stop)
        _register_before_fork()


class Session:
    """The state behind a `Client`, which its tables and the inner layers share. Thread-safe."""

    def __init__(self, settings: Settings, ticket: Ticket | None = None) -> None:
        """It connects at once, or with a `ticket` on first use."""
        self.settings = settings
        self.table_refs: dict[int, TableRef] = {}  # By lineage.
        self.table_lists = TableLists(functools.partial(_check_own, self.table_refs))
        self.unpickled_clients: weakref.WeakSet[object] = weakref.WeakSet()  # Those still open.
        self._own: _Process | None = None
        self._parent: Cluster | None = None  # In a forked child.
        self._make_pools()
        if ticket is None:
            own = self._own = _Process(Whereabouts(settings, self.table_refs))
            self.timed_lookups.watchdog = own.watchdog
            ticket = self._ticket_for(secrets.token_hex(16), own.whereabouts.cluster)
        self._ticket = ticket
        self._closed = False
        self._lock = threading.Lock()
        _sessions.add(self)
        _by_key.setdefault(ticket.key, self)

    @property
    def cluster(self) -> Cluster:
        """The one that holds the tables now."""
        whereabouts = (self._own or self._reconnect()).whereabouts
        cluster = whereabouts.cluster
        if whereabouts.has_moved:
            self._check_pinned(cluster)
        return cluster

    @property
    def shards(self) -> int:
        return self.cluster.size

    @property
    def ticket(self) -> Ticket:
        cluster = own.whereabouts.cluster if (own := self._own) else self._parent
        return self._ticket_for(self._ticket.key, cluster) if cluster else self._ticket

    @property
    def queue(self) -> ChangeQueue:
        return (self._own or self._reconnect()).queue

    def take_rank(self, rank: int) -> None:
        """Give a rank to a client that connected without one."""
        self.settings = dataclasses.replace(self.settings, rank=rank)
        self.queue.ranks.take_rank(rank)

    def check_own(self, table: TableRef) -> None:
        """Refuse a table that another client opened, or that this one dropped."""
        _check_own(self.table_refs, table)

    def prepare_push(self, gradients: Sequence[TableGradient | BatchGradient]) -> Push:
        return Push(self.cluster, self.queue.ranks, self.table_lists, gradients)

    def on_one_cluster(self, call: Callable[[], T]) -> T:
        """Make a call of many requests, and begin it again if the tables move meanwhile.

        Within it, this session never gives a later cluster than the first, but raises `Moved`.
        """
        if (pinned := _PINNED.get()) and pinned[0] is self:
            return call()
        while True:
            cluster = self.cluster
            context = contextvars.copy_context()  # An interrupt could skip a `reset`.
            context.run(_PINNED.set, (self, cluster))
            try:
                return context.run(call)
            except Moved:
                if self.cluster is cluster:
                    raise

    def change(self, requests: Requests) -> dict[int, pb.ChangeResponse]:
        """Send one change, after this client's queued pushes. Returns each shard's response."""
        with self.queue.turn() as sequence:
            self._check_pinned(sequence.cluster)
            return Delivery(sequence, requests).send()

    def change_each(
        self, request: pb.ChangeRequest, shards: Iterable[int] | None = None
    ) -> dict[int, pb.ChangeResponse]:
        """Send one request to some shards, or to all."""
        return self.change(to_each(range(self.shards) if shards is None else shards, request))

    def in_background(self, lookup: Callable[[], T], deadline: Deadline | None = None) -> Future[T]:
        if deadline:
            self._check_open()
            return self.timed_lookups.submit(lookup, deadline)
        return (self._own or self._reconnect()).lookups.submit(lookup)

    def close(self, clean: bool, seconds: float | None = None) -> None:
        """A clean close first waits for the queued pushes, for at most `seconds`."""
        own = self._own
        try:
            if own and clean:
                own.queue.finish(seconds)
        finally:
            self._closed = True
            self._withdraw_from_pickles()
            if own:
                own.whereabouts.close()
            self._own = None
            self.timed_lookups.stop()
            self._connector.stop()

    def wait_for_pushes(self, seconds: float | None) -> None:
        """As `flush`, but it never connects, and gives up with a warning after `seconds`."""
        if (own := self._own) and own.queue.wait_or_warn(seconds):
            own.queue.flush()

    def finish_pushes(self, at_exit: ending.Exit) -> None:
        """Wait for the queued pushes. If they are given up, close the client, which ends them."""
        if (own := self._own) and not at_exit.wait_for(own.queue):
            self.close(clean=False)

    def close_at_exit(self) -> None:
        """Close, and let the workers fail, so that none runs during interpreter shutdown."""
        own = self._own
        self.close(clean=False)
        if own:
            own.lookups.wait(WAIT_SECONDS)
            self.timed_lookups.wait(WAIT_SECONDS)
            own.queue.worker.wait(WAIT_SECONDS)

    def prepare_fork(self) -> None:
        """In the parent, before a fork."""
        if own := self._own:
            for cluster in (*own.whereabouts.former, own.whereabouts.cluster):
                for connection in cluster.connections:
                    connection.streams.prepare_fork()
            own.watchdog.wait_for_jobs()

    def leave_to_parent(self) -> None:
        """In a forked child: set the parent's connections aside, unused and never freed.

        The lock is replaced too, since another thread may have held it at the fork.
        """
        if self._own:
            self._parent = self._own.whereabouts.cluster
            _inherited.append(self._own)
        self._own = None
        self._lock = threading.Lock()
        self._make_pools()
        if self.settings.rank is not None:
            self._withdraw_from_pickles()

    def _withdraw_from_pickles(self) -> None:
        """From now on, what is unpickled in this process gets a session of its own."""
        if _by_key.get(self._ticket.key) is self:
            _by_key.pop(self._ticket.key, None)

    def _make_pools(self) -> None:
        """Make the thread pools that need no connection. Their threads start on first use."""
        self.timed_lookups = TimedLookups()
        self._connector = Workers("embank-connect", threads=1, places=1, owner=self)
        self._connecting: Future[None] | None = None

    def _check_pinned(self, cluster: Cluster) -> None:
        """Within `on_one_cluster`, refuse any other cluster than the one that it began on."""
        if (pinned := _PINNED.get()) and pinned[0] is self and pinned[1] is not cluster:
            raise Moved("the tables have moved to other shards meanwhile; call again")

    def _settings_for(self, cluster: Cluster) -> Settings:
        reached = cluster.settings
        return dataclasses.replace(self.settings, addresses=reached.addresses, peers=reached.peers)

    def _ticket_for(self, key: str, cluster: Cluster) -> Ticket:
        return Ticket(key, self._settings_for(cluster), cluster.size, cluster.name)

    def _check_open(self) -> None:
        if self._closed:
            raise Unavailable("the client is closed")

    def _reconnect(self) -> _Process:
        self._check_open()
        if deadline := CURRENT.get():
            self._connect_by(deadline)
        else:
            self._connect()
        own = self._own
        self._check_open()
        assert own
        return own

    def _connect(self) -> None:
        with self._lock:
            self._check_open()
            if self._own is not None:
                return
            if parent := self._parent:
                whereabouts = Whereabouts(self._settings_for(parent), self.table_refs, parent)
            else:
                whereabouts = Whereabouts(self.settings, self.table_refs, ticket=self._ticket)
            own = self._own = _Process(whereabouts)
            self.timed_lookups.watchdog = own.watchdog
            if self._closed:  # By another thread, meanwhile.
                self.close(clean=False)

    def _connect_by(self, deadline: Deadline) -> None:
        """Connect on another thread, so that the caller can give up at its deadline."""
        connecting = self._connecting
        if connecting is None or connecting.done():
            connecting = self._connecting = self._connector.add(self._connect)
        addresses = ", ".join(self.settings.addresses)
        what = f"this process could not connect to the shards at {addresses}"
        result_by(connecting, deadline, what, self._check_open)


def session_for(ticket: Ticket) -> Session:
    """This process's session for what was pickled with that ticket."""
    session = _by_key.get(ticket.key) or Session(ticket.settings, ticket)
    return _by_key.get(ticket.key, session)  # Another thread may have been first.


def _check_own(refs: dict[int, TableRef], table: TableRef) -> None:
    if refs.get(table.lineage) is not table:
        table.check_alive()
        raise InvalidArgument(
            f"{table.spec.label} was opened by another client; open it with client.table(name)"
        )


_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()
_by_key: "weakref.WeakValueDictionary[str, Session]" = weakref.WeakValueDictionary()  # Of tickets.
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


def _finish_pushes() -> None:
    at_exit = ending.Exit()
    try:
        for session in list(_sessions):
            session.finish_pushes(at_exit)
    except BaseException:  # Ctrl-C gives up the pushes of every client.
        for session in list(_sessions):
            session.close(clean=False)
        raise


@atexit.register
def _close_all() -> None:
    try:
        _finish_pushes()  # Those that threads have queued since the main one ended.
    finally:
        for session in list(_sessions):
            session.close_at_exit()


os.register_at_fork(after_in_child=_after_fork)
ending.before_threads_are_joined(_finish_pushes)
