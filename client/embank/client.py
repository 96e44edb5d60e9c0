"""`connect`, and the client that it returns."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Literal, Self

from numpy.typing import ArrayLike, DTypeLike

from embank.changes.ending import seconds_to_close
from embank.changes.gradient import FeatureGradient, Gradient, parts_of
from embank.files.atomic import PathLike
from embank.files.checkpoint.load import load
from embank.files.checkpoint.overrides import Overrides
from embank.files.checkpoint.save import save
from embank.files.interchange.importing import import_rows
from embank.files.interchange.options import Options
from embank.files.progress import Progress
from embank.lookups.query import Lookup, Query, prepared_query_of
from embank.lookups.round_trip import round_trip
from embank.lookups.sparse_softmax import SparseLike, remote_softmax
from embank.parameter import Parameter, parameter_spec, value_chunk
from embank.rpc.deadline import Deadline
from embank.rpc.settings import read_settings
from embank.rpc.ticket import Ticket
from embank.rpc.tls import TLS
from embank.session import Session, session_for
from embank.sharding.out_of_memory import explains_out_of_memory
from embank.table import Table
from embank.tables import bulk
from embank.tables.catalog import Catalog
from embank_kernels.checks import as_flag
from embank_kernels.dtypes import table_type
from embank_kernels.errors import InvalidArgument
from embank_kernels.init import Init, Normal
from embank_kernels.optim.optimizer import Optimizer, trace
from embank_kernels.sparse.arrays import Coo, Csr
from embank_kernels.spellings import read_addresses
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
    namespace: str | None = None,
) -> "Client":
    """Wait for the shards, and check that they are one whole cluster.

    Args:
        addresses: Every shard's `HOST:PORT` in any order, as a list, or as a string split by
            commas or spaces. A host alone has port 7070. Of a shard with a standby, give both
            members or either. To only read, give the shards' replicas instead. Defaults to
            `$EMBANK_ADDRESSES`.
        timeout: The most seconds to wait without word from a shard, in this and every later call.
            Time that a shard spends working on a call does not count, nor a pause of this process.
        rank: This trainer's rank, which `Sync` tables need. Defaults to `$RANK`.
        token: The shards' access token. Defaults to `$EMBANK_TOKEN`.
        tls: A `TLS`, `True` to trust the public authorities, or `False` for no TLS. Defaults to the
            files `$EMBANK_TLS_CA`, `$EMBANK_TLS_CERT` and `$EMBANK_TLS_KEY`, if any is set.
        namespace: The client sees only the tables under `namespace/`, by their short names, so runs
            can share a cluster. Defaults to `$EMBANK_NAMESPACE`, and `""` is the whole cluster.

    Returns:
        A client. Close it, or use it in a `with` block.

    Raises:
        InvalidArgument: An argument is malformed, or a shard is missing from `addresses`, is listed
            twice or belongs to another cluster.
        Unavailable: A shard gave no answer within `timeout`.
        Unauthenticated: The token or a certificate is missing or wrong.
    """
    return Client(Session(read_settings(addresses, timeout, rank, token, tls, namespace)))


class Client:
    """A connection to a cluster, from `connect`.

    It is thread-safe. In a forked child it connects again, as a new client. One that is never
    closed disconnects when it has been collected, with its tables and pending futures.

    A client and its tables can be pickled. In another process they share one new connection, which
    has no rank. A token goes along only through `multiprocessing`, and is otherwise taken from
    `$EMBANK_TOKEN`.

    Besides the errors that each method lists, any call that reaches the shards, on a client or on
    its tables, may raise `Unavailable` (a shard is silent, or the client is closed), `DataLoss` (a
    shard has lost data), `ResourceExhausted` (a limit), `Unauthenticated`, `PermissionDenied` (a
    change with a read-only token) or `Internal`.
    """

    def __init__(self, session: Session, *, is_unpickled: bool = False) -> None:
        self._session = session
        self._is_unpickled = is_unpickled
        if is_unpickled:
            session.unpickled_clients.add(self)
        self._catalog = Catalog(session)
        self._turns = itertools.count(os.getpid())  # So that trainers start at different shards.

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._session.ticket,)

    @property
    def namespace(self) -> str | None:
        """The namespace that it works in, or `None` if it sees the whole cluster."""
        return self._session.settings.namespace.name or None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._close(clean=kind is None)

    def close(self) -> None:
        """Wait for pending pushes, leave the `Sync` tables pushed to, and disconnect.

        A `with` block does this too. If an exception ends the block, it only disconnects. While
        an exception is being handled, as in `finally`, pending pushes get 10 seconds at most, or 1
        after Ctrl-C, and are then given up with a warning.

        An unpickled client that shares its connection with another only waits for pending pushes.

        Raises:
            Error: A `push_async` failed, and `flush` has not raised its error yet. The client is
                closed all the same.
        """
        self._close(clean=True, seconds=seconds_to_close(self._session.settings.timeout))

    def _close(self, clean: bool, seconds: float | None = None) -> None:
        session = self._session
        session.unpickled_clients.discard(self)
        is_last = session.settings.is_from_a_pickle and not session.unpickled_clients
        if is_last or not self._is_unpickled:
            session.close(clean, seconds)
        elif clean:
            session.wait_for_pushes(seconds)

    def create_table(
        self,
        name: str,
        *,
        dim: int,
        optimizer: Optimizer | None,
        rows: int | None = None,
        init: Init = _NORMAL,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        master_weights: bool = True,
        update: Mode | None = None,
        exist_ok: bool = True,
        admit_after: int | None = None,
        max_rows: int | None = None,
        expire_after: float | None = None,
        unknown: Literal["init", "zeros"] = "init",
        shards: int | Literal["auto"] | None = None,
        storage: Literal["memory", "disk", "host"] = "memory",
    ) -> Table:
        """Create a table, or open the one of that name if it was created with equal arguments.

        Every trainer may call this at once. `admit_after`, `max_rows`, `expire_after` and `unknown`
        are for tables without `rows`.

        Args:
            name: 1 to 128 letters, digits and `_ . - /`, counting any `namespace/`.
            dim: The width of a row, from 1 to 65,536.
            optimizer: The update rule, from `embank.optim`. `None` makes a frozen table.
            rows: The ids are 0 to `rows - 1`, and all rows are stored at once. With `None` any
                int64 is an id, and its row is stored by the first push or write that holds it.
            init: A row's first value, from `embank.init`.
            seed: The seed of `init`. `None` derives one from `name`, whatever the namespace.
            dtype: float32, float64, float16 or bfloat16, by name or as a NumPy or PyTorch type. A
                frozen table may be int8: a byte a value, with a scale and an offset for each row,
                read as float32.
            master_weights: Whether half-precision rows are updated in a float32 master copy.
            update: The update mode, `Async(...)` or `Sync(...)`, of a new or an existing table.
                `None` leaves it as it is, which for a new one is `Async()`. Changing one that is in
                use gives a warning, since it changes for every trainer.
            exist_ok: Whether to open an equal table that exists already.
            admit_after: Drop an id's gradients until this many pushes have held it, from 1 to 255.
            max_rows: The most rows to keep, divided evenly among the shards that hold the table.
                The least recently updated are evicted.
            expire_after: Evict rows that have not been updated for this many seconds.
            unknown: What an id without a row reads as: its first value ("init") or "zeros".
            shards: How many shards hold the table: so many of the least loaded, or all if there are
                fewer. "auto" takes as few as suit its size, and all if neither `rows` nor
                `max_rows` bounds that. `None` takes all. `exist_ok` compares this argument, and
                not the shards that were chosen.
            storage: Where rows and slots are kept. "memory" is that of each shard's device. "disk"
                is its `--data-dir`, and "host" the host's memory on a GPU shard, both with the hot
                rows in `--row-cache`. Results are the same for all three.

        Returns:
            The table.

        Raises:
            InvalidArgument: An argument is out of range, or does not go with `rows`, or `storage`
                is "disk" and a shard has no `--data-dir`.
            AlreadyExists: The name is taken, and the arguments differ or `exist_ok` is False.
            NotFound: A load of this name was cut short. Load again, or drop the table.
            ResourceExhausted: The table does not fit in a shard's memory limit.
        """
        spec = TableSpec(
            name=name,
            dim=dim,
            rows=rows,
            dtype=table_type(dtype),
            master_weights=master_weights,
            init=init,
            seed=default_seed(name) if seed is None else seed,
            rule=None if optimizer is None else trace(optimizer),
            admit_after=admit_after,
            max_rows=max_rows,
            expire_after=expire_after,
            unknown=unknown,
            shards=shards,
            storage=storage,
        )
        return Table(self._session, self._catalog.create(spec, update, exist_ok, None))

    @explains_out_of_memory
    def create_parameter(
        self,
        name: str,
        value: ArrayLike,
        *,
        optimizer: Optimizer | None,
        update: Mode | None = None,
    ) -> Parameter:
        """Create a dense array that is spread over the shards, or open an equal one.

        Every trainer may call this at once, and the first one's `value` wins.

        Args:
            name: As for a table. Tables and parameters share one set of names.
            value: The first value, with at least one element. It gives the shape and the float
                type, which is float32 if it is of another type.
            optimizer: The update rule, without row reductions. `None` makes a frozen parameter.
            update: The update mode, `Async(...)` or `Sync(...)`, of a new or an existing parameter.
                `None` leaves it as it is, which for a new one is `Async()`.

        Returns:
            The parameter.

        Raises:
            InvalidArgument: `value` is empty or not finite, or `optimizer` uses a row reduction.
            AlreadyExists: The name is taken by a table, or by a parameter of another shape, type or
                optimizer.
        """
        spec = parameter_spec(name, value, None if optimizer is None else trace(optimizer))
        chunk = value_chunk(spec, value)
        ref = self._catalog.create(
            spec, update, True, lambda new: bulk.write(self._session, new, chunk)
        )
        return Parameter(self._session, ref)

    def table(self, name: str) -> Table:
        """Open a table. Its optimizer's class is not needed.

        Args:
            name: The table's name.

        Returns:
            The table.

        Raises:
            NotFound: Nothing has this name, or its load was cut short.
            InvalidArgument: The name is malformed, or is that of a parameter.
        """
        ref = self._catalog.open(name)
        if ref.spec.parameter_shape is not None:
            raise InvalidArgument(f'"{name}" is a parameter; open it with client.parameter')
        return Table(self._session, ref)

    def parameter(self, name: str) -> Parameter:
        """Open a parameter.

        Args:
            name: The parameter's name.

        Returns:
            The parameter.

        Raises:
            NotFound: Nothing has this name, or its creation or load was cut short.
            InvalidArgument: The name is malformed, or is that of a table.
        """
        ref = self._catalog.open(name)
        if ref.spec.parameter_shape is None:
            raise InvalidArgument(f'"{name}" is a table; open it with client.table')
        return Parameter(self._session, ref)

    def tables(self) -> list[str]:
        """List the tables that are ready for use.

        Returns:
            Their names, sorted.
        """
        return self._catalog.names(parameters=False)

    def parameters(self) -> list[str]:
        """List the parameters that are ready for use.

        Returns:
            Their names, sorted.
        """
        return self._catalog.names(parameters=True)

    def drop_table(self, name: str) -> None:
        """Remove a table or a parameter, and free its memory.

        Args:
            name: Its name.

        Raises:
            NotFound: Nothing has this name.
            InvalidArgument: The name is malformed.
        """
        self._catalog.drop(name)

    def rename_table(self, old: str, new: str, *, replace: bool = False) -> None:
        """Give a table or a parameter another name, at once for any number of rows.

        It keeps its rows, optimizer state, seed, update mode and shards. Handles of `old` get
        `NotFound` from then on. This client's pending pushes go first. If the call is cut short,
        no table is lost: call it again, or open either name, to finish it.

        Args:
            old: Its name.
            new: Its new name.
            replace: Whether to take the place of a table named `new`, which is dropped. Its open
                handles go on with the other rows, and no lookup fails, waits or mixes the two.
                Pushes that were made for it get `NotFound`.

        Raises:
            NotFound: Nothing is named `old`, or a load of either name was cut short.
            AlreadyExists: `new` is taken, and `replace` is False.
            InvalidArgument: A name is malformed, the names are equal, or the two tables differ in
                `dim` or `dtype`, or two parameters in shape.
        """
        self._catalog.rename(old, new, as_flag("replace", replace))

    def purge(self, *, forget: str | Iterable[str] = ()) -> None:
        """Wait until no file of any shard, standby or replica holds what has been deleted.

        That is the values and gradients of deleted rows and dropped tables, in the whole cluster,
        whatever the namespace. Checkpoints and exported files are beyond its reach. This client's
        pending pushes go first, and a drop or a rename that was cut short is finished.

        Args:
            forget: The addresses of replicas that are gone for good, and are no longer waited for.

        Raises:
            InvalidArgument: An address is malformed.
            Unavailable: A standby or a replica is out of reach, or a member cannot write its
                snapshot. The message names it. Purge again when that is mended.
        """
        gone = [str(address) for address in read_addresses("forget", forget)]
        self._catalog.purge(gone)

    def lookup(self, *queries: Query, timeout: float | None = None) -> list[Lookup]:
        """Make many lookups in one round trip.

        They see every push that has returned, and may miss a pending `push_async`.

        Args:
            *queries: Each a `Bags`, `Rows`, `Attention` or `Candidates`, on a table or a parameter
                that this client opened.
            timeout: The most seconds that this call may take, also while a shard is working on it.
                The limit on a shard's silence, from `connect`, applies as well.

        Returns:
            One `Lookup` for each query, in order.

        Raises:
            InvalidArgument: An argument is not a query, or another client opened its table.
            NotFound: A table has been dropped.
            Unavailable: `timeout` has passed. This error is also a `TimeoutError`.
        """
        if timeout is None:
            return round_trip(self._session, map(prepared_query_of, queries))()
        deadline = Deadline.after(timeout)
        return deadline.run(round_trip(self._session, map(prepared_query_of, queries)))

    def lookup_async(self, *queries: Query, timeout: float | None = None) -> Future[list[Lookup]]:
        """Start a `lookup` in the background.

        If eight are pending, this waits for one to finish. Those with a `timeout` are counted
        apart from those without.

        Args:
            *queries: Each a `Bags`, `Rows`, `Attention` or `Candidates`, on a table or a parameter
                that this client opened.
            timeout: As in `lookup`. It counts from now, and also ends the wait for other lookups.

        Returns:
            A future of what `lookup` returns. It raises the shards' errors, and that of `timeout`.

        Raises:
            InvalidArgument: An argument is not a query, or another client opened its table.
        """
        deadline = None if timeout is None else Deadline.after(timeout)
        run = round_trip(self._session, map(prepared_query_of, queries))
        return self._session.in_background(run, deadline)

    async def lookup_aio(self, *queries: Query, timeout: float | None = None) -> list[Lookup]:
        """As `lookup`, for asyncio. It never blocks the event loop.

        Any number may be pending. Eight run at a time, on the client's threads, and the others
        wait in order. Cancelling one gives it up, also if it has been sent.

        Args:
            *queries: Each a `Bags`, `Rows`, `Attention` or `Candidates`, on a table or a parameter
                that this client opened.
            timeout: As in `lookup`. Time spent waiting for other lookups counts.

        Returns:
            One `Lookup` for each query, in order.

        Raises:
            InvalidArgument: An argument is not a query, or another client opened its table.
            NotFound: A table has been dropped.
            Unavailable: `timeout` has passed, or the client has been closed meanwhile.
        """
        deadline = Deadline.after(math.inf if timeout is None else timeout)
        session = self._session
        prepared = [prepared_query_of(query) for query in queries]
        return await session.timed_lookups.result(lambda: round_trip(session, prepared)(), deadline)

    def push(self, *gradients: Gradient | FeatureGradient) -> None:
        """Make one update of each table, on the sum of its gradients, and wait until it is applied.

        A push is applied exactly once, and is atomic on each shard but not across shards. If the
        client's own checks refuse it, no shard has changed. After any other failure, call `retry()`
        or `abandon()` on the error: until then, later pushes are refused. If Ctrl-C leaves a push
        unfinished, `flush` raises such an error.

        Args:
            *gradients: From `lookup.gradient`, `table.gradient`, `parameter.gradient` or a lookup
                of `Features`, on tables that this client opened.

        Raises:
            InvalidArgument: A gradient is not finite, or its table is frozen, was opened by another
                client, or is `Sync` and this client has no valid rank. Nothing was sent.
            NotFound: A table has been dropped.
            Unavailable: A shard gave no answer. `applied_shards` lists those known to have applied
                the push.
            ResourceExhausted: The push is too large, or a shard has no room for it.
            StepTimeout: Other ranks did not push to a `Sync` table in time.
            PermissionDenied: The token is read-only, or another trainer has taken this rank.
        """
        self._session.queue.push(self._session.prepare_push(parts_of(gradients)))

    def push_async(self, *gradients: Gradient | FeatureGradient) -> Future[None]:
        """Queue a `push`, which is sent in the background and in order.

        If four are pending, this waits for one to finish. Pushes queued behind one that fails are
        sent by its `retry()`, or given up by its `abandon()`. A program that ends normally waits
        for its pending pushes, and one that an exception ends gives them a second.

        Args:
            *gradients: From `lookup.gradient`, `table.gradient`, `parameter.gradient` or a lookup
                of `Features`, on tables that this client opened.

        Returns:
            A future that is done when the push is applied. It raises the shards' errors.

        Raises:
            InvalidArgument: A gradient is not finite, or its table is frozen, was opened by another
                client, or is `Sync` and this client has no valid rank. Nothing was sent.
            Error: An earlier push is unfinished. Nothing was sent.
        """
        queue = self._session.queue
        return queue.push_async(self._session.prepare_push(parts_of(gradients)))

    def flush(self) -> None:
        """Wait for all pending pushes.

        Raises:
            Error: That of a push which failed, until `retry()` succeeds or `abandon()` is called.
        """
        self._session.queue.flush()

    def save(
        self,
        path: PathLike,
        *,
        tables: Iterable[str | Table | Parameter] | None = None,
        extra: bytes | None = None,
        track: bool = False,
        since: PathLike | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Write a checkpoint of tables and parameters, with their optimizer state.

        The folder's former checkpoint is replaced in one atomic step, `extra` included. If this
        fails, the folder still holds one whole checkpoint. This client's pushes are flushed first.
        While others train, each row agrees with its optimizer state, but rows may be of different
        steps.

        Args:
            path: A folder on this machine's disk. It is created if it is missing.
            tables: The tables and parameters to save, or their names. `None` saves all.
            extra: Bytes to keep with the checkpoint, such as the dense model. `load` returns them.
            track: Whether the shards note what changes from now on, so that this checkpoint can be
                the `since` of a later one.
            since: The folder of a checkpoint that was saved with `track` or `since`. Only the rows
                that have changed since are written, and `load` reads the others from there. A
                shard that no longer knows what has changed gives all its rows, with a warning.
            progress: Called as `progress(activity, done, total)` with counts of bytes.

        Raises:
            NotFound: A name in `tables` does not exist, a table is half loaded, or `since` has no
                checkpoint.
            DataLoss: A shard has lost a table, or `since` lacks a file or an ancestor.
            ResourceExhausted: The disk is full.
            PermissionDenied: The folder cannot be written.
            InvalidArgument: `path` is not a local folder, or an argument has a wrong type. `since`
                was not tracked, or `path` is `since` or one of its ancestors.
        """
        save(self._session, path, tables, extra, as_flag("track", track), since, progress)

    def load(
        self,
        path: PathLike,
        *,
        tables: Iterable[str | Table | Parameter] | None = None,
        allow_eviction: bool = False,
        rows_only: bool = False,
        rename: Mapping[str, str] | None = None,
        table_options: Mapping[str, object] | None = None,
        progress: Progress | None = None,
    ) -> bytes | None:
        """Replace tables and parameters with those of a checkpoint, on any number of shards.

        The files and the shards' room are checked before anything changes. After a later failure,
        load again. Open tables go on with the loaded rows, and keep an update mode that was set.
        A table with `shards` stays where the one that it replaces is, if that asked for the same,
        and is otherwise placed afresh. Tables of other names are left alone. Replacing a table
        that was created with other arguments gives a warning.

        Args:
            path: The checkpoint's folder, on this machine's disk.
            tables: The tables and parameters to load, or their names as saved. `None` loads all.
            allow_eviction: Whether to accept the loss of rows beyond a shard's share of `max_rows`.
            rows_only: Replace nothing, and write just the saved rows into the tables that exist.
                They may have more rows, another type or another optimizer, whose state stays.
            rename: New names for some of the tables and parameters, by their saved names. A table
                keeps its seed, so an id without a row reads as it did.
            table_options: "shards" and "storage", as in `create_table`, in the place of what each
                table was saved with. It does not bear on parameters, nor go with `rows_only`.
            progress: Called as `progress(activity, done, total)` with counts of bytes.

        Returns:
            The `extra` that was saved, or `None`.

        Raises:
            NotFound: The folder has no checkpoint, or the checkpoint lacks a name in `tables` or
                `rename`. With `rows_only`, a table does not exist.
            DataLoss: A file, or a delta's parent, is missing, cut short or altered.
            ResourceExhausted: A shard would pass its memory limit or its share of `max_rows`.
            InvalidArgument: The checkpoint is of a newer format, or a table's `max_rows` is below
                the number of shards that would hold it. With `rows_only`, the rows do not suit.
                `rename` gives two tables one name, or names one that `tables` leaves out.
        """
        allow_eviction = as_flag("allow_eviction", allow_eviction)
        rows_only = as_flag("rows_only", rows_only)
        overrides = Overrides(rename, table_options, rows_only)
        return load(self._session, path, tables, allow_eviction, progress, rows_only, overrides)

    def import_table(
        self,
        name: str,
        path: PathLike,
        *,
        key: str | None = None,
        ids: str | None = None,
        text: bool | None = None,
        header: bool | None = None,
        trim: bool | None = None,
        encoding: str | None = None,
        vocab_out: PathLike | None = None,
        dtype: DTypeLike | None = None,
        progress: Progress | None = None,
    ) -> Table:
        """Write the rows of another program's file into a table, or make a frozen table of them.

        The whole file is checked before anything is written. Words become `hash_ids(words)`. A file
        that can be read in two ways is refused. The error names the flag of `embank import` that
        settles it: `--ids K` is `ids="K"` here, and `--no-text` is `text=False`.

        Args:
            name: The table's name. One that exists keeps its other rows and its optimizer state,
                but a file of `embank export --since` also deletes the rows that are gone.
            path: A Hugging Face folder, or a safetensors, NumPy, PyTorch, word2vec, GloVe, fastText
                .vec, CSV, TSV or Parquet file, on this machine's disk. Text may be gzipped.
            key: The tensor or the columns that hold the rows. Columns are separated by commas, and
                `FIRST:LAST` is a run of them.
            ids: The tensor or the column that holds the ids, or "none" to count rows from 0.
            text: Whether the ids are words to hash, also if they look like integers.
            header: Whether the first line of a text file is a header.
            trim: Whether spaces around a word in a CSV or TSV file are padding, and not part of it.
            encoding: That of a text file, if it is not UTF-8.
            vocab_out: A file to save the words in, which `export` takes as `vocab`.
            dtype: The type of a new table, as in `create_table`, so "int8" quantizes. `None` takes
                the file's. A table that exists must have it.
            progress: Called as `progress(activity, done, total)` with counts of bytes.

        Returns:
            The table.

        Raises:
            InvalidArgument: The file is ambiguous or malformed, does not suit the table, or needs a
                library that is not installed.
            NotFound: The file does not exist.
            DataLoss: The file is damaged or cut short.
            ResourceExhausted: The rows would pass a shard's memory limit or the table's `max_rows`,
                or the temporary folder is full.
        """
        wanted = None if dtype is None else table_type(dtype)
        options = Options(
            key=key, ids=ids, text=text, header=header, trim=trim, encoding=encoding, dtype=wanted
        )
        import_rows(self._session, name, path, options, progress, vocab_out)
        return self.table(name)

    def sparse_softmax(self, x: SparseLike, axis: int = -1, log: bool = False) -> Coo | Csr:
        """Compute the softmax of a sparse array along an axis, on a shard.

        As in `torch.sparse.softmax`, an absent entry counts as minus infinity.

        Args:
            x: A `Coo`, a `Csr`, or SciPy's COO or CSR, of floats. Entries at one index are added
                first.
            axis: The axis to normalise along.
            log: Whether to return the log-softmax.

        Returns:
            An array with the layout and float type of `x`, and sorted, unique indices.

        Raises:
            InvalidArgument: `x` is malformed or not of floats, or `axis` is out of range.
        """
        return remote_softmax(self._session, next(self._turns), x, None, axis, log)

    def sparse_softmax_backward(
        self, y: SparseLike, dy: SparseLike | ArrayLike, axis: int = -1, log: bool = False
    ) -> Coo | Csr:
        """Compute the gradient of `sparse_softmax`'s input, on a shard.

        Args:
            y: The result of `sparse_softmax`.
            dy: The gradient of `y`: dense, or sparse with any pattern. It is read at `y`'s entries.
            axis: As given to `sparse_softmax`.
            log: As given to `sparse_softmax`.

        Returns:
            The gradient, with the pattern of `y`.

        Raises:
            InvalidArgument: `y` or `dy` is malformed, their shapes differ, or `axis` is out of
                range.
        """
        if dy is None:
            raise InvalidArgument("dy is None, but must be a sparse or a dense array")
        return remote_softmax(self._session, next(self._turns), y, dy, axis, log)


def _unpickle(ticket: Ticket) -> Client:
    """Saved pickles name this function."""
    return Client(session_for(ticket), is_unpickled=True)


def session_of(client: Client) -> Session:
    """Unwrap a `Client`."""
    return client._session  # noqa: SLF001
