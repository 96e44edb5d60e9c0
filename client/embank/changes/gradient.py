"""A table's gradient, kept in the form that it was made in."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from embank.sharding.split import Layout
from embank.sharding.table_ref import TableRef
from embank_kernels.backends import HOST
from embank_kernels.dtypes import Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.gradient import join, row_term, sorted_rows
from embank_kernels.types import Term


class TableGradient(NamedTuple):
    """What a `Gradient` wraps: the sum of `terms`, of which there is at least one.

    It holds arrays, so it cannot be hashed or compared. Add with `plus`: `+` joins the tuples.
    """

    table: TableRef
    terms: tuple[Term, ...]
    seen: Mapping[int, int]  # By shard: its count of updates at the oldest lookup, for staleness.
    layout: Layout | None = None  # Of the only term's ids, if its lookup has computed it.

    def plus(self, other: "TableGradient") -> "TableGradient":
        if other.table.lineage != self.table.lineage:
            raise InvalidArgument(
                f"a gradient of {self.table.spec.label} cannot be added to one of another table, "
                f"{other.table.spec.label}; pass both to client.push"
            )
        for gradient in (self, other):
            values = gradient.terms[0].values
            self.table.check_suits(values.shape[1], values.dtype)
        seen = dict(self.seen)
        for shard, count in other.seen.items():
            seen[shard] = min(count, seen.get(shard, count))
        return TableGradient(self.table, self.terms + other.terms, seen)

    def rows(self) -> tuple[Array, Array]:
        return sorted_rows(HOST, join(self.terms))

    def coalesce(self) -> "TableGradient":
        return TableGradient(self.table, (row_term(*self.rows()),), self.seen)


class Gradient:
    """A table's gradient, from `lookup.gradient` or `table.gradient`, for `client.push`.

    It is immutable, and holds its own copy of the arrays. Gradients of one table add with `+` or
    `sum`. Adding those of different tables raises `InvalidArgument`.
    """

    def __init__(self, gradient: TableGradient) -> None:
        self._gradient = gradient

    def __repr__(self) -> str:
        entries = sum(len(term.ids) for term in self._terms)
        return f"<Gradient of {self._gradient.table.spec.label}, {entries} entries>"

    def __add__(self, other: "Gradient") -> "Gradient":
        if not isinstance(other, Gradient):
            return NotImplemented
        return Gradient(self._gradient.plus(other._gradient))

    def __radd__(self, other: Literal[0]) -> "Gradient":
        """Lets `sum` add gradients."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def rows(self) -> tuple[Array, Array]:
        """Sum the gradient for each id.

        Returns:
            The sorted, distinct ids, shaped `(n,)`, and their gradients, shaped `(n, dim)`.
        """
        return self._gradient.rows()

    def coalesce(self) -> "Gradient":
        """Sum the gradient for each id, so that a long sum of gradients takes bounded memory.

        Returns:
            An equal gradient with one row for each distinct id.
        """
        return Gradient(self._gradient.coalesce())

    @property
    def _terms(self) -> tuple[Term, ...]:
        return self._gradient.terms


def table_gradient_of(gradient: Gradient) -> TableGradient:
    """Unwrap a `Gradient`, and refuse anything else."""
    if not isinstance(gradient, Gradient):
        raise InvalidArgument(
            "push takes gradients from lookup.gradient or table.gradient, each as its own "
            f"argument, not {type(gradient).__name__}"
        )
    return gradient._gradient  # noqa: SLF001
