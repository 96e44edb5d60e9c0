"""Writing many pieces of the GPU's memory with one upload and one launch."""

from collections.abc import Callable

import numpy as np

from embank_kernels.cuda import memory
from embank_kernels.cuda.batches import padded
from embank_kernels.cuda.compile import assemble, text_of
from embank_kernels.cuda.gpu import Gpu
from embank_kernels.cuda.grids import WARP, teams
from embank_kernels.dtypes import INT64, UINT8, Array
from embank_kernels.offsets import running_totals

_CHUNK = 4096  # The bytes that one team copies.


def pieces_source() -> str:
    return assemble(text_of("batch.cuh"), text_of("pieces.cu"), CHUNK=_CHUNK)


def write_pieces(gpu: Gpu, targets: Array, sizes: Array, write: Callable[[Array], None]) -> None:
    """`write` gets a null address for a piece of no bytes, whose target is not looked at."""
    used = sizes > 0
    targets, sizes = targets[used], sizes[used]
    starts = running_totals(padded(sizes))
    buffer = np.empty(starts[-1], UINT8)
    places = np.zeros(used.shape, INT64)
    places[used] = buffer.ctypes.data + starts[:-1]
    write(places)
    if not len(sizes):
        return
    first_chunks = running_totals(-(-sizes // _CHUNK))
    pieces = np.stack((targets, starts[:-1], sizes), axis=1)
    firsts, *rest = memory.upload(gpu, [first_chunks, pieces, buffer])
    kernel = gpu.kernel("write_pieces", pieces_source)
    gpu.launch(kernel, teams(int(first_chunks[-1]), WARP), (firsts, len(sizes), *rest))
