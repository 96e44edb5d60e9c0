"""The KEYs of commands: from what was typed to ids, and from ids to what a terminal may show."""

import re

import numpy as np

from embank.files.interchange.vocabulary import Vocabulary
from embank.hashing import hash_ids
from embank.tables.listing import first_few
from embank_kernels.checks import as_any_id
from embank_kernels.dtypes import INT64, Array
from embank_kernels.errors import InvalidArgument, NotFound
from embank_protos.spec import TableSpec

_INTEGER = re.compile(r"\s*[-+]?[0-9]{1,20}\s*")
# What would move a terminal's cursor, start a command of it, or reorder the rest of the line.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MOST_LISTED = 10


class Keys:
    """A table with `rows` has its words in the order of its ids. Any other has their hashes."""

    def __init__(self, spec: TableSpec, are_words: bool, vocab: str | None) -> None:
        self._spec = spec
        self._are_words = are_words
        self._vocabulary = None if vocab is None else Vocabulary(vocab, spec)

    def ids_of(self, keys: list[str]) -> Array:
        if not self._are_words:
            return np.array([self._typed_id(key) for key in keys], INT64)
        if self._spec.rows is None:
            return hash_ids(keys)
        return np.array([self._line_of(word) for word in keys], INT64)

    def shown_key(self, key: str, id: np.int64) -> str:
        if self._are_words:
            return _as_text(key)
        return self.shown_id(id) if self._vocabulary else key.strip()

    def shown_id(self, id: np.int64) -> str:
        """Its word, if the vocabulary has one."""
        if self._vocabulary is None:
            return str(id)
        try:
            return _as_text(self._vocabulary.words_of(np.array([id]))[0])
        except InvalidArgument:
            return str(id)

    def not_stored(self, keys: list[str]) -> NotFound:
        shown = [repr(key) for key in keys] if self._are_words else keys
        return NotFound(f"{self._spec.label} has no row for {first_few(shown, _MOST_LISTED)}")

    def _typed_id(self, key: str) -> int:
        if not _INTEGER.fullmatch(key):
            advice = "there is no such option" if key[:2] == "--" else "for a word, add --text"
            raise InvalidArgument(f"KEY is {key!r}, but must be an integer id; {advice}")
        rows = self._spec.rows
        if rows is not None and not 0 <= int(key) < rows:
            raise InvalidArgument(
                f"KEY is {int(key)}, but {self._spec.label} has rows 0 to {rows - 1}"
            )
        return as_any_id("KEY", int(key))

    def _line_of(self, word: str) -> int:
        if self._vocabulary is None:
            raise InvalidArgument(
                f"--text hashes words to ids of 64 bits, but {self._spec.label} has "
                f"rows={self._spec.rows}; give its words with --vocab FILE, or give ids"
            )
        try:
            return self._vocabulary.words.index(word, 0, self._spec.rows or 0)
        except ValueError:
            raise NotFound(f"the vocabulary has no word {word!r}") from None


def _as_text(word: str) -> str:
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], word)
