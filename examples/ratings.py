"""Reads a file of ratings, such as MovieLens's ratings.csv."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from delimited import Column, read_columns


class Ratings(NamedTuple):
    """One element a rating, in the file's order. Ids are as the file has them, with gaps."""

    users: NDArray[np.int64]
    movies: NDArray[np.int64]
    ratings: NDArray[np.float32]
    timestamps: NDArray[np.int64] | None  # Seconds since 1970, if the file has the column.


def read_ratings(path: str | Path) -> Ratings:
    """Raises `delimited.BadFile`, which names the line, for anything it cannot read for certain."""
    columns = {
        "user": Column(("userId", "user"), _whole_number),
        "movie": Column(("movieId", "movie", "itemId", "item"), _whole_number),
        "rating": Column(("rating",), _rating),
        "timestamp": Column(("timestamp",), _timestamp, required=False),
    }
    values = read_columns(path, columns)
    return Ratings(
        np.array(values["user"], np.int64),
        np.array(values["movie"], np.int64),
        np.array(values["rating"], np.float32),
        np.array(values["timestamp"], np.int64) if "timestamp" in values else None,
    )


def _whole_number(text: str) -> int:
    # Not 1.000, which may be a thousand, nor 1.2E+11, where a spreadsheet has dropped digits.
    match = re.fullmatch(r"([-+]?[0-9]{1,19})([.,]00?)?", text)
    if not match or not -(2**63) <= int(match[1]) < 2**63:
        raise ValueError("a whole number in plain digits that fits in 64 bits")
    return int(match[1])


def _rating(text: str) -> float:
    # A comma before three digits may separate thousands, so it is not taken for a decimal point.
    if not re.fullmatch(
        r"[-+]?([0-9]{1,9}(\.[0-9]*|,[0-9]{1,2})?|\.[0-9]+)([eE][-+]?0*[0-9])?", text
    ):
        raise ValueError("a number such as 3.5")
    return float(text.replace(",", "."))


def _timestamp(text: str) -> int:
    try:
        return _whole_number(text)
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("seconds since 1970, or a time such as 2024-01-31 18:30:00") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
