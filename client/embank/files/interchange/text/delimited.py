"""CSV, TSV, and tables with spaces between their columns."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator

import numpy as np

from embank.files.interchange import columns as layouts
from embank.files.interchange.columns import Kind
from embank.files.interchange.keys import Meaning, whole_number
from embank.files.interchange.options import Options
from embank.files.interchange.source import Source, quoted
from embank.files.interchange.text.heading import read_heading
from embank.files.interchange.text.numerals import parse_row, parse_rows
from embank.files.interchange.text.records import Dialect, Record, sampled_records, vector_text
from embank.files.interchange.text.spool import Spool
from embank.files.interchange.text.text_file import Line, TextFile, doubt_about_spaces
from embank.tables.warning import warn
from embank_kernels.dtypes import FLOAT64, Array, DType
from embank_kernels.errors import InvalidArgument

_BLOCK_VALUES = 1 << 17
_BLOCK_ROWS = 1 << 13


class DelimitedFile:
    def __init__(
        self, file: TextFile, dialect: Dialect, sample: list[Line], options: Options
    ) -> None:
        self._file = file
        self._dialect = dialect
        self._options = options
        # If the very first quote is wrong, reading it again tells how.
        records = list(sampled_records(dialect, sample)) or list(dialect.records(sample))
        if not records:
            raise InvalidArgument("it has no rows")
        self._columns, self._has_header = read_heading(dialect, records, options.header)
        self._first_line = records[0].line
        self._check_width(records[self._has_header])
        self._layout = layouts.choose_columns(self._columns, options)
        places = self._layout.values
        self._has_vectors = self._columns[places[0]].kind is Kind.VECTORS
        self._cells_of_values = operator.itemgetter(*places, places[0])  # Always gives a tuple.
        self.dim = len(self._numerals(records[self._has_header]))
        self._padded_word: tuple[int, str] | None = None  # The first, and its line.
        self._odd_key: tuple[int, str] | None = None  # The first that is no whole number.
        self._whole_keys = 0
        self._sums = np.zeros(self.dim)

    def read(self, lines: Iterable[Line], dtype: DType, files: contextlib.ExitStack) -> Source:
        spool = Spool(dtype, self.dim, files)
        records = itertools.islice(self._dialect.records(lines), self._has_header, None)
        for block in self._blocks(records):
            self._check_counter(block, spool.rows)
            values = self._values(block, dtype)
            keys = self._keys(block)
            if keys and not self._options.text:
                self._check_no_total(block[-1].line, keys[-1], values)
            spool.append(keys, values)
            self._file.report_progress()
        values_from = layouts.describe(self._columns, self._layout.values)
        if self._layout.keys is None or self._options.counts_rows:
            has_words = self._layout.keys is not None
            return Source(spool.weight, spool.pieces, Meaning.COUNTED, has_words, values_from)
        keys_from = layouts.describe(self._columns, [self._layout.keys])
        meaning = self._meaning(spool, keys_from)
        if meaning is Meaning.WORDS:
            self._report_padding(spool)
            spool.warn_of_lookalikes()
        spool.drop_repeats("last")
        has_words = meaning is Meaning.WORDS
        return Source(spool.weight, spool.pieces, meaning, has_words, values_from, keys_from)

    def _blocks(self, records: Iterator[Record]) -> Iterator[list[Record]]:
        width = max(self.dim, len(self._columns))
        rows = max(1, min(_BLOCK_ROWS, _BLOCK_VALUES // width))
        while block := list(map(self._check_width, itertools.islice(records, rows))):
            yield block

    def _check_width(self, record: Record) -> Record:
        width = len(self._columns)
        if len(record.cells) < width or any(map(str.strip, record.cells[width:])):
            other = f"line {self._first_line} has" if self._has_header else "most lines have"
            raise InvalidArgument(
                f"line {record.line} has {len(record.cells)} fields, but {other} {width}: "
                f"{quoted(self._dialect.separator.join(record.cells))}"
            )
        return record

    def _check_counter(self, block: list[Record], start: int) -> None:
        if (place := self._layout.counter) is None:
            return
        for row, record in enumerate(block, start):
            if whole_number(record.cells[place].strip()) != row:
                raise layouts.broken_count(self._columns[place])

    def _check_no_total(self, line: int, key: str, values: Array) -> None:
        """Refuse a spreadsheet's line of totals, which would pass for the row of a word."""
        self._sums += values.sum(axis=0, dtype=FLOAT64)
        last = values[-1]
        if "total" in key.lower() and np.allclose(self._sums - last, last, rtol=0.01, atol=0.01):
            raise InvalidArgument(
                f"line {line} is {quoted(key)}, the sum of the rows above; remove it, or give "
                "--text if it is the row of a word"
            )

    def _values(self, block: list[Record], dtype: DType) -> Array:
        if self._has_vectors:
            texts = [vector_text(cells[self._layout.values[0]]) for _, cells in block]
        else:
            rows = (self._cells_of_values(cells)[:-1] for _, cells in block)
            texts = [self._dialect.numerals(";".join(row)) for row in rows]
        values = parse_rows(texts, None if self._has_vectors else ";", self.dim, dtype)
        if values is None:
            values = np.array([self._row(record, dtype) for record in block])
        return values

    def _row(self, record: Record, dtype: DType) -> Array:
        numerals = self._numerals(record)
        if len(numerals) != self.dim:
            raise InvalidArgument(
                f"line {record.line} has {len(numerals)} values, but the first row has {self.dim}"
            )
        if self._has_vectors:
            return parse_row(numerals, record.line, None, dtype)
        names = [self._columns[place].name for place in self._layout.values]
        if self._dialect.decimal_comma and any("," in numeral for numeral in numerals):
            raise InvalidArgument(
                f"line {record.line} has a number with a point, but others have a decimal comma"
            )
        return parse_row(numerals, record.line, names, dtype)

    def _numerals(self, record: Record) -> list[str]:
        cells = [record.cells[place].strip() for place in self._layout.values]
        if self._has_vectors:
            return vector_text(cells[0]).split()
        return [self._dialect.numerals(cell) for cell in cells]

    def _keys(self, block: list[Record]) -> list[str] | None:
        if (place := self._layout.keys) is None:
            return None
        return [self._key(line, cells[place]) for line, cells in block]

    def _key(self, line: int, cell: str) -> str:
        self._file.check_word(cell, f"line {line}")
        key = cell.strip(" ")
        is_whole = whole_number(key) is not None
        self._whole_keys += is_whole
        if not is_whole or (key.isdecimal() and key != str(int(key))):
            self._odd_key = self._odd_key or (line, cell)
        if self._options.trim is False:
            key = cell
        elif self._options.trim is None and key != cell and not is_whole:
            # Tokenizers mark the start of a word with a space, and no space after it.
            if not key or not cell.endswith(" "):
                raise doubt_about_spaces(line, cell)
            self._padded_word = self._padded_word or (line, cell)
        if not key and not self._options.text and not self._options.counts_rows:
            raise InvalidArgument(
                f"line {line} has no id or word; if the empty word is meant, give --text"
            )
        return key

    def _meaning(self, spool: Spool, column: str) -> Meaning:
        if self._options.text is not None:
            return Meaning.WORDS if self._options.text else Meaning.INTEGERS
        if self._odd_key is None:
            return Meaning.INTEGERS
        if 2 * self._whole_keys > spool.rows:
            line, key = self._odd_key
            raise InvalidArgument(
                f"{column} is mostly of integers, but line {line} has {quoted(key)}; give --text "
                "to hash them all as words, or --no-text to take them as ids"
            )
        return Meaning.WORDS

    def _report_padding(self, spool: Spool) -> None:
        if self._padded_word is None:
            return
        line, word = self._padded_word
        if spool.repeats("last")[1] is not None:  # The spaces may be what tells two words apart.
            raise doubt_about_spaces(line, word)
        warn(
            f"the spaces around words are trimmed, as in {quoted(word)} on line {line}; "
            "--no-trim keeps them"
        )
