"""Launching the kernel that scores rows against queries. Only the pairs that it keeps come back."""

from typing import Any

import cupy
import numpy as np

from embank_kernels.cuda import memory
from embank_kernels.cuda.compile import assemble, text_of
from embank_kernels.cuda.gpu import Gpu
from embank_kernels.cuda.grids import teams, vector_for
from embank_kernels.dtypes import INT64, Array, DType, compute_type, dim_of
from embank_kernels.nearest import Metric, Probes, Scored
from embank_kernels.types import RowFormat

_GROUP = 4  # The queries that a thread takes at a time.


def scoring_source(stored: DType, vector: int, metric: Metric) -> str:
    return assemble(
        text_of("columns.cuh"),
        text_of("scoring.cu"),
        vector=vector,
        Stored=stored,
        Real=compute_type(stored),
        GROUP=_GROUP,
        IS_COSINE=metric == "cosine",
        IS_L2=metric == "l2",
    )


class CudaScorer:
    """Rows and probes must start where the device's allocations do, as whole arrays."""

    working_bytes = 0
    brief_work = 1 << 33

    def __init__(self, gpu: Gpu, format: RowFormat, metric: Metric) -> None:
        self._gpu = gpu
        vector = vector_for(format.dim, format.dtype)
        self._kernel = gpu.kernel("score", scoring_source, format.dtype, vector, metric)

    def __call__(
        self, rows: Array, start: int, stop: int, probes: Probes, floors: Array, most: int
    ) -> Scored | None:
        return self._gpu.do(self._score, rows, start, stop, probes, floors, most)

    def _score(
        self, gpu: Gpu, rows: Any, start: int, stop: int, probes: Probes, floors: Array, most: int
    ) -> Scored | None:
        found = [cupy.empty(most, dtype) for dtype in (INT64, INT64, floors.dtype)]
        sent_floors, counter = memory.upload(gpu, [floors, np.zeros(1, INT64)])
        given = (rows, dim_of(rows), start, stop, *probes, sent_floors, len(floors))
        grid = teams(stop - start, 1, -(-len(floors) // _GROUP))
        gpu.launch(self._kernel, grid, (*given, *found, counter, most))
        count = int(memory.download(gpu, [counter])[0][0])
        if count > most:
            return None
        return Scored(*memory.download(gpu, [array[:count] for array in found]))
