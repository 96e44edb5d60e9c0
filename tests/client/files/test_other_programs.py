"""What gensim, pandas and Arrow write is imported, and they read what is exported."""

import numpy as np
import pytest

import embank
from tests.client.files.contents import files
from tests.client.files.imported import rows_of, with_hashes, with_ids

pandas = pytest.importorskip("pandas")
arrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

WORDS = ["the", ",", '"', "naïve", "東京", "2010", "NA"]
ROWS = (np.random.default_rng(0).normal(size=(7, 4)) * [1, 1e-6, 1e6, 1]).astype(np.float32)
IDS = [30, -10, 2**62 + 1, 0, 5, 6, 1]
BY_WORD = with_hashes(WORDS, ROWS)
BY_ID = with_ids(IDS, ROWS)
COUNTED = with_ids(range(7), ROWS)
NAMES = ["e0", "e1", "e2", "e3"]


@pytest.fixture(autouse=True)
def _files_take_several_pieces(monkeypatch):
    monkeypatch.setattr("embank.files.interchange.importing._PIECE_ROWS", 3)
    monkeypatch.setattr("embank.tables.bulk._PIECE_ROWS", 3)


@pytest.fixture
def keyed_vectors():
    return pytest.importorskip("gensim.models").KeyedVectors


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("w.txt", {}),
        ("w.txt.gz", {}),
        ("w.txt", {"write_header": False}),
        ("w.bin", {"binary": True}),
        ("w.txt", {"binary": True}),
        ("w.bin.gz", {"binary": True}),
    ],
)
def test_gensim_s_files_import(client, command, tmp_path, keyed_vectors, name, how):
    vectors = keyed_vectors(4)
    vectors.add_vectors(WORDS, ROWS)
    vectors.save_word2vec_format(str(tmp_path / name), **how)
    command(client, "import", "t", tmp_path / name, "--vocab-out", tmp_path / "words")
    assert rows_of(client.table("t")) == BY_WORD
    assert (tmp_path / "words").read_text("utf-8").split() == WORDS


@pytest.mark.parametrize("name", ["w.txt", "w.vec.gz"])
@pytest.mark.parametrize("rows", [7, None])
def test_gensim_reads_an_export(client, command, tmp_path, keyed_vectors, name, rows):
    ids = np.arange(7) if rows else embank.hash_ids(WORDS)
    client.create_table("t", rows=rows, dim=4, optimizer=None).write(ids, ROWS)
    (tmp_path / "words").write_text("\ufeff" + "\r\n".join(WORDS), "utf-8")
    command(client, "export", "t", tmp_path / name, "--vocab", tmp_path / "words")
    vectors = keyed_vectors.load_word2vec_format(str(tmp_path / name))
    assert vectors.index_to_key == WORDS
    np.testing.assert_array_equal(vectors.vectors, ROWS)
    command(client, "export", "t", tmp_path / name)
    vectors = keyed_vectors.load_word2vec_format(str(tmp_path / name))
    assert with_ids(vectors.index_to_key, vectors.vectors) == with_ids(ids, ROWS)


def frames():
    """Each with the flag that it needs, if any, and its rows."""
    frame = pandas.DataFrame
    named = frame(ROWS, columns=NAMES)
    spaced = range(100, 170, 10)
    return {
        "plain": (frame(ROWS), None, COUNTED),
        "words as index": (frame(ROWS, index=WORDS), None, BY_WORD),
        "words as column": (named.assign(word=WORDS), None, BY_WORD),
        "categories": (named.assign(word=pandas.Categorical(WORDS)), None, BY_WORD),
        "ids": (named.assign(ids=IDS, count=range(7)), None, BY_ID),
        "ids as index": (frame(ROWS, pandas.Index(IDS, name="item")), "--ids=item", BY_ID),
        "spaced index": (frame(ROWS, index=spaced), "--ids=index", with_ids(spaced, ROWS)),
        "titles": (named.assign(item=IDS, title=WORDS), "--ids=item", BY_ID),
        "lists": (frame({"text": WORDS, "vector": ROWS.tolist()}), None, BY_WORD),
        "two vectors": (frame({"a": (-ROWS).tolist(), "b": ROWS.tolist()}), "--key=b", COUNTED),
        "unsigned": (named.assign(ids=np.array(IDS).view("u8")), None, BY_ID),
    }


@pytest.mark.parametrize("suffix", [".csv", ".tsv.gz", ".parquet"])
@pytest.mark.parametrize("name", frames())
def test_pandas_s_files_import(client, command, tmp_path, name, suffix):
    frame, flag, expected = frames()[name]
    path = tmp_path / f"t{suffix}"
    if suffix == ".parquet":
        frame.to_parquet(path, row_group_size=4)
    else:
        frame.to_csv(path, sep="," if suffix == ".csv" else "\t")
    if flag:
        with pytest.raises(embank.InvalidArgument, match=flag.partition("=")[0]):
            command(client, "import", "t", path)
    command(client, "import", "t", path, *filter(None, [flag]))
    assert rows_of(client.table("t")) == expected
    assert client.table("t").info().rows == 7


