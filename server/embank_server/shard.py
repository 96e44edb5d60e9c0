"""A shard: its state, and the one road by which that changes.

A change is prepared under no lock. Then, in its turn, it is checked, logged and applied. `_commit`
does that for clients, `follow` for a leader's records, and `replay` for the shard's own log.
`changes/base.py` says what each phase may do.

Invariant: a change that is refused leaves nothing in the log or the rows, and one that is logged is
applied. If `apply` fails anyway, the shard is `broken`, and takes no change until a restart replays
the log.
"""

import contextlib
import logging
import secrets
from collections.abc import Callable
from importlib import metadata

from embank_kernels.errors import Error, Internal, ResourceExhausted, Unavailable
from embank_protos.codecs.status import Moved
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1 import table_pb2
from embank_protos.wire.grpc_options import PROTOCOL
from embank_server.changes import change_for
from embank_server.changes.base import Change
from embank_server.state.call_memory import Crowded
from embank_server.state.descriptions import described_tables
from embank_server.state.move import HeldByAMove
from embank_server.state.move_report import move_report
from embank_server.state.record import DiskCounts, Log, NoLog, Record
from embank_server.state.state import State
from embank_server.tables.table import Table

_logger = logging.getLogger(__name__)
_NO_PAYLOAD = memoryview(b"")


def random_id() -> int:
    return secrets.randbits(64) or 1


def _version() -> str:
    try:
        return metadata.version("embank")
    except metadata.PackageNotFoundError:  # Run from a bare checkout.
        return ""


