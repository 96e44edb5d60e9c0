"""Every error that embank raises on purpose."""

from typing import Any, Protocol


class UnfinishedPush(Protocol):
    """A push that failed after it was sent, so some shards may hold it."""

    def retry(self) -> None: ...

    def abandon(self) -> None: ...


class Error(Exception):
    """The base of embank's errors.

    When a push fails after the client's own checks, `applied_shards` lists the shards known to have
    applied it, and later pushes are refused until `retry()` succeeds or `abandon()` is called.
    """

    applied_shards: tuple[int, ...] = ()
    _push: UnfinishedPush | None = None

    def retry(self) -> None:
        """Finish the push that failed. A shard that has applied it does not apply it again."""
        self._unfinished_push().retry()

    def abandon(self) -> None:
        """Give up the push that failed. Shards that have applied it keep it."""
        self._unfinished_push().abandon()

    def _unfinished_push(self) -> UnfinishedPush:
        if self._push is None:
            raise InvalidArgument("this error left no push unfinished: make the call again instead")
        return self._push

    def __reduce__(self) -> tuple[Any, ...]:
        # The push belongs to one process's connections, so it stays behind.
        return type(self), self.args, {"applied_shards": self.applied_shards}


class InvalidArgument(Error, ValueError):
    """The input is wrong. The message names the thing, its value and what would be right."""


class NotFound(Error):
    """The table, parameter or file does not exist."""


class AlreadyExists(Error):
    """A table of that name exists, and differs or was not expected."""


class ResourceExhausted(Error):
    """A limit on memory, disk or size would be passed."""


class Unavailable(Error):
    """A shard or a device cannot be reached or used."""


class OutcomeUnknown(Unavailable):
    """A shard has forgotten this client, so it cannot tell whether a retried call was applied."""


class Unauthenticated(Error):
    """The token or certificate is missing or wrong."""


class PermissionDenied(Error):
    """The caller may not make this change."""


class StepTimeout(Error):
    """Some ranks did not push to a `Sync` table in time."""


class DataLoss(Error):
    """A shard or a file lacks data that it once held."""


class Internal(Error):
    """A fault in embank itself. The shard's output has the traceback."""


def about(subject: str, error: Error) -> Error:
    """The same error, with the thing it concerns in front of its message."""
    error.args = (f"{subject}: {error}",)
    return error
