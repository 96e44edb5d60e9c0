"""A stand-in for CuPy that runs embank's CUDA kernels on the CPU.

With this folder's parent on PYTHONPATH, `--device cuda` goes through embank's real launch code and
real kernel sources, in servers too. Work is done at once, so faults of timing between streams or
between warps do not show here.
"""

import numpy as np

from cupy import cuda
from cupy._arrays import asarray, empty, lifted, ndarray

__all__ = ["asarray", "cuda", "empty", "ndarray"]

array = lambda value, dtype=None: asarray(value, dtype).copy()  # noqa: E731
asnumpy = ndarray.get


def get_default_memory_pool():
    return cuda.memory.Pool()


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    found = getattr(np, name)
    return lifted(found) if callable(found) and not isinstance(found, type) else found
