"""A standby's promise not to take over, which each heartbeat renews."""

import threading

from embank_server.members import clock


class Promise:
    """Thread-safe. A process starts out bound, since its predecessor may have made a promise.

    Invariant: no heartbeat is acknowledged between `withdraw` and `resume`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._renewed_at = clock.now()
        self._is_withdrawn = False

    @property
    def silence(self) -> float:
        """The seconds since the promise was last renewed."""
        return clock.now() - self._renewed_at

    def renew(self) -> bool:
        """Renew it for a heartbeat, unless it is withdrawn. Returns whether it was renewed."""
        with self._lock:
            if not self._is_withdrawn:
                self._renewed_at = clock.now()
            return not self._is_withdrawn

    def withdraw(self, after_silence: float = 0.0) -> bool:
        """Withdraw it and return True, unless a heartbeat has come within so many seconds."""
        with self._lock:
            self._is_withdrawn = self._is_withdrawn or self.silence >= after_silence
            return self._is_withdrawn

    def resume(self) -> None:
        with self._lock:
            self._is_withdrawn = False

    def begin_anew(self) -> None:
        """For a member that has stopped leading."""
        with self._lock:
            self._is_withdrawn = False
            self._renewed_at = clock.now()