@pytest.mark.parametrize("header", [True, False])
def test_a_matrix_from_pandas_keeps_its_first_row(client, command, tmp_path, header):
    pandas.DataFrame(ROWS).to_csv(tmp_path / "t.csv", index=False, header=header)
    command(client, "import", "t", tmp_path / "t.csv")
    assert rows_of(client.table("t")) == COUNTED


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("suffix", [".parquet", ".vec"])
def test_an_export_imports_exactly(client, command, tmp_path, dtype, suffix):
    table = client.create_table("t", dim=2, optimizer=None, dtype=dtype)
    table.write(IDS, np.random.default_rng(1).normal(size=(7, 2)))
    command(client, "export", "t", tmp_path / f"t{suffix}")
    # Text from a narrower table is exact only as float32, the type of a table that import creates.
    if suffix == ".parquet" or dtype == "float64":
        client.create_table("copy", dim=2, optimizer=None, dtype="float64")
    command(client, "import", "copy", tmp_path / f"t{suffix}", "--no-text")
    assert rows_of(client.table("copy")) == rows_of(table)


def test_pandas_reads_an_export(client, command, tmp_path):
    path = tmp_path / "t.parquet"
    words = [*WORDS[:-1], "New York"]
    table = client.create_table("t", dim=4, optimizer=None)
    command(client, "export", "t", path)
    assert pandas.read_parquet(path).shape == (0, 2)
    table.write(embank.hash_ids(words), ROWS)
    command(client, "export", "t", path)
    frame = pandas.read_parquet(path)
    assert with_ids(frame["ids"], np.stack(frame["weight"])) == with_hashes(words, ROWS)
    (tmp_path / "words").write_text("\n".join(words), "utf-8")
    command(client, "export", "t", path, "--vocab", tmp_path / "words")
    frame = pandas.read_parquet(path)
    assert frame["word"].tolist() == words
    np.testing.assert_array_equal(np.stack(frame["weight"]), ROWS, strict=True)


@pytest.mark.parametrize(
    ("name", "rows", "words", "message"),
    [
        ("t.txt", None, "a\n", "no word of the vocabulary has that hash"),
        ("t.txt", None, "a\nb c\n", "'b c', but in word2vec text .* export to .parquet"),
        ("t.parquet", 2, "a\nb\nc\n", "3 words, but .* each of its 2 rows"),
        ("t.npz", 2, "a\nb\n", "words go only to"),
        ("t.csv", 2, "a\nb\n", "must end in"),
    ],
)
def test_an_export_with_wrong_words_leaves_no_file(
    client, command, tmp_path, name, rows, words, message
):
    ids = [0, 1] if rows else embank.hash_ids(["a", "b c"])
    client.create_table("t", rows=rows, dim=4, optimizer=None).write(ids, ROWS[:2])
    (tmp_path / "words").write_text(words)
    with pytest.raises(embank.InvalidArgument, match=message):
        command(client, "export", "t", tmp_path / name, "--vocab", tmp_path / "words")
    assert list(files(tmp_path)) == ["words"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"v": [[0.5, 1]] * 6 + [[0.5]]}, "row 6 has 1 values, but the first row has 2"),
        ({"v": [[0.5, 1]] * 6 + [None]}, "row 6 has nothing in the column 'v'"),
        ({"v": [[0.5, 1]] * 6 + [[0.5, None]]}, "is nan"),
        ({"v": [[1, 2]] * 7}, "must be of floats"),
        (
            {"v": [[0.5, 1]] * 7, "word": [*"abcdef", None]},
            "row 6 has nothing in the column 'word'",
        ),
        ({"v": [[0.5, 1]] * 7, "item": [1.0, 2, 3, 4, 5, 6, np.nan]}, "--ids none"),
    ],
)
def test_a_fault_in_parquet_s_last_row_changes_nothing(client, command, tmp_path, columns, message):
    table = client.create_table("t", dim=2, optimizer=None)
    parquet.write_table(arrow.table(columns), tmp_path / "rows")
    with pytest.raises(embank.InvalidArgument, match=message):
        command(client, "import", "t", tmp_path / "rows")
    assert rows_of(table) == {}


def test_a_damaged_export_in_parquet_is_refused(client, command, tmp_path):
    client.create_table("t", rows=1, dim=4, optimizer=None).write([0], ROWS[:1])
    command(client, "export", "t", path := tmp_path / "t.parquet")
    data = path.read_bytes()
    assert ROWS[0].tobytes() in data
    for damaged in (data[:-1], data.replace(ROWS[0].tobytes(), ROWS[1].tobytes())):
        path.write_bytes(damaged)
        with pytest.raises(embank.DataLoss, match="damaged"):
            command(client, "import", "copy", path)
