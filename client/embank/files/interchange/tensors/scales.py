"""The scale that an 8-bit float tensor is stored with: applied if it is clear, and else refused."""

import numpy as np

from embank.files.interchange.source import listing, quoted
from embank.files.interchange.tensors.stored import Arrays, StoredArray
from embank_kernels.dtypes import FLOAT32, Array
from embank_kernels.errors import InvalidArgument

_SUFFIX = "_scale"
_MARKS = ("scale", "zero_point")
# These scale a layer's activations, and not its weight.
_OF_ACTIVATIONS = ("input_scale", "scale_input", "output_scale", "k_scale", "v_scale", "kv_scale")


def scaled(arrays: Arrays, key: str) -> tuple[StoredArray, str | None]:
    """The tensor's real values, and the key of its scale if it has one."""
    weight = arrays[key]
    if weight.tensor.dtype.itemsize != 1:
        return weight, None
    found = [name for name in arrays if _could_scale(arrays, name, key)]
    if not found:
        return weight, None
    rows, dim = (*weight.tensor.shape, 1)[:2]
    scale = arrays[found[0]]
    shape = _as_matrix(scale.tensor.shape, rows, dim)
    if found != [key + _SUFFIX] or shape is None or "float" not in scale.tensor.dtype.name:
        others = [f"{quoted(name)[1:-1]}  {arrays[name].tensor.shape}" for name in found]
        raise InvalidArgument(
            f"{quoted(key)} is of 8-bit floats with a scale, but the only one that is applied is "
            f"{quoted(key + _SUFFIX)}, shaped (), ({rows}, 1) or (1, {dim}); save it in a wider "
            f"type. Beside it are:{listing(others)}"
        )

    def scaled_rows(start: int, stop: int) -> Array:
        values = weight.rows(start, stop).reshape(-1, dim).astype(FLOAT32)
        factors = scale.rows(start, stop) if shape[0] > 1 else scale.rows(0, dim)
        with np.errstate(all="ignore"):  # What is not finite is refused later.
            product: Array = values * factors.reshape(-1, shape[1]).astype(FLOAT32)
        return product

    return StoredArray(weight.tensor._replace(dtype=FLOAT32), scaled_rows), found[0]


def _could_scale(arrays: Arrays, name: str, key: str) -> bool:
    if name == key or not any(mark in name.lower() for mark in _MARKS):
        return False
    if name.removeprefix(key)[:1] in ("_", "."):
        return True
    owner = name.removesuffix("_inv").removesuffix(_SUFFIX)
    if (owner != name and owner in arrays) or name.rpartition(".")[2] in _OF_ACTIVATIONS:
        return False
    return "." not in name or name.startswith(key.rpartition(".")[0] + ".") or "." not in key


def _as_matrix(shape: tuple[int, ...], rows: int, dim: int) -> tuple[int, int] | None:
    """The scale's shape in two dimensions, if there is just one way to apply it."""
    if shape in ((), (1,), (1, 1)):
        return 1, 1
    if shape == (rows, 1) or (shape == (rows,) and rows != dim):
        return rows, 1
    if shape == (1, dim) or (shape == (dim,) and rows != dim):
        return 1, dim
    return None
