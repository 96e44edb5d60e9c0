"""Searching the bytes of data folders for what must have left them."""

import numpy as np

_PIECE_BYTES = 8


def bytes_under(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file())


def names_found(folder, arrays):
    """The names of the arrays of which any 8 bytes are in a file. So their values must be rare."""
    data = bytes_under(folder)

    def is_found(array):
        whole = np.asarray(array).tobytes()
        starts = range(0, len(whole) - _PIECE_BYTES + 1, _PIECE_BYTES)
        return any(whole[start : start + _PIECE_BYTES] in data for start in starts)

    return {name for name, array in arrays.items() if is_found(array)}
