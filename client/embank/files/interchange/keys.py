"""From what a file has beside each row, its key, to the row's id."""

import enum
import re
import reprlib
import sys
from collections.abc import Iterable
from decimal import Decimal
from typing import TypeAlias

import ml_dtypes
import numpy as np

from embank.hashing import hash_ids
from embank_kernels.checks import as_ids
from embank_kernels.dtypes import FLOAT64, INT64, UINT32, Array
from embank_kernels.errors import DataLoss, InvalidArgument

Keys: TypeAlias = Array | list[str]

# With a leading zero or a plus, as in 007, it may well be a word.
PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,19}")
_INTEGER = re.compile(r"[+-]?[0-9]{1,40}")
_DECIMAL = re.compile(r"[+-]?[0-9]{1,40}(?:\.[0-9]{0,40})?(?:[eE][+-]?[0-9]{1,3})?")


class Meaning(enum.Enum):
    COUNTED = enum.auto()  # Ids count from 0.
    INTEGERS = enum.auto()
    WORDS = enum.auto()


def meaning_of(strings: Iterable[Keys] | None, text: bool | None, keys_from: str) -> Meaning:
    """Whether typed keys are ids or words. `strings` has all keys, or is `None` for numbers."""
    if text is not None:
        return Meaning.WORDS if text else Meaning.INTEGERS
    if strings is None:
        return Meaning.INTEGERS
    count = integers = 0
    for words in map(words_of, strings):
        count += len(words)
        integers += sum(whole_number(word.strip()) is not None for word in words)
    if 2 * integers > count:
        raise doubt_about_integers(f"{integers:,} of the {count:,} strings in {keys_from}")
    return Meaning.WORDS


def doubt_about_integers(which: str) -> InvalidArgument:
    return InvalidArgument(
        f"{which} are integers; give --text to hash them all as words, or --no-text if all are "
        "ids (in Python, text=True or text=False)"
    )


def ids_of(keys: Keys, meaning: Meaning, any_id: bool) -> Array:
    if meaning is Meaning.WORDS:
        return hash_ids(words_of(keys))
    if _are_strings(keys):
        return as_ids("ids", [_parsed(word) for word in words_of(keys)], any_id=any_id)
    return as_ids("ids", _integers(np.asarray(keys)), any_id=any_id)


def words_of(keys: Keys) -> list[str]:
    if isinstance(keys, list):
        return keys
    if keys.dtype.kind == "S":
        try:
            return [word.decode() for word in keys.tolist()]
        except UnicodeDecodeError as error:
            raise InvalidArgument(f"the word {reprlib.repr(error.object)} is not UTF-8") from None
    if keys.dtype.kind == "U" and np.frombuffer(keys.tobytes(), UINT32).max() > sys.maxunicode:
        raise DataLoss("its words are damaged: they are not Unicode")
    return list(map(str, (keys if _are_strings(keys) else _integers(keys)).tolist()))


def whole_number(text: str) -> int | None:
    """The number, if it is whole and written as `7`, `7.0` or `7.00e+00`."""
    if not _DECIMAL.fullmatch(text):
        return None
    number = Decimal(text)
    return int(number) if number == number.to_integral_value() else None


def are_whole(floats: Array) -> bool:
    """Whether all are whole, ignoring NaN: one missing id makes pandas store ids as floats."""
    wide = floats.astype(FLOAT64)
    return bool((np.isnan(wide) | (wide == np.rint(wide))).all())


def _are_strings(keys: Keys) -> bool:
    return isinstance(keys, list) or keys.dtype.kind in "US"


def _parsed(text: str) -> int:
    if _INTEGER.fullmatch(text):
        return int(text)
    if (number := whole_number(text)) is None:
        raise InvalidArgument(
            f"an id is {reprlib.repr(text)}, but must be an integer; --text hashes ids as words"
        )
    # A spreadsheet writes a long id as 1.23457E+11, and a float64 has rounded one from 2**53 up.
    if int(Decimal(text).as_tuple().exponent) > 0 or abs(number) >= 2**53:
        raise InvalidArgument(f"the id {text} may have lost digits; save the ids as integers")
    return number


def _integers(numbers: Array) -> Array:
    if numbers.dtype.kind in "iu":
        return numbers
    wide = numbers.astype(FLOAT64)
    if (wrong := ~np.isfinite(wide) | (wide != np.rint(wide))).any():
        raise InvalidArgument(f"an id is {wide[wrong][0]}, but must be a whole number")
    exact_below = 2 ** min(53, ml_dtypes.finfo(numbers.dtype).nmant + 1)
    if (wrong := abs(wide) >= exact_below).any():
        raise InvalidArgument(
            f"the id {wide[wrong][0]} may have lost digits as {numbers.dtype}; "
            "save the ids as integers"
        )
    return wide.astype(INT64)
