"""Which of a table's columns are the values, and which the ids, for CSV and Parquet alike.

The values are the one column that holds vectors, or else the numbered columns such as `e0, e1`, or
else those of floats. Columns without a header are numbered from 0, as pandas does. Any column but
one of fractions could be the ids, but only `ids`, or the only words, are taken unasked.
"""

import collections
import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

from embank.files.interchange.options import Options
from embank.files.interchange.source import listing, quoted
from embank.files.interchange.writers import IDS, WEIGHT
from embank_kernels.errors import InvalidArgument

INDEX = "index"  # What a first column without a name is called.
_NUMBERED = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)
_LIKE_IDS = re.compile(r"(?:ids?|key|index)$", re.IGNORECASE)
_INDEX_NAMES = (INDEX, "Unnamed: 0", "__index_level_0__")


class Kind(enum.Enum):
    TEXT = "text"
    WHOLE = "whole numbers"
    FRACTIONS = "numbers"
    VECTORS = "vectors"
    EMPTY = "no values"
    OTHER = "neither text nor numbers"


_KEY_KINDS = (Kind.TEXT, Kind.WHOLE, Kind.EMPTY, Kind.OTHER)
_NUMBER_KINDS = (Kind.WHOLE, Kind.FRACTIONS)


class Column(NamedTuple):
    """As the file's first rows show it."""

    name: str
    kind: Kind
    varies: bool  # Whether most of its cells differ, as ids do.
    counts: bool = False  # Whether it is 0, 1, 2, ...
    has_floats: bool = False  # Whether it has 1.0 rather than 1.


class Layout(NamedTuple):
    """Places in the list of columns."""

    values: list[int]
    keys: int | None  # The ids, or under `--ids none` the words for the vocabulary.
    counter: int | None  # pandas' own index, which stands for no ids if it counts to the end.


def choose_columns(columns: Sequence[Column], options: Options) -> Layout:
    given = None
    if options.ids is not None and not options.counts_rows:
        given = _place_of(columns, options.ids, "--ids")
    elif options.ids is None and _places_named(columns, IDS):
        given = _place_of(columns, IDS, "--ids")
    counter = next((place for place, column in enumerate(columns) if _is_counter(column)), None)
    free = [place for place in range(len(columns)) if place not in (given, counter)]
    if options.key is None:
        values = _likely_values(columns, free)
        doubtful = _doubtful_values(columns, values, free)
    else:
        values = _picked(columns, options.key)
        doubtful = []
    certain = set(values).difference(doubtful)
    candidates = [n for n in free if n not in certain and columns[n].kind in _KEY_KINDS]
    keys = _keys_among(columns, candidates, options) if given is None else given
    if keys is None and counter is not None and options.text is not None:
        keys = counter
    if options.key is None:
        values = [place for place in values if place != keys]
        _check_no_other_values(columns, values, [place for place in free if place != keys])
        if keys is not None:
            _check_no_integers_among(columns, values)
    elif keys is not None and keys in values:
        raise InvalidArgument(f"--key includes {describe(columns, [keys])}, which has the ids")
    if keys is None:
        options.refuse("rows without ids", "text")
    return Layout(values, keys, counter if keys is None and not options.counts_rows else None)


def describe(columns: Sequence[Column], places: Sequence[int]) -> str:
    names = [quoted(columns[place].name) for place in places]
    if len(names) == 1:
        return f"the column {names[0]}"
    return f"the {len(names):,} columns {names[0]} to {names[-1]}"


def broken_count(column: Column) -> InvalidArgument:
    """For a layout's counter that turns out not to count every row."""
    return InvalidArgument(
        f"the column {quoted(column.name)} may be the ids; give --ids {quoted(column.name)}, "
        "or --ids none to count the rows from 0"
    )


def _is_counter(column: Column) -> bool:
    return column.counts and column.name in _INDEX_NAMES


def _likely_values(columns: Sequence[Column], free: list[int]) -> list[int]:
    if vectors := [place for place in free if columns[place].kind is Kind.VECTORS]:
        return [place for place in vectors if columns[place].name == WEIGHT] or vectors[:1]
    floats = [n for n in free if columns[n].kind is Kind.FRACTIONS or columns[n].has_floats]
    wholes = [place for place in free if columns[place].kind is Kind.WHOLE]
    return _longest_series(columns, free) or floats or wholes


def _are_unnamed(columns: Sequence[Column]) -> bool:
    """Whether a program numbered them all, as `0, 1`, R's `V1, V2` or Spark's `_c0, _c1`."""
    places = [place for place, column in enumerate(columns) if column.name not in _INDEX_NAMES]
    return _pattern_of(columns, places) is not None


def _longest_series(columns: Sequence[Column], free: list[int]) -> list[int]:
    """Numbered columns, in the order of their numbers."""
    unnamed = _are_unnamed(columns)
    series = collections.defaultdict(list)
    for place in free:
        column = columns[place]
        # Words stand among numbered columns when a file has no names of its own.
        is_words = column.kind is Kind.TEXT and column.varies
        is_words = is_words and (unnamed or column.name.isdecimal())
        if not is_words and (match := _NUMBERED.fullmatch(column.name)):
            series[match[1], match[3]].append((int(match[2]), place))
    numbered = [
        [place for _, place in sorted(members)]
        for members in series.values()
        if len(members) > 1 and any(columns[place].kind in _NUMBER_KINDS for _, place in members)
    ]
    return max(numbered, key=len, default=[])


