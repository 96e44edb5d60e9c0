"""`connect`, and the client that it returns."""

import itertools
import os
from collections.abc import Iterable
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self

from embank.changes.gradient import Gradient, table_gradient_of
from embank.files.atomic import PathLike
from embank.files.checkpoint.load import load
from embank.files.checkpoint.save import save
from embank.files.progress import Progress
from embank.lookups.query import Lookup, Query, prepared_query_of, round_trip
from embank.lookups.sparse_softmax import remote_softmax
from embank.parameter import Parameter, parameter_spec, value_chunk
from embank.rpc.settings import read_settings
from embank.rpc.tls import TLS
from embank.session import Session
from embank.table import Table
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank_kernels.checks import as_flag
from embank_kernels.dtypes import float_type
from embank_kernels.errors import InvalidArgument
from embank_kernels.init import Init, Normal
from embank_kernels.optim.optimizer import Optimizer, trace
from embank_kernels.sparse.arrays import Coo, Csr
from embank_protos.codecs.modes import Mode
from embank_protos.spec import TableSpec, default_seed

_NORMAL = Normal()


def connect(
    addresses: str | Iterable[str] | None = None,
    *,
    timeout: float = 60.0,
    rank: int | None = None,
    token: str | None = None,
    tls: TLS | bool | None = None,
) -> "Client":
    """Wait for the shards at `addresses`, and check that they are one whole cluster.

    `addresses` is a list or a comma-separated string, in any order. `timeout` bounds the seconds
    without word from a shard, in this and every later call. `rank` is for `Sync` tables. The
    defaults are `$EMBANK_ADDRESSES`, `$RANK`, `$EMBANK_TOKEN`, and for `tls` the files
    `$EMBANK_TLS_CA`, `$EMBANK_TLS_CERT` and `$EMBANK_TLS_KEY`.
    """
    return Client(Session(read_settings(addresses, timeout, rank, token, tls)))


