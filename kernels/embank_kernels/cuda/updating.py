"""The update of many tables: one upload, a launch for each kind of rule, and one download.

Each span gets the structs that `CudaUpdate` would pass for its table alone, and teams of the same
size, so the bits are the same. A launch group that has a row with many entries first runs a launch
for each level of partial sums.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import cupy
import numpy as np

from embank_kernels.cuda import memory
from embank_kernels.cuda.batches import (
    PACK_BYTES,
    WORD,
    ComputeTypes,
    batch_of,
    launch_groups,
    lengths,
    padded,
    set_fields,
)
from embank_kernels.cuda.gpu import Gpu
from embank_kernels.cuda.grids import teams
from embank_kernels.cuda.update import FAN_IN_BITS, CudaUpdate, levels_for, places_at
from embank_kernels.dtypes import INT32, INT64, Array
from embank_kernels.offsets import running_totals
from embank_kernels.records import Field
from embank_kernels.types import SpanGroups, Terms

# The sizes of sums.cuh's `Gradient` and update.cu's `Target`.
_GRADIENT_WORDS = 11
_TARGET_WORDS = 3


class _Arguments:
    """Each table's `Arguments` struct, end to end, as its record has them at the moment."""

    def __init__(self, updates: Sequence[CudaUpdate], records: Sequence[int]) -> None:
        template: list[int] = []
        addresses: list[int] = []
        changing: list[int] = []
        self._fields: list[Array] = []  # Views of the records, in the order of `changing`.
        self.starts: list[int] = []
        for update, record in zip(updates, records, strict=True):
            self.starts.append(len(template))
            for width in update.widths:
                addresses.append(len(template))
                changing.append(len(template))
                template += (0, width, 1)  # operand.cuh's `Operand`
            changing += range(len(template), len(template) + update.scalars)
            template += [0] * update.scalars
            self._fields.append(_view(record, Field.OPERANDS, len(update.widths)))
            self._fields.append(_view(record, Field.SCALARS, update.scalars))
        self._template = np.array(template, INT64)
        self._addresses = np.array(addresses, INT64)
        self._changing = np.array(changing, INT64)

    def read(self) -> Array:
        words = self._template.copy()
        words[self._changing] = np.concatenate(self._fields)
        # A misaligned load would leave the GPU unusable for the rest of the process.
        if np.count_nonzero(words[self._addresses] % PACK_BYTES):
            raise TypeError(f"a batch's operands must start at multiples of {PACK_BYTES} bytes")
        return words


def _view(record: int, field: Field, words: int) -> Array:
    return np.ctypeslib.as_array((ctypes.c_int64 * words).from_address(record + field * WORD))


class _Sizes(NamedTuple):
    """How much work each span is, in launch order. A span that is not active has none."""

    first_groups: Array
    origins: Array  # its first entry
    groups: Array
    entries: Array
    places: dict[int, Array]  # For each level of partial sums, by its bits. See sums.cuh.