def _doubtful_values(columns: Sequence[Column], values: list[int], free: list[int]) -> list[int]:
    """Those of the values that could as well be the ids, being whole numbers."""
    pattern = _pattern_of(columns, values)
    if not values:
        return []
    doubtful = {values[0], values[-1]} if pattern else set(values)
    if pattern not in (None, "#"):
        doubtful = {n for n in doubtful if columns[n].varies and _has_fractions(columns, values)}
    if any(columns[place].kind is Kind.TEXT for place in set(free).difference(values)):
        # Beside words, only what comes before them is in doubt, or is named like ids.
        doubtful = {n for n in doubtful if n == free[0] or _LIKE_IDS.search(columns[n].name)}
    return [place for place in doubtful if columns[place].kind is Kind.WHOLE]


def _has_fractions(columns: Sequence[Column], places: list[int]) -> bool:
    return any(columns[place].kind is Kind.FRACTIONS for place in places)


def _pattern_of(columns: Sequence[Column], places: list[int]) -> str | None:
    """Such as `e#` if the columns are `e0, e1`, or `#` if their names are bare numbers."""
    matches = [_NUMBERED.fullmatch(columns[place].name) for place in places]
    patterns = {f"{match[1]}#{match[3]}" if match else None for match in matches}
    return patterns.pop() if len(patterns) == 1 and len(places) > 1 else None


def _keys_among(columns: Sequence[Column], candidates: list[int], options: Options) -> int | None:
    """The column of ids among the candidates. It raises if the file leaves a doubt."""
    varying = [place for place in candidates if columns[place].varies]
    words = [place for place in varying if columns[place].kind is Kind.TEXT]
    if options.counts_rows:
        return words[0] if len(words) == 1 else None
    if not candidates:
        return None
    if len(varying) == 1 and (words or options.text is not None):
        return varying[0]
    raise InvalidArgument(
        "the ids may be in the file; give --ids none to count its rows from 0, or --ids with one "
        f"of these columns:{_listed(columns, candidates)}"
    )


def _check_no_other_values(columns: Sequence[Column], values: list[int], free: list[int]) -> None:
    """Refuse to choose for the user if another column could belong to the rows."""
    if not values:
        raise InvalidArgument(f"no column holds the rows; they are:{_listed(columns, free)}")
    first = columns[values[0]]
    rivals: tuple[Kind, ...] = (*_NUMBER_KINDS, Kind.EMPTY)
    if first.kind is Kind.VECTORS:
        rivals = () if first.name == WEIGHT else (Kind.VECTORS,)
    elif _pattern_of(columns, values):
        rivals = (Kind.FRACTIONS,)
    chosen = set(values)
    others = [place for place in free if place not in chosen and columns[place].kind in rivals]
    if first.name != WEIGHT and len(values) == 1:
        others += _rivals_of_one(columns, first, [place for place in free if place not in chosen])
    # Without names, only their places tell that columns belong together.
    is_unnamed = first.name.isdecimal() or _are_unnamed(columns)
    are_apart = is_unnamed and max(values) - min(values) >= len(values)
    if others or are_apart:
        shown = sorted({*others[:6], *values[:2], values[-1]})
        raise InvalidArgument(
            "--key must pick the columns of the rows, as A,B,C or FIRST:LAST; among them are:"
            f"{_listed(columns, shown)}"
        )


def _rivals_of_one(columns: Sequence[Column], chosen: Column, others: list[int]) -> list[int]:
    """The other columns that could be the rows, when a single column was chosen."""
    if chosen.kind is Kind.VECTORS:
        series = _longest_series(columns, others)
        return series if _has_fractions(columns, series) else []
    # Rows of one value are rare, so the real ones may be in a form that is not read.
    return [
        place
        for place in others
        if columns[place].kind is Kind.OTHER
        or (columns[place].kind is Kind.TEXT and columns[place].varies)
    ]


def _check_no_integers_among(columns: Sequence[Column], values: list[int]) -> None:
    """Refuse integers at either end of unnamed values, since they may be counts or ids."""
    if not _are_unnamed(columns) or not _has_fractions(columns, values):
        return
    for place in (values[0], values[-1]) if columns[values[-1]].varies else values[:1]:
        if columns[place].kind is Kind.WHOLE and not columns[place].has_floats:
            raise InvalidArgument(
                f"{describe(columns, [place])} has integers beside fractions, so it may be a count "
                "or an id; --key must pick the columns of the rows, as FIRST:LAST, from "
                f"{describe(columns, values)}"
            )


def _picked(columns: Sequence[Column], key: str) -> list[int]:
    if _places_named(columns, key):
        return [_place_of(columns, key, "--key")]
    places: list[int] = []
    for part in key.split(","):
        first, colon, last = (part, "", "") if _places_named(columns, part) else part.partition(":")
        start = _place_of(columns, first, "--key")
        stop = _place_of(columns, last, "--key") if colon else start
        places += range(start, stop + 1) if start <= stop else range(start, stop - 1, -1)
    if len(places) > 1 and any(columns[place].kind is Kind.VECTORS for place in places):
        raise InvalidArgument(f"--key is {key!r}, but a column of vectors must stand alone")
    return places


def _places_named(columns: Sequence[Column], name: str) -> list[int]:
    exact = [place for place, column in enumerate(columns) if column.name == name]
    folded = name.strip().casefold()
    return exact or [n for n, column in enumerate(columns) if column.name.casefold() == folded]


def _place_of(columns: Sequence[Column], name: str, flag: str) -> int:
    places = _places_named(columns, name)
    if len(places) != 1:
        raise InvalidArgument(
            f"{flag} has {name!r}, which is the name of {len(places) or 'none'} of the columns:"
            f"{_listed(columns, range(len(columns)))}"
        )
    return places[0]


def _listed(columns: Sequence[Column], places: Sequence[int]) -> str:
    return listing([f"{quoted(columns[n].name)[1:-1]}  {columns[n].kind.value}" for n in places])
