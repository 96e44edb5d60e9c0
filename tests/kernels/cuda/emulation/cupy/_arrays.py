"""Arrays that compute with NumPy but, like CuPy's, refuse to be mixed with arrays on the host."""

import math

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from cupy import cuda


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        shape = (shape,) if np.ndim(shape) == 0 else tuple(shape)
        memptr = memptr or cuda.alloc(math.prod(shape) * np.dtype(dtype).itemsize)
        self._memory = memptr.mem
        start = memptr.ptr - memptr.mem.ptr
        self._values = np.ndarray(shape, dtype, memptr.mem.bytes, start, strides)

    @property
    def data(self):
        return cuda.MemoryPointer(self._memory, self._values.ctypes.data - self._memory.ptr)

    @property
    def device(self):
        return cuda.Device(self._memory.device_id)

    def get(self):
        return self._values.copy()

    def tolist(self):
        return self._values.tolist()

    def item(self):
        return self._values.item()

    def __getattr__(self, name):
        if name.startswith("_") or name in ("ctypes", "setflags"):
            raise AttributeError(name)
        found = getattr(self._values, name)
        return lifted(found, self) if callable(found) else _lift(found, [self])

    def __getitem__(self, index):
        return _lift(self._values[_lower(index, [], host_too=True)], [self])

    def __setitem__(self, index, value):
        self._values[_lower(index, [], host_too=True)] = _lower(value, [])

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        with np.errstate(all="ignore"):
            return lifted(getattr(ufunc, method))(*inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        return lifted(function)(*arguments, **options)


def _forward(name):
    return lambda self, *arguments: getattr(self._values, name)(*arguments)


for _name in ["__len__", "__bool__", "__int__", "__float__", "__str__", "__repr__", "__format__"]:
    setattr(ndarray, _name, _forward(_name))


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def asarray(value, dtype=None, order=None):
    if isinstance(value, ndarray):
        return value.astype(dtype or value.dtype, order=order or "K", copy=False)
    host = np.asarray(value, dtype)
    if host.dtype.kind in "OSU":
        raise ValueError(f"Unsupported dtype {host.dtype}")
    return _lift(host.astype(host.dtype.newbyteorder("=")), [])


def lifted(function, *owners):
    """A NumPy function for these arrays."""

    def call(*arguments, **options):
        given = list(owners)
        options = {name: _lower(value, given) for name, value in options.items()}
        return _lift(function(*_lower(arguments, given), **options), given)

    return call


def _lower(value, given, host_too=False):
    if isinstance(value, ndarray):
        given.append(value)
        return value._values
    if isinstance(value, list | tuple):
        return type(value)(_lower(item, given, host_too) for item in value)
    if isinstance(value, np.ndarray) and value.ndim and not host_too:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return value


def _lift(result, given):
    """A view stays a view of the same memory. Anything else is copied to new memory."""
    if isinstance(result, list | tuple):
        return type(result)(_lift(item, given) for item in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    for array in given:
        if result is array._values:
            return array
        if isinstance(result, np.ndarray) and np.may_share_memory(result, array._memory.bytes):
            view = object.__new__(ndarray)
            view._memory, view._values = array._memory, result
            return view
    if result.ndim > 1 and result.flags.f_contiguous and not result.flags.c_contiguous:
        return _lift(result.T, []).T
    copy = ndarray(result.shape, result.dtype)
    copy._values[...] = result
    return copy
