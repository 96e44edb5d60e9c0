"""For a follower whose feed has broken: when to ask again, and telling the operator why."""

import logging

from embank_server.members import clock
from embank_server.members.follower import Follower

_FIRST_SECONDS = 0.05
_MOST_SECONDS = 1.0
_MOST_SECONDS_AFTER_A_COPY = 60.0
_QUIET_SECONDS = 30.0
_logger = logging.getLogger(__name__)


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


class Notes:
    """What a member waits for. Each is logged, but not again soon."""

    def __init__(self) -> None:
        self.latest = "it is starting"
        self._logged_at: dict[str, float] = {}

    def say(self, note: str) -> None:
        moment = clock.now()
        self.latest = note
        recent = moment - _QUIET_SECONDS
        self._logged_at = {text: at for text, at in self._logged_at.items() if at > recent}
        if note not in self._logged_at:
            self._logged_at[note] = moment
            _logger.warning("%s", note)
