"""The bytes and the lines of a file that may be gzipped."""

import codecs
import contextlib
import gzip
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from embank.files.interchange.source import quoted
from embank.files.progress import Meter, Progress
from embank_kernels.errors import InvalidArgument

MOST_LINE_CHARACTERS = 1 << 22  # 64 for each value of the widest row.
_HEAD_BYTES = 1 << 16
_BLOCK_CHARACTERS = 1 << 20
_BLOCK_LINES = 1 << 14
_BEST_GZIP_RATIO = 1032


class Line(NamedTuple):
    number: int  # From 1.
    text: str  # With its line end.


class TextFile:
    """A text file that can be read many times. Each `stream` or `lines` invalidates the last."""

    def __init__(
        self,
        path: Path,
        encoding: str | None,
        progress: Progress | None,
        files: contextlib.ExitStack,
    ) -> None:
        self._raw = files.enter_context(path.open("rb"))
        self._is_gzip = self._raw.read(2) == b"\x1f\x8b"
        size = os.fstat(self._raw.fileno()).st_size
        self.most_bytes = size * _BEST_GZIP_RATIO if self._is_gzip else size
        self._meter = Meter(progress, "reading", size)
        self._reported = 0
        self._files = files
        self.head = self.stream().read(_HEAD_BYTES)
        has_utf16_mark = self.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self.encoding = encoding or ("utf-16" if has_utf16_mark else "utf-8")

    def stream(self) -> IO[bytes]:
        self._raw.seek(0)
        if self._is_gzip:
            return cast(IO[bytes], gzip.GzipFile(fileobj=self._raw))
        return self._raw

    def lines(self) -> Iterator[Line]:
        """The decoded lines. An invalid byte becomes a lone surrogate, for `check_word` to find."""
        # A lone carriage return may be a word, unless no line ends otherwise.
        newline = "\r" if b"\r" in self.head and b"\n" not in self.head else "\n"
        text = io.TextIOWrapper(self.stream(), self.encoding, "surrogateescape", newline)
        self._files.callback(text.close)  # Collecting it sooner would close the file.
        number = 0
        while line := text.readline(MOST_LINE_CHARACTERS + 1):
            number += 1
            if len(line) > MOST_LINE_CHARACTERS:
                raise InvalidArgument(
                    f"line {number} has over {MOST_LINE_CHARACTERS:,} characters, but a line must "
                    "be one row"
                )
            yield Line(number, line.removeprefix("\ufeff") if number == 1 else line)

    def report_progress(self) -> None:
        position = self._raw.tell()
        self._meter.advance(position - self._reported)
        self._reported = position

    def check_word(self, word: str, place: str) -> None:
        try:
            word.encode()
        except UnicodeEncodeError:
            raise InvalidArgument(
                f"{place} has the word {word[:60]!a}, which is not {self.encoding}; name the "
                "file's encoding, as with --encoding cp1252"
            ) from None


def doubt_about_spaces(line: int, word: str) -> InvalidArgument:
    return InvalidArgument(
        f"line {line} has the word {quoted(word)}; give --trim if spaces around words are padding, "
        "or --no-trim if they are part of the words"
    )


def in_blocks(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Runs of lines that take little memory, without the blank ones."""
    block: list[Line] = []
    size = 0
    for line in lines:
        if line.text.isspace():
            continue
        block.append(line)
        size += len(line.text)
        if size >= _BLOCK_CHARACTERS or len(block) >= _BLOCK_LINES:
            yield block
            block = []
            size = 0
    if block:
        yield block
