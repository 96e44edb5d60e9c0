"""The tensors of a file from `torch.save`, read by PyTorch's loader that runs no code.

Nested dicts and lists are flattened, with their keys joined by dots, as in a state dict.
"""

import contextlib
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from embank.files.interchange.extras import import_extra
from embank.files.interchange.source import quoted
from embank.files.interchange.tensors.numpy_files import NAMELESS
from embank.files.interchange.tensors.stored import Arrays, StoredArray, unreadable
from embank.files.interchange.writers import IDS
from embank.files.safetensors_header import Tensor
from embank_kernels.dtypes import Array, DType
from embank_kernels.errors import InvalidArgument

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")  # Of the format before PyTorch 1.6.
_SAFE_SINCE = "2.6"  # Before it, a file could get around weights_only (CVE-2025-32434).
_MOST_DEPTH = 32
_CONTAINERS = (dict, list, tuple, set)


class _PlainList(NamedTuple):
    """Of strings or of integers, which may be the ids."""

    items: list[Any]


def open_torch(path: Path, files: contextlib.ExitStack) -> Arrays:
    torch = import_extra("torch", "torch", "a PyTorch file")
    if torch.__version__ < _SAFE_SINCE:  # It compares as a version.
        raise InvalidArgument(
            f"PyTorch is {torch.__version__}, but reading files safely needs {_SAFE_SINCE} or later"
        )
    arrays: Arrays = {}
    for key, value in _leaves(torch, NAMELESS, _load(torch, path), set(), 0):
        if isinstance(value, torch.Tensor):
            array = _of_tensor(torch, value)
        elif isinstance(value, _PlainList):
            array = _of_list(value.items)
        elif isinstance(value, _CONTAINERS) and _may_list_rows(torch, key, value):
            array = unreadable((len(value),), _not_ids(value))
        else:
            continue
        if key in arrays:
            array = unreadable((), InvalidArgument("two entries have that key, once flattened"))
        arrays[key] = array
    return arrays


def _load(torch: Any, path: Path) -> object:
    try:
        with warnings.catch_warnings(action="ignore"):
            mapped = zipfile.is_zipfile(path)
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # A damaged pickle raises nearly any kind.
        if code := re.search(r"GLOBAL (\S+)|(TorchScript)", str(error)):
            raise InvalidArgument(
                f"it holds {quoted(code[1] or code[2])}, and code is never unpickled; save the "
                "tensors alone, as with torch.save(model.state_dict(), ...)"
            ) from None
        # The rest of PyTorch's message advises loading the file unsafely.
        reason = str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
        raise ValueError(f"{type(error).__name__}: {quoted(reason)}") from None


def _leaves(
    torch: Any, key: str, value: object, seen: set[int], depth: int
) -> Iterator[tuple[str, object]]:
    """A pickle may hold a container many times, or within itself, so each is entered once."""
    if isinstance(value, list | tuple) and (plain := _as_plain_list(torch, value)):
        yield key, plain
        return
    yield key, value
    if isinstance(value, dict | list | tuple) and id(value) not in seen and depth < _MOST_DEPTH:
        seen.add(id(value))
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(torch, f"{key}.{name}" if key else str(name), item, seen, depth + 1)


def _as_plain_list(torch: Any, values: list[Any] | tuple[Any, ...]) -> _PlainList | None:
    if set(map(type, values)) in ({str}, {int}):
        return _PlainList(list(values))
    items = [_as_id(torch, value) for value in values]
    return _PlainList(items) if set(map(type, items)) in ({str}, {int}) else None


def _as_id(torch: Any, value: Any) -> object:
    """What `[7]`, `7.0` or `tensor(7)` stands for. Any other value is given back."""
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        array = _of_tensor(torch, value)
        if array.tensor.dtype.kind in "iu":
            return array.rows(0, 1).item()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    return value


def _may_list_rows(torch: Any, key: str, container: Any) -> bool:
    """Whether it could have an item for each row, unlike a state dict or a list of losses."""
    if key in (NAMELESS, IDS):
        return key == IDS
    items = container.values() if isinstance(container, dict) else container
    if any(isinstance(item, torch.Tensor) and item.dim() > 1 for item in items):
        return False
    is_measure = (isinstance(item, float) and item % 1 > 0 for item in container)
    return bool(container) and not any(is_measure)


def _not_ids(container: object) -> InvalidArgument:
    return InvalidArgument(
        f"it is a {type(container).__name__} that is not read; save ids as a tensor, or as a list "
        "of integers alone or of strings alone, or count the rows from 0 with --ids none"
    )


def _of_list(items: list[Any]) -> StoredArray:
    dtype: DType
    held_as: DType
    if isinstance(items[0], str):
        dtype, held_as = np.dtype(str), np.dtype(object)  # A fixed width would drop final NULs.
    elif -(2**63) <= min(items) <= max(items) < 2**63:
        dtype = held_as = np.dtype(np.int64)
    elif 0 <= min(items) <= max(items) < 2**64:
        dtype = held_as = np.dtype(np.uint64)
    else:
        return unreadable((len(items),), InvalidArgument("its integers do not fit in 64 bits"))
    tensor = Tensor(dtype, (len(items),))
    return StoredArray(tensor, lambda start, stop: np.array(items[start:stop], held_as))


def _of_tensor(torch: Any, tensor: Any) -> StoredArray:
    if tensor.is_nested:
        return unreadable((), InvalidArgument("it is a nested tensor; save a plain one"))
    shape = tuple(tensor.shape)
    name = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_quantized:
        return unreadable(shape, InvalidArgument("it is quantized; save its dequantize()"))
    if tensor.is_meta:
        return unreadable(shape, InvalidArgument("it was on the meta device, and has no values"))
    if tensor.layout != torch.strided:
        return unreadable(shape, InvalidArgument("it is sparse; save its to_dense()"))
    if tensor.nbytes > tensor.untyped_storage().nbytes():
        return unreadable(shape, InvalidArgument("it is an expanded view; save its contiguous()"))
    try:
        dtype = np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        return unreadable(shape, InvalidArgument(f"it has type {name}, which is not read"))

    def rows(start: int, stop: int) -> Array:
        piece = torch.atleast_1d(tensor.detach())[start:stop]
        flat = torch.empty(piece.shape, dtype=piece.dtype).copy_(piece).view(-1)
        array: Array = flat.view(torch.uint8).numpy().view(dtype).reshape(piece.shape)
        return array

    return StoredArray(Tensor(dtype, shape), rows)
