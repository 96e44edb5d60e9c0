"""A dense array, as a view of a table whose rows hold its elements in order."""

import math

import numpy as np
from numpy.typing import ArrayLike

from embank.changes.gradient import Gradient, table_gradient_of
from embank.sharding.out_of_memory import explains_out_of_memory
from embank.tables import bulk
from embank.tables.handle import Handle
from embank.tables.write_checks import checked_chunk
from embank_kernels.checks import as_array, as_floats, check_finite
from embank_kernels.dtypes import FLOAT32, INT64, Array, is_float
from embank_kernels.errors import Error, InvalidArgument, about
from embank_kernels.init import Constant
from embank_kernels.optim.rule import Rule
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec

_WIDEST_ROW = 256


class Parameter(Handle):
    """A dense array on the shards, from `client.create_parameter` or `client.parameter`.

    It is thread-safe and can be pickled. `Client` says how, and lists the errors that any call to
    the shards may raise.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the value."""
        return self._table.spec.parameter_shape or ()

    @explains_out_of_memory
    def read(self) -> Array:
        """Read the value.

        Returns:
            A new array of the parameter's shape and type.

        Raises:
            NotFound: The parameter has been dropped.
        """
        rows = bulk.read_values(self._table.session, self._table.ref, _ids(self._table.spec))
        return rows.reshape(self.shape)

    @explains_out_of_memory
    def write(self, value: ArrayLike) -> None:
        """Set the value. The optimizer's state is kept.

        Args:
            value: An array of the parameter's shape.

        Raises:
            InvalidArgument: `value` has a wrong shape or is not finite. Nothing is written.
            NotFound: The parameter has been dropped.
        """
        bulk.write(self._table.session, self._table.ref, value_chunk(self._table.spec, value))

    @explains_out_of_memory
    def state(self) -> dict[str, Array]:
        """Read the optimizer's state.

        Returns:
            The slots by name, each shaped as the parameter.

        Raises:
            NotFound: The parameter has been dropped.
        """
        slots = bulk.read_state(self._table.session, self._table.ref, _ids(self._table.spec))
        for name, slot in slots.items():
            if slot.ndim == 1:  # One value for each row, such as a count of steps.
                slots[name] = slot.repeat(self._table.spec.dim)
        return {name: slot.reshape(self.shape) for name, slot in slots.items()}

    @explains_out_of_memory
    def gradient(self, grad: ArrayLike) -> Gradient:
        """Make a gradient, to push together with those of tables.

        Args:
            grad: An array of the parameter's shape.

        Returns:
            A gradient for `client.push`, with its own copy of `grad`.

        Raises:
            InvalidArgument: `grad` has a wrong shape or type.
        """
        return Gradient(self._table.row_gradient(_ids(self._table.spec), "grad", grad, self.shape))

    @explains_out_of_memory
    def push(self, grad: ArrayLike) -> None:
        """Update the value: short for `client.push(parameter.gradient(grad))`.

        Args:
            grad: An array of the parameter's shape.

        Raises:
            Error: As for `gradient` and `Client.push`.
        """
        self._table.push(table_gradient_of(self.gradient(grad)))


def parameter_spec(name: str, value: ArrayLike, rule: Rule | None) -> TableSpec:
    array = as_array("value", value)
    if not array.size:
        raise InvalidArgument(f"value has shape {array.shape}, but must have elements")
    # The width divides the size exactly. Padding could become NaN or infinite under the optimizer,
    # and shards skip the update of a row that is not finite.
    dim = next(width for width in range(_WIDEST_ROW, 0, -1) if math.prod(array.shape) % width == 0)
    native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    return TableSpec(
        name=name,
        dim=dim,
        rows=array.size // dim,
        dtype=native if is_float(native) else FLOAT32,
        master_weights=True,
        init=Constant(0.0),
        seed=0,
        rule=rule,
        parameter_shape=array.shape,
    )


def value_chunk(spec: TableSpec, value: ArrayLike) -> Chunk:
    try:
        array = as_floats("value", value, spec.compute_type, spec.parameter_shape or ())
        check_finite("value", array)
    except Error as error:
        raise about(spec.label, error) from None
    return checked_chunk(spec, _ids(spec), array.reshape(-1, spec.dim), None)


def _ids(spec: TableSpec) -> Array:
    return np.arange(spec.rows or 0, dtype=INT64)