class Shard:
    def __init__(self, state: State) -> None:
        self.state = state
        self.log: Log = NoLog()
        self.disk_counts = DiskCounts()
        self.metrics_address = ""
        self.broken = False  # A change failed halfway, so the state is not what the log says.
        self._epoch = random_id()  # 0 while it only follows another member.
        self._version = _version()

    @property
    def leads(self) -> bool:
        return bool(self._epoch)

    def lead(self) -> None:
        """Take changes, in a new epoch: those of an earlier one may have been discarded."""
        self._epoch = random_id()

    def stop_leading(self) -> None:
        """When this returns, no change of a client is logged any more."""
        with self.state.changing:
            self._epoch = 0

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse:
        state = self.state
        with state.lock.shared:
            infos = described_tables(state, request)
            load = 0 if request.name else self._load()
            report = move_report(state, request) if request.to.move else None
        for info in infos:
            if request.all_tables and info.spec.HasField("rule"):  # A listing leaves graphs out.
                for graph in ("nodes", "checks", "requirements"):
                    info.spec.rule.ClearField(graph)
        response = self.introduce()
        response.tables.extend(infos)
        response.load = load
        if not request.name:
            response.storage.CopyFrom(state.row_cache.room())
        if report:
            response.move_report.CopyFrom(report)
        return response

    def introduce(self) -> pb.DescribeResponse:
        """The part of `describe` that a member may tell in any role. It takes no lock."""
        state = self.state
        return pb.DescribeResponse(
            shard=state.config.shard,
            shards=state.config.shards,
            cluster=state.cluster,
            device=state.device.name,
            max_call_bytes=state.config.max_call_bytes,
            memory_limit_bytes=state.memory.limit,
            memory_used_bytes=state.memory.used,
            metrics_address=self.metrics_address,
            version=self._version,
            protocol=PROTOCOL,
            move=state.move.stored if state.move.is_active else None,
        )

    def change(self, request: pb.ChangeRequest, payload: memoryview) -> tuple[Change, bool]:
        """Apply a client's change unless it is a repeat. Returns it, and whether it was one."""
        change = change_for(self.state, request)
        numbered = not request.HasField("register")
        if not numbered:
            request.client, request.number = random_id(), 0
        try:
            applied = self._commit(change, payload, numbered)
        except (Crowded, HeldByAMove, Moved):  # It will be run again, here or elsewhere.
            raise
        except Error as error:
            # The first copy of this call may have taken the memory, and been applied meanwhile.
            if not (isinstance(error, ResourceExhausted) and self.has_applied(request)):
                change.refused()
                raise
            applied = False
        if not applied:
            change.repeated(payload)
        return change, not applied

    def change_by_itself(self, request: pb.ChangeRequest) -> None:
        """Apply a change that no client sent. It has no arrays."""
        self._commit(change_for(self.state, request), _NO_PAYLOAD, numbered=False)

    def has_applied(self, request: pb.ChangeRequest) -> bool:
        """Whether the request is a repeat. It waits for the change whose turn it is."""
        with self.state.changing:
            return 0 < request.number == self.state.clients.last.get(request.client)

    def replay(self, record: Record) -> None:
        """Apply a change that the log holds."""
        change = change_for(self.state, record.request)
        with contextlib.ExitStack() as cleanup:
            change.prepare(record.payload, cleanup)
            with self.state.changing:
                self._check(change)
                self._apply(change, record)

    def follow(self, record: Record, logged: Callable[[], None]) -> None:
        """Log and apply a change that the leader has logged. `logged` is called in between."""
        change = change_for(self.state, record.request)
        with contextlib.ExitStack() as cleanup:
            change.prepare(record.payload, cleanup)
            with self.state.changing:
                self._check_not_broken()
                self._check(change)
                self.log.append(record, change.is_synced)
                logged()
                self._apply(change, record)

    def expire_rows(self) -> None:
        """Evict what is due. It goes through the log, because recovery reads no clock."""
        if not self._epoch:
            return
        for table in (table for table in self.state.all_tables() if table.spec.expire_after):
            request = pb.ChangeRequest(expire=pb.Expire(table=table.id))
            now = self.state.now()
            with contextlib.suppress(Error):  # Dropped, or no room in the log: not urgent.
                while self._is_due(table, now):  # Each change evicts one batch.
                    self.change_by_itself(request)

    def _load(self) -> int:
        """The load of tables with a placement. The others load all shards alike."""
        return sum(
            table.spec.load_of_part(len(table.placement), table.bytes)
            for table in self.state.all_tables()
            if table.placement and table.is_held
        )

    def _is_due(self, table: Table, now: float) -> bool:
        with self.state.lock.shared:
            return table.stage == table_pb2.STAGE_READY and table.index.is_due(now)

    def _commit(self, change: Change, payload: memoryview, numbered: bool) -> bool:
        """Take a change through its phases. Returns False for a repeat, which is not applied."""
        state = self.state
        request = change.request
        epoch = self._epoch
        if self._is_repeat(request, numbered):
            return False
        if change.is_synced:
            self.log.sync_ahead()
        with contextlib.ExitStack() as cleanup:
            change.prepare(payload, cleanup)
            with state.changing:
                if not epoch or epoch != self._epoch:
                    raise Unavailable("this member has stopped leading")
                # The first copy of this call may have been applied while this one was prepared.
                if self._is_repeat(request, numbered):
                    return False
                self._check_not_broken()
                if state.move.is_active:
                    change.check_level()
                try:
                    self._check(change)
                    position = state.history.mark.position + 1
                    record = Record(epoch, position, state.now(), request, payload)
                    self.log.append(record, change.is_synced)
                except Error:
                    self._trim_row_cache()
                    raise
                self._apply(change, record)
        return True

    def _is_repeat(self, request: pb.ChangeRequest, numbered: bool) -> bool:
        """Whether the change was applied before. Raises for a new one that a move keeps out."""
        state = self.state
        # Asked first: only once the shard is retired are its client numbers final.
        refusal = state.move.refusal(request) if state.move.is_active or request.to.move else None
        if numbered and state.clients.is_repeat(request.client, request.number):
            return True
        if refusal:
            raise refusal
        return False

    def _check(self, change: Change) -> None:
        with self.state.device.call():
            change.check()

    def _apply(self, change: Change, record: Record) -> None:
        state = self.state
        with state.lock.exclusive:
            try:
                with state.device.call():
                    change.apply(record.time)
            except Exception:
                _logger.exception("change %d failed after it was accepted", record.position)
                self.broken = True
                self._check_not_broken()
            state.history.advance(record.epoch)
            if record.request.client:
                state.clients.record(record.request.client, record.request.number)
        try:
            with state.device.call():
                change.applied()
        except Exception:  # The change stands, so its caller must not hear of a refusal.
            _logger.exception("change %d was applied, but could not be sampled", record.position)
        if state.memory.spare_room.most_bytes:
            state.fit_spare_room()
        if state.row_cache.is_over:
            self._trim_row_cache()

    def _trim_row_cache(self) -> None:
        """Take back the cache lines that a change has borrowed, at the end of its turn."""
        with contextlib.suppress(Error):  # As on a full disk. The next change tries again.
            self.state.row_cache.trim()

    def _check_not_broken(self) -> None:
        if self.broken:
            raise Internal(
                "a change failed halfway, so the shard takes no more until it is restarted; "
                "it still serves lookups, and its output has the cause"
            )
