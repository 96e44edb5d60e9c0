"""The memory of calls in progress: counted before it is allocated, and waited for in order.

A call takes from two pools, always in this order, so that no calls wait for each other in a ring:
one for a request that has yet to arrive, and one for the work on it and its answer. Each admits
`--max-bytes-in-flight`, or a larger call alone. Both together stay within the *room* that the
memory rule leaves beside the tables, and a call that alone would not is refused.

A call learns its needs as it goes, also under the shard's locks, where it must not wait. So `take`
never waits. It raises `Crowded`, and `patiently` unwinds the call, queues for all that it needed,
and runs it again. So a call takes memory only before it changes what is stored. It may have made a
table's arrays longer by then, which the next attempt finds done.

A call whose work lacks the room that waiting requests hold lets those pass, and no new request is
admitted until it has had its turn.

Others go past a call whose trainer has stalled. If they need the very room that it holds, its
stream is ended once it has been silent for `_SILENT_SECONDS`, and the trainer sends the call again.

A stream's calls all run on one thread, by which the claim is found. A thread without a claim, as in
recovery, is never refused or kept waiting.

Invariant: the bytes of all claims are within the room, and no table grows into them.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from embank_kernels.errors import ResourceExhausted, Unavailable
from embank_protos.limits import size_text
from embank_server.state.claims import Claim, Pool
from embank_server.state.memory_rule import LEAST_ALLOWANCE, MemoryRule

T = TypeVar("T")
POLL_SECONDS = 0.25  # How soon a waiting call notices that its caller has gone.
_TOO_SMALL_TO_COUNT = 1 << 20  # The rule has room for this much on each stream.
_LARGE = 16 << 20
_SILENT_SECONDS = 2.0


class Crowded(ResourceExhausted):
    """The call would fit, but other calls hold the memory now.

    To code that cannot be run again, such as a snapshot's copying, it is a plain refusal.
    """

    def __init__(self, needed: int) -> None:
        super().__init__("other calls hold the memory that this one needs")
        self.needed = needed


class CallMemory:
    """Thread-safe. `before_large` hears of each large allocation that is about to be made."""

    def __init__(self, rule: MemoryRule, in_tables: Callable[[], int]) -> None:
        self._rule = rule
        self._in_tables = in_tables
        self.excess = 0  # Resident memory beyond the rule's terms. Calls get so much less.
        self.before_large: Callable[[], None] = lambda: None
        self.admissions = 0
        self._claims: dict[int, Claim] = {}  # By thread.
        self._requests = Pool()
        self._work = Pool()
        self.lock = threading.RLock()  # Whoever lets tables grow holds it too.

    @property
    def bytes(self) -> int:
        return self._requests.bytes + self._work.bytes

    @property
    def streams(self) -> int:
        return len(self._claims)

    @property
    def waiting(self) -> int:
        return len(self._requests.queue) + len(self._work.queue)

    @contextlib.contextmanager
    def serving(self, claim: Claim) -> Iterator[None]:
        """Count what this thread takes for the claim, until the block ends."""
        thread = threading.get_ident()
        self._claims[thread] = claim
        try:
            yield
        finally:  # A stream that broke off may get here late, from the garbage collector.
            self.release(claim)
            if self._claims.get(thread) is claim:
                del self._claims[thread]

    def usual_bytes(self) -> int:
        """The most that a call should take where it has a choice."""
        return min(self._rule.bytes_in_flight, self._room() // 2)

    def receive(self, claim: Claim, size: int) -> None:
        """Wait until a request of this size may arrive, or refuse it."""
        self._wait(self._requests, claim, size, is_next=False)

    def take(self, size: int) -> None:
        """Count so many more bytes of work until the call ends. Raises `Crowded`, or refuses."""
        if (claim := self._claims.get(threading.get_ident())) is None:
            return
        needed = claim.in_use + size
        if needed > _TOO_SMALL_TO_COUNT and needed > self._work.held.get(claim, 0):
            with self.lock:
                self._check_possible(claim, needed)
                jumps_queue = self._work.queue and claim not in self._work.held
                if jumps_queue or not self._admit(self._work, claim, needed):
                    raise Crowded(needed)
            self.announce(size)
        claim.in_use = needed

    def check_wanted(self) -> None:
        """Raise if the caller of this thread's call has gone, or the shard is stopping."""
        if claim := self._claims.get(threading.get_ident()):
            claim.still_wanted()

    def announce(self, size: int) -> None:
        """Tell `before_large` if so many bytes, which have been counted, are a large allocation."""
        if size >= _LARGE:
            self.before_large()

    def reuse(self, size: int) -> None:
        """Mark so many of the call's bytes as free for its next `take`. It keeps them meanwhile."""
        if claim := self._claims.get(threading.get_ident()):
            claim.in_use -= size

    def take_briefly(self, size: int) -> None:
        """As `take`, for arrays that are freed before the next `take`."""
        self.take(size)
        self.reuse(size)

    @contextlib.contextmanager
    def already_counted(self) -> Iterator[None]:
        """Suspend counting within `apply`, which must not be refused: `check` took its memory."""
        thread = threading.get_ident()
        claim = self._claims.pop(thread, None)
        try:
            yield
        finally:
            if claim:
                self._claims[thread] = claim

    def leave_room(self, size: int, what: str) -> None:
        """Check that the tables can grow by so much. Raises `Crowded`, or refuses."""
        if self.bytes <= LEAST_ALLOWANCE or not (claim := self._claims.get(threading.get_ident())):
            return
        room = self._room(size)
        unused = max(0, self._work.held.get(claim, 0) - claim.in_use)
        if self.bytes - unused <= room:
            return
        if (own := self._requests.held.get(claim, 0) + claim.in_use) > room:
            raise self._no_room(f"{what} needs {size_text(size)}, and the call", own, room)
        # It waits until it holds the growth as its own. Each retry asks for more, so they end.
        raise Crowded(claim.in_use + max(size, unused + 1))

    def patiently(self, claim: Claim, work: Callable[..., T], *arguments: object) -> T:
        """Run `work`, and again whenever it has been `Crowded` and has waited for its memory."""
        while True:
            try:
                return work(*arguments)
            except Crowded as crowded:
                needed = crowded.needed  # Waiting here would keep the failed attempt's arrays.
            had_its_turn = claim in self._work.held  # It need not wait behind others twice.
            claim.in_use = 0
            self._release(self._work, claim)
            self._wait(self._work, claim, needed, is_next=had_its_turn)

    def release(self, claim: Claim) -> None:
        """Give back all that a call holds, once it has freed its large arrays."""
        claim.in_use = 0
        claim.wire = None
        if claim in self._requests.held:
            self._release(self._requests, claim)
        if claim in self._work.held:
            self._release(self._work, claim)

    def release_request(self, claim: Claim) -> None:
        """Give back the memory of a call's request, and keep that of its answer."""
        if claim in self._requests.held:
            self._release(self._requests, claim)

    def _room(self, growth: int = 0) -> int:
        return self._rule.room_for_calls(self._in_tables() + growth, self.streams, self.excess)

    def _fits(self, size: int) -> bool:
        return size <= LEAST_ALLOWANCE or size <= self._room()

    def _check_possible(self, claim: Claim, size: int) -> None:
        if not self._fits(own := self._requests.held.get(claim, 0) + size):
            raise self._no_room("the call", own, self._room())

    def _admit(self, pool: Pool, claim: Claim, size: int) -> bool:
        limit = self._rule.bytes_in_flight
        if pool is self._requests and pool.bytes:  # They must leave room for the work on them.
            limit = self.usual_bytes()
        if not pool.admits(claim, size, limit):
            return False
        if not self._fits(self.bytes - pool.held.get(claim, 0) + size):
            self._hang_up_on_the_silent()
            if self._work.queue and self._work.queue[0] is claim and not claim.lacks_room:
                claim.lacks_room = True
                self._wake()
            return False
        pool.set(claim, size)
        self.admissions += 1
        return True

    def _wait(self, pool: Pool, claim: Claim, size: int, is_next: bool) -> None:
        with self.lock:
            self._check_possible(claim, size)
            pool.queue.insert(0 if is_next else len(pool.queue), claim)
        try:
            while not self._try_turn(pool, claim, size):
                claim.turn.wait(POLL_SECONDS)
                claim.still_wanted()
        finally:
            with self.lock:
                pool.queue.remove(claim)
                claim.lacks_room = False
                self._wake()
        self.announce(size)

    def _try_turn(self, pool: Pool, claim: Claim, size: int) -> bool:
        with self.lock:
            claim.turn.clear()
            if not self._may_try(pool, claim):
                return False
            self._check_possible(claim, size)  # The tables may have grown.
            if self._admit(pool, claim, size):
                return True
            if pool.queue[0] is not claim and not pool.held:
                # It cannot pass, and holds a request that the first in the queue waits to see gone.
                raise Unavailable("other calls hold the memory that this one needs")
            return False

    def _may_try(self, pool: Pool, claim: Claim) -> bool:
        """Queues are first in, first out. The exception is when the first call for work lacks room.

        Then no new request is admitted, and calls that hold a request may pass it, which frees that
        room.
        """
        is_draining = bool(self._work.queue) and self._work.queue[0].lacks_room
        if pool is self._requests:
            return pool.queue[0] is claim and not is_draining
        return pool.queue[0] is claim or (is_draining and claim in self._requests.held)

    def _hang_up_on_the_silent(self) -> None:
        for claim in [*self._requests.held, *self._work.held]:
            if claim.seconds_on_wire()[1] > _SILENT_SECONDS:
                claim.hang_up()

    def _release(self, pool: Pool, claim: Claim) -> None:
        with self.lock:
            pool.set(claim, 0)
            self._wake()

    def _wake(self) -> None:
        for pool in (self._work, self._requests):
            if pool.queue:
                pool.queue[0].turn.set()
        if self._work.queue and self._work.queue[0].lacks_room:
            for claim in self._requests.held:
                claim.turn.set()

    def _no_room(self, what: str, size: int, room: int) -> ResourceExhausted:
        advice = "raise --memory-limit or --max-bytes-in-flight"
        if room < self._rule.limit + self._rule.allowance - self._in_tables():
            advice = f"give the shard more memory, which {self.streams} open streams share"
        return ResourceExhausted(
            f"{what} needs {size_text(size)} of memory on this shard, but only {size_text(room)} "
            f"is left for calls; send smaller batches, or {advice}"
        )
