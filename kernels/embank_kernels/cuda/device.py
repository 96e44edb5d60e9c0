"""An NVIDIA GPU as a `Device`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, cast

import cupy

from embank_kernels.cuda import dense, memory, pieces, softmax, update
from embank_kernels.cuda import ids as id_kernels
from embank_kernels.cuda import rows as row_kernels
from embank_kernels.cuda.gpu import Gpu
from embank_kernels.cuda.reading import CudaReader
from embank_kernels.cuda.scoring import CudaScorer
from embank_kernels.cuda.updating import CudaUpdates
from embank_kernels.device import Reader, Update, Updates
from embank_kernels.dtypes import Array, DType
from embank_kernels.nearest import Metric, Scorer
from embank_kernels.program.graph import Program
from embank_kernels.types import Groups, RowFormat, Survey, Term


class CudaDevice:
    """Within `call`, work goes to a stream of its own; elsewhere, to CuPy's current stream."""

    xp: ModuleType = cupy

    def __init__(self, number: int) -> None:
        self.name = f"cuda:{number}"
        self._gpu = Gpu(number)

    def total_memory(self) -> int:
        return self._gpu.total_memory

    def call(self) -> AbstractContextManager[object]:
        return self._gpu.call()

    def allocate(self, shape: tuple[int, ...], dtype: DType, most_rows: int = 0) -> Any:
        return self._gpu.do(memory.allocate, shape, dtype)

    def grow(self, array: Array, rows: int) -> Any:
        return self._gpu.do(memory.grow, array, rows)

    def upload(self, arrays: Sequence[Array | None]) -> list[Any]:
        return self._gpu.do(memory.upload, arrays)

    def download(self, arrays: Sequence[Array | None]) -> list[Any]:
        return self._gpu.do(memory.download, arrays)

    def address_of(self, array: Any) -> int:
        return int(array.data.ptr)

    def write_pieces(self, targets: Array, sizes: Array, write: Callable[[Array], None]) -> None:
        self._gpu.do(pieces.write_pieces, targets, sizes, write)

    def cast(self, array: Array, dtype: DType) -> Any:
        return array if array.dtype == dtype else self._gpu.do(row_kernels.cast, array, dtype)

    def survey(self, ids: Array, offsets: Array) -> Survey:
        return self._gpu.do(id_kernels.survey, ids, offsets)

    def gather(self, rows: Array, positions: Array) -> Any:
        return self._gpu.do(row_kernels.gather, rows, positions)

    def scatter(self, rows: Array, positions: Array, values: Array) -> None:
        self._gpu.do(row_kernels.scatter, rows, positions, values)

    def pool(
        self,
        rows: Array,
        positions: Array,
        offsets: Array,
        weights: Array | None = None,
        mean: bool = False,
        spare: Array | None = None,
    ) -> Any:
        return self._gpu.do(row_kernels.pool, rows, positions, offsets, weights, mean, spare)

    def pool_max(self, rows: Array, positions: Array, offsets: Array) -> tuple[Array, Array]:
        return self._gpu.do(row_kernels.pool_max, rows, positions, offsets)

    def check_and_pool(
        self,
        rows: Array,
        ids: Array,
        offsets: Array | None,
        bags: int,
        mode: str,
        weights: Array | None,
        padding: int | None,
    ) -> Any:
        work = row_kernels.check_and_pool
        return self._gpu.do(work, rows, ids, offsets, bags, mode, weights, padding)

    def dot(
        self,
        rows: Array,
        positions: Array,
        offsets: Array,
        queries: Array,
        spare: Array | None = None,
    ) -> Any:
        return self._gpu.do(row_kernels.dot, rows, positions, offsets, queries, spare)

    def scorer(self, format: RowFormat, metric: Metric) -> Scorer:
        return self._gpu.do(CudaScorer, format, metric)

    def softmax(
        self, values: Array, offsets: Array, order: Array | None = None, log: bool = False
    ) -> tuple[Array, Array]:
        return self._gpu.do(softmax.softmax, values, offsets, order, log)

    def softmax_backward(
        self, y: Array, dy: Array, offsets: Array, order: Array | None = None, log: bool = False
    ) -> Any:
        return self._gpu.do(softmax.softmax_backward, y, dy, offsets, order, log)

    def group(self, ids: Array, offsets: Array) -> Groups:
        return self._gpu.do(id_kernels.group, ids, offsets)

    def sum_rows(self, groups: Groups, term: Term) -> Any:
        return self._gpu.do(update.sum_rows, groups, term)

    def compile_update(self, program: Program, dtypes: Sequence[DType], dim: int) -> Update:
        return self._gpu.do(update.CudaUpdate, program, dtypes, dim)

    def reader(self, formats: Sequence[RowFormat]) -> Reader:
        return CudaReader(self._gpu, formats)

    def updates(self, updates: Sequence[Update], records: Array) -> Updates:
        return CudaUpdates(self._gpu, cast("Sequence[update.CudaUpdate]", updates), records)

    def run(self, program: Program, operands: Sequence[Array], scalars: Array) -> None:
        self._gpu.do(dense.run, program, operands, scalars)
