"""Sparse arrays, as callers give and get them."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

from numpy.typing import ArrayLike

from embank_kernels.dtypes import Array
from embank_kernels.errors import InvalidArgument


@dataclass(frozen=True, eq=False)
class Coo:
    """A sparse array in coordinate format.

    Entries may come in any order, and those at one index add up. The arguments are kept as they are
    given, and checked by the call that takes the array.

    Args:
        indices: The entries' coordinates: integers of shape `(sparse dims, nnz)`.
        values: The entries: floats of shape `(nnz, *dense dims)`.
        shape: The shape of the whole array: its sparse dimensions, then its dense ones.

    Example:
        >>> x = Coo(indices=[[0, 0, 1], [0, 2, 1]], values=[1.0, 2.0, 3.0], shape=(2, 3))
    """

    indices: Array
    values: Array
    shape: tuple[int, ...]

    # Written out for its types: a caller may give lists, but a result always holds arrays.
    def __init__(self, indices: ArrayLike, values: ArrayLike, shape: tuple[int, ...]) -> None:
        vars(self).update(indices=indices, values=values, shape=shape)


@dataclass(frozen=True, eq=False)
class Csr:
    """A sparse matrix in compressed sparse row format.

    A row's entries may come in any order, and those in one column add up. The arguments are kept as
    they are given, and checked by the call that takes the matrix.

    Args:
        indptr: `rows + 1` integers that run from 0 to `nnz` without decreasing. Row `r` holds the
            entries from `indptr[r]` up to `indptr[r + 1]`.
        indices: The entries' columns: integers of shape `(nnz,)`.
        values: The entries: floats of shape `(nnz,)`.
        shape: `(rows, columns)`.

    Example:
        >>> x = Csr(indptr=[0, 2, 3], indices=[0, 2, 1], values=[1.0, 2.0, 3.0], shape=(2, 3))
    """

    indptr: Array
    indices: Array
    values: Array
    shape: tuple[int, ...]

    def __init__(
        self, indptr: ArrayLike, indices: ArrayLike, values: ArrayLike, shape: tuple[int, ...]
    ) -> None:
        vars(self).update(indptr=indptr, indices=indices, values=values, shape=shape)


class SciPySparse(Protocol):
    """A sparse array or matrix of SciPy's, described so that SciPy need not be installed."""

    def tocoo(self) -> object: ...


Sparse: TypeAlias = Coo | Csr


def is_sparse(x: object) -> bool:
    """Whether this is a `Coo`, a `Csr`, or a SciPy array in any sparse format."""
    return isinstance(x, Coo | Csr) or hasattr(x, "tocoo")


def as_sparse(name: str, x: Any) -> Sparse:
    """`x` as a `Coo` or a `Csr` that shares its arrays. Nothing in them is checked yet."""
    if isinstance(x, Coo | Csr):
        return x
    layout = x.format if is_sparse(x) else None
    if layout == "csr":
        return Csr(x.indptr, x.indices, x.data, x.shape)
    if layout == "coo":
        return Coo(getattr(x, "coords", None) or (x.row, x.col), x.data, x.shape)
    raise InvalidArgument(
        f"{name} is of type {type(x).__name__}, but must be a Coo, a Csr, or SciPy's COO or CSR"
    )


def arrays_of(x: object) -> tuple[Any, ...]:
    """What `device_of` must see of a sparse or dense array."""
    if isinstance(x, Csr):
        return x.indptr, x.indices, x.values
    return (x.indices, x.values) if isinstance(x, Coo) else (x,)


def with_values(x: Sparse, values: Array) -> Sparse:
    return replace(x, values=values)


def with_own_indices(x: Sparse) -> Sparse:
    """`x`, with copies of its index arrays."""
    if isinstance(x, Csr):
        return Csr(x.indptr.copy(), x.indices.copy(), x.values, x.shape)
    return Coo(x.indices.copy(), x.values, x.shape)
