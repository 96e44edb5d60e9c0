"""The memory that Python and NumPy take for some work."""

import tracemalloc


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def warm_peak_bytes(work):
    """Of a second run, since the first compiles kernels."""
    work()
    return peak_bytes(work)
