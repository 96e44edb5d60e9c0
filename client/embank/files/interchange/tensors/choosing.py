"""Which of a file's arrays are the rows, and which their ids."""

import difflib
import functools
import re
from collections.abc import Iterator

import numpy as np

from embank.files.interchange.keys import Keys, Meaning, are_whole, meaning_of
from embank.files.interchange.options import Options
from embank.files.interchange.source import Piece, Source, listing, quoted
from embank.files.interchange.tensors.numpy_files import NAMELESS
from embank.files.interchange.tensors.scales import scaled
from embank.files.interchange.tensors.stored import Arrays, StoredArray
from embank.files.interchange.writers import IDS, WEIGHT
from embank_kernels.errors import InvalidArgument, about

_EMBEDDING_NAME = re.compile(r"emb|wte|wpe|shared|vectors|table", re.IGNORECASE)
_SAMPLE_ROWS = 1 << 16


def choose(arrays: Arrays, options: Options) -> Source:
    options.refuse("a file of tensors", "header", "trim", "encoding")
    key = _key_of_rows(arrays, options)
    dtype, shape = _readable(arrays, key).tensor
    if len(shape) not in (1, 2) or not _is_float(arrays[key]):
        raise InvalidArgument(
            f"{_label(key)} is {shape} of {dtype.name}, but must be (rows, dim) of floats"
        )
    rows = shape[0]
    dim = shape[1] if len(shape) == 2 else 1
    weight, scale_key = scaled(arrays, key)
    values_from = _label(key) + (f" times {quoted(scale_key)}" if scale_key else "")
    without_scale = {name: array for name, array in arrays.items() if name != scale_key}
    ids_key = _key_of_ids(without_scale, key, options)
    ids = None if ids_key is None else _checked_ids(arrays, ids_key, rows)

    def pieces(step: int) -> Iterator[Piece]:
        for start in range(0, rows, step):
            keys = None if ids is None else _keys(ids, start, start + step)
            yield Piece(keys, weight.rows(start, start + step).reshape(-1, dim))

    tensor = weight.tensor._replace(shape=(rows, dim))
    if ids is None or ids_key is None:
        options.refuse("rows without ids", "text")
        return Source(tensor, pieces, Meaning.COUNTED, False, values_from)
    all_keys = (_keys(ids, start, start + _SAMPLE_ROWS) for start in range(0, rows, _SAMPLE_ROWS))
    strings = all_keys if ids.tensor.dtype.kind in "US" else None
    meaning = meaning_of(strings, options.text, _label(ids_key))
    return Source(tensor, pieces, meaning, meaning is Meaning.WORDS, values_from, _label(ids_key))


def _key_of_rows(arrays: Arrays, options: Options) -> str:
    key = options.key
    if key is not None and list(arrays) == [NAMELESS]:
        raise InvalidArgument(f"the key is {key!r}, but the file has one array and no keys")
    if key is not None:
        if key not in arrays:
            raise InvalidArgument(f"there is no tensor {key!r}{_likely(arrays, key)}")
        return key
    others = [name for name in arrays if name not in (IDS, options.ids)]
    floats = [name for name in others if _is_float(arrays[name]) or _may_be_anything(arrays[name])]
    likely = others if len(others) == 1 else floats
    if WEIGHT in arrays:
        likely = [WEIGHT]
    if len(likely) != 1 or any(_outranks(arrays[name], arrays[likely[0]]) for name in others):
        raise InvalidArgument(f"--key must pick a tensor{_likely(arrays, None)}")
    return likely[0]


def _outranks(other: StoredArray, chosen: StoredArray) -> bool:
    """Whether `other` may be the rows rather than `chosen`.

    Rows of one value are rare, so a matrix or an unreadable entry beside a 1-D array may be meant.
    """
    if other is chosen or len(chosen.tensor.shape) != 1:
        return False
    shape = other.tensor.shape
    is_matrix = len(shape) == 2 and min(shape) > 1
    return is_matrix or (other.fault is not None and shape == chosen.tensor.shape)


def _likely(arrays: Arrays, mistyped: str | None) -> str:
    """The end of a message, with the tensors that are most likely to be the rows."""
    if not arrays:
        return "; the file has none"
    close = difflib.get_close_matches(mistyped, arrays, cutoff=0.8) if mistyped else []

    def unlikeliness(key: str) -> tuple[bool, ...]:
        is_matrix = len(arrays[key].tensor.shape) == 2 and _is_float(arrays[key])
        return key not in close, not is_matrix, not _EMBEDDING_NAME.search(key)

    longest_first = sorted(arrays, key=lambda key: arrays[key].tensor.shape, reverse=True)
    return f"; the likely ones are:{_listed(arrays, sorted(longest_first, key=unlikeliness))}"


