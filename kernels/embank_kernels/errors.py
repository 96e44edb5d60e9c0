"""Every error that embank raises on purpose."""

from typing import Any, Protocol


class UnfinishedPush(Protocol):
    """A push that failed after it was sent, so some shards may hold it."""

    def retry(self) -> None: ...

    def abandon(self) -> None: ...


class Error(Exception):
    """The base of embank's errors.

    A push is atomic on each shard, but not across shards. When one fails after the client's own
    checks, later pushes are refused until `retry()` succeeds or `abandon()` is called.

    Attributes:
        applied_shards: The shards that are known to have applied the push that failed.
    """

    applied_shards: tuple[int, ...] = ()
    _push: UnfinishedPush | None = None

    def retry(self) -> None:
        """Finish the push that failed. A shard that has applied it does not apply it again.

        Pushes that `push_async` had queued behind it are then sent in order.

        Raises:
            InvalidArgument: This error left no push unfinished in this process, or the push has
                been abandoned.
            Error: The push failed again. It can still be retried or abandoned.
        """
        self._unfinished_push().retry()

    def abandon(self) -> None:
        """Give up the push that failed, and those queued behind it. Shards that have it keep it.

        Raises:
            InvalidArgument: This error left no push unfinished in this process.
        """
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
    """The table, parameter or file does not exist, or the table has been dropped."""


class AlreadyExists(Error):
    """The name is taken: by a table that differs, or by any table if `exist_ok` is false."""


class ResourceExhausted(Error):
    """A limit on memory, disk or size would be passed.

    The shard that refused has changed nothing, but others may have applied their part of a push.
    Make room and call `retry()`, or call `abandon()`.
    """


class Unavailable(Error):
    """A shard or a device cannot be reached or used.

    The client has already retried an unreachable shard for the `timeout` given to `connect`. After
    a push, `retry()` is safe: no shard applies it twice.
    """


class OutcomeUnknown(Unavailable):
    """A shard has forgotten this client, so it cannot tell whether a retried call was applied.

    It does not apply the retry. A shard remembers its `--max-clients` most recently active clients.
    """


class Unauthenticated(Error):
    """The token or certificate is missing or wrong."""


class PermissionDenied(Error):
    """The token may only read, or another client has taken this rank of a `Sync` table."""


class StepTimeout(Error):
    """Some ranks did not push to a `Sync` table within its `timeout`. The message names them.

    Nothing is discarded, and `retry()` waits again.
    """


class DataLoss(Error):
    """A shard or a file lacks data that it once held.

    Either a file is damaged, or a shard came back empty or from older data. In that case connect
    again, then load a checkpoint or drop the tables.
    """


class Internal(Error):
    """A fault in embank itself. The shard's output has the traceback."""


def about(subject: str, error: Error) -> Error:
    """The same error, with the thing it concerns in front of its message."""
    error.args = (f"{subject}: {error}",)
    return error
