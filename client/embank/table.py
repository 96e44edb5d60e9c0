"""An embedding table, spread over the shards."""

from collections.abc import Iterable, Iterator, Mapping

from numpy.typing import ArrayLike, DTypeLike

from embank.changes.gradient import Gradient, table_gradient_of
from embank.files.atomic import PathLike
from embank.files.interchange.exporting import export
from embank.files.progress import Progress
from embank.lookups.attention import Attention, Candidates
from embank.lookups.pooling import Bags, PoolingMode
from embank.lookups.query import Lookup, Query, prepared_query_of
from embank.lookups.round_trip import run_queries
from embank.rpc.deadline import Deadline
from embank.sharding.out_of_memory import explains_out_of_memory
from embank.tables import bulk
from embank.tables.changes import Changes
from embank.tables.handle import Handle
from embank.tables.top_k import top_k
from embank.tables.write_checks import checked_chunk
from embank_kernels.checks import as_count
from embank_kernels.dtypes import Array
from embank_kernels.nearest import Metric


class Table(Handle):
    """An embedding table, from `client.create_table` or `client.table`.

    It is thread-safe and can be pickled. `Client` says how, and lists the errors that any call to
    the shards may raise.
    """

    @property
    def dim(self) -> int:
        """The width of a row."""
        return self._table.spec.dim

    def embedding_bag(
        self,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        mode: PoolingMode = "mean",
        per_sample_weights: ArrayLike | None = None,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> Lookup:
        """Pool rows in bags, as `torch.nn.functional.embedding_bag` does.

        An empty bag, or one of padding only, gives zeros and no gradient.

        Args:
            ids: Integers, 1-D with `offsets`, or 2-D with one bag in each line.
            offsets: Where each bag starts in 1-D `ids`. `None` with 2-D `ids`.
            mode: How a bag's rows are pooled: "sum", "mean" or "max".
            per_sample_weights: A factor for each id, shaped as `ids`. It needs `mode="sum"`.
            padding_idx: An id that is left out of the bags. A negative one counts from the end of a
                table with `rows`.
            include_last_offset: Whether `offsets` has one more element, the number of ids.

        Returns:
            A lookup whose `values` are shaped `(bags, dim)`.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, or an argument has a wrong type,
                shape or value.
            NotFound: The table has been dropped.
        """
        return self._lookup(
            Bags(
                self,
                ids,
                offsets,
                mode=mode,
                per_sample_weights=per_sample_weights,
                padding_idx=padding_idx,
                include_last_offset=include_last_offset,
            )
        )

    def attention_bag(
        self,
        query: ArrayLike,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        scale: float | None = None,
        padding_idx: int | None = None,
    ) -> Lookup:
        """Sum each bag's rows, weighted by the softmax of `scale * row @ query[bag]`.

        An empty bag gives zeros and no gradient.

        Args:
            query: One vector for each bag, shaped `(bags, dim)`.
            ids: Integers, 1-D with `offsets`, or 2-D with one bag in each line.
            offsets: Where each bag starts in 1-D `ids`. `None` with 2-D `ids`.
            scale: The factor of the scores. `None` is `dim ** -0.5`.
            padding_idx: An id that is left out of the bags. A negative one counts from the end of a
                table with `rows`.

        Returns:
            A lookup whose `values` are shaped `(bags, dim)`.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, or an argument has a wrong type,
                shape or value.
            NotFound: The table has been dropped.
        """
        return self._lookup(
            Attention(self, query, ids, offsets, scale=scale, padding_idx=padding_idx)
        )

    def candidate_softmax(
        self,
        query: ArrayLike,
        ids: ArrayLike,
        offsets: ArrayLike | None = None,
        *,
        log: bool = False,
        scale: float = 1.0,
        bias: ArrayLike | None = None,
    ) -> Lookup:
        """Take the softmax of `scale * row @ query[bag] + bias` within each bag.

        A bag with every candidate removed gives NaN.

        Args:
            query: One vector for each bag, shaped `(bags, dim)`.
            ids: Integers, 1-D with `offsets`, or 2-D with one bag in each line.
            offsets: Where each bag starts in 1-D `ids`. `None` with 2-D `ids`.
            log: Whether to return the log-softmax.
            scale: The factor of the scores.
            bias: Added to the scores, and shaped as `ids`. Minus infinity removes a candidate. It
                gets no gradient.

        Returns:
            A lookup whose `values` are shaped as `ids`.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, or an argument has a wrong type,
                shape or value.
            NotFound: The table has been dropped.
        """
        return self._lookup(Candidates(self, query, ids, offsets, log=log, scale=scale, bias=bias))

    @explains_out_of_memory
    def gradient(self, ids: ArrayLike, values: ArrayLike) -> Gradient:
        """Make a gradient from rows. Nothing is updated until it is pushed.

        Args:
            ids: Integers of any shape. The values of a repeated id add up.
            values: A row for each id, shaped `ids.shape + (dim,)`.

        Returns:
            A gradient for `client.push`, with its own copy of the arrays.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, or `values` has a wrong shape.
        """
        checked = self._table.checked_ids(ids, copy=True)
        shape = (*checked.shape, self.dim)
        return Gradient(self._table.row_gradient(checked.reshape(-1), "values", values, shape))

    @explains_out_of_memory
    def push(self, ids: ArrayLike, values: ArrayLike) -> None:
        """Update rows: short for `client.push(table.gradient(ids, values))`.

        Args:
            ids: Integers of any shape. The values of a repeated id add up.
            values: A row for each id, shaped `ids.shape + (dim,)`.

        Raises:
            Error: As for `gradient` and `Client.push`.
        """
        self._table.push(table_gradient_of(self.gradient(ids, values)))

    @explains_out_of_memory
    def read(self, ids: ArrayLike) -> Array:
        """Read rows. This never stores a row.

        An id without a row reads as its first value, or as zeros with `unknown="zeros"`.

        Args:
            ids: Integers of any shape.

        Returns:
            The rows in the table's type, or float32 for int8, shaped `ids.shape + (dim,)`.

        Raises:
            InvalidArgument: An id is not an integer, or is outside a table with `rows`.
            NotFound: The table has been dropped.
        """
        checked = self._table.checked_ids(ids)
        rows = bulk.read_values(self._table.session, self._table.ref, checked.reshape(-1))
        return rows.reshape(*checked.shape, self.dim)

    @explains_out_of_memory
    def state(self, ids: ArrayLike) -> dict[str, Array]:
        """Read the optimizer's state of rows.

        Args:
            ids: Integers of any shape.

        Returns:
            The slots by name. Each is shaped `ids.shape + (dim,)`, or as `ids` if it has one value
            for each row.

        Raises:
            InvalidArgument: An id is not an integer, or is outside a table with `rows`.
            NotFound: The table has been dropped.
        """
        checked = self._table.checked_ids(ids)
        slots = bulk.read_state(self._table.session, self._table.ref, checked.reshape(-1))
        return {name: slot.reshape(checked.shape + slot.shape[1:]) for name, slot in slots.items()}

    @explains_out_of_memory
    def write(
        self,
        ids: ArrayLike,
        values: ArrayLike | None = None,
        *,
        state: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """Set rows, their optimizer state, or both.

        A large write goes in pieces, so after a shard's failure some may be set: write again.

        Args:
            ids: Integers of any shape. Of repeated ids the last wins.
            values: The rows, shaped `ids.shape + (dim,)`. `None` leaves them. A table of int8
                quantizes them.
            state: Slots by name, shaped as `table.state(ids)` returns them. Other slots are left.

        Raises:
            InvalidArgument: An id is outside a table with `rows`, a slot is unknown, or an array
                has a wrong shape or is not finite, or a row for a table of int8 spans more than
                float32's largest number. Nothing is written.
            ResourceExhausted: A shard has no room for the new rows.
            NotFound: The table has been dropped.
        """
        chunk = checked_chunk(self._table.spec, self._table.checked_ids(ids), values, state)
        bulk.write(self._table.session, self._table.ref, chunk)

    @explains_out_of_memory
    def delete(self, ids: ArrayLike) -> int:
        """Remove rows, with their optimizer state and admission counts.

        Their part of the gradients that a `Sync` step holds goes too. In a table with `rows`, they
        go back to their first values. This client's queued pushes are applied first. A later push,
        or the `retry()` of one that failed, stores a row again. The shards' older files hold the
        rows until `client.purge()`.

        A large delete goes in pieces, so after a shard's failure some may be gone: delete again.

        Args:
            ids: Integers of any shape. Unknown and repeated ids are ignored.

        Returns:
            How many rows were stored. In a table with `rows`, every id has one.

        Raises:
            InvalidArgument: An id is not an integer, or is outside a table with `rows`. Nothing is
                removed.
            NotFound: The table has been dropped.
        """
        checked = self._table.checked_ids(ids)
        return bulk.delete(self._table.session, self._table.ref, checked.reshape(-1))

    @explains_out_of_memory
    def contains(self, ids: ArrayLike) -> Array:
        """Find out which ids have a stored row.

        Args:
            ids: Integers of any shape.

        Returns:
            Booleans, shaped as `ids`.

        Raises:
            InvalidArgument: An id is not an integer, or is outside a table with `rows`.
            NotFound: The table has been dropped.
        """
        checked = self._table.checked_ids(ids)
        found = bulk.contains(self._table.session, self._table.ref, checked.reshape(-1))
        return found.reshape(checked.shape)

    @explains_out_of_memory
    def top_k(
        self,
        queries: ArrayLike,
        k: int,
        *,
        metric: Metric = "dot",
        exclude: Iterable[ArrayLike] | ArrayLike | None = None,
        timeout: float | None = None,
    ) -> tuple[Array, Array]:
        """Find the stored rows that score best against each query. The search is exact.

        The shards scan their own rows, and pushes go on meanwhile. A row that stays stored
        throughout is scored once, as it was at some moment of the call.

        Args:
            queries: Finite vectors, shaped `(queries, dim)`. One vector, shaped `(dim,)`, takes a
                flat `exclude` and gives results shaped `(k,)`.
            k: How many rows to find for each query.
            metric: "dot", "cosine" or "l2". Under "l2" the score is the squared distance, and
                lower is better. Under "cosine" a vector of zeros scores 0.
            exclude: For each query, a sequence of ids to leave out. Their lengths may differ. In a
                table with `rows`, the padding -1 is ignored.
            timeout: The most seconds that this call may take, also while a shard is scanning.

        Returns:
            `(ids, scores)`, each shaped `(queries, k)`, best first, and on a tie the lower id.
            Scores are float32, or float64 if the table is. Fewer than `k` rows are padded with the
            id -1 and the worst score: minus infinity, or infinity under "l2".

        Raises:
            InvalidArgument: An argument has a wrong type, shape or value, an excluded id is outside
                a table with `rows`, or a shard is too old for this call.
            NotFound: The table has been dropped.
            Unavailable: `timeout` has passed. This error is also a `TimeoutError`.
        """
        if timeout is None:
            return top_k(self._table, queries, k, metric, exclude)
        return Deadline.after(timeout).run(lambda: top_k(self._table, queries, k, metric, exclude))

    def scan(self, batch_rows: int = 65536) -> Iterator[tuple[Array, Array]]:
        """Iterate over all stored rows, in no order.

        While others train, a row that stays stored throughout comes exactly once. One that is added
        or removed meanwhile may be missed or repeated.

        Args:
            batch_rows: The most rows in one batch.

        Returns:
            An iterator of `(ids, values)`, shaped `(n,)` and `(n, dim)`.

        Raises:
            InvalidArgument: `batch_rows` is not a positive integer.
            NotFound: From the iterator, if the table is dropped, or a load replaces it midway.
            Unavailable: From the iterator, if the table moves to other shards midway.
        """
        most = as_count("batch_rows", batch_rows, 1)
        chunks = bulk.scan(self._table.session, self._table.ref, most, with_state=False)
        return ((ids.copy(), values.copy()) for ids, values, _ in chunks if values is not None)

    def changes(self, since: str | None = None) -> Changes:
        """Iterate over the rows that have changed since a cursor, to keep a copy current.

        Apply the rows. Then drop all others if `.full`, and otherwise drop `.deleted`. Then keep
        `.cursor` for the next call. Training may go on meanwhile: the next call has what this one
        misses. A cursor can be used again, and the read token is enough.

        Args:
            since: The `cursor` of an earlier call. The answer is `full` for `None`, and for a
                cursor that is too old, is another table's, or is from before a shard restarted.

        Returns:
            An iterator of `(ids, values)`, with `full`, and after its end `deleted` and `cursor`.

        Raises:
            InvalidArgument: `since` is not a cursor, or a shard is too old for this call.
            NotFound: The table has been dropped. From the iterator, also if it is replaced midway.
            Unavailable: From the iterator, if the table moves to other shards midway.
        """
        return Changes(self._table, since)

    def export(
        self,
        path: PathLike,
        *,
        dtype: DTypeLike | None = None,
        vocab: PathLike | Iterable[str] | None = None,
        progress: Progress | None = None,
    ) -> None:
        """Write the rows, without optimizer state, to one file for serving.

        The tensors or columns are `weight` and, for a table without `rows`, `ids`. The file appears
        whole or not at all. This client's pushes are flushed first.

        Args:
            path: A file on this machine's disk: .safetensors, .npy, .npz, .parquet, or word2vec
                text as .txt or .vec, with or without .gz.
            dtype: The float type to write. `None` is the table's, except that int8 goes as
                float32, and so does bfloat16 to all but .safetensors.
            vocab: Words to write in place of the ids, to word2vec text or Parquet: strings, or a
                file with one on each line. In a table with `rows`, they are in the order of ids.
            progress: Called as `progress(activity, done, total)` with counts of bytes.

        Raises:
            InvalidArgument: The suffix is unknown, or is .npy for a table without `rows`, a value
                does not fit in `dtype`, or `vocab` lacks a row's word.
            NotFound: The table has been dropped, or the file's folder does not exist.
            Unavailable: A load replaced the table meanwhile.
        """
        export(self._table.session, self._table.ref, path, dtype, progress, vocab)

    def _lookup(self, query: Query) -> Lookup:
        return run_queries(self._table.session, [prepared_query_of(query)])[0]
