"""When a follower whose feed has broken may ask for another."""

from embank_server.members import clock
from embank_server.members.follower import Follower

_FIRST_SECONDS = 0.05
_MOST_SECONDS = 1.0
_MOST_SECONDS_AFTER_A_COPY = 60.0


class Retries:
    """Backs off exponentially while feeds end before they catch up."""

    def __init__(self) -> None:
        self._pause = 0.0
        self._due_at = 0.0

    def is_due(self) -> bool:
        return clock.now() >= self._due_at

    def ended(self, follower: Follower) -> None:
        if follower.has_been_current:
            self._pause = 0.0
        else:  # A full copy that fails again and again would keep the leader's disk busy.
            most = _MOST_SECONDS_AFTER_A_COPY if follower.has_copied else _MOST_SECONDS
            self._pause = min(max(2 * self._pause, _FIRST_SECONDS), most)
        self._due_at = clock.now() + self._pause
