"""word2vec's text and binary formats, which fastText's .vec shares, and GloVe, which has no header.

The header is `ROWS DIM`. Each row is a word, a space, and its values: as text up to the line's end,
or as little-endian float32 with or without a line feed after them.
"""

import collections
import gzip
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np

from embank.files.interchange.source import Piece, quoted
from embank.files.interchange.text.numerals import is_number, parse_row, parse_rows
from embank.files.interchange.text.spool import Spool
from embank.files.interchange.text.text_file import Line, TextFile, doubt_about_spaces, in_blocks
from embank.files.safetensors_header import Tensor
from embank_kernels.dtypes import FLOAT64, Array, DType
from embank_kernels.errors import DataLoss, InvalidArgument
from embank_protos.limits import MAX_DIM

# As CSV quotes a word that has a space.
QUOTED_PHRASE = re.compile(r'"(?:[^" ]|"")*+ (?:[^"]|"")*+"')
_HEADER = re.compile(r" *([0-9]+) +([0-9]+)\s*", re.ASCII)
_FIELD = re.compile(r"[^ \t\r\n]+")  # Other white space, such as U+00A0, is part of words.
_BLANK = re.compile(r"[ \t\r\n]")
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f\x7f-\xff]")
_NUMERALS = re.compile(rb"[-+., \t\reE0-9]+")
_MOST_WORD_BYTES = 1 << 16
_READ_BYTES = 1 << 20
_STORED_TYPE = np.dtype("<f4")


class Header(NamedTuple):
    rows: int
    dim: int


def read_header(file: TextFile, line: Line) -> Header | None:
    """`None` if the line is no header. One that cannot be true of the file is refused."""
    if not (match := _HEADER.fullmatch(line.text)):
        return None
    rows, dim = (int(digits.lstrip("0")[:30] or 0) for digits in match.groups())
    said = f"its header is {quoted(line.text.strip())}"
    advice = "; if that line is a row, give --no-header"
    if not 1 <= dim <= MAX_DIM:
        raise InvalidArgument(f"{said}, but the width must be from 1 to {MAX_DIM:,}{advice}")
    if rows * 2 * dim > file.most_bytes:
        raise DataLoss(f"{said}, but it is too short for so many rows{advice}")
    return Header(rows, dim)


def is_binary(file: TextFile, header: Header) -> bool:
    """Whether the rows are binary. Text with a malformed row must still count as text."""
    first, _, rows = file.head.partition(b"\n")
    if not _HEADER.fullmatch(first.decode("latin-1")):
        return False
    lines = rows.decode("latin-1").split("\n", 2)[:2]
    if any(count_values(line) > header.dim / 2 for line in lines):
        return False
    after_word = rows.partition(b" ")[2]
    numerals = after_word.partition(b"\n")[0]
    is_text = len(numerals) >= 2 * header.dim - 1 and _NUMERALS.fullmatch(numerals)
    return not is_text and _CONTROL_BYTE.search(after_word) is not None


def count_values(text: str) -> int:
    """How many numbers end the line, after its first field."""
    fields = _FIELD.findall(text)[0 if text[:1] == " " else 1 :]
    return sum(1 for _ in itertools.takewhile(is_number, reversed(fields)))


def usual_dim(lines: Iterable[Line]) -> int:
    return collections.Counter(count_values(line.text) for line in lines).most_common(1)[0][0]


def read_lines(
    file: TextFile, lines: Iterable[Line], spool: Spool, most_rows: int | None, trim: bool | None
) -> None:
    for block in in_blocks(lines):
        if most_rows is not None and spool.rows + len(block) > most_rows:
            extra = block[most_rows - spool.rows]
            raise InvalidArgument(
                f"its header says {most_rows:,} rows, but line {extra.number} is one more"
            )
        words, values = _parse(block, spool.dim, spool.dtype, trim)
        if not "".join(words).isascii():
            for line, word in zip(block, words, strict=True):
                file.check_word(word, f"line {line.number}")
        spool.append(words, values)
        file.report_progress()


def _parse(block: list[Line], dim: int, dtype: DType, trim: bool | None) -> tuple[list[str], Array]:
    halves = [line.text.partition(" ") for line in block]
    words = [word for word, _, _ in halves]
    if all(words) and "\t" not in "".join(words):
        values = parse_rows([rest for _, _, rest in halves], None, dim, dtype)
        if values is not None:
            return words, values
    return _parse_slowly(block, dim, dtype, trim)


