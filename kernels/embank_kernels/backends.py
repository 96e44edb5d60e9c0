"""Choosing a back end, by its name or by where some arrays lie."""

import functools
import importlib
import re
import sys

from embank_kernels.cpu.device import CpuDevice
from embank_kernels.device import Device
from embank_kernels.errors import InvalidArgument, Unavailable


def open_device(name: str, threads: int = 1) -> Device:
    """The device called `cpu`, `cuda` or `cuda:N`. Large CPU calls are split over `threads`."""
    if name == "cpu":
        return _cpu(threads)
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name):
        return _cuda(int(match[1] or 0))
    raise InvalidArgument(f'device is {name!r}, but must be "cpu", "cuda" or "cuda:N"')


def device_of(*arrays: object) -> Device:
    """The one device that holds these arrays. Lists, numbers and `None` go with any device."""
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return _cpu(1)
    numbers = set()
    on_host = False
    for array in arrays:
        if isinstance(array, cupy.ndarray):
            numbers.add(array.data.device_id)
        elif getattr(array, "ndim", None):
            on_host = True
    if not numbers:
        return _cpu(1)
    if on_host or len(numbers) > 1:
        names = [f"cuda:{number}" for number in sorted(numbers)]
        if on_host:
            names.insert(0, "cpu")
        raise InvalidArgument(
            f"the arrays are on {' and '.join(names)}, but must all be on one device"
        )
    number = numbers.pop()
    current = cupy.cuda.runtime.getDevice()
    if number != current:  # CuPy would put temporary arrays on the other GPU.
        raise InvalidArgument(
            f"the arrays are on cuda:{number}, but CuPy's current device is cuda:{current}; "
            f"make the call within `with cupy.cuda.Device({number})`"
        )
    return _cuda(number)


@functools.cache
def _cpu(threads: int) -> Device:
    return CpuDevice(threads)


@functools.cache
def _cuda(number: int) -> Device:
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        raise Unavailable(
            f"cuda:{number} needs CuPy, which cannot be imported ({error}); "
            "pip install 'embank[cuda]' for CUDA 13 or 'embank[cuda12]' for CUDA 12"
        ) from None
    from embank_kernels.cuda.device import CudaDevice

    return CudaDevice(number)


HOST = open_device("cpu")  # For work on the host, whatever device holds the rows.
