"""Reads named columns from a CSV or TSV file, as people and spreadsheets save them."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import lzma
import os
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from words import split_words

_DELIMITERS = (",", ";", "\t", "|", "::")
_MOST_TITLE_LINES = 20
_COMPRESSIONS = {b"\x1f\x8b": gzip, b"BZh": bz2, b"\xfd7zXZ": lzma}  # By a file's first bytes.
_ZIP = b"PK\x03\x04"
# Digits in groups. A lone point is left out, as is a lone comma before zeros: 1,000 may be one.
_THOUSANDS = re.compile(
    r"(?![-+]?\d+(\.\d{3}|,000)$)"
    r"(?P<digits>[-+]?[1-9]\d{0,2}(?P<mark>[., '])\d{3}((?P=mark)\d{3})*)([.,]00?)?"
)
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


class BadFile(Exception):
    """The message names the file, the line and what would be right."""


class Column(NamedTuple):
    names: tuple[str, ...]  # What the header may call it. Case and punctuation do not matter.
    parse: Callable[[str], Any] = str  # Raises ValueError with what a value must be.
    required: bool = True
    may_be_empty: bool = False


class Layout(NamedTuple):
    """A known kind of file that has no header."""

    delimiter: str
    header: tuple[str, ...]
    fits: Callable[[list[str]], bool]  # Whether a row's cells tell it from other kinds.
    is_quoted: bool = False  # If not, a quote is text, and the last column is the line's rest.


class _Table(NamedTuple):
    delimiter: str
    header: list[str]
    lines_above: int  # How many lines come before the first row.
    is_quoted: bool


def read_columns(
    path: str | Path, columns: Mapping[str, Column], layouts: Sequence[Layout] = ()
) -> dict[str, list[Any]]:
    """The parsed values of each column found. Titles and empty rows are skipped.

    The file may be compressed. It needs a header, unless it has one of the `layouts`.
    """
    text = _read_text(path).replace("\ufeff", "")
    table = _find_table(path, text, columns, layouts)
    header = table.header
    header_line = table.lines_above
    places = _places(header, columns)
    for key, found in places.items():
        if len(found) > 1:
            names = " and ".join(repr(header[place]) for place in found)
            raise BadFile(f"{path}, line {header_line}: {names} could both be the {key}; keep one")

    # Files that were joined repeat the header, and one copied from Markdown ends in a fence.
    rows = [row for row in _rows(path, text, table) if row[1] not in (header, ["```"])]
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
                f"put quotes around a value that holds {table.delimiter!r}"
            )
        for key, (place,) in places.items():
            # Editors trim empty cells off the end, but a line without a delimiter is stray text.
            if place >= len(cells) == 1:
                raise BadFile(f"{path}, line {line}: {header[place]} has no value")
            cell = cells[place] if place < len(cells) else ""
            try:
                values[key].append(_parse(columns[key], header[place], cell))
            except ValueError as error:
                raise BadFile(f"{path}, line {line}: {error}") from None
    return values


def whole_number(text: str) -> int:
    """Parse an integer as a spreadsheet may write it.

    It refuses 1.000, which may be a thousand, and 1.2E+11, whose digits have been dropped.
    """
    text = unicodedata.normalize("NFKC", text)
    if grouped := _THOUSANDS.fullmatch(text):
        text = grouped["digits"].replace(grouped["mark"], "")
    elif re.fullmatch(r"[-+]?[0-9](\.[0-9]+)?[eE]\+?0*[0-9]{1,2}", text):
        # As np.savetxt writes it: every digit is there, and a float64 held them all.
        number = Decimal(text)
        if number.as_tuple().exponent <= 0 and number == int(number) and abs(number) < 2**53:
            return int(number)
    match = re.fullmatch(r"([-+]?[0-9]{1,19})([.,]00?)?", text)
    if not match or not -(2**63) <= int(match[1]) < 2**63:
        raise ValueError("a whole number in plain digits that fits in 64 bits")
    return int(match[1])


def _parse(column: Column, name: str, cell: str) -> Any:
    if not cell and not column.may_be_empty:
        raise ValueError(f"{name} has no value")
    if _NOT_UTF8.search(cell):
        raise ValueError("not UTF-8 text; save the file as CSV UTF-8")
    try:
        return column.parse(cell)
    except ValueError as error:
        raise ValueError(f"{name} is {cell!r}, but must be {error}") from None


def _read_text(path: str | Path) -> str:
    """Bytes that are not UTF-8 are kept as escapes, since they may lie in a column of no use."""
    try:
        data = Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise BadFile(f"{path}: {error.strerror}") from None
    if data.startswith(_ZIP):
        raise BadFile(f"{path}: a zip archive or a workbook; unpack it, or save it as CSV UTF-8")
    try:
        for start, compression in _COMPRESSIONS.items():
            if data.startswith(start):
                data = compression.decompress(data)
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_utf16 else "utf-8", errors="surrogateescape")
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise BadFile(f"{path}: the file is damaged or cut short: {error}") from None


def _find_table(
    path: str | Path, text: str, columns: Mapping[str, Column], layouts: Sequence[Layout]
) -> _Table:
    required = {key: column for key, column in columns.items() if column.required}
    lines = itertools.islice(io.StringIO(text, newline=""), _MOST_TITLE_LINES + 1)
    top = [content[:10_000] for content in lines]
    for (line, content), delimiter in itertools.product(enumerate(top, 1), _DELIMITERS):
        is_quoted = len(delimiter) == 1
        cells = _cells(content, delimiter, is_quoted)
        if _places(cells, columns).keys() >= required.keys():
            return _Table(delimiter, cells, line, is_quoted)
    for delimiter, header, fits, is_quoted in layouts:
        rows = [_cells(content, delimiter, is_quoted) for content in top]
        if any(map(fits, rows)):
            # A line with several cells is a row even if it does not fit, so that it is refused.
            titles = next(number for number, cells in enumerate(rows) if len(cells) > 1)
            return _Table(delimiter, list(header), titles, is_quoted)
    wanted = ", ".join(" or ".join(column.names) for column in required.values())
    raise BadFile(f"{path}: found no header line; it must name the columns {wanted}")


def _cells(line: str, delimiter: str, is_quoted: bool) -> list[str]:
    if not is_quoted:
        return _tidy(line.split(delimiter))
    return _tidy(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))


def _places(header: list[str], columns: Mapping[str, Column]) -> dict[str, list[int]]:
    def plain(name: str) -> str:
        return "".join(split_words(name)).replace("'", "")

    places = {
        key: [i for i, name in enumerate(header) if plain(name) in map(plain, column.names)]
        for key, column in columns.items()
    }
    return {key: found for key, found in places.items() if found}


def _rows(path: str | Path, text: str, table: _Table) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the line it starts on."""
    lines = itertools.islice(io.StringIO(text, newline=""), table.lines_above, None)
    line = table.lines_above + 1
    if not table.is_quoted:
        for number, content in enumerate(lines, line):
            if cells := _fitted(content.split(table.delimiter, len(table.header) - 1), table):
                yield number, cells
        return
    reader = csv.reader(lines, delimiter=table.delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            if cells := _fitted(row, table):
                yield line, cells
            line = table.lines_above + reader.line_num + 1
    except csv.Error as error:
        raise BadFile(f"{path}, line {line}: {error}; check this row's quotes") from None


def _fitted(row: list[str], table: _Table) -> list[str]:
    """Without empty cells beyond the header's, or without any if all are empty."""
    cells = _tidy(row)
    return cells and cells + [""] * (min(len(row), len(table.header)) - len(cells))


def _tidy(row: list[str]) -> list[str]:
    cells = [cell.strip() for cell in row]
    while cells and not cells[-1]:
        cells.pop()
    return cells
