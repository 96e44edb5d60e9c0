"""Gradients, of one table or of many, kept in the form that they were made in."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from embank.sharding.out_of_memory import explains_out_of_memory
from embank.sharding.route import Route
from embank.sharding.table_list import TableList
from embank.sharding.table_ref import TableRef
from embank_kernels.backends import HOST
from embank_kernels.cpu.batched.blocks import term_of
from embank_kernels.dtypes import Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.gradient import join, row_term, sorted_rows
from embank_kernels.types import Term, Terms


class TableGradient(NamedTuple):
    """What a `Gradient` wraps: the sum of `terms`, of which there is at least one.

    It holds arrays, so it cannot be hashed or compared. Add with `plus`: `+` joins the tuples.
    """

    table: TableRef
    terms: tuple[Term, ...]
    seen: Mapping[int, int]  # By shard: its count of updates at the oldest lookup, for staleness.
    # If its only term comes from a lookup: that lookup's route and span, for the push to reuse.
    source: tuple[Route, int] | None = None
    # The table's id when the gradient was made. 0, for one without entries, suits any table.
    made_for: int = 0

    @property
    def seen_here(self) -> Mapping[int, int]:
        """`seen`, or nothing after a move: those counts are by the old shards' numbers."""
        return {} if self.table.has_moved_from(self.made_for) else self.seen

    def plus(self, other: "TableGradient") -> "TableGradient":
        if other.table.lineage != self.table.lineage:
            raise InvalidArgument(
                f"a gradient of {self.table.spec.label} cannot be added to one of another table, "
                f"{other.table.spec.label}; pass both to client.push"
            )
        for gradient in (self, other):
            values = gradient.terms[0].values
            self.table.check_suits(values.shape[1], values.dtype)
        seen = dict(self.seen_here)
        for shard, count in other.seen_here.items():
            seen[shard] = min(count, seen.get(shard, count))
        made_for = self.made_for or other.made_for
        if self.table.has_moved_from(made_for):
            made_for = other.made_for or made_for
        if other.made_for not in (0, made_for) and self.table.was_replaced(other.made_for):
            made_for = other.made_for  # So that the push is refused.
        return TableGradient(self.table, self.terms + other.terms, seen, made_for=made_for)

    @explains_out_of_memory
    def rows(self) -> tuple[Array, Array]:
        return sorted_rows(HOST, join(self.terms))

    def coalesce(self) -> "TableGradient":
        return self._replace(terms=(row_term(*self.rows()),), source=None)


class BatchGradient(NamedTuple):
    """The gradients of many tables, with a span for each. A table may have several."""

    tables: TableList
    terms: Terms
    seen: Mapping[int, Array]  # By shard: what `TableGradient.seen` has, for each span, or -1.
    route: Route | None = None  # That of its lookup, which had the same spans.
    is_finite: bool = False  # True if it is known to be finite, so the push skips the check.
    # The rest of a push that a move cut short. It is summed and clipped already.
    is_final: bool = False

    def by_table(self) -> list[TableGradient]:
        """One for each span, sharing its arrays."""
        tables = self.tables
        seen = seen_by_span(self.seen, len(tables.refs))
        return [
            TableGradient(
                ref,
                (term_of(self.terms, tables.formats, span),),
                seen[span],
                made_for=tables.ids[span],
            )
            for span, ref in enumerate(tables.refs)
        ]


def seen_by_span(seen: Mapping[int, Array], spans: int) -> list[dict[int, int]]:
    """From a batch's `seen` to that of each of its spans."""
    by_span: list[dict[int, int]] = [{} for _ in range(spans)]
    for shard, counts in seen.items():
        for own, count in zip(by_span, counts.tolist(), strict=True):
            if count >= 0:
                own[shard] = count
    return by_span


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


class FeatureGradient:
    """The gradient of all the tables of some `Features`, from `found.gradient`, for `client.push`.

    It is immutable, and holds its own copy of the arrays. Such gradients add with `+` or `sum`.
    """

    def __init__(self, parts: tuple[BatchGradient, ...]) -> None:
        self._parts = parts

    def __repr__(self) -> str:
        tables = {ref for part in self._parts for ref in part.tables.refs}
        entries = sum(len(part.terms.spans.ids) for part in self._parts)
        return f"<FeatureGradient of {len(tables)} tables, {entries} entries>"

    def __add__(self, other: "FeatureGradient") -> "FeatureGradient":
        if not isinstance(other, FeatureGradient):
            return NotImplemented
        return FeatureGradient(self._parts + other._parts)

    def __radd__(self, other: Literal[0]) -> "FeatureGradient":
        """Lets `sum` add gradients."""
        return self if isinstance(other, int) and other == 0 else NotImplemented


def parts_of(
    gradients: Iterable[Gradient | FeatureGradient],
) -> list[TableGradient | BatchGradient]:
    """Unwrap what a push was given, and refuse anything else."""
    parts: list[TableGradient | BatchGradient] = []
    for gradient in gradients:
        if isinstance(gradient, FeatureGradient):
            parts += gradient._parts  # noqa: SLF001
        else:
            parts.append(table_gradient_of(gradient))
    return parts


def table_gradient_of(gradient: Gradient) -> TableGradient:
    """Unwrap a `Gradient`, and refuse anything else."""
    if not isinstance(gradient, Gradient):
        raise InvalidArgument(
            "push takes gradients from lookup.gradient or table.gradient, each as its own "
            f"argument, not {type(gradient).__name__}"
        )
    return gradient._gradient  # noqa: SLF001
