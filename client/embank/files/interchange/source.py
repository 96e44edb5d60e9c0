"""What every format is read as."""

import contextlib
import errno
import lzma
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import safetensors

from embank.files.atomic import file_errors
from embank.files.interchange.keys import Keys, Meaning
from embank.files.safetensors_header import Tensor
from embank_kernels.dtypes import Array
from embank_kernels.errors import DataLoss, Error, about

_UNREADABLE = (
    ValueError,
    EOFError,
    SyntaxError,
    tokenize.TokenError,
    RuntimeError,  # From zipfile, for a password or an unknown compression.
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    safetensors.SafetensorError,
)
_MOST_LISTED = 10
_LONGEST_QUOTE = 120


class Piece(NamedTuple):
    keys: Keys | None
    values: Array


class Catchup(NamedTuple):
    """What a file of changes holds beside its rows. Each is as in `Table.changes`."""

    full: bool
    deleted: Array
    cursor: str


@dataclass(frozen=True)
class Source:
    """A file's rows, which can be read any number of times."""

    weight: Tensor  # Always (rows, dim).
    pieces: Callable[[int], Iterator[Piece]]  # In order, of at most so many rows.
    meaning: Meaning
    has_words: bool  # They may be there for the vocabulary alone, when rows are counted.
    values_from: str  # Such as `the tensor 'weight'`.
    keys_from: str = ""
    catchup: Catchup | None = None  # Of a file of changes.


@contextlib.contextmanager
def read_errors(path: Path, kind_of_file: str) -> Iterator[None]:
    """Name the file in embank's errors, and turn those of the libraries into embank's."""
    with file_errors("read", path):
        try:
            yield
        except Error as error:
            raise (error if str(path) in str(error) else about(str(path), error)) from None
        except (*_UNREADABLE, OSError) as error:
            # gzip and Arrow raise one without a number, and zipfile seeks to a negative offset.
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
                raise
            raise DataLoss(f"{path} is damaged, or is no {kind_of_file}: {error}") from None


def quoted(text: str) -> str:
    """A file's text in a message: short, and with its control characters escaped."""
    return repr(text) if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]!r}..."


def listing(items: Sequence[str]) -> str:
    """The first few, each on a line of its own, to end a message."""
    more = [f"and {len(items) - _MOST_LISTED:,} more"] if len(items) > _MOST_LISTED else []
    return "".join(f"\n  {item}" for item in [*items[:_MOST_LISTED], *more])
