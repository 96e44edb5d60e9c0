"""Sparse arrays, as callers give and get them."""

from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from embank_kernels.dtypes import Array
from embank_kernels.errors import InvalidArgument


class _Borrowing:
    """A copy of the indices costs as much as a softmax, and many callers never read a result's."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("indptr", "indices") or "_borrowed" not in vars(self):
            raise AttributeError(name)
        return vars(self).setdefault(name, getattr(vars(self)["_borrowed"], name).copy())


@dataclass(frozen=True, eq=False)
class Coo(_Borrowing):
    """Entries by coordinates: `indices` is `(sparse dims, nnz)` and `values` `(nnz, *dense dims)`.

    Entries may come in any order, and those at one index add up. The call that takes it checks it.
    """

    indices: Any
    values: Any
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Csr(_Borrowing):
    """A matrix by rows: row `r` holds the entries from `indptr[r]` up to `indptr[r + 1]`.

    `indices` are their columns, in any order; those in one column add up. The call that takes it
    checks it.
    """

    indptr: Any
    indices: Any
    values: Any
    shape: tuple[int, ...]


Sparse: TypeAlias = Coo | Csr


def is_sparse(x: object) -> bool:
    """Whether this is one of ours, or SciPy's in any format."""
    return isinstance(x, Coo | Csr) or hasattr(x, "tocoo")


def as_sparse(name: str, x: Any) -> Sparse:
    """One of ours as it is, or SciPy's arrays in one of ours. Nothing in them is checked yet."""
    if isinstance(x, Coo | Csr):
        own = dict(vars(x))
        return replace(own.pop("_borrowed"), **own) if "_borrowed" in own else x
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
    """`x`, with index arrays that are copied when they are first read."""
    result = object.__new__(type(x))
    vars(result).update(values=x.values, shape=x.shape, _borrowed=x)
    return result
