"""The arguments of a write, checked and converted to the table's types."""

from collections.abc import Mapping

from numpy.typing import ArrayLike

from embank_kernels.checks import as_array, as_floats, as_ids
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import Error, InvalidArgument, about
from embank_protos.codecs.chunks import (
    Chunk,
    check_values,
    quantized_if_due,
    slot_column,
    slot_label,
)
from embank_protos.spec import TableSpec


def checked_chunk(
    spec: TableSpec, ids: Array, values: ArrayLike | None, state: Mapping[str, ArrayLike] | None
) -> Chunk:
    """Check the arguments of `write` and flatten them. `ids` have been checked already.

    The values for a table of int8 are quantized.
    """
    try:
        if state is not None and not isinstance(state, Mapping):
            raise InvalidArgument(f"state is {type(state).__name__}, but must be a dict of slots")
        if values is not None:
            values = as_array("values", values)
            dtype = spec.read_type if values.dtype == spec.read_type else spec.compute_type
            values = as_floats("values", values, dtype, (*ids.shape, spec.dim))
            values = values.reshape(-1, spec.dim)
        slots = {name: _slot(spec, name, given, ids.shape) for name, given in (state or {}).items()}
        chunk = Chunk(ids.reshape(-1), values, slots)
        check_values(chunk, spec)
    except Error as error:
        raise about(spec.label, error) from None
    return quantized_if_due(chunk, spec)


def _slot(spec: TableSpec, name: str, given: ArrayLike, shape: tuple[int, ...]) -> Array:
    column = slot_column(spec, name)
    label = slot_label(name)
    if column.dtype == INT64:
        array = as_array(label, given)
        # PyTorch keeps its counters as floats.
        if array.dtype.kind == "f" and (abs(array) <= 2**53).all() and not (array % 1).any():
            given = array.astype(INT64)
        else:
            given = as_ids(label, array)
    return as_floats(label, given, column.dtype, (*shape, *column.shape)).reshape(-1, *column.shape)
