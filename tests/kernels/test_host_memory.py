"""The unused end of a growing array goes back to the system."""

import ctypes
import mmap
import sys

import numpy as np
import pytest

from embank_kernels.cpu import memory


def resident_pages(address, count):
    flags = (ctypes.c_ubyte * count)()
    size = ctypes.c_size_t(count * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), size, flags) == 0
    return sum(flag & 1 for flag in flags)


@pytest.mark.skipif(sys.platform != "linux", reason="huge pages are Linux's")
def test_giving_back_an_array_s_end_keeps_its_rows_and_it_grows_on():
    array = memory.grow(memory.allocate((0, 3), np.dtype(np.int64), 10**6), 200_001)
    array[:] = 7
    memory.trim_ends()
    end = array.ctypes.data + array.nbytes
    assert resident_pages(end + -end % mmap.PAGESIZE, 512) == 0
    array = memory.grow(array, 400_000)
    array[200_001:] += 1
    memory.trim_ends()
    assert (array[:200_001] == 7).all()
    assert (array[200_001:] == 1).all()
