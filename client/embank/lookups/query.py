"""What all queries and their results have in common.

A public `Query` wraps a `PreparedQuery`, which holds the checked arguments and makes the `Lookup`.
It is a `SpanQuery` if it can be a span of a batch, and otherwise a `SingleQuery`.
"""

import abc
from typing import NamedTuple

from numpy.typing import ArrayLike

from embank.changes.gradient import Gradient
from embank.sharding.out_of_memory import out_of_memory
from embank.sharding.route import Route
from embank.sharding.scatter_gather import ShardQuery, ShardResult
from embank.tables.handle import Handle, open_table_of
from embank.tables.open_table import OpenTable
from embank_kernels.checks import as_floats
from embank_kernels.dtypes import Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.types import SpanKind


class Lookup(abc.ABC):
    """The result of a query, and its backward pass.

    Attributes:
        values: The result, in the table's type. The caller owns the array.
    """

    def __init__(
        self, table: OpenTable, values: Array, seen: dict[int, int], table_id: int
    ) -> None:
        self.values = values
        self._table_id = table_id  # Of the table that answered.
        self._table = table
        self._shape = values.shape
        self._seen = seen
        self._spec = table.spec

    def __repr__(self) -> str:
        return f"<Lookup of {self._table.spec.label}, shape {self._shape}>"

    @abc.abstractmethod
    def gradient(self, grad_output: ArrayLike) -> Gradient:
        """Compute the table's gradient. Nothing is updated until it is pushed.

        For attention this reads the shards' current rows, so call it before pushing.

        Args:
            grad_output: The gradient of the loss with respect to `values`, in the same shape.

        Returns:
            A gradient for `client.push`.

        Raises:
            InvalidArgument: `grad_output` has a wrong shape, or a load has since changed the
                table's width or type.
        """

    def input_gradient(self, grad_output: ArrayLike) -> Array:
        """Compute the gradient of the lookup's `per_sample_weights` or `query`.

        This reads the shards' current rows, so call it before pushing.

        Args:
            grad_output: The gradient of the loss with respect to `values`, in the same shape.

        Returns:
            The gradient, shaped as that input.

        Raises:
            InvalidArgument: The lookup has neither input, or `grad_output` has a wrong shape.
            NotFound: The table has been dropped, or a rename has replaced it.
        """
        raise InvalidArgument("this lookup has no per_sample_weights or query to differentiate")

    def _checked(self, grad_output: ArrayLike) -> Array:
        """A copy in the compute type."""
        spec = self._spec
        try:
            self._table.ref.check_suits(spec.dim, spec.compute_type)
            return as_floats("grad_output", grad_output, spec.compute_type, self._shape, copy=True)
        except Error as error:
            raise about(spec.label, error) from None
        except MemoryError as error:
            raise out_of_memory(error) from None


class SpanResult(NamedTuple):
    values: Array  # The caller's own, as the span's block has them.
    winners: Array | None
    seen: dict[int, int]
    source: tuple[Route, int]
    table_id: int


class PreparedQuery:
    """A query with its arguments checked and copied. It may be run any number of times."""

    table: OpenTable


class SpanQuery(PreparedQuery):
    """Rows, sums or maxima. All those of one round trip travel as one batch."""

    ids: Array
    offsets: Array
    kind: SpanKind
    is_mean = False
    weights: Array | None = None

    @abc.abstractmethod
    def finish(self, result: SpanResult) -> Lookup: ...


class SingleQuery(PreparedQuery):
    """A query that travels in a message of its own."""

    @abc.abstractmethod
    def shard_query(self) -> ShardQuery:
        """What to ask the shards."""

    @abc.abstractmethod
    def finish(self, answers: list[ShardResult], table_id: int) -> Lookup:
        """The result, from one answer for each part of `shard_query()`."""


class Query:
    """For `client.lookup`. Making one checks its arguments and copies its arrays."""

    _prepared: PreparedQuery


def prepared_query_of(query: Query) -> PreparedQuery:
    """Unwrap a `Query`, and refuse anything else."""
    if not isinstance(query, Query):
        raise InvalidArgument(
            f"lookup takes Bags, Rows, Attention and Candidates, each as its own argument, "
            f"not {type(query).__name__}"
        )
    return query._prepared  # noqa: SLF001


def checked_table(table: object) -> OpenTable:
    """Unwrap a `Table`, and refuse anything else, a `Parameter` too."""
    if isinstance(table, Handle):
        opened = open_table_of(table)
        if opened.spec.parameter_shape is None:
            return opened
    raise InvalidArgument(f"table is {table!r}, but must be a Table")
