"""Splits text into words, so that one word gets one id however it was typed."""

import functools
import itertools
import re
import unicodedata

_APOSTROPHES = str.maketrans(dict.fromkeys("\u2018\u2019\u02bc\u00b4", "'"))
# Folding takes these letters apart: the Turkish dotted I, and the Thai and Lao vowel "am".
_REJOINED = {"i\u0307": "i", "\u0e4d\u0e32": "\u0e33", "\u0ecd\u0eb2": "\u0eb3"}
# Soft hyphens, joiners, direction marks and variation selectors only change how a word is drawn.
_INVISIBLE = re.compile("[\u00ad\u200c-\u200f\u202a-\u202e\u2060-\u2069\ufe00-\ufe0f\ufeff]")
_CHINESE_OR_JAPANESE = re.compile("[\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff\U00020000-\U0003ffff]")
_THAI_LAO_BURMESE_OR_KHMER = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]")
_PIECE = 3  # letters


def folded(text: str) -> str:
    """The text without differences of case, Unicode form, apostrophe or spacing."""
    text = _INVISIBLE.sub("", text).translate(_APOSTROPHES).replace("\u200b", " ")
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    for parts, letter in _REJOINED.items():
        text = text.replace(parts, letter)
    return " ".join(text.split())


def split_words(text: str) -> list[str]:
    text = "".join(map(_keep_in_words, folded(text)))
    # Chinese and Japanese put no spaces between words, so each character counts as one.
    return re.findall(r"[\w']\S*", _CHINESE_OR_JAPANESE.sub(r" \g<0> ", text))


def features(text: str) -> list[str]:
    """The text's words, and then its pairs of adjacent words."""
    words = split_words(text)
    return words + [" ".join(pair) for pair in itertools.pairwise(words)]


def pieces(feature: str) -> list[str]:
    """Overlapping runs of letters, for a word in a script that has spaces only between phrases.

    Finding such a phrase's words takes a dictionary. Phrases that share a word share these.
    """
    if " " in feature or not _THAI_LAO_BURMESE_OR_KHMER.search(feature):
        return []
    letters = re.findall(r"\w\W*", feature)  # Each with its marks.
    starts = range(len(letters) - _PIECE + 1)
    return ["".join(letters[start : start + _PIECE]) for start in starts]


@functools.cache
def _keep_in_words(character: str) -> str:
    """A space in place of what separates words. Marks, such as vowel signs, are part of them."""
    is_in_word = character == "'" or unicodedata.category(character)[0] in "LMN"
    return character if is_in_word else " "
