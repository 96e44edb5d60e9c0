"""Telling the formats of text apart by their first lines, and reading a file as its own."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from embank.files.interchange.keys import Meaning, doubt_about_integers
from embank.files.interchange.options import Options
from embank.files.interchange.source import Source
from embank.files.interchange.text import word2vec
from embank.files.interchange.text.delimited import DelimitedFile
from embank.files.interchange.text.heading import is_header
from embank.files.interchange.text.numerals import is_number
from embank.files.interchange.text.records import Dialect, find_dialect, sampled_records
from embank.files.interchange.text.spool import Spool
from embank.files.interchange.text.text_file import Line, TextFile
from embank.files.progress import Progress
from embank_kernels.dtypes import FLOAT32, DType, compute_type
from embank_kernels.errors import DataLoss, InvalidArgument
from embank_protos.limits import MAX_DIM
from embank_protos.spec import TableSpec

_MOST_FIELDS = 2 * MAX_DIM + 100  # A decimal comma splits a value in two.
_SAMPLE_LINES = 256
_SAMPLE_CHARACTERS = 1 << 18
# A comment, or Excel's note of the separator. `#` is also a word, but numbers follow that.
_REMARK = re.compile(r"#|sep=.\s*\Z")
_QUOTED_WORD = re.compile(r'"[^"]+" ')
_QUOTED_PHRASE = re.compile(word2vec.QUOTED_PHRASE.pattern + " ")
_INTEGER = re.compile(r"-?[0-9]+")
_FIELD = re.compile(r"[^\s,;|\"\])}]+")


def read_text(
    path: Path,
    options: Options,
    table: TableSpec | None,
    progress: Progress | None,
    files: contextlib.ExitStack,
) -> Source:
    try:
        file = TextFile(path, options.encoding, progress, files)
        return _Reading(file, options, table, files).source()
    except UnicodeError as error:
        raise InvalidArgument(f"{error}; name the file's encoding with --encoding") from None


class _Reading:
    def __init__(
        self, file: TextFile, options: Options, table: TableSpec | None, files: contextlib.ExitStack
    ) -> None:
        self._file = file
        self._options = options
        self._table = table
        self._files = files
        wanted = table.dtype if table else options.dtype
        self._dtype: DType = FLOAT32 if wanted is None else compute_type(wanted)

    def source(self) -> Source:
        lines = self._file.lines()
        remark, first = _skip_preamble(lines)
        header = None if self._options.header is False else word2vec.read_header(self._file, first)
        if header:
            return self._word2vec(header, lines)
        sample = _take_sample(itertools.chain([first], lines))
        lines = itertools.chain(sample, lines)
        filled = [line for line in sample if not line.text.isspace()]
        if "\0" in first.text and self._file.head.count(0) > len(self._file.head) // 8:
            raise InvalidArgument(
                "it is none of safetensors, NumPy, PyTorch, Parquet, word2vec or UTF-8 text; "
                "if it is text, name its --encoding"
            )
        dialect = find_dialect(sample)
        if self._is_glove(dialect, filled):
            spool = self._spool(word2vec.usual_dim(filled))
            word2vec.read_lines(self._file, lines, spool, None, self._options.trim)
            return self._of_words(spool, "GloVe text")
        if self._options.header and remark and (names := _as_names(dialect, remark, first)):
            sample = [names, *sample]
            lines = itertools.chain([names], lines)
        table = DelimitedFile(self._file, dialect, sample, self._options)
        self._check_dim(table.dim)
        return table.read(lines, self._dtype, self._files)

    def _is_glove(self, dialect: Dialect, lines: list[Line]) -> bool:
        """Whether the lines are GloVe's: a word and its values, with no header.

        Other lines that are separated by spaces are read as a table.
        """
        if dialect.separator != " " or self._options.header or self._options.key is not None:
            return False
        if self._options.ids is not None and not self._options.counts_rows:
            return False
        firsts = [line.text.split(maxsplit=1)[0] for line in lines]
        numbers = [first for first in firsts if is_number(first)]
        fractions = [number for number in numbers if "." in number]
        if len(numbers) == len(firsts) or 2 * len(fractions) > len(firsts):
            return False
        if all(_QUOTED_WORD.match(line.text) for line in lines):  # As R writes a table.
            return False
        if any(_QUOTED_PHRASE.match(line.text) for line in lines):  # As pandas does.
            return False
        if not any(map(is_number, lines[0].text.split()[1:])):
            return False
        if not (dim := word2vec.usual_dim(lines)) or _has_column_of_integers(lines, dim):
            return False
        if self._options.header is None and any("." in line.text for line in lines[1:]):
            records = list(sampled_records(dialect, lines[:8]))
            return not (records and is_header(dialect, records[0], records[1:]))
        return True

    def _word2vec(self, header: word2vec.Header, lines: Iterator[Line]) -> Source:
        self._options.refuse("word2vec, which has no columns", "key")
        if not self._options.counts_rows:
            self._options.refuse("word2vec, unless it is none", "ids")
        spool = self._spool(header.dim)
        if word2vec.is_binary(self._file, header):
            kind = "word2vec binary"
            word2vec.read_binary(self._file, header, spool)
        else:
            kind = "word2vec text"
            word2vec.read_lines(self._file, lines, spool, header.rows, self._options.trim)
        if spool.rows != header.rows:
            raise DataLoss(
                f"its header says {header.rows:,} rows, but as {kind} it ends after {spool.rows:,}"
            )
        return self._of_words(spool, kind)

    def _spool(self, dim: int) -> Spool:
        self._check_dim(dim)
        return Spool(self._dtype, dim, self._files)

    def _check_dim(self, dim: int) -> None:
        """Before the whole file is parsed."""
        if not 1 <= dim <= MAX_DIM:
            raise InvalidArgument(f"its rows have {dim:,} values, but must have 1 to {MAX_DIM:,}")
        if self._table and dim != self._table.dim:
            raise InvalidArgument(
                f"its rows have {dim:,} values, but {self._table.label} needs {self._table.dim:,}"
            )

    def _of_words(self, spool: Spool, kind: str) -> Source:
        if self._options.counts_rows:
            return Source(spool.weight, spool.pieces, Meaning.COUNTED, True, kind)
        text = self._options.text
        if text is None and 2 * spool.integer_keys > spool.rows:
            if not self._table or self._table.rows is None:
                raise doubt_about_integers(f"{spool.integer_keys:,} of its {spool.rows:,} words")
            text = False  # A table with `rows` takes no hashes.
        if spool.rows:
            spool.drop_repeats("first")  # As gensim does: the commoner word comes first.
        spool.warn_of_lookalikes()
        meaning = Meaning.INTEGERS if text is False else Meaning.WORDS
        has_words = meaning is Meaning.WORDS
        return Source(spool.weight, spool.pieces, meaning, has_words, kind, "the file")


def _has_column_of_integers(lines: list[Line], dim: int) -> bool:
    """Whether the first or the last number of each line looks like a count or an id."""
    rows = [fields[-dim:] for line in lines if len(fields := line.text.split()) > dim]
    if not any("." in cell for row in rows for cell in row):
        return False
    ends = ({row[0] for row in rows}, {row[-1] for row in rows})
    return any(len(cells) > 1 and all(map(_INTEGER.fullmatch, cells)) for cells in ends)


def _skip_preamble(lines: Iterator[Line]) -> tuple[Line | None, Line]:
    """The last comment if there is one, and the first line after the preamble."""
    remark = None
    for line in lines:
        if not _is_preamble(line):
            return remark, line
        if line.text.startswith("#"):
            remark = line
    raise InvalidArgument("it has no rows")


def _as_names(dialect: Dialect, remark: Line, first: Line) -> Line | None:
    """NumPy's `savetxt` writes the header as a comment, right above a line with fractions."""
    names = Line(remark.number, remark.text.lstrip("# "))
    records = list(sampled_records(dialect, [names, first]))
    if len(records) < 2 or len(records[0].cells) != len(records[1].cells):
        return None
    numerals = [dialect.numerals(cell.strip()) for cell in records[1].cells]
    return names if any("." in cell and is_number(cell) for cell in numerals) else None


def _is_preamble(line: Line) -> bool:
    if not line.text.strip(" \t\r\n,;"):
        return True
    if not _REMARK.match(line.text):
        return False
    fields = _FIELD.findall(line.text)
    return not is_number(fields[-1]) and 2 * sum(map(is_number, fields)) < len(fields)


def _take_sample(lines: Iterator[Line]) -> list[Line]:
    sample = []
    size = 0
    for line in lines:
        if next(itertools.islice(_FIELD.finditer(line.text), _MOST_FIELDS, None), None):
            raise InvalidArgument(
                f"line {line.number} has over {_MOST_FIELDS:,} fields, but a row has at most "
                f"{MAX_DIM:,} values"
            )
        sample.append(line)
        size += len(line.text)
        if len(sample) >= _SAMPLE_LINES or (size >= _SAMPLE_CHARACTERS and len(sample) >= 4):
            break
    return sample