class Client:
    """From `connect`. Thread-safe; in a forked child it connects again, as a new client."""

    def __init__(self, session: Session) -> None:
        self._session, self._catalog = session, Catalog(session)
        self._turns = itertools.count(os.getpid())  # So that trainers start at different shards.

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._session.close(clean=kind is None)

    def close(self) -> None:
        """Wait for pending pushes, leave the `Sync` tables pushed to, and disconnect."""
        self._session.close(clean=True)

    def create_table(
        self,
        name: str,
        *,
        dim: int,
        optimizer: Optimizer | None,
        rows: int | None = None,
        init: Init = _NORMAL,
        seed: int | None = None,
        dtype: Any = "float32",
        master_weights: bool = True,
        update: Mode | None = None,
        exist_ok: bool = True,
        admit_after: int | None = None,
        max_rows: int | None = None,
        expire_after: float | None = None,
        unknown: str = "init",
    ) -> Table:
        """Create a table, or open the one of that name if it was created with equal arguments.

        Every trainer may call this at once. `optimizer=None` makes a frozen table, and `seed=None`
        derives a seed from the name. `update` sets the mode of a new or an existing table; `None`
        leaves it, which for a new one is `Async()`. With `rows=None` any int64 is an id, and the
        last four arguments apply.
        """
        spec = TableSpec(
            name=name,
            dim=dim,
            rows=rows,
            dtype=float_type(dtype),
            master_weights=master_weights,
            init=init,
            seed=default_seed(name) if seed is None else seed,
            rule=None if optimizer is None else trace(optimizer),
            admit_after=admit_after,
            max_rows=max_rows,
            expire_after=expire_after,
            unknown=unknown,
        )
        return Table(self._session, self._catalog.create(spec, update, exist_ok, None))

    def create_parameter(
        self, name: str, value: Any, *, optimizer: Optimizer | None, update: Mode | None = None
    ) -> Parameter:
        """Create a dense array that is spread over the shards, or open an equal one.

        Every trainer may call this at once, and the first one's `value` wins.
        """
        spec = parameter_spec(name, value, None if optimizer is None else trace(optimizer))
        chunk = value_chunk(spec, value)
        ref = self._catalog.create(
            spec, update, True, lambda new: bulk.write(self._session, new, chunk)
        )
        return Parameter(self._session, ref)

    def table(self, name: str) -> Table:
        """Open a table. Its optimizer's class is not needed."""
        ref = self._catalog.open(name)
        if ref.spec.parameter_shape is not None:
            raise InvalidArgument(f'"{name}" is a parameter; open it with client.parameter')
        return Table(self._session, ref)

    def parameter(self, name: str) -> Parameter:
        """Open a parameter."""
        ref = self._catalog.open(name)
        if ref.spec.parameter_shape is None:
            raise InvalidArgument(f'"{name}" is a table; open it with client.table')
        return Parameter(self._session, ref)

    def tables(self) -> list[str]:
        """The names of the tables, sorted."""
        return self._catalog.names(parameters=False)

    def parameters(self) -> list[str]:
        """The names of the parameters, sorted."""
        return self._catalog.names(parameters=True)

    def drop_table(self, name: str) -> None:
        """Remove a table or a parameter, and free its memory."""
        self._catalog.drop(name)

    def lookup(self, *queries: Query) -> list[Lookup]:
        """Many lookups in one round trip. They see every push that has returned."""
        return round_trip(self._session, map(prepared_query_of, queries))()

    def lookup_async(self, *queries: Query) -> Future[list[Lookup]]:
        """As `lookup`, in the background. With too many in flight, it waits for one to finish."""
        run = round_trip(self._session, map(prepared_query_of, queries))
        return self._session.in_background(run)

    def push(self, *gradients: Gradient) -> None:
        """Make one update of each table, on the sum of its gradients, and wait until it is applied.

        A push is applied exactly once, and is atomic on each shard but not across shards. If the
        client's own checks refuse it, no shard has changed. After any other failure, call `retry()`
        or `abandon()` on the error.
        """
        self._session.queue.push(self._session.prepare_push(map(table_gradient_of, gradients)))

    def push_async(self, *gradients: Gradient) -> Future[None]:
        """As `push`, in the background and in order. With too many in flight, it waits for one.

        Pushes queued behind one that fails go with its `retry()`, or end with its `abandon()`.
        """
        queue = self._session.queue
        return queue.push_async(self._session.prepare_push(map(table_gradient_of, gradients)))

    def flush(self) -> None:
        """Wait for all pushes, and raise the error of one that is unfinished."""
        self._session.queue.flush()

    def save(
        self,
        path: PathLike,
        *,
        tables: Iterable[str | Table | Parameter] | None = None,
        extra: bytes | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Write tables and parameters, all by default, to a folder on this machine's disk.

        The folder's former checkpoint is replaced in one atomic step, `extra` included, and stays
        whole if this fails. This client's pushes are flushed first. While others train, each row
        agrees with its optimizer state, and no more is promised. `progress(activity, done, total)`
        is told of the bytes.
        """
        save(self._session, path, tables, extra, progress)

    def load(
        self,
        path: PathLike,
        *,
        tables: Iterable[str | Table | Parameter] | None = None,
        allow_eviction: bool = False,
        progress: Progress | None = None,
    ) -> bytes | None:
        """Replace tables and parameters with those of a checkpoint, and return its `extra`.

        The files and the shards' room are checked before anything changes. After a later failure,
        load again. Open tables go on with the loaded rows, and keep an update mode that was set.
        `allow_eviction` accepts the loss of rows beyond a shard's share of `max_rows`.
        """
        return load(
            self._session, path, tables, as_flag("allow_eviction", allow_eviction), progress
        )

    def sparse_softmax(self, x: Any, axis: int = -1, log: bool = False) -> Coo | Csr:
        """The softmax of a sparse array's stored entries along an axis, computed on a shard."""
        return remote_softmax(self._session.cluster, next(self._turns), x, None, axis, log)

    def sparse_softmax_backward(
        self, y: Any, dy: Any, axis: int = -1, log: bool = False
    ) -> Coo | Csr:
        """The gradient of `sparse_softmax`'s input, given its result `y` and `y`'s gradient."""
        if dy is None:
            raise InvalidArgument("dy is None, but must be a sparse or a dense array")
        return remote_softmax(self._session.cluster, next(self._turns), y, dy, axis, log)


def session_of(client: Client) -> Session:
    """Unwrap a `Client`. Its catalog has no state of its own, and is `Catalog(session)`."""
    return client._session  # noqa: SLF001
