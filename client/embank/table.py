"""An embedding table, spread over the shards."""

from collections.abc import Iterator, Mapping
from typing import Any

from embank.changes.gradient import Gradient, table_gradient_of
from embank.files.atomic import PathLike
from embank.files.interchange.exporting import export
from embank.files.progress import Progress
from embank.lookups.attention import Attention, Candidates
from embank.lookups.pooling import Bags
from embank.lookups.query import Lookup, Query, prepared_query_of, run_queries
from embank.tables import bulk
from embank.tables.handle import Handle
from embank.tables.open_table import checked_chunk
from embank_kernels.checks import as_integer
from embank_kernels.dtypes import Array


class Table(Handle):
    """From `client.create_table` or `client.table`. Thread-safe."""

    @property
    def dim(self) -> int:
        return self._table.spec.dim

    def embedding_bag(
        self,
        ids: Any,
        offsets: Any = None,
        *,
        mode: str = "mean",
        per_sample_weights: Any = None,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
    ) -> Lookup:
        """Pool rows in bags, as `torch.nn.functional.embedding_bag` does: `(bags, dim)`.

        `ids` is 1-D with `offsets`, which say where each bag starts, or 2-D with one bag a line.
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
        query: Any,
        ids: Any,
        offsets: Any = None,
        *,
        scale: float | None = None,
        padding_idx: int | None = None,
    ) -> Lookup:
        """Each bag's rows, weighted by the softmax of `scale * row @ query[bag]`: `(bags, dim)`.

        The default scale is `dim ** -0.5`.
        """
        return self._lookup(
            Attention(self, query, ids, offsets, scale=scale, padding_idx=padding_idx)
        )

    def candidate_softmax(
        self,
        query: Any,
        ids: Any,
        offsets: Any = None,
        *,
        log: bool = False,
        scale: float = 1.0,
        bias: Any = None,
    ) -> Lookup:
        """The softmax of `scale * row @ query[bag] + bias` within each bag, shaped as `ids`.

        `bias` is shaped as `ids`, may be minus infinity, and gets no gradient.
        """
        return self._lookup(Candidates(self, query, ids, offsets, log=log, scale=scale, bias=bias))

    def gradient(self, ids: Any, values: Any) -> Gradient:
        """A gradient with one row of `values` for each id. Those of a repeated id add up."""
        checked = self._table.checked_ids(ids, copy=True)
        return Gradient(
            self._table.row_gradient(
                checked.reshape(-1), "values", values, (*checked.shape, self.dim)
            )
        )

    def push(self, ids: Any, values: Any) -> None:
        """Short for `client.push(table.gradient(ids, values))`."""
        self._table.push(table_gradient_of(self.gradient(ids, values)))

    def read(self, ids: Any) -> Array:
        """The rows, shaped `ids.shape + (dim,)`."""
        checked = self._table.checked_ids(ids)
        rows = bulk.read_values(self._table.session, self._table.ref, checked.reshape(-1))
        return rows.reshape(*checked.shape, self.dim)

    def state(self, ids: Any) -> dict[str, Array]:
        """The optimizer's slots by name: shaped as the rows, or as `ids` for one value a row."""
        checked = self._table.checked_ids(ids)
        slots = bulk.read_state(self._table.session, self._table.ref, checked.reshape(-1))
        return {name: slot.reshape(checked.shape + slot.shape[1:]) for name, slot in slots.items()}

    def write(
        self, ids: Any, values: Any = None, *, state: Mapping[str, Any] | None = None
    ) -> None:
        """Set the rows, the slots in `state`, or both. Of repeated ids the last wins.

        Everything is checked before anything is sent. A large write goes in pieces, so after a
        shard's failure some may be set: write again.
        """
        chunk = checked_chunk(self._table.spec, self._table.checked_ids(ids), values, state)
        bulk.write(self._table.session, self._table.ref, chunk)

    def contains(self, ids: Any) -> Array:
        """Whether each id has a stored row."""
        checked = self._table.checked_ids(ids)
        found = bulk.contains(self._table.session, self._table.ref, checked.reshape(-1))
        return found.reshape(checked.shape)

    def scan(self, batch_rows: int = 65536) -> Iterator[tuple[Array, Array]]:
        """`(ids, values)` of all stored rows, in no order and at most `batch_rows` at a time."""
        most = as_integer("batch_rows", batch_rows, 1)
        chunks = bulk.scan(self._table.session, self._table.ref, most, with_state=False)
        return ((ids.copy(), values.copy()) for ids, values, _ in chunks if values is not None)

    def export(
        self, path: PathLike, *, dtype: Any = None, progress: Progress | None = None
    ) -> None:
        """Write the rows alone to a .safetensors, .npy or .npz file, for serving.

        The tensors are `weight` and, for a table without `rows`, `ids`. The file appears whole or
        not at all. `progress` is as in `client.save`.
        """
        export(self._table.session, self._table.ref, path, dtype, progress)

    def _lookup(self, query: Query) -> Lookup:
        return run_queries(self._table.session, [prepared_query_of(query)])[0]
