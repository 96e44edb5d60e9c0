"""Strings as ids. table.proto specifies the hash, which can never change."""

import reprlib
from collections.abc import Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any

import numpy as np
import xxhash
from numpy.typing import ArrayLike

from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import InvalidArgument


def hash_ids(keys: str | Iterable[str] | ArrayLike) -> Array:
    """Turn strings into ids, for a table without `rows`.

    An id is the XXH3-64 hash, with seed 0, of the string's UTF-8, read as signed. It is the same on
    every machine and in every release. Strings are hashed as they are, so case, spaces and the
    Unicode form all count. Among 100 million strings, the chance that any two share an id is 0.03%.

    Args:
        keys: A string, or strings in a list, in nested lists, or in an array of NumPy, pandas or
            Arrow.

    Returns:
        An int64 array, shaped as `keys`.

    Raises:
        InvalidArgument: A key is missing, is not a string, or cannot be encoded as UTF-8.
    """
    strings = _as_objects(keys)
    flat = strings.ravel().tolist()
    try:
        hashes = map(xxhash.xxh3_64_intdigest, map(str.encode, flat))
        return np.fromiter(hashes, np.uint64, len(flat)).view(INT64).reshape(strings.shape)
    except (TypeError, UnicodeEncodeError):
        raise _first_fault(flat, strings.shape) from None


def _as_objects(keys: Any) -> Array:
    if isinstance(keys, Iterator | KeysView | ValuesView):
        keys = list(keys)
    elif hasattr(type(keys), "as_py"):  # NumPy would read an Arrow scalar's bytes as integers.
        keys = keys.as_py()
    elif hasattr(type(keys), "to_pylist") and getattr(keys, "null_count", None):
        keys = keys.to_pylist()  # Converting an Arrow dictionary to NumPy may fill in its nulls.
    try:
        return np.asanyarray(keys, dtype=object)
    except ValueError as error:
        raise InvalidArgument(f"keys must be strings, in rows of equal length: {error}") from None


def _first_fault(flat: list[object], shape: tuple[int, ...]) -> InvalidArgument:
    position, advice = next((n, why) for n, key in enumerate(flat) if (why := _fault_of(key)))
    index = ", ".join(map(str, np.unravel_index(position, shape)))
    name = f"keys[{index}]" if shape else "keys"
    return InvalidArgument(f"{name} is {reprlib.repr(flat[position])}, but must be {advice}")


def _fault_of(key: object) -> str | None:
    """What the key should have been, or `None` if it is right."""
    if isinstance(key, str):
        try:
            key.encode()
        except UnicodeEncodeError:
            return "valid Unicode, without a lone surrogate"
        return None
    if isinstance(key, bytes):
        return "a string; decode it"
    if isinstance(key, int | np.integer):
        return "a string; an integer is an id as it is"
    if isinstance(key, list | tuple | np.ndarray):
        return "a string; hash rows of unequal length as one flat list"
    if isinstance(key, Mapping):
        return "a string, or strings; pass its keys() or its values()"
    if isinstance(key, set | frozenset):
        return "a string, or strings in an order; sort it"
    return "a string; drop or fill in missing values first"
