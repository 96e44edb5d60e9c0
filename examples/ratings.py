"""Reads a file of ratings, such as MovieLens's ratings.csv, ratings.dat or u.data."""

import re
import unicodedata
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from delimited import Column, Layout, read_columns, whole_number


class Ratings(NamedTuple):
    """One element a rating, in the file's order. Ids are as the file has them, with gaps."""

    users: NDArray[np.int64]
    movies: NDArray[np.int64]
    ratings: NDArray[np.float32]
    timestamps: NDArray[np.int64] | None  # Seconds since 1970, if the file has the column.


def read_ratings(path: str | Path) -> Ratings:
    """Raises `delimited.BadFile`, which names the line, for anything it cannot read for certain."""
    columns = {
        "user": Column(("userId", "user"), whole_number),
        "movie": Column(("movieId", "movie", "itemId", "item"), whole_number),
        "rating": Column(("rating",), _rating),
        "timestamp": Column(("timestamp",), _timestamp, required=False),
    }
    header = ("userId", "movieId", "rating", "timestamp")
    layouts = (
        Layout("::", header, _is_from_movielens),
        Layout("\t", header, _is_from_movielens, is_quoted=True),
    )
    values = read_columns(path, columns, layouts)
    return Ratings(
        np.array(values["user"], np.int64),
        np.array(values["movie"], np.int64),
        np.array(values["rating"], np.float32),
        np.array(values["timestamp"], np.int64) if "timestamp" in values else None,
    )


def _is_from_movielens(cells: list[str]) -> bool:
    """Its older files have no header. Stars and a time in their places tell them from others."""
    try:
        _, _, rating, timestamp = cells
        return 0 <= _rating(rating) <= 5 and _timestamp(timestamp) > 10**8
    except ValueError:
        return False


def _rating(text: str) -> float:
    text = unicodedata.normalize("NFKC", text)
    # A comma before three digits may separate thousands, so it is not taken for a decimal point.
    if not re.fullmatch(
        r"[-+]?([0-9]{1,9}(\.[0-9]*|,[0-9]{1,2})?|\.[0-9]+)([eE][-+]?0*[0-9])?", text
    ):
        raise ValueError("a number such as 3.5")
    return float(text.replace(",", "."))


def _timestamp(text: str) -> int:
    try:
        return whole_number(text)
    except ValueError:
        pass
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("seconds since 1970, or a time such as 2024-01-31 18:30:00") from None
    return int(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp())
