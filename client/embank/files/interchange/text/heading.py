"""The columns of a CSV or TSV file, as its first lines show them, and whether it has a header."""

import collections
from typing import NamedTuple

from embank.files.interchange.columns import INDEX, Column, Kind
from embank.files.interchange.keys import whole_number
from embank.files.interchange.source import quoted
from embank.files.interchange.text.numerals import is_number
from embank.files.interchange.text.records import Dialect, Record, vector_length
from embank_kernels.errors import InvalidArgument

_SAMPLE_CELLS = 1 << 15
_AROUND_NUMBERS = "()%-\N{MINUS SIGN}"
_MISSING = ("na", "n/a", "#n/a", "null", "none", "-")


class Heading(NamedTuple):
    columns: list[Column]
    has_header: bool


def read_heading(dialect: Dialect, records: list[Record], header: bool | None) -> Heading:
    first = records[0]
    records = records[: max(8, _SAMPLE_CELLS // len(first.cells))]
    widths = collections.Counter(_width(record) for record in records[1:] or records)
    width = widths.most_common(1)[0][0]
    if header is None:
        header = is_header(dialect, first, records[1:])
    rows = records[header:]
    if not rows:
        raise InvalidArgument("it has a header, but no rows")
    if not any(_is_numeric(dialect, cell) for cell in rows[0].cells):
        raise InvalidArgument(
            f"line {rows[0].line} has no numbers: {quoted(dialect.separator.join(rows[0].cells))}; "
            "each line must be a row, below at most one line of column names"
        )
    names = _names(first, width) if header else [str(place) for place in range(width)]
    columns = []
    for place, name in enumerate(names):
        cells = [row.cells[place].strip() for row in rows if place < len(row.cells)]
        columns.append(_column(dialect, name, cells, len(names) == 1))
    return Heading(columns, header)


def _width(record: Record) -> int:
    """The number of cells, without the empty ones at the end."""
    return max(place for place, cell in enumerate(record.cells, 1) if cell.strip())


def _names(header: Record, width: int) -> list[str]:
    names = [cell.strip() for cell in header.cells[: _width(header)]]
    if len(header.cells) == width - 1:  # R leaves out the name of the rows' names.
        names.insert(0, "")
    unnamed = [INDEX if INDEX not in names else "Unnamed: 0"]
    unnamed += [f"Unnamed: {place}" for place in range(1, len(names))]
    return [name or other for name, other in zip(names, unnamed, strict=True)]


def _is_numeric(dialect: Dialect, cell: str) -> bool:
    return is_number(dialect.numerals(cell.strip())) or vector_length(cell, False) > 0


def is_header(dialect: Dialect, first: Record, others: list[Record]) -> bool:
    """Whether the first record names the columns. It raises if that cannot be told.

    pandas names columns 0, 1, 2, so a header may be all numbers.
    """
    cells = [cell.strip() for cell in first.cells[: _width(first)]]
    numbers = [cell for cell in cells if _is_numeric(dialect, cell)]
    if not numbers:
        return True
    count_from_0 = numbers == [str(number) for number in range(len(numbers))]
    count_from_1 = numbers == [str(number + 1) for number in range(len(numbers))]
    if not others:
        return False
    if not (count_from_0 or count_from_1):
        if _could_be_names(dialect, cells, numbers, others):
            raise _doubt_about_header(dialect, first)
        return False
    below = [cell.strip() for cell in others[0].cells[: _width(others[0])]][-len(cells) :]
    pairs = list(zip(cells, below, strict=False))
    over_numbers = [name for name, cell in pairs if _is_numeric(dialect, cell)]
    if not cells[0] or not set(over_numbers) <= set(numbers):
        return True
    # A program that writes 1.0 in the second line would not have written 1 in the first.
    differ = all(not cell.lstrip("-").isdecimal() for name, cell in pairs if name in numbers)
    if count_from_0 and differ and len(numbers) >= 3:
        return True
    if count_from_0 or _could_be_names(dialect, cells, numbers, others):
        raise _doubt_about_header(dialect, first)
    return False


def _could_be_names(
    dialect: Dialect, cells: list[str], numbers: list[str], others: list[Record]
) -> bool:
    """Whether the numbers are distinct integers, each above a column that is not of integers."""
    if not 1 < len(numbers) == len(set(numbers)) or not all(map(str.isdecimal, numbers)):
        return False
    rows = [record.cells[: _width(record)] for record in others]
    return all(
        any(not row[place].strip().lstrip("-").isdecimal() for row in rows if -place <= len(row))
        for place, cell in enumerate(cells, -len(cells))  # From the right: R leaves out a name.
        if _is_numeric(dialect, cell)
    )


def _doubt_about_header(dialect: Dialect, first: Record) -> InvalidArgument:
    return InvalidArgument(
        f"line {first.line} is {quoted(dialect.separator.join(first.cells))}, which could be a row "
        "or the names of the columns; give --header or --no-header"
    )


def _column(dialect: Dialect, name: str, cells: list[str], is_alone: bool) -> Column:
    varies = 2 * len(set(cells) - {""}) > len(cells)
    filled = [cell for cell in cells if cell]
    # This includes numbers such as `(1.5)` or `12%`, which are refused later, with their line.
    numbers = [cell for cell in filled if is_number(cell.strip(_AROUND_NUMBERS).replace(",", "."))]
    wholes = [whole_number(dialect.numerals(number)) for number in numbers]
    # One bad cell must not make a column of values pass for text, which would be left out.
    fractions = sum(
        whole is None and not number.isalpha()  # "nan" and "infinity" are words too.
        for whole, number in zip(wholes, numbers, strict=True)
    )
    texts = len(filled) - len(numbers)
    if not varies and all(cell.lower() in _MISSING for cell in filled):
        kind = Kind.EMPTY
    elif 2 * sum(vector_length(cell, is_alone) > 0 for cell in filled[:8]) > len(filled[:8]):
        kind = Kind.VECTORS
    elif (fractions and 3 * fractions >= texts) or (None in wholes and not texts):
        kind = Kind.FRACTIONS
    elif texts >= len(numbers):
        kind = Kind.TEXT
    else:
        kind = Kind.WHOLE
    has_floats = kind is Kind.WHOLE and all("." in dialect.numerals(number) for number in numbers)
    return Column(name, kind, varies, wholes == list(range(len(cells))), has_floats)
