"""How a long transfer tells its caller how far it has come."""

from collections.abc import Callable
from typing import TypeAlias

from embank_kernels.errors import InvalidArgument

# Called on the caller's thread with an activity such as "saving", the bytes done, and the total.
Progress: TypeAlias = Callable[[str, int, int], object]


class Meter:
    """One activity. Its total may be an estimate, which the last report corrects."""

    def __init__(self, progress: Progress | None, activity: str, total: int) -> None:
        self._progress = progress
        self._activity = activity
        self._done = 0
        self._total = total
        if progress is not None and not callable(progress):
            raise InvalidArgument(
                f"progress is {progress!r}, but must be a function of (activity, done, total)"
            )
        self.advance(0)

    def advance(self, size: int) -> None:
        self._done += size
        self._total = max(self._total, self._done)
        if self._progress is not None:
            self._progress(self._activity, self._done, self._total)

    def finish(self) -> None:
        if self._done < self._total:
            self._total = self._done
            self.advance(0)