def _parse_slowly(
    block: list[Line], dim: int, dtype: DType, trim: bool | None
) -> tuple[list[str], Array]:
    """For a block with a fault, or with a word that is empty or has spaces, as some of GloVe's."""
    words = []
    values = np.empty((len(block), dim), dtype)
    for row, (number, text) in enumerate(block):
        fields = list(_FIELD.finditer(text))
        count = len(fields) if text.startswith(" ") else len(fields) - 1
        # A word may have spaces, but if it ended in a number that could be a value too many.
        if count < dim or (count > dim and is_number(fields[-dim - 1][0])):
            raise InvalidArgument(
                f"line {number} has {count} fields after its word, but a row has {dim} values: "
                f"{quoted(text.strip())}"
            )
        word = text[: fields[-dim].start() - 1]
        word = word.rstrip(" \t") or word
        if (bare := word.lstrip(" \t")) not in ("", word):
            if trim is None:
                raise doubt_about_spaces(number, word)
            word = bare if trim else word
        if QUOTED_PHRASE.fullmatch(word):
            word = word[1:-1].replace('""', '"')
        words.append(word)
        values[row] = parse_row([field[0] for field in fields[-dim:]], number, None, dtype)
    return words, values


def read_binary(file: TextFile, header: Header, spool: Spool) -> None:
    for words, data in _binary_blocks(file.stream(), header):
        decoded = [word.decode(file.encoding, "surrogateescape") for word in words]
        values = np.frombuffer(data, _STORED_TYPE).reshape(-1, header.dim)
        if not "".join(decoded).isascii():
            for row, word in enumerate(decoded, spool.rows):
                file.check_word(word, f"row {row}")
        if not (finite := np.isfinite(values).all(axis=1)).all():
            word = decoded[int(finite.argmin())]
            raise InvalidArgument(f"the row of {quoted(word)} has a value that is not finite")
        spool.append(decoded, values)
        file.report_progress()


def _binary_blocks(stream: IO[bytes], header: Header) -> Iterator[tuple[list[bytes], bytes]]:
    stream.readline(_MOST_WORD_BYTES)
    size = header.dim * _STORED_TYPE.itemsize
    left = header.rows
    buffer = b""
    while left and (more := stream.read(_READ_BYTES)):
        buffer += more
        words = []
        vectors = []
        start = 0
        while left and 0 <= (space := buffer.find(b" ", start)) < len(buffer) - size:
            words.append(buffer[start:space].lstrip(b"\n"))
            start = space + 1 + size
            vectors.append(buffer[space + 1 : start])
            left -= 1
        buffer = buffer[start:]
        if left and len(buffer) > _MOST_WORD_BYTES + size:
            raise ValueError(f"the word of row {header.rows - left} has no end")
        if words:
            yield words, b"".join(vectors)
    if not left and (buffer + stream.read(_READ_BYTES)).strip(b"\r\n"):
        raise ValueError(f"it goes on after the {header.rows:,} rows that its header says")


def write_text(file: IO[bytes], weight: Tensor, pieces: Iterable[Piece], gzipped: bool) -> None:
    if not gzipped:
        file.writelines(_lines(weight, pieces))
        return
    # The level of the gzip command. Python's own is several times as slow.
    with gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0) as packed:
        packed.writelines(_lines(weight, pieces))


def _lines(weight: Tensor, pieces: Iterable[Piece]) -> Iterator[bytes]:
    """With enough digits to give each value back exactly."""
    rows, dim = weight.shape
    yield f"{rows} {dim}\n".encode()
    pattern = "%s" + (" %.17g" if weight.dtype == FLOAT64 else " %.9g") * dim + "\n"
    for keys, values in pieces:
        assert keys is not None
        for key, row in zip(keys, values, strict=True):
            if isinstance(key, str) and (not key or _BLANK.search(key)):
                raise InvalidArgument(
                    f"a word is {quoted(key)}, but in word2vec text it cannot be empty or have "
                    "white space; export to .parquet"
                )
            yield (pattern % (key, *row.astype(FLOAT64).tolist())).encode()
