"""Searching the bytes of data folders for what must have left them."""

import numpy as np

_PIECE_BYTES = 8


def bytes_under(folder):
    return b"".join(path.read_bytes() for path in _files(folder))


def names_found(folder, arrays):
    """The names of the arrays of which any 8 bytes are in a file. So their values must be rare."""
    data = bytes_under(folder)
    return {name for name, array in arrays.items() if _holds(data, array)}


def files_with(folder, arrays):
    """The files that hold any 8 bytes of any of these arrays."""
    contents = {path: path.read_bytes() for path in _files(folder)}
    return [path for path, data in contents.items() if any(_holds(data, each) for each in arrays)]


def _files(folder):
    return [path for path in sorted(folder.rglob("*")) if path.is_file()]


def _holds(data, array):
    whole = np.asarray(array).tobytes()
    starts = range(0, len(whole) - _PIECE_BYTES + 1, _PIECE_BYTES)
    return any(whole[start : start + _PIECE_BYTES] in data for start in starts)
