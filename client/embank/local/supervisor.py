"""Starting a shard again when it ends, on its addresses and its data folder.

The first restart waits `least_pause`. The pause before each further one doubles, until the shard
has served for a while. A shard that serves in between is never given up, since trainers make
progress. One that fails several starts in a row is, and so is one whose fault waiting cannot mend.
"""

import enum
import time
from collections.abc import Callable

from embank.local.process import ShardProcess
from embank_kernels.errors import DataLoss, Error, InvalidArgument, Unavailable, about

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 4.0  # Well within a trainer's timeout.
_STABLE_SECONDS = 30.0
_MOST_FAILED_STARTS = 5
_LASTING_FAULTS = (DataLoss, InvalidArgument)  # A damaged folder, or that of another shard.


class _Phase(enum.Enum):
    SERVING = enum.auto()
    PAUSING = enum.auto()
    STARTING = enum.auto()


class Supervisor:
    """Restarts one shard process, which serves at the start. `say` gets a line at each event."""

    def __init__(
        self, process: ShardProcess, say: Callable[[str], None], least_pause: float = 0.0
    ) -> None:
        self._process = process
        self._say = say
        self._least_pause = least_pause
        self._phase = _Phase.SERVING
        self._serving_since = time.monotonic()
        self._next_pause = 0.0
        self._start_at = 0.0
        self._failed_starts = 0

    def poll(self) -> None:
        """Do what is due, without waiting for the shard.

        Raises:
            Error: The shard cannot be started again. The type and the message say why.
        """
        if self._phase is _Phase.SERVING and (ending := self._process.ending()):
            if time.monotonic() - self._serving_since > _STABLE_SECONDS:
                self._next_pause = 0.0
            self._pause(ending)
        try:
            if self._phase is _Phase.PAUSING and time.monotonic() >= self._start_at:
                self._process.restart()
                self._phase = _Phase.STARTING
            if self._phase is _Phase.STARTING and self._process.read_report(wait=False):
                self._serving()
        except OSError as error:
            self._failed(Unavailable(f"{self._process.name} got no process: {error}"))
        except Error as error:
            self._failed(error)

    def _serving(self) -> None:
        process = self._process
        self._phase = _Phase.SERVING
        self._serving_since = time.monotonic()
        self._failed_starts = 0
        self._say(f"{process.name} is back: {process.address}, pid {process.pid}")

    def _failed(self, error: Error) -> None:
        self._failed_starts += 1
        if isinstance(error, _LASTING_FAULTS):
            raise about("the cluster stops, since a shard cannot start again", error) from None
        if self._failed_starts == _MOST_FAILED_STARTS:
            reason = f"the cluster stops, since {_MOST_FAILED_STARTS} starts in a row failed"
            raise about(reason, error) from None
        self._pause(str(error))

    def _pause(self, cause: str) -> None:
        pause = max(self._next_pause, self._least_pause)
        self._next_pause = min(max(2 * pause, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
        self._phase = _Phase.PAUSING
        self._start_at = time.monotonic() + pause
        self._say(f"{cause}; starting it again" + (f" in {pause:g} s" if pause else ""))