def _key_of_ids(arrays: Arrays, key: str, options: Options) -> str | None:
    if options.counts_rows:
        return None
    rows = arrays[key].tensor.shape[0]
    others = [name for name in arrays if name != key]
    if options.ids in others:
        return options.ids
    if options.ids is None and IDS in others and (key == WEIGHT or others == [IDS]):
        return IDS
    beside = [name for name in others if not (arrays[name].fault and key.startswith(f"{name}."))]
    candidates = [name for name in beside if _could_be_ids(arrays[name], rows)]
    if options.ids is not None:
        likely = f"; it could be:{_listed(arrays, candidates)}" if candidates else ""
        raise InvalidArgument(
            f"--ids is {options.ids!r}, but must be another tensor or none{likely}"
        )
    if candidates == [IDS]:
        return IDS
    if candidates:
        raise InvalidArgument(
            f"the ids of {_label(key)} may be in the file; give --ids none to count its rows "
            f"from 0, or --ids with one of:{_listed(arrays, candidates)}"
        )
    if IDS in others and not _has_other_owner(arrays):
        return IDS  # To be refused for its shape or its values.
    return None


def _could_be_ids(array: StoredArray, rows: int) -> bool:
    if _lies_flat(array, rows):
        array = _upright(array)
        # Such as BERT's position_ids, which give what counting gives.
        if array.tensor.dtype.kind in "iu" and np.array_equal(array.rows(0, rows), range(rows)):
            return False
    dtype, shape = array.tensor
    if shape not in ((rows,), (rows, 1)):
        return False
    if not _is_float(array):
        return dtype.kind in "iuUSOV"
    # A bias that has never been trained is whole too, but it is all one value.
    sample = array.rows(0, _SAMPLE_ROWS)
    return are_whole(sample) and (rows == 1 or bool((sample != sample[:1]).any()))


def _lies_flat(array: StoredArray, rows: int) -> bool:
    return rows > 1 and array.tensor.shape == (1, rows)


def _upright(array: StoredArray) -> StoredArray:
    """View an array of shape (1, n) as (n,). Its only row is read whole."""
    whole = functools.cache(lambda: array.rows(0, 1)[0])
    tensor = array.tensor._replace(shape=array.tensor.shape[1:])
    return StoredArray(tensor, lambda start, stop: whole()[start:stop], array.fault)


def _has_other_owner(arrays: Arrays) -> bool:
    """Whether `ids` has one id for each row of some matrix, which is not the chosen one."""
    length = arrays[IDS].tensor.shape[:1]
    return any(
        len(array.tensor.shape) == 2
        and array.tensor.shape[:1] == length
        and _could_be_ids(arrays[IDS], length[0])
        for name, array in arrays.items()
        if name != IDS
    )


def _checked_ids(arrays: Arrays, key: str, rows: int) -> StoredArray:
    ids = _readable(arrays, key)
    if _lies_flat(ids, rows):
        ids = _upright(ids)
    dtype, shape = ids.tensor
    if shape not in ((rows,), (rows, 1)) or not (dtype.kind in "iuUS" or _is_float(ids)):
        raise InvalidArgument(
            f"{_label(key)} is {shape} of {dtype.name}, but must be {(rows,)} of integers or "
            "strings; --ids none counts the rows from 0"
        )
    return ids


def _keys(ids: StoredArray, start: int, stop: int) -> Keys:
    keys = ids.rows(start, stop).reshape(-1)
    return keys.tolist() if keys.dtype.kind == "O" else keys


def _readable(arrays: Arrays, key: str) -> StoredArray:
    if fault := arrays[key].fault:
        raise about(_label(key), fault)
    return arrays[key]


def _is_float(array: StoredArray) -> bool:
    return "float" in array.tensor.dtype.name


def _may_be_anything(array: StoredArray) -> bool:
    return array.fault is not None and len(array.tensor.shape) != 1


def _label(key: str) -> str:
    return "the file's array" if key == NAMELESS else f"the tensor {quoted(key)}"


def _listed(arrays: Arrays, keys: list[str]) -> str:
    lines = []
    for key in keys:
        dtype, shape = arrays[key].tensor
        kind = "not readable" if arrays[key].fault else f"{shape} of {dtype.name}"
        lines.append(f"{quoted(key)[1:-1]}  {kind}")
    return listing(lines)
