"""Taking one feed from a leader, on a thread of its own, until it breaks.

Each record is prepared, checked, logged, acknowledged and applied, with the leader's stamps. So the
follower's rows, client numbers and held gradients are the leader's, to the bit.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator

from embank_kernels.errors import Error, InvalidArgument
from embank_protos.v1 import members_pb2 as pb
from embank_server.disk.frames import Frame
from embank_server.disk.recovery import Interrupted, checked_record
from embank_server.members import clock
from embank_server.members.identity import Identity
from embank_server.members.link import FeedMethod, Link

_BUSY_SHARE = 0.05  # Of a processor. A thread that waits for a stalled disk uses none.
_ANSWERS_A_LAG = 4  # A replica's lag reaches twice the time that an idle leader takes.
_logger = logging.getLogger(__name__)


class Follower:
    """Making one opens the feed, and starts its thread.

    `on_copy` is called before a full copy replaces the state. `on_current` is called whenever the
    follower has caught up, with the time at which it asked for that batch.
    """

    def __init__(
        self,
        identity: Identity,
        link: Link,
        method: FeedMethod,
        may_copy: bool,
        on_copy: Callable[[], None] = lambda: None,
        on_current: Callable[[float], None] = lambda _: None,
    ) -> None:
        self._identity = identity
        self._on_copy = on_copy
        self._on_current = on_current
        self._address = link.address
        self._stream = link.open_feed(method)
        self._asked_at = 0.0
        self._is_working = False  # On a record.
        self._sampled = (clock.now(), time.process_time())
        self.leader = pb.Greeting()
        self.note = f"it is asking {link.address} for its changes"
        self.failure: str | None = None
        self.has_copied = False  # Or has tried to.
        self.has_been_current = False
        first = pb.FeedRequest(follower=identity.greeting(), abilities=identity.abilities())
        first.may_copy = may_copy
        if method == "Replicate":
            first.idle_seconds = identity.config.max_lag / _ANSWERS_A_LAG
        self._stream.send(first)
        self._thread = threading.Thread(target=self._run, name="embank-follow", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def silent_seconds(self) -> float:
        return self._stream.silent_seconds()

    def is_busy(self) -> bool:
        """Whether it is working on a record, and has used CPU time since the last call."""
        then, used_then = self._sampled
        moment = clock.now()
        used = time.process_time()
        self._sampled = (moment, used)
        return self._is_working and used - used_then > _BUSY_SHARE * (moment - then)

    def stop(self) -> None:
        """When this returns, all that it acknowledged is applied, and nothing more will be."""
        self._stream.close()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._begin()
            self._ask()
            while True:
                self._take(*self._stream.receive())
        except Interrupted:
            self.failure = "the shard is stopping"
        except (Error, OSError) as error:
            self.failure = f"it cannot follow {self._address}: {error}"
        except Exception as error:
            _logger.exception("following %s failed", self._address)
            self.failure = f"it cannot follow {self._address}: {type(error).__name__}: {error}"
        finally:
            self._stream.close()

    def _begin(self) -> None:
        identity = self._identity
        message, _ = self._stream.receive()
        leader = message.leader
        identity.check_same_shard(leader)
        if identity.is_of_earlier_term(leader):
            raise InvalidArgument(f"it leads in term {leader.term}, and this is {identity.term}")
        self.leader = leader
        if message.snapshot_version:
            self.note = f"it is making a full copy of {self._address}"
            _logger.info("making a full copy of %s", self._address)
            self.has_copied = True
            self._on_copy()
            identity.disk.replace(self._sections(), message.snapshot_version)
            identity.counts.full_copies += 1
        identity.disk.name_cluster(leader.cluster)
        identity.acquaintance.set(lineage=leader.lineage, term=leader.term)
        self.note = f"it is catching up with {self._address}"
        _logger.info("following %s from change %d", self._address, identity.disk.logged)

    def _sections(self) -> Iterator[Frame]:
        while True:
            message, payload = self._stream.receive()
            if message.ends_snapshot:
                return
            if message.section:
                yield Frame(message.section, payload)

    def _ask(self) -> None:
        """Acknowledge all that is logged, which asks the leader for the next batch."""
        disk = self._identity.disk
        self._asked_at = clock.now()
        request = pb.FeedRequest(logged=disk.logged, purged=disk.purged())
        request.purge_failure = disk.purge_failure
        self._stream.send(request)

    def _take(self, message: pb.FeedMessage, payload: memoryview) -> None:
        state = self._identity.state
        asked_at = self._asked_at
        if message.record:
            record = checked_record(Frame(message.record, payload))
            if record.position != (due := state.history.mark.position + 1):
                raise InvalidArgument(f"it sent change {record.position}, and {due} was due")
            if record.time > state.now():
                state.start_clock(record.time)
            self._is_working = True
            try:
                self._identity.shard.follow(record, self._ask if message.ends_batch else _nothing)
            finally:
                self._is_working = False
        elif message.ends_batch:
            self._ask()
            state.start_clock(message.clock)
        if message.is_current:
            self.has_been_current = True
            self._on_current(asked_at)


def _nothing() -> None:
    pass
