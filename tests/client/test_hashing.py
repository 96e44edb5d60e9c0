"""`hash_ids` gives the ids that the protocol specifies, whatever holds the strings."""

import ast
import re

import numpy as np
import pytest
import xxhash

import embank
from tests.harness.needs import REPOSITORY

WORDS = ["cat", "", "Cat", "naïve", "東京", "cat", " a b ", "x" * 300]
EXPECTED = [int.from_bytes(xxhash.xxh3_64_digest(w.encode()), "big", signed=True) for w in WORDS]


def test_the_protocols_test_vectors_hold():
    proto = REPOSITORY / "protos/embank_protos/v1/table.proto"
    vectors = re.findall(r'^//   (".*"): (\w{16}), (-?\d+)$', proto.read_text(), re.MULTILINE)
    assert len(vectors) == 5
    for literal, digest, id in vectors:
        assert embank.hash_ids(ast.literal_eval(f"b{literal}").decode()) == int(id)
        assert int(id) % 2**64 == int(digest, 16)


@pytest.mark.parametrize("dtype", [str, object, np.dtypes.StringDType()])
def test_ids_are_shaped_as_the_keys(dtype):
    keys = np.array(WORDS, dtype).reshape(2, 4)
    expected = np.array(EXPECTED).reshape(2, 4)
    for view in (lambda a: a, np.transpose, lambda a: a[:0], lambda a: a[1, 1, ...]):
        np.testing.assert_array_equal(embank.hash_ids(view(keys)), view(expected), strict=True)
    assert embank.hash_ids(keys.tolist()).tolist() == expected.tolist()


def test_plain_python_holders_are_taken():
    for keys in (WORDS, tuple(WORDS), iter(WORDS), dict(enumerate(WORDS)).values()):
        assert embank.hash_ids(keys).tolist() == EXPECTED
    assert embank.hash_ids("cat").shape == ()
    assert embank.hash_ids([]).dtype == np.int64
    assert embank.hash_ids(["a\0"]) != embank.hash_ids(["a"])


@pytest.mark.parametrize("dtype", [object, "str", "string[python]", "string[pyarrow]", "category"])
def test_pandas_strings_are_taken_and_missing_ones_named(dtype):
    pandas = pytest.importorskip("pandas")
    series = pandas.Series(WORDS, dtype=dtype, index=range(8, 0, -1))
    for keys in (series, series.array, pandas.Index(series)):
        assert embank.hash_ids(keys).tolist() == EXPECTED
    assert embank.hash_ids(series.to_frame()).shape == (8, 1)
    with pytest.raises(embank.InvalidArgument, match=r"keys\[1\] is .*missing values"):
        embank.hash_ids(pandas.Series(["a", None], dtype=dtype))


def test_arrow_strings_are_taken_and_missing_ones_named():
    arrow = pytest.importorskip("pyarrow")
    for hold in (
        arrow.array,
        lambda words: arrow.array(["other", *words], arrow.large_string())[1:],
        lambda words: arrow.array(words).dictionary_encode(),
        lambda words: arrow.chunked_array([words[:1], words[1:]], arrow.string()),
    ):
        assert embank.hash_ids(hold(WORDS)).tolist() == EXPECTED
        with pytest.raises(embank.InvalidArgument, match=r"keys\[1\] is None"):
            embank.hash_ids(hold(["a", None]))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ([["a", "b"], ["c", None]], r"keys\[1, 1\] is None"),
        (["a", float("nan")], r"keys\[1\] is nan"),
        (["a", 7], r"keys\[1\] is 7, .*an integer is an id"),
        (np.array([b"a"]), "decode it"),
        (["\ud800"], "lone surrogate"),
        ([["a"], ["b", "c"]], "unequal length"),
        ({"a", "b"}, "sort it"),
        (None, "keys is None"),
        (np.ma.array(["a", "b"], mask=[False, True]), r"keys\[1\] is None"),
    ],
)
def test_what_is_not_a_string_is_named(keys, message):
    with pytest.raises(embank.InvalidArgument, match=message):
        embank.hash_ids(keys)


def test_an_element_of_an_arrow_array_is_its_string():
    pa = pytest.importorskip("pyarrow")
    assert embank.hash_ids(pa.array(["a", "user:42"])[1]) == -6935009037822888790


def test_a_column_may_have_any_name_and_a_mapping_is_explained():
    pd = pytest.importorskip("pandas")
    assert embank.hash_ids(pd.DataFrame({"null_count": ["a"]})) == [[-1817709641818812897]]
    with pytest.raises(embank.InvalidArgument, match=r"pass its keys\(\)"):
        embank.hash_ids({"a": 1})
