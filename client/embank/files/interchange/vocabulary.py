"""Words for ids. A vocabulary file is UTF-8, with one word on each line, as BERT's vocab.txt."""

import os
import reprlib
from collections.abc import Iterable
from typing import IO

import numpy as np

from embank.files.atomic import PathLike, file_errors
from embank.hashing import hash_ids
from embank_kernels.dtypes import Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import read_path
from embank_protos.spec import TableSpec


def write_words(file: IO[bytes], words: list[str]) -> None:
    text = "\n".join(words) + "\n"
    if "\r" in text or text.count("\n") != len(words):
        word = next(word for word in words if "\r" in word or "\n" in word)
        raise InvalidArgument(
            f"the word {reprlib.repr(word)} has a line break, but --vocab-out saves one word a line"
        )
    file.write(text.encode())
    file.flush()  # So that a full disk shows before any row is written.


def read_words(vocab: PathLike | Iterable[str]) -> list[str]:
    """The words of a file, or the words themselves."""
    if not isinstance(vocab, str | os.PathLike):
        if not isinstance(vocab, Iterable):
            raise InvalidArgument(f"vocab is {vocab!r}, but must be a file or strings")
        return list(vocab)
    path = read_path("vocab", vocab)
    try:
        with file_errors("read", path):
            text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{path} must be UTF-8, with one word a line: {error}") from None
    return text.removesuffix("\n").split("\n") if text else []


class Vocabulary:
    """The words of a table's ids: by their hashes, or by their order if the table has `rows`."""

    def __init__(self, vocab: PathLike | Iterable[str], spec: TableSpec) -> None:
        self.words = read_words(vocab)
        self._label = spec.label
        ids = hash_ids(self.words)
        if ids.ndim != 1:
            raise InvalidArgument(f"vocab has shape {ids.shape}, but must be a flat list of words")
        if spec.rows is not None:
            if len(ids) < spec.rows or any(self.words[spec.rows :]):
                raise InvalidArgument(
                    f"the vocabulary has {len(ids):,} words, but {spec.label} needs one for each "
                    f"of its {spec.rows:,} rows, in the order of their ids"
                )
            ids = np.arange(spec.rows)
        self._ids, self._places = np.unique(ids, return_index=True)

    def places_of(self, ids: Array) -> Array:
        """The index in `words` of each id's word."""
        found = np.searchsorted(self._ids, ids)
        known = found < len(self._ids)
        known[known] = self._ids[found[known]] == ids[known]
        if not known.all():
            raise InvalidArgument(
                f"{self._label} has a row with id {ids[~known][0]}, but no word of the vocabulary "
                "has that hash; give one with every row's word"
            )
        return self._places[found]

    def words_of(self, ids: Array) -> list[str]:
        return [self.words[place] for place in self.places_of(ids).tolist()]
