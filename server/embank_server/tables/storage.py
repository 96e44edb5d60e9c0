"""A table's arrays on the device: the served rows, their master copy and the slots."""

import numpy as np

from embank_kernels.device import Device
from embank_kernels.dtypes import Array
from embank_kernels.init import first_values
from embank_protos.codecs.chunks import Chunk
from embank_protos.spec import TableSpec


class Storage:
    """Addressed by position. Arrays given to it and returned by it are on the host."""

    def __init__(self, device: Device, spec: TableSpec, capacity: int, most_rows: int) -> None:
        self._device, self._spec = device, spec
        shape = (capacity, spec.dim)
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

    def grow(self, capacity: int) -> None:
        if capacity <= len(self.served):
            return
        grow = self._device.grow
        self.served = grow(self.served, capacity)
        if self.master is not None:
            self.master = grow(self.master, capacity)
        for name, slot in self.slots.items():
            self.slots[name] = grow(slot, capacity)

    def first_rows(self, ids: Array, with_slots: bool = True) -> Chunk:
        """What these ids hold before any update."""
        spec = self._spec
        values = first_values(spec.init, spec.seed, ids, spec.dim, spec.compute_type)
        slots = {
            name: np.full((len(ids), *spec.slots[name].shape), first, spec.slots[name].dtype)
            for name, _, first in (spec.rule.slots if spec.rule and with_slots else ())
        }
        return Chunk(ids, values, slots)

    def read(self, ids: Array, positions: Array, exact: bool, slots: bool) -> Chunk:
        device, names = self._device, list(self.slots) if slots else []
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
