"""The lines of a CSV or TSV file as cells, and which separator and decimal mark it has."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from embank.files.interchange.source import quoted
from embank.files.interchange.text.numerals import is_number
from embank.files.interchange.text.text_file import Line
from embank_kernels.errors import InvalidArgument

_SEPARATORS = ("\t", ";", ",", "|", " ")  # The first wins a tie.
_COMMA_NUMBER = re.compile(r"[+-]?[0-9]++,[0-9]++(?:[eE][+-]?[0-9]++)?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_BRACKETS = ("[]", "()", "{}")
# As Python prints NumPy's scalars, and the arrays of NumPy and PyTorch.
_PRINTED_SCALAR = re.compile(r"np\.float(?:16|32|64)\(([^()]*+)\)")
_PRINTED_ARRAY = re.compile(r"(?:array|tensor)\((\[[^\]]*+\])(?:,[^()]*+)?\)")
_SWAP_MARKS = str.maketrans(",.", ".,")


class Record(NamedTuple):
    line: int
    cells: list[str]


class Dialect(NamedTuple):
    separator: str
    padded: bool = False  # Whether a space follows each separator.
    decimal_comma: bool = False

    def records(self, lines: Iterable[Line]) -> Iterator[Record]:
        """Without those that are blank."""
        lines = iter(lines)
        for line in lines:
            if '"' in line.text:
                cells = self._quoted_cells(line, lines)
            else:
                cells = self._plain_cells(line.text)
            if any(map(str.strip, cells)):
                yield Record(line.number, cells)

    def numerals(self, text: str) -> str:
        """With a decimal point. A point beside decimal commas becomes a comma, so it is refused."""
        return text.translate(_SWAP_MARKS) if self.decimal_comma else text

    def _plain_cells(self, text: str) -> list[str]:
        cells = text.rstrip("\r\n").split(self.separator)
        if self.separator == " ":
            return list(filter(None, cells))
        return [cells[0], *(cell.lstrip(" ") for cell in cells[1:])] if self.padded else cells

    def _quoted_cells(self, line: Line, following: Iterator[Line]) -> list[str]:
        """A quoted cell may go on over the following lines."""
        if self.separator in "\t ":
            try:
                return self._read_csv([line.text])
            except csv.Error:
                # Most programs that write TSV quote nothing, and `"` is a word like any other.
                if is_number((cells := self._plain_cells(line.text))[-1].strip()):
                    return cells
        try:
            return self._read_csv(itertools.chain([line.text], (text for _, text in following)))
        except csv.Error as error:
            raise InvalidArgument(
                f"line {line.number} has a quote that is not closed as in CSV: {quoted(str(error))}"
            ) from None

    def _read_csv(self, lines: Iterable[str]) -> list[str]:
        skip = self.padded or self.separator == " "
        return next(csv.reader(lines, delimiter=self.separator, skipinitialspace=skip, strict=True))


def find_dialect(sample: list[Line]) -> Dialect:
    """The one that finds the most numbers in these lines."""
    dialects = []
    for separator in _SEPARATORS:
        first = sample[0].text.rstrip()
        padded = 0 < first.count(separator) == first.count(f"{separator} ")
        dialects.append(Dialect(separator, padded and separator != " "))
    dialect = max(dialects, key=lambda dialect: _count_numbers(dialect, sample))
    if dialect.separator == ",":
        return dialect
    cells = [cell.strip() for _, cells in sampled_records(dialect, sample) for cell in cells]
    with_comma = [cell for cell in cells if _COMMA_NUMBER.fullmatch(cell)]
    with_point = [cell for cell in cells if "." in cell and is_number(cell)]
    is_clear = not all(map(_THOUSANDS.fullmatch, with_comma))
    return dialect._replace(decimal_comma=is_clear and len(with_comma) > len(with_point))


def sampled_records(dialect: Dialect, sample: list[Line]) -> Iterator[Record]:
    """Up to the first bad quote, since the sample may end within a cell."""
    try:
        yield from dialect.records(sample)
    except InvalidArgument:
        return


def vector_text(cell: str) -> str:
    """The numbers of a cell such as `[1, 2]` or `1 2`, with spaces between them."""
    text = _without_types(cell.strip())
    if text[:1] + text[-1:] in _BRACKETS:
        text = text[1:-1]
    return " ".join(text.replace(",", " ").split())


def vector_length(cell: str, needs_brackets: bool) -> int:
    """0 if the cell is no vector."""
    text = _without_types(cell.strip())
    has_brackets = text[:1] + text[-1:] in _BRACKETS
    if not has_brackets and (needs_brackets or "\t" in text or _COMMA_NUMBER.fullmatch(text)):
        return 0
    numbers = vector_text(text).split()
    if not all(number == "..." or is_number(number) for number in numbers):  # NumPy abridges.
        return 0
    return len(numbers) if len(numbers) > 1 or text[:1] == "[" else 0  # To some, (1.5) is -1.5.


def _without_types(text: str) -> str:
    if "(" not in text:
        return text
    if array := _PRINTED_ARRAY.fullmatch(text):
        return array[1]
    return _PRINTED_SCALAR.sub(r"\1", text)


def _count_numbers(dialect: Dialect, sample: list[Line]) -> int:
    count = 0
    for _, cells in itertools.islice(sampled_records(dialect, sample), 12):
        for place, cell in enumerate(map(str.strip, cells), 1):
            is_one = is_number(cell) or (len(cells) > 1 and _COMMA_NUMBER.fullmatch(cell))
            # Splitting `0,5 1,5` at commas leaves `5 1`, so a bare vector counts only at the end.
            is_last_of_several = 1 < place == len(cells)
            count += 1 if is_one else vector_length(cell, needs_brackets=not is_last_of_several)
    return count
