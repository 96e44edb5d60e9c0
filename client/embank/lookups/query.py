"""What all queries and their results have in common."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

from embank.changes.gradient import Gradient
from embank.session import Session
from embank.sharding.scatter_gather import ShardQuery, ShardResult, ask
from embank.tables.handle import Handle
from embank_kernels.checks import as_floats
from embank_kernels.dtypes import Array
from embank_kernels.errors import Error, InvalidArgument, about


class Lookup(abc.ABC):
    """The result of a query, in `values`, and the way back from its gradient."""

    def __init__(self, table: Handle, values: Array, seen: dict[int, int]) -> None:
        self.values = values
        self._table, self._shape, self._seen = table, values.shape, seen
        self._spec = table._spec

    def __repr__(self) -> str:
        return f"<Lookup of {self._table._spec.label}, shape {self._shape}>"

    @abc.abstractmethod
    def gradient(self, grad_output: Any) -> Gradient:
        """The table's gradient, given that of `values`. Nothing is updated until it is pushed."""

    def input_gradient(self, grad_output: Any) -> Array:
        """The gradient of `per_sample_weights` or of `query`.

        It asks the shards about their current rows, so call it before pushing.
        """
        raise InvalidArgument("this lookup has no per_sample_weights or query to differentiate")

    def _checked(self, grad_output: Any) -> Array:
        """A copy in the compute type."""
        spec = self._spec
        try:
            self._table._ref.check_suits(spec.dim, spec.compute_type)
            return as_floats("grad_output", grad_output, spec.compute_type, self._shape, copy=True)
        except Error as error:
            raise about(spec.label, error) from None


class Query(abc.ABC):
    """For `client.lookup`. Making one checks its arguments and copies its arrays."""

    _table: Handle

    @abc.abstractmethod
    def _ask(self) -> ShardQuery: ...

    @abc.abstractmethod
    def _finish(self, answers: list[ShardResult]) -> Lookup: ...


def check_table(table: object) -> None:
    if not isinstance(table, Handle) or table._spec.parameter_shape is not None:
        raise InvalidArgument(f"table is {table!r}, but must be a Table")


def round_trip(session: Session, queries: Sequence[Query]) -> Callable[[], list[Lookup]]:
    """Checks the queries now, and runs them when called."""
    for query in queries:
        if not isinstance(query, Query):
            raise InvalidArgument(
                f"lookup takes Bags, Rows, Attention and Candidates, each as its own argument, "
                f"not {type(query).__name__}"
            )
        session.check_own(query._table._ref)
    return lambda: run_queries(session, queries)


def run_queries(session: Session, queries: Sequence[Query]) -> list[Lookup]:
    """In one round trip."""
    answers = ask(session.cluster, [query._ask() for query in queries])
    return [query._finish(own) for query, own in zip(queries, answers, strict=True)]