class CudaUpdates:
    """See `embank_kernels.device.Updates`."""

    def __init__(self, gpu: Gpu, updates: Sequence[CudaUpdate], records: Array) -> None:
        self._gpu = gpu
        self._order, stretches = launch_groups([update.launch_key for update in updates])
        ordered = [updates[span] for span in self._order.tolist()]
        self._groups = [(ordered[stretch.start], stretch) for stretch in stretches]
        self._arguments = _Arguments(ordered, records[self._order].tolist())
        self._dims = np.array([update.dim for update in ordered], INT64)
        self._wide = np.array([update.wide for update in ordered], INT64)
        self._reals = ComputeTypes([update.real for update in ordered])
        self._any_wide = bool(self._wide.any())
        self._row_bytes = self._dims * self._reals.itemsizes

    def __call__(self, active: Array, positions: Array, groups: SpanGroups, terms: Terms) -> Array:
        sizes = self._sizes(active, groups)
        if not np.count_nonzero(sizes.groups):
            return np.zeros(len(active), INT64)
        return self._gpu.do(self._update, sizes, positions, groups, terms)

    def _sizes(self, active: Array, groups: SpanGroups) -> _Sizes:
        order = self._order
        first_groups = groups.first_groups
        origins = groups.starts[first_groups]
        entries = lengths(origins)[order]
        counts = (lengths(first_groups) * active)[order]
        places = {}
        group_sizes = lengths(groups.starts)
        (large,) = (group_sizes > 1 << FAN_IN_BITS).nonzero()
        if len(large):
            largest = np.zeros(len(order), INT64)
            np.maximum.at(
                largest, first_groups[1:].searchsorted(large, "right"), group_sizes[large]
            )
            largest = (largest * active)[order]
            for bits in levels_for(int(largest.max())):
                places[bits] = (largest > 1 << bits) * places_at(bits, entries)
        return _Sizes(first_groups[order], origins[order], counts, entries, places)

    def _update(
        self, gpu: Gpu, sizes: _Sizes, positions: Array, groups: SpanGroups, terms: Terms
    ) -> Array:
        order = self._order
        count = len(order)
        # A line for each level of partial sums, and the last for the update itself.
        first_items = np.zeros((len(sizes.places) + 1, count + 1), INT64)
        first_items[:, 1:] = [*sizes.places.values(), sizes.groups]
        np.add.accumulate(first_items, axis=1, out=first_items)
        with_entries = groups.entries is not groups.bags  # A plain push has one array for both.
        gradients = np.empty((count, _GRADIENT_WORDS), INT64)
        targets = np.empty((count, _TARGET_WORDS), INT64)
        arrays = {
            "skipped": np.zeros(count, INT64),
            "first_items": first_items,
            "gradients": gradients,
            "targets": targets,
            "arguments": self._arguments.read(),
            "positions": positions,
            "starts": groups.starts,
            "entries": groups.entries if with_entries else None,
            "bags": groups.bags,
            "values": terms.blocks.values,
            "winners": terms.blocks.winners,
        }
        # The kernels get bare addresses. `upload` and `_scratch` keep that memory until the end.
        upload = memory.Upload([*arrays.values(), *self._reals.rounded(terms.weights)])
        at = dict(zip(arrays, upload.addresses, strict=False))
        _scratch, partials, staged = self._scratch(sizes)
        blocks, winners = terms.blocks.places.take(order, axis=1)
        set_fields(
            gradients,
            at["starts"] + sizes.first_groups * WORD,
            at["entries" if with_entries else "bags"] + sizes.origins * WORD,
            at["bags"] + sizes.origins * WORD,
            at["values"] + blocks,
            self._reals.weights_at(upload.addresses[len(arrays) :], sizes.origins),
            np.where(winners < 0, 0, at["winners"] + winners * INT32.itemsize),
            partials,
            sizes.groups,
            sizes.entries,
            self._dims,
            sizes.origins,
        )
        set_fields(
            targets,
            at["positions"] + sizes.first_groups * WORD,
            staged,
            at["skipped"] + order * WORD,
        )
        upload.send(gpu)
        self._launch(gpu, list(sizes.places), first_items, at)
        skipped: Array = memory.download(gpu, [upload.on_device(0)])[0]
        return skipped

    def _scratch(self, sizes: _Sizes) -> tuple[object, Array | int, Array | int]:
        """A block on the GPU, and each span's addresses there for partial and for staged sums."""
        if not (sizes.places or self._any_wide):
            return None, 0, 0
        partial_bytes = padded(sum(sizes.places.values()) * self._row_bytes)
        staged_bytes = padded(self._wide * sizes.groups * self._row_bytes)
        first_bytes = running_totals(partial_bytes + staged_bytes)
        block = cupy.cuda.alloc(max(int(first_bytes[-1]), 1))
        partials = block.ptr + first_bytes[:-1]
        return block, partials, partials + partial_bytes

    def _launch(self, gpu: Gpu, levels: list[int], first_items: Array, at: dict[str, int]) -> None:
        """`at` has the addresses of the uploaded arrays."""
        lines_at = [at["first_items"] + n * first_items.strides[0] for n in range(len(levels) + 1)]
        for update, stretch in self._groups:
            gradients = at["gradients"] + stretch.start * _GRADIENT_WORDS * WORD
            for line, bits in enumerate(levels):
                places, batch = batch_of(first_items[line], lines_at[line], stretch)
                gpu.launch(update.sum_spans, teams(places, update.team), (*batch, gradients, bits))
            rows, batch = batch_of(first_items[-1], lines_at[-1], stretch)
            targets = at["targets"] + stretch.start * _TARGET_WORDS * WORD
            arguments = at["arguments"] + self._arguments.starts[stretch.start] * WORD
            structs = (gradients, targets, arguments)
            gpu.launch(update.update_spans, teams(rows, update.team), (*batch, *structs))
