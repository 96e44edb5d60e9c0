"""Launching softmax and its backward."""

from typing import Any

import cupy

from embank_kernels.cuda.compile import assemble, text_of
from embank_kernels.cuda.gpu import Gpu
from embank_kernels.cuda.grids import team_size, teams
from embank_kernels.dtypes import DType, compute_type

_ENTRIES_A_THREAD = 4
_ENOUGH_THREADS = 1 << 17


def softmax_source(stored: DType) -> str:
    return assemble(text_of("softmax.cu"), Stored=stored, Real=compute_type(stored))


def softmax(gpu: Gpu, values: Any, offsets: Any, order: Any, log: bool) -> tuple[Any, Any]:
    out = cupy.empty(values.shape, values.dtype)
    log_sums = cupy.empty((len(offsets) - 1, values.shape[1]), compute_type(values.dtype))
    _launch(gpu, "softmax", offsets, order, out, log_sums, values, int(log))
    return out, log_sums


def softmax_backward(gpu: Gpu, y: Any, dy: Any, offsets: Any, order: Any, log: bool) -> Any:
    out = cupy.empty(y.shape, y.dtype)
    _launch(gpu, "softmax_backward", offsets, order, out, y, dy, int(log))
    return out


def _launch(gpu: Gpu, name: str, offsets: Any, order: Any, out: Any, *rest: Any) -> None:
    entries, width = out.shape
    groups = len(offsets) - 1
    wanted = -(-entries // (_ENTRIES_A_THREAD * groups or 1))
    if width > 1:  # Teams of one read adjacent columns, so larger ones only serve to fill the GPU.
        wanted = min(wanted, _ENOUGH_THREADS // (groups * width or 1))
    gpu.launch(
        gpu.kernel(name, softmax_source, out.dtype),
        teams(groups * width, team_size(wanted)),
        (offsets, order, groups, width, out, *rest),
    )
