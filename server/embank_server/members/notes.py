"""Telling the operator what a member is waiting for, without flooding the log."""

import logging

from embank_server.members import clock

_QUIET_SECONDS = 30.0
_logger = logging.getLogger(__name__)


class Notes:
    """Keeps the latest note, and logs each one unless it was logged a short while ago."""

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
