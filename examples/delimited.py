"""Reads named columns from a CSV or TSV file, as people and spreadsheets save them."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


class BadFile(Exception):
    """The message names the file, the line and what would be right."""


class Column(NamedTuple):
    names: tuple[str, ...]  # What the header may call it. Case and punctuation do not matter.
    parse: Callable[[str], Any] = str  # Raises ValueError with what a value must be.
    required: bool = True


def read_columns(path: str | Path, columns: Mapping[str, Column]) -> dict[str, list[Any]]:
    """The parsed values of each column found. Titles and empty rows are skipped."""
    text = _decode(Path(path))
    delimiter, header_line, header = _find_header(path, text, columns)
    places = _places(header, columns)
    for key, found in places.items():
        if len(found) > 1:
            names = " and ".join(repr(header[place]) for place in found)
            raise BadFile(f"{path}, line {header_line}: {names} could both be the {key}; keep one")

    # Files that were joined repeat the header.
    rows = [row for row in _rows(path, text, delimiter, header_line) if row[1] != header]
    if not rows:
        raise BadFile(f"{path}: there are no rows below the header on line {header_line}")
    for key, (place,) in list(places.items()):
        if not columns[key].required and not any(any(row[place : place + 1]) for _, row in rows):
            del places[key]

    values: dict[str, list[Any]] = {key: [] for key in places}
    for line, cells in rows:
        if len(cells) > len(header):
            raise BadFile(
                f"{path}, line {line}: {len(cells)} fields, but the header has {len(header)}; "
                f"put quotes around a value that holds {delimiter!r}"
            )
        for key, (place,) in places.items():
            if place >= len(cells) or not cells[place]:
                raise BadFile(f"{path}, line {line}: {header[place]} has no value")
            try:
                values[key].append(columns[key].parse(cells[place]))
            except ValueError as error:
                raise BadFile(
                    f"{path}, line {line}: {header[place]} is {cells[place]!r}, but must be {error}"
                ) from None
    return values


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BadFile(f"{path}: {error.strerror}") from None
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        return data.decode(encoding).replace("\ufeff", "")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadFile(f"{path}, line {line}: not UTF-8 text; save the file as CSV UTF-8") from None


def _find_header(
    path: str | Path, text: str, columns: Mapping[str, Column]
) -> tuple[str, int, list[str]]:
    required = {key: column for key, column in columns.items() if column.required}
    top = itertools.islice(io.StringIO(text, newline=""), _MOST_TITLE_LINES + 1)
    for (line, content), delimiter in itertools.product(enumerate(top, 1), _DELIMITERS):
        cells = _tidy(next(csv.reader([content[:10_000]], delimiter=delimiter), []))
        if _places(cells, columns).keys() >= required.keys():
            return delimiter, line, cells
    wanted = ", ".join(" or ".join(column.names) for column in required.values())
    raise BadFile(f"{path}: found no header line; it must name the columns {wanted}")


def _places(header: list[str], columns: Mapping[str, Column]) -> dict[str, list[int]]:
    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name.casefold())

    places = {
        key: [i for i, name in enumerate(header) if plain(name) in map(plain, column.names)]
        for key, column in columns.items()
    }
    return {key: found for key, found in places.items() if found}


def _rows(
    path: str | Path, text: str, delimiter: str, header_line: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line it starts on."""
    lines = itertools.islice(io.StringIO(text, newline=""), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for row in reader:
            if cells := _tidy(row):
                yield line, cells
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise BadFile(f"{path}, line {line}: {error}; check this row's quotes") from None


def _tidy(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
