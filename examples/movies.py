"""Reads the genres in a file of movies, such as MovieLens's movies.csv, movies.dat or u.item."""

import re
import zlib
from pathlib import Path

from delimited import Column, Layout, read_columns, whole_number
from words import folded

# In the order of u.item's flags, whose first is for a movie without a known genre.
_FLAGGED = (
    *("", "Action", "Adventure", "Animation", "Children's", "Comedy", "Crime", "Documentary"),
    *("Drama", "Fantasy", "Film-Noir", "Horror", "Musical", "Mystery", "Romance", "Sci-Fi"),
    *("Thriller", "War", "Western"),
)
_FLAGS = re.compile(r"[01](\|[01]){18}")
_LAYOUTS = (
    Layout(
        "::", ("movieId", "title", "genres"), lambda cells: len(cells) == 3 and cells[0].isdecimal()
    ),
    Layout(
        "|",
        ("movieId", "title", "date", "video date", "url", "genres"),
        lambda cells: bool(_FLAGS.fullmatch("|".join(cells[5:]))),
    ),
)
# An id is the hash of MovieLens's spelling, which is title case except for these.
_SPELLINGS = {"imax": "IMAX", "children's": "Children's", "(no genres listed)": ""}


def read_genres(path: str | Path) -> dict[int, list[int]]:
    """The ids of each movie's genres. Raises `delimited.BadFile` as `read_columns` does."""
    columns = {
        "movie": Column(("movieId", "movie", "itemId", "item"), whole_number),
        "genres": Column(("genres", "genre"), _genre_ids, may_be_empty=True),
    }
    values = read_columns(path, columns, _LAYOUTS)
    genres: dict[int, list[int]] = {}
    for movie, ids in zip(values["movie"], values["genres"], strict=True):
        # A movie on several lines has the genres of all of them.
        genres[movie] = list(dict.fromkeys([*genres.get(movie, ()), *ids]))
    return genres


def _genre_ids(text: str) -> list[int]:
    if _FLAGS.fullmatch(text):
        names = [name for name, flag in zip(_FLAGGED, text[::2], strict=True) if flag == "1"]
    else:
        # pandas writes a list as ['Action', 'Comedy'].
        parts = [part.strip(" []'\"") for part in re.split("[|,;]", folded(text))]
        names = [_SPELLINGS.get(part, part.title()) for part in parts]
    return [zlib.crc32(name.encode()) for name in names if name]
