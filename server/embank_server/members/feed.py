"""The leader's side of one follower's stream: its snapshot if needed, and then its log.

Each request acknowledges all before it, and is answered with one batch. So one thread serves a
follower, and records that come during a round trip travel together.

A standby gets each record as soon as it is logged, and so works on it while the leader does. A
replica gets only what has passed the gate, and so never holds a change that a failover could undo.
"""

import itertools
from collections.abc import Callable, Iterator

from embank_kernels.errors import InvalidArgument, Unavailable
from embank_protos.v1 import members_pb2 as pb
from embank_protos.wire.payload import PayloadWriter
from embank_server.disk.frames import LATEST_VERSION, Frame
from embank_server.disk.log import version_of
from embank_server.disk.tail import Tail
from embank_server.members import clock
from embank_server.members.gate import Gate
from embank_server.members.identity import Identity
from embank_server.state.claims import StillWanted

_IDLE_SECONDS = 0.25  # An idle follower hears from the leader this often.
_LEAST_IDLE_SECONDS = 0.02
# A standby acknowledges at least this often, which the leader counts as progress.
_BATCH_BYTES, _BATCH_RECORDS = 8 << 20, 64


class Feed:
    """Making one checks the follower's first request. Other threads read its public fields."""

    def __init__(self, identity: Identity, gate: Gate, first: pb.FeedRequest, gated: bool) -> None:
        identity.check_follower(first.follower, first.abilities)
        self._identity = identity
        self._gate = gate
        self._first = first
        self._is_gated = gated
        is_sensible = _LEAST_IDLE_SECONDS <= first.idle_seconds <= _IDLE_SECONDS
        self._idle_seconds = first.idle_seconds if is_sensible else _IDLE_SECONDS
        self._tail: Tail | None = None
        self._refusal: str | None = None
        self.member = first.follower.member
        self.logged = 0  # As acknowledged, once its data is known to be part of the leader's.
        self.purged = 0
        self.purge_failure = ""
        self.is_current = False  # Whether it had all there was, a round trip ago.
        self.active_at = clock.now()
        self.awaited_bytes = 0  # Sent, and not yet acknowledged.
        self.on_logged: Callable[[int], None] = lambda _: None

    def cut(self, reason: str) -> None:
        """End the feed with this reason. From any thread."""
        self._refusal = reason
        if tail := self._tail:
            tail.cut(reason)

    def messages(
        self,
        requests: Iterator[pb.FeedRequest],
        check_may_copy: Callable[[], None],
        still_wanted: StillWanted,
    ) -> Iterator[bytes]:
        """Yield a greeting, a full copy if one is needed, and then a batch for each request."""
        identity = self._identity
        follower = self._first.follower
        is_included = identity.state.history.includes(follower.mark)
        if not is_included:
            self._check_may_discard()
        with identity.disk.tails.open(follower.mark.position if is_included else None) as tail:
            self._tail = tail
            if self._refusal:
                raise Unavailable(self._refusal)
            is_copy = not is_included or tail.snapshot is not None
            if is_copy:
                check_may_copy()
                yield from self._copy(tail, still_wanted)
            else:
                yield pb.FeedMessage(leader=identity.greeting(leads=True)).SerializeToString()
                yield from self._skip_to(tail, follower.mark.position)
            for request in requests:
                self._acknowledge(request, tail)
                yield from self._batch(tail, still_wanted)

    def _check_may_discard(self) -> None:
        """Refuse to overwrite a follower whose data comes from another history."""
        follower = self._first.follower
        if not follower.lineage or follower.lineage != self._identity.lineage:
            raise InvalidArgument(
                f"{follower.member.address} holds {follower.mark.position} changes of a history "
                f"that its leader {self._identity.member.address} does not share, so it keeps "
                "them; empty its data folder to have it follow, or stop the leader and let this "
                "folder lead"
            )

    def _copy(self, tail: Tail, still_wanted: StillWanted) -> Iterator[bytes]:
        if not self._first.may_copy:
            raise Unavailable("it needs a full copy, and cannot check with the arbiter who leads")
        version = tail.snapshot.version if tail.snapshot else 1
        self._check_version(version)
        leader = self._identity.greeting(leads=True)
        yield pb.FeedMessage(leader=leader, snapshot_version=version).SerializeToString()
        if tail.snapshot:
            for frame in tail.sections():
                yield from self._encoded(pb.FeedMessage(section=frame.fields), frame)
        if self._is_gated:
            self._gate.wait(tail.position, False, still_wanted)
        yield pb.FeedMessage(ends_snapshot=True).SerializeToString()

    def _skip_to(self, tail: Tail, position: int) -> Iterator[bytes]:
        """Skip the records that the follower has, with empty messages as keepalives."""
        for _ in tail.records(position):
            if clock.now() - self.active_at > _IDLE_SECONDS:
                yield b""
                self.active_at = clock.now()

    def _acknowledge(self, request: pb.FeedRequest, tail: Tail) -> None:
        if request.logged != tail.position:
            raise InvalidArgument(f"logged is {request.logged}, but {tail.position} were sent")
        self.logged = request.logged
        self.on_logged(request.logged)
        self.purged = request.purged
        self.purge_failure = request.purge_failure
        self.awaited_bytes = 0
        self.active_at = clock.now()

    def _batch(self, tail: Tail, still_wanted: StillWanted) -> Iterator[bytes]:
        identity = self._identity
        tail.wait(self._idle_seconds)
        last = self._gated_position(still_wanted) if self._is_gated else identity.disk.logged
        records = tail.records(last)
        for count in itertools.count(1):
            message = pb.FeedMessage()
            if frame := next(records, None):
                if self._first.abilities.format_version < LATEST_VERSION:
                    self._check_version(version_of(frame))
                self.awaited_bytes += len(frame.payload)
                message.record = frame.fields
            is_full = self.awaited_bytes >= _BATCH_BYTES or count >= _BATCH_RECORDS
            if tail.position >= last or (is_full and not self._is_gated):
                self.is_current = message.is_current = tail.position >= last
                message.ends_batch = True
                message.clock = identity.state.now()
            yield from self._encoded(message, frame)
            if message.ends_batch:
                return

    def _gated_position(self, still_wanted: StillWanted) -> int:
        """How far a replica may be fed. It waits until the standby has logged that far."""
        state = self._identity.state
        if state.history.mark.position < self._identity.disk.logged:
            with state.changing:  # Let the change that woke the tail be applied.
                pass
        position = state.history.mark.position
        self._gate.wait(position, False, still_wanted)
        return position

    def _check_version(self, version: int) -> None:
        if version > (known := self._first.abilities.format_version):
            raise InvalidArgument(
                f"the leader's data needs format version {version}, but {self.member.address} "
                f"reads up to {known}; upgrade it"
            )

    def _encoded(self, message: pb.FeedMessage, frame: Frame | None) -> Iterator[bytes]:
        payload = PayloadWriter.of(frame.payload) if frame else PayloadWriter()
        for piece in payload.frames(message):
            yield piece
            self.active_at = clock.now()
