"""`embank import` of damaged word2vec, GloVe, CSV and TSV files, into a real shard.

A file that is refused leaves the tables as they were. Text that is imported gives only numbers that
it holds, and word2vec text gives the rows that splitting its lines does.
"""

import contextlib
import gzip
import re
import struct

import numpy as np

from embank.files.interchange.options import Options
from tests.client.files.imported import with_hashes
from tests.fuzz.imports import importer
from tests.fuzz.mutations import mutate_bytes

_GLOVE = "cat 0.5 -1.25\nnaïve 1e-3 2\n7 0.25 0.75\n".encode()
_SAMPLES = {
    "word2vec": b"3 2\n" + _GLOVE,
    "GloVe": _GLOVE,
    "binary": b"2 2\ncat " + struct.pack("<2f", 0.5, 1) + b"\ndog " + struct.pack("<2f", 2, 0.1),
    "CSV": b"word,e0,e1\n" + _GLOVE.replace(b" ", b","),
    "TSV": _GLOVE.replace(b" ", b"\t"),
    "ids": b"ids;x;y\n3;0,5;1,5\n10;2,25;-1\n",
    "pandas": b",0,1\n0,0.5,1.5\n1,2.5,3.5\n",
    "vectors": b'text,v\n"a, b","[0.5, 1]"\nc,[2.5 3.5]\n',
}
_TOKENS = (b"", b" ", b"\t", b",", b";", b'"', b"\n", b"\r", b"\0", b"\xff", b"#", b"[", b"]", b"0")
_TOKENS += (b"1", b"nan", b"1e999", b"1_0", b"-", b"ids", b"9" * 5000, b"\xff\xfe", b"\x1b[2J")
_TOKENS += tuple(text.encode() for text in ("\ufeff", "\xa0", "\x85", "\x1c", "²", "٣"))
_OPTIONS = (
    *[Options()] * 6,
    Options(ids="none"),
    Options(ids="0"),
    Options(key="1:2"),
    Options(text=True),
    Options(text=False),
    Options(header=True),
    Options(header=False),
    Options(trim=False),
    Options(encoding="utf-16"),
)


def _mutate(choices, data):
    """Mostly of whole fields and separators."""
    parts = re.split(rb"([ \t,;\n])", data)
    at = choices.below(len(parts))
    match choices.below(6):
        case 0:
            return mutate_bytes(choices, data)
        case 1:
            parts.insert(at, choices.pick(_TOKENS))
        case 2:
            parts[at] = choices.pick(parts)
        case 3:
            lines = data.splitlines(keepends=True) or [b""]
            lines[choices.below(len(lines))] = choices.pick(lines) * choices.below(3)
            return b"".join(lines)
        case _:
            parts[at] = choices.pick(_TOKENS)
    return b"".join(parts)


def _check_word2vec(rows, data):
    """Where the file is plain enough for `split`."""
    if plain := re.fullmatch(
        rb"\d+ 2\n((?:\w+ [-.\de]+ [-.\de]+\n)+)", data.replace(b"\xc3\xaf", b"i")
    ):
        lines = [line.split() for line in data.decode().splitlines()[1:]][::-1]
        assert len(lines) == plain[1].count(b"\n")
        values = np.array([[float(cell) for cell in line[1:]] for line in lines], np.float32)
        assert rows == with_hashes([line[0] for line in lines], values)


def _check_numbers(rows, data):
    numerals = re.findall(rb"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?", data)
    numerals += re.findall(rb"[-+]?(?:\d+,\d*|,\d+)(?:[eE][-+]?\d+)?", data)
    with np.errstate(over="ignore"):
        numbers = {float(np.float32(float(text.replace(b",", b".")))) for text in numerals}
    assert {value for row in rows.values() for value in row} <= numbers, data


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    path = scratch / "rows"

    def run(choices):
        kind = choices.pick(list(_SAMPLES))
        data = _SAMPLES[kind]
        for _ in range(choices.pick((1, 1, 2, 3))):
            data = _mutate(choices, data)
        stored = gzip.compress(data, mtime=0) if choices.one_in(8) else data
        is_damaged_gzip = stored != data and choices.one_in(2)
        path.write_bytes(mutate_bytes(choices, stored) if is_damaged_gzip else stored)
        options = choices.pick(_OPTIONS)
        rows = try_import(choices, path, options)
        if rows is None or is_damaged_gzip or kind == "binary" or options.encoding:
            return
        _check_numbers(rows, data)
        if options == Options():
            _check_word2vec(rows, data)

    with importer(outcomes) as try_import:
        yield run
