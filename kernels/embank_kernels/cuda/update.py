"""Launching the sums of a grouped gradient, and the sparse update. sums.cuh has the method."""

from collections.abc import Sequence
from typing import Any, TypeVar

import cupy

from embank_kernels.cuda.compile import assemble, text_of
from embank_kernels.cuda.gpu import Gpu, Kernel, Pinned
from embank_kernels.cuda.grids import WARP, aligned, by_columns, team_size, teams, vector_for
from embank_kernels.cuda.piecewise import render
from embank_kernels.dtypes import INT64, Array, DType
from embank_kernels.program.graph import GRADIENT, Kind, Program
from embank_kernels.types import Groups, Term

# Changing this changes the rounding of stored rows, so a log would replay to other values.
FAN_IN_BITS = 6

Count = TypeVar("Count", int, Array)


def levels_for(largest: int) -> range:
    """For each level of partial sums that a group of this size needs, log2 of a run's entries."""
    return range(FAN_IN_BITS, max(largest - 1, 0).bit_length(), FAN_IN_BITS)


def places_at(bits: int, entries: Count) -> Count:
    """The rows that one level of partial sums takes, as in `Gradient::places`."""
    places: Count = 2 * (((entries - 1) >> bits) + 1)
    return places


def sums_source(real: DType, vector: int) -> str:
    parts = text_of("batch.cuh"), text_of("sums.cuh"), text_of("sums.cu")
    return assemble(*parts, vector=vector, Real=real, FAN_IN_BITS=FAN_IN_BITS)


def update_source(program: Program, dtypes: tuple[DType, ...], vector: int, wide: bool) -> str:
    rule = render(program, dtypes, update=True)
    headers = text_of("batch.cuh"), text_of("sums.cuh"), text_of("operand.cuh")
    parts = *headers, rule, text_of("update.cu")
    real = dtypes[GRADIENT]
    return assemble(*parts, vector=vector, Real=real, FAN_IN_BITS=FAN_IN_BITS, WIDE=wide)


def sum_rows(gpu: Gpu, groups: Groups, term: Term) -> Any:
    count = len(groups.starts) - 1
    dim = term.values.shape[1]
    real = term.values.dtype
    out = cupy.empty((count, dim), real)
    vector = aligned(vector_for(dim, real), (term.values, term.winners))
    arguments = (*_gradient(gpu, groups, term, vector), out)
    kernel = gpu.kernel("sum_rows", sums_source, real, vector)
    gpu.launch(kernel, by_columns(count, dim // vector), arguments)
    return out


def _gradient(gpu: Gpu, groups: Groups, term: Term, vector: int) -> tuple[Any, ...]:
    """The fields of a `Gradient`, with the partial sums of its large groups under way."""
    count = len(groups.starts) - 1
    entries = len(groups.bags)
    dim = term.values.shape[1]
    real = term.values.dtype
    largest = entries - count + 1 if count else 0  # The most that one group can have.
    levels = levels_for(largest)
    places = [places_at(bits, entries) for bits in levels]
    partials = cupy.empty((sum(places), dim), real) if places else None
    arrays = (groups.starts, groups.entries, groups.bags, term.values, term.weights, term.winners)
    fields = (*arrays, partials, count, entries, dim, 0)
    for bits, size in zip(levels, places, strict=True):
        kernel = gpu.kernel("sum_runs", sums_source, real, vector)
        gpu.launch(kernel, by_columns(size, dim // vector), (*fields, bits))
    return fields


class _Skipped:
    """A count that a launched kernel keeps on the host, so that reading it needs no copy."""

    def __init__(self, gpu: Gpu, counter: Pinned) -> None:
        gpu.hold(counter)
        self._counter = counter
        self._queue = gpu.queue
        self._finishes = self._queue.finishes if self._queue else 0

    def __int__(self) -> int:
        if self._queue and self._queue.finishes == self._finishes:
            self._queue.stream.synchronize()
        return int(self._counter.bytes.view(INT64)[0])


class CudaUpdate:
    """See `embank_kernels.device.Update`. The public attributes are for `CudaUpdates`."""

    def __init__(self, gpu: Gpu, program: Program, dtypes: Sequence[DType], dim: int) -> None:
        self._gpu = gpu
        self._program = program
        self._dtypes = tuple(dtypes)
        self.dim = dim
        self.real = dtypes[GRADIENT]
        self.scalars = program.scalars
        self._layout = [
            (dtype, dim if kind is Kind.ELEMENT else 1)
            for number, (dtype, kind) in enumerate(zip(dtypes, program.operands, strict=True))
            if number != GRADIENT
        ]
        self.widths = [width for _, width in self._layout]
        self._vector = vector_for(dim, self.real)
        self.wide = dim > WARP * self._vector
        self.team = team_size(dim // self._vector)
        # The vector and the team decide the order in which a row is reduced, and so its bits.
        self.launch_key = (program, self._dtypes, self._vector, self.wide, self.team)
        self._kernel = self._compile("update", self._vector)
        self.update_spans = self._compile("update_spans", self._vector)
        self.sum_spans = gpu.kernel("sum_runs_of_spans", sums_source, self.real, self._vector)

    def __call__(
        self,
        operands: Sequence[Array],
        scalars: Array,
        positions: Array,
        groups: Groups,
        term: Term,
    ) -> Any:
        return self._gpu.do(self._launch, operands, scalars, positions, groups, term)

    def _compile(self, name: str, vector: int) -> Kernel:
        wide = self.dim > WARP * vector
        settings = (self._program, self._dtypes, vector, wide)
        return self._gpu.rule_kernel(name, update_source, *settings)

    def _launch(
        self,
        gpu: Gpu,
        operands: Sequence[Array],
        scalars: Array,
        positions: Array,
        groups: Groups,
        term: Term,
    ) -> _Skipped:
        count = len(positions)
        dim = self.dim
        real = self.real
        if term.values.dtype != real or count != len(groups.starts) - 1:
            raise TypeError(f"an update takes a gradient of {real}, and a position for each group")
        arrays: list[Any] = []
        for operand, (dtype, width) in zip(operands, self._layout, strict=True):
            if operand.dtype != dtype:
                raise TypeError(f"an operand is {operand.dtype}, but the update takes {dtype}")
            arrays += (operand, width, 1)
        vector = aligned(self._vector, (term.values, term.winners, *operands))
        kernel = self._kernel if vector == self._vector else self._compile("update", vector)
        staged = cupy.empty((count, dim), real) if dim > WARP * vector else None
        gradient = _gradient(gpu, groups, term, vector)
        counter = Pinned(INT64.itemsize)
        counter.bytes[:] = 0
        arguments = (*gradient, positions, staged, counter.address, *arrays)
        numbers = scalars[: self._program.scalars].tolist()
        gpu.launch(kernel, teams(count, team_size(dim // vector)), arguments, numbers)
        return _Skipped(gpu, counter)
