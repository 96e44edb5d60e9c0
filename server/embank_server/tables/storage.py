"""A table's arrays on the device: the served rows, their master copy and the slots."""

import math
from collections.abc import Callable

import numpy as np

from embank_kernels.device import Device, Update
from embank_kernels.dtypes import FLOAT64, UINT64, Array, DType, dim_of
from embank_kernels.init import Constant, Init, first_values, first_values_kernel
from embank_kernels.jit.entry import Kernel, entry_point
from embank_kernels.program.graph import GRADIENT
from embank_kernels.records import Field, Fill
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec


class Storage:
    """Addressed by position. Arrays given to it and returned by it are on the host."""

    def __init__(self, device: Device, spec: TableSpec, capacity: int, most_rows: int) -> None:
        self._device = device
        self._spec = spec
        self._fill_kernels: list[Kernel] = []  # The record points to them.
        shape = (capacity, spec.stored_width)
        self.served = device.allocate(shape, spec.dtype, most_rows)
        self.master = (
            device.allocate(shape, spec.compute_type, most_rows) if spec.master_weights else None
        )
        self.slots = {
            name: device.allocate((capacity, *column.shape), column.dtype, most_rows)
            for name, column in spec.slots.items()
        }

    @property
    def exact(self) -> Array:
        """The rows that updates work on."""
        return self.served if self.master is None else self.master

    @property
    def operands(self) -> list[Array]:
        """In the order that the compiled update takes them."""
        return [self.exact, *self.slots.values(), *([] if self.master is None else [self.served])]

    @property
    def rows(self) -> int:
        """How many rows every array has room for."""
        return min(map(len, self.operands))

    @property
    def bytes(self) -> int:
        return sum(operand.nbytes for operand in self.operands)

    def grow(self, capacity: int) -> None:
        self._resize(lambda array: len(array) < capacity, capacity)

    def shrink(self, capacity: int) -> None:
        self._resize(lambda array: len(array) > capacity, capacity)

    def _resize(self, is_due: Callable[[Array], bool], capacity: int) -> None:
        """Check each array by itself, since an earlier call may have been refused halfway."""

        def resized(array: Array) -> Array:
            return self._device.grow(array, capacity) if is_due(array) else array

        self.served = resized(self.served)
        if self.master is not None:
            self.master = resized(self.master)
        for name, slot in self.slots.items():
            self.slots[name] = resized(slot)

    def publish(self, record: Array) -> None:
        """Tell kernels where the arrays are now."""
        addresses = [self._device.address_of(operand) for operand in self.operands]
        record[Field.OPERANDS : Field.OPERANDS + len(addresses)] = addresses
        record[Field.SERVED] = self._device.address_of(self.served)

    def describe(self, record: Array) -> None:
        """Tell kernels the size of each array's rows and, if rows may come, their first values."""
        spec = self._spec
        sizes = [math.prod(operand.shape[1:]) * operand.itemsize for operand in self.operands]
        record[Field.OPERAND_BYTES : Field.OPERAND_BYTES + len(sizes)] = sizes
        record[Field.SERVED_BYTES] = spec.stored_width * spec.dtype.itemsize
        if spec.rows:
            return
        inits = [
            spec.init,
            *(Constant(slot.first) for slot in (spec.rule.slots if spec.rule else ())),
        ]
        inits += [] if self.master is None else [spec.init]
        fills = [
            (init, operand.dtype, dim_of(operand) if operand.ndim == 2 else 1)
            for init, operand in zip(inits, self.operands, strict=True)
        ]
        for number, fill in enumerate(fills):
            self._describe_fill(record[Field.FILLS + number * len(Fill) :], *fill)
        self._describe_fill(record[Field.UNKNOWN_FILL :], spec.unknown_init, spec.dtype, spec.dim)
        record.view(UINT64)[Field.SEED] = spec.seed

    def _describe_fill(self, words: Array, init: Init, dtype: DType, width: int) -> None:
        kernel, shift, scale = first_values_kernel(init, dtype, width)
        self._fill_kernels.append(kernel)
        words[Fill.KERNEL], words[Fill.WIDTH] = entry_point(kernel), width
        words.view(FLOAT64)[[Fill.SHIFT, Fill.SCALE]] = shift, scale

    def first_rows(self, ids: Array, with_slots: bool = True) -> Chunk:
        """What these ids hold before any update: in the compute type, or as int8 stores it."""
        spec = self._spec
        dtype = spec.dtype if spec.is_quantized else spec.compute_type
        values = first_values(spec.init, spec.seed, ids, spec.dim, dtype)
        slots = {
            name: np.full((len(ids), *spec.slots[name].shape), first, spec.slots[name].dtype)
            for name, _, first in (spec.rule.slots if spec.rule and with_slots else ())
        }
        return Chunk(ids, values, slots)

    def places(self, positions: Array) -> Array:
        """Where in `served` each row is, or -1. A position of -1 stays so."""
        return positions

    def served_range(self, start: int, stop: int) -> tuple[Array, int]:
        """An array on the device that has these positions' served rows, and its first position."""
        return self.served, 0

    def read(self, ids: Array, positions: Array, exact: bool, slots: bool) -> Chunk:
        """The rows at these positions, labelled with `ids`.

        `exact` asks for the master copy, if there is one, and `slots` for the optimizer's state
        too.
        """
        device = self._device
        names = list(self.slots) if slots else []
        arrays = [self.exact if exact else self.served, *(self.slots[name] for name in names)]
        (where,) = device.upload([positions])
        values, *state = device.download([device.gather(array, where) for array in arrays])
        return Chunk(ids, values, dict(zip(names, state, strict=True)))

    def write(self, positions: Array, chunk: Chunk) -> None:
        """Set what the chunk has, at distinct positions."""
        device = self._device
        where, values, *slots = device.upload([positions, chunk.values, *chunk.slots.values()])
        for rows in (self.served, self.master):
            if values is not None and rows is not None:
                device.scatter(rows, where, device.cast(values, rows.dtype))
        for name, slot in zip(chunk.slots, slots, strict=True):
            device.scatter(self.slots[name], where, slot)


def compile_rule(device: Device, spec: TableSpec) -> Update | None:
    """The table's rule as a kernel over `Storage.operands`, or `None` if the table is frozen."""
    if spec.rule is None:
        return None
    program = spec.rule.program
    dtypes = [spec.exact_type, *(column.dtype for column in spec.slots.values())]
    dtypes.insert(GRADIENT, spec.compute_type)
    if spec.master_weights:
        program = program.with_served_copy()
        dtypes.append(spec.dtype)
    return device.compile_update(program, dtypes, spec.dim)
