"""A table's gradient, kept in the form that it was made in."""

from collections.abc import Mapping, Sequence
from typing import Literal

from embank.sharding.split import Layout
from embank.sharding.table_ref import TableRef
from embank_kernels.backends import HOST
from embank_kernels.dtypes import Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.gradient import join, row_term, sorted_rows
from embank_kernels.types import Term


class Gradient:
    """Made by `lookup.gradient` or `table.gradient`, and applied by `client.push`.

    It never changes, and holds its own copy of the arrays. Gradients of one table add with `+`.
    """

    def __init__(
        self,
        table: TableRef,
        terms: Sequence[Term],
        seen: Mapping[int, int] | None = None,
        layout: Layout | None = None,
    ) -> None:
        self._table, self._terms = table, tuple(terms)
        self._seen = seen or {}  # For each shard, the updates that the oldest lookup had seen.
        self._layout = layout  # Of the one term's ids, if its lookup worked that out.

    def __repr__(self) -> str:
        entries = sum(len(term.ids) for term in self._terms)
        return f"<Gradient of {self._table.spec.label}, {entries} entries>"

    def __add__(self, other: "Gradient") -> "Gradient":
        if not isinstance(other, Gradient):
            return NotImplemented
        if other._table.lineage != self._table.lineage:
            raise InvalidArgument(
                f"a gradient of {self._table.spec.label} cannot be added to one of another table, "
                f"{other._table.spec.label}; pass both to client.push"
            )
        for gradient in (self, other):
            values = gradient._terms[0].values
            self._table.check_suits(values.shape[1], values.dtype)
        seen = {**self._seen, **other._seen}
        seen = {shard: min(count, self._seen.get(shard, count)) for shard, count in seen.items()}
        return Gradient(self._table, self._terms + other._terms, seen)

    def __radd__(self, other: Literal[0]) -> "Gradient":
        """Lets `sum` add gradients."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def rows(self) -> tuple[Array, Array]:
        """The sorted, distinct ids, and each one's summed gradient."""
        return sorted_rows(HOST, join(self._terms))

    def coalesce(self) -> "Gradient":
        """The same gradient as one row for each id, so that a long sum takes bounded memory."""
        return Gradient(self._table, [row_term(*self.rows())], self._seen)
