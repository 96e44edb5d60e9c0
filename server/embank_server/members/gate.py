"""Where each answer waits until the standby has logged the changes that it rests on.

A gate lasts for one time of leading. A call takes it before it reads anything and passes it just
before its answer leaves, so no call is answered across a change of leader.

With a standby, an answer also needs the lease: a heartbeat that was sent lately and acknowledged.
The standby does not take over before that has run out, so a leader that has been replaced without
knowing it serves no old rows.

Invariant: `wait` is given a position that was read before it looks at the gate. So whoever calls
`require_standby`, and then reads the shard's position, knows that no later one passes unlogged.
"""

import enum
import threading

from embank_kernels.errors import Unavailable
from embank_server.members import clock
from embank_server.state.call_memory import POLL_SECONDS
from embank_server.state.claims import StillWanted


class Hold(enum.IntEnum):
    """What waits for a standby to be in the record."""

    NOTHING = 0
    CHANGES = 1
    ALL = 2


class Gate:
    def __init__(self, hold: Hold = Hold.NOTHING) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._refusal: str | None = None
        self.hold = hold
        self._has_standby = False
        self.logged = 0  # By the standby.
        self._lease_end = 0.0

    def wait(self, position: int, is_change: bool, still_wanted: StillWanted) -> None:
        """Block until an answer that rests on this position may leave, or raise once closed."""
        while not self._lets_pass(position, is_change):
            with self._changed:
                if not self._lets_pass(position, is_change):
                    self._changed.wait(POLL_SECONDS)
            still_wanted()

    def check_open(self) -> None:
        if self._refusal:
            raise Unavailable(self._refusal)

    def require_standby(self, logged: int, lease_end: float) -> None:
        """From now on, answers wait for the standby's log and need its lease."""
        self.logged = logged
        self._lease_end = lease_end
        self._has_standby = True

    def go_alone(self, hold: Hold) -> None:
        """Stop waiting for a standby, once the record names none and no late swap can."""
        with self._changed:
            self.hold = hold
            self._has_standby = False
            self._changed.notify_all()

    def lift_hold(self) -> None:
        with self._changed:
            self.hold = Hold.NOTHING
            self._changed.notify_all()

    def note_logged(self, position: int) -> None:
        with self._changed:
            self.logged = max(self.logged, position)
            self._changed.notify_all()

    def extend_lease(self, end: float) -> None:
        with self._changed:
            had_run_out = self._lease_end <= clock.now()
            self._lease_end = max(self._lease_end, end)
            if had_run_out:
                self._changed.notify_all()

    def close(self, refusal: str) -> None:
        """Refuse every answer from now on."""
        with self._changed:
            self._refusal = refusal
            self._changed.notify_all()

    def _lets_pass(self, position: int, is_change: bool) -> bool:
        has_standby = self._has_standby  # Before the hold, which `go_alone` sets first.
        if self._refusal:
            raise Unavailable(self._refusal)
        if self.hold and (is_change or self.hold is Hold.ALL):
            return False
        return not has_standby or (position <= self.logged and clock.now() < self._lease_end)
