"""Where arrays start, and that the unused end of a growing one goes back to the system."""

import ctypes
import itertools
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


@pytest.mark.parametrize(("rows", "most_rows"), [(16_896, 0), (254 << 14, 0), (10, 254 << 14)])
def test_a_table_s_arrays_start_at_cache_lines_that_lie_apart_in_a_page(rows, most_rows):
    arrays = [memory.allocate((rows, 16), np.dtype(np.float32), most_rows) for _ in range(5)]
    starts = [array.ctypes.data for array in arrays]
    assert [start % 64 for start in starts] == [0] * 5
    assert all((a - b) % 4096 >= 512 for a, b in itertools.permutations(starts, 2))
    assert not any(array[0].any() or array[-1].any() for array in arrays)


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
