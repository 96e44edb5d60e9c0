"""Small arrays share huge pages, and must not disturb each other."""

import mmap

import numpy as np

from embank_kernels.cpu.arena import HUGE_PAGE, Arena


def test_arrays_start_zeroed_and_keep_their_bytes_when_others_are_freed():
    rng = np.random.default_rng(0)
    arena = Arena()
    kept = {}
    for mark in range(1, 101):  # More than one mapping holds.
        size = int(rng.integers(1, HUGE_PAGE))
        array = arena.take(size)
        assert len(array) >= size
        assert array.ctypes.data % mmap.PAGESIZE == 0
        assert not array.any()
        array[:] = mark
        if rng.random() < 0.5:
            kept[mark] = array
    for mark, array in kept.items():
        assert (array == mark).all()


def test_a_view_keeps_its_pages():
    array = Arena().take(1 << 16)
    array[:] = 7
    view = array[4096:8192].view(np.uint16).reshape(-1, 8)
    del array
    assert (view == 0x0707).all()
