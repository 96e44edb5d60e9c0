"""Ids, counts and headers never pass for values, nor does anything for the ids or the rows."""

import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import embank
from tests.client.files.imported import rows_of, with_hashes, with_ids

ROWS = np.array([[0.5, -1.25, 3.5], [1.5, 0.75, -0.0625], [0.25, 2.5, 0.125]], "f4")
IDS = [30, 10, 20]
DIGITS = ["30", "10", "20"]
WORDS = ["cat", "dog", "eel"]
PRICES = [1.5, 2.5, 9.75]
BY_ID = with_ids(IDS, ROWS)
BY_WORD = with_hashes(WORDS, ROWS)
COUNTED = with_ids(range(3), ROWS)
VECTORS = pa.array(ROWS.tolist(), pa.list_(pa.float32(), 3))
WEIGHT = torch.tensor(ROWS)


def lines(*columns, separator=","):
    rows = zip(*columns, strict=True)
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def printed(pattern, each="{}"):
    return [pattern.format(", ".join(map(each.format, row))) for row in ROWS.tolist()]


def text(content):
    return lambda file: file.write(content.encode())


def parquet(**columns):
    return lambda file: pq.write_table(pa.table(columns), file)


def npz(**arrays):
    return lambda file: np.savez(file, **arrays)


def pt(**entries):
    return lambda file: torch.save(entries, file)


@pytest.fixture
def run(client, tmp_path):
    def run(write, **options):
        with (tmp_path / "rows").open("wb") as file:
            write(file)
        return rows_of(client.import_table("t", tmp_path / "rows", **options))

    return run


PHRASES = ["new york", 'a "b"', "eel"]
QUOTED = lines(['"new york"', '"a ""b"""', "eel"], *ROWS.T, separator=" ")
TENSORS = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [3]), VECTORS)
SCALARS = printed('"[{}]"', "np.float32({})")
CLEAR = {
    "R's names": (text("V1,V2,V3,V4\n" + lines(WORDS, *ROWS.T)), BY_WORD),
    "pandas' names": (text(" 0 1 2\n" + lines(WORDS, *ROWS.T, separator=" ")), BY_WORD),
    "named index": (text("w 0 1 2\n" + lines(WORDS, *ROWS.T, separator=" ")), BY_WORD),
    "quoted": (text(QUOTED), with_hashes(PHRASES, ROWS)),
    "quoted word2vec": (text("3 3\n" + QUOTED), with_hashes(PHRASES, ROWS)),
    "printed scalars": (text("ids,price,e\n" + lines(IDS, PRICES, SCALARS)), BY_ID),
    "printed tensors": (text("ids,e\n" + lines(IDS, printed('"tensor([{}])"'))), BY_ID),
    "JSON": (parquet(ids=IDS, price=PRICES, e=list(map(json.dumps, ROWS.tolist()))), BY_ID),
    "Arrow's tensors": (parquet(ids=IDS, price=PRICES, e=TENSORS), BY_ID),
    "whole floats": (pt(ids=[30.0, 10.0, 20.0], weight=WEIGHT), BY_ID),
    "nested": (pt(ids=[[30], [10], [20]], weight=WEIGHT), BY_ID),
    "scalar tensors": (pt(ids=list(torch.tensor(IDS)), weight=WEIGHT), BY_ID),
    "losses": (pt(losses=PRICES, model={"e": WEIGHT, "a": 1, "b": 2}), COUNTED),
    "BERT's positions": (npz(position_ids=[[0, 1, 2]], weight=ROWS), COUNTED),
}


@pytest.mark.parametrize("name", CLEAR)
def test_a_file_with_one_reading_needs_no_flag(run, name):
    write, expected = CLEAR[name]
    assert run(write) == expected


COUNTS = lines(WORDS, IDS, *ROWS.T, separator="\t")
DECIMALS = pa.array(map(decimal.Decimal, IDS), pa.decimal128(38, 9))
BYTES = [bytes([id]) * 16 for id in IDS]
MARKED = ["</s>", "10", "20"]
NONE = {"ids": "none"}
DOUBTFUL = {
    "R": (text("V1,V2,V3,V4\n" + lines(IDS, *ROWS.T)), {"ids": "V1"}, BY_ID),
    "Spark": (text("_c0,_c1,_c2,_c3\n" + lines(*ROWS.T, IDS)), {"ids": "_c3"}, BY_ID),
    "Arrow": (parquet(f0=IDS, f1=ROWS[:, 0], f2=ROWS[:, 1], f3=ROWS[:, 2]), {"ids": "f0"}, BY_ID),
    "mixed list": (pt(ids=["<pad>", 10, 20], weight=WEIGHT), NONE, COUNTED),
    "dict": (pt(ids={30: 0, 10: 1, 20: 2}, weight=WEIGHT), NONE, COUNTED),
    "vocabulary": (pt(vocab={"a": 2, "b": 0, "c": 1}, e=WEIGHT), NONE, COUNTED),
    "UUID": (parquet(item=pa.array(BYTES, pa.uuid()), e=VECTORS), NONE, COUNTED),
    "bytes": (parquet(item=pa.array(BYTES, pa.binary(16)), e=VECTORS), NONE, COUNTED),
    "decimal": (parquet(item=DECIMALS, e=VECTORS), {"ids": "item"}, BY_ID),
    "lists of one": (parquet(item=[[30], [10], [20]], weight=VECTORS), {"ids": "item"}, BY_ID),
    "(1, n)": (npz(item=[IDS], weight=ROWS), {"ids": "item"}, BY_ID),
    "flat weight": (npz(e=ROWS, weight=PRICES), {"key": "e"}, COUNTED),
    "unread rows": (
        parquet(ids=IDS, price=PRICES, e=[{"values": row} for row in ROWS.tolist()]),
        {"key": "price"},
        with_ids(IDS, np.array(PRICES)[:, None]),
    ),
    "names from 1": (text("w,1,2,3\n" + lines(WORDS, *ROWS.T)), {"header": True}, BY_WORD),
    "some names": (text("w,0,2,5\n" + lines(WORDS, *ROWS.T)), {"header": True}, BY_WORD),
    "GloVe with names": (
        text("w 1 2 3\n" + lines(WORDS, *ROWS.T, separator=" ")),
        {"header": True},
        BY_WORD,
    ),
    "counts": (text(COUNTS), {"key": "2:4", "ids": "0"}, BY_WORD),
    "GloVe with counts": (text(COUNTS.replace("\t", " ")), {"key": "2:4", "ids": "0"}, BY_WORD),
    "names in a comment": (
        text("#title\titem\te0\te1\te2\n" + COUNTS),
        {"key": "e0:e2", "header": True, "ids": "item"},
        BY_ID,
    ),
    "digits in Parquet": (parquet(ids=DIGITS, e=VECTORS), {"text": False}, BY_ID),
    "digits in .npz": (npz(ids=DIGITS, e=ROWS), {"text": True}, with_hashes(DIGITS, ROWS)),
    "digits in PyTorch": (pt(ids=DIGITS, e=WEIGHT), {"text": False}, BY_ID),
    "item2vec": (
        text("3 3\n" + lines(MARKED, *ROWS.T, separator=" ")),
        {"text": True},
        with_hashes(MARKED, ROWS),
    ),
}


@pytest.mark.parametrize("name", DOUBTFUL)
def test_a_file_with_two_readings_is_refused_with_the_flag(client, run, name):
    write, options, expected = DOUBTFUL[name]
    with pytest.raises(embank.InvalidArgument, match=f"--{next(iter(options))}"):
        run(write)
    assert client.tables() == []
    assert run(write, **options) == expected
