"""word2vec, GloVe, fastText, CSV and TSV import to the right rows, or change nothing."""

import gzip
import struct
import tempfile

import numpy as np
import pytest

import embank
from tests.client.files.contents import contents, files
from tests.client.files.imported import rows_of, with_hashes

ROWS = [[0.5, -1.25, 3.0], [1.5, 0.75, -0.0625], [0.25, 2.0, 0.125]]
WORDS = ["cat", "naïve", "2010"]
BY_WORD = with_hashes(WORDS, ROWS)
BY_ID = dict(zip([30, 10, 20], ROWS, strict=True))
COUNTED = dict(enumerate(ROWS))
GLOVE = "cat 0.5 -1.25 3\nnaïve 1.5 0.75 -6.25e-02\n2010 0.25 2.0 0.125\n"
CSV = "word,e0,e1,e2\n" + GLOVE.replace(" ", ",")
MATRIX = "0.5,-1.25,3.0\n1.5,0.75,-0.0625\n0.25,2.0,0.125\n"


def beside(keys, text=MATRIX, separator=","):
    lines = zip(keys, text.splitlines(), strict=True)
    return "".join(f"{key},{line}\n" for key, line in lines).replace(",", separator)


def binary(end):
    rows = zip(WORDS, ROWS, strict=True)
    return b"3 3\n" + b"".join(f"{w} ".encode() + struct.pack("<3f", *r) + end for w, r in rows)


@pytest.fixture(autouse=True)
def _files_take_several_blocks(monkeypatch):
    package = "embank.files.interchange"
    monkeypatch.setattr(f"{package}.importing._PIECE_ROWS", 2)
    monkeypatch.setattr(f"{package}.text.text_file._BLOCK_LINES", 2)
    monkeypatch.setattr(f"{package}.text.delimited._BLOCK_ROWS", 2)
    monkeypatch.setattr(f"{package}.text.word2vec._READ_BYTES", 7)


@pytest.fixture
def run(client, command, tmp_path):
    """Imports into table "t". The name has no suffix, so only the content tells the format."""

    def run(content, *flags):
        path = tmp_path / "rows"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return command(client, "import", "t", path, *flags)

    return run


ORDINARY = {
    "word2vec": "3 3\n" + GLOVE,
    "fastText": "3 3\n" + GLOVE.replace("\n", " \n"),
    "binary": binary(b""),
    "binary from C": binary(b"\n"),
    "gzipped binary": gzip.compress(binary(b"\n")),
    "GloVe": GLOVE,
    "gzipped GloVe": gzip.compress(GLOVE.encode()),
    "aligned": GLOVE.replace(" ", "   "),
    "Windows": "\ufeff3 3\r\n" + GLOVE.replace("\n", "\r\n") + " \r\n\r\n",
    "old Mac": GLOVE.replace("\n", "\r"),
    "no last line end": GLOVE.rstrip(),
    "PowerShell": ("3 3\n" + GLOVE).encode("utf-16"),
    "tab after the word": "cat\t0.5 -1.25 3\nnaïve\t1.5 0.75 -0.0625\n2010\t0.25 2.0 0.125\n",
    "CSV": CSV,
    "gzipped CSV": gzip.compress(CSV.encode()),
    "TSV": CSV.replace(",", "\t"),
    "no header": GLOVE.replace(" ", ","),
    "Excel in German": "\ufeffsep=;\n" + CSV.replace(",", ";").replace(".", ",") + ";;;\n",
    "padded": CSV.replace(",", ", "),
    "comment": "# Exported: 2016-11-02\n\n" + CSV,
    "last separator": CSV.replace("\n", ",\n"),
    "remarks": CSV.replace("\n", ",checked\n"),
    "reversed": "".join(",".join(line.split(",")[::-1]) + "\n" for line in CSV.splitlines()),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CSV.splitlines()),
    "from R, no header": beside([f'"{word}"' for word in WORDS], separator=" "),
    "decimal commas and spaces": GLOVE.replace(".", ","),
    "from R": '"V1" "V2" "V3"\n' + beside([f'"{word}"' for word in WORDS], separator=" "),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_files_of_words_give_the_same_rows(client, run, name):
    assert "hash_ids of the words" in run(ORDINARY[name])
    assert rows_of(client.table("t")) == BY_WORD


@pytest.mark.parametrize(
    ("content", "flag", "settling", "expected"),
    [
        ("item,a,b,c\n" + beside([30, 10, 20]), "--ids", ["--ids=item"], BY_ID),
        ("ID,e1,e2,e3\n" + beside([30, 10, 20]), "--ids", ["--ids=id"], BY_ID),
        ("id,e1,e2,e3\n" + beside([30, 10, 20]), "--ids", ["--ids=none"], COUNTED),
        (",0,1,2\n" + beside([30, 10, 20]), "--ids", ["--ids=index"], BY_ID),
        (beside(["3.0e+01", "10.0", "20"], separator=" "), "--ids", ["--ids=0"], BY_ID),
        (beside([30, 10, 20], separator=" "), "--ids", ["--no-text"], BY_ID),
        ("n,w,a1,a2,a3\n" + beside(range(3), beside(WORDS)), "--ids", ["--ids=w"], BY_WORD),
        ("ids,n,a,b,c\n" + beside(["30,1", "10,2", "20,3"]), "--key", ["--key=a:c"], BY_ID),
        ("ids,s,a1,a2,a3\n" + beside(["30,.1", "10,2", "20,3"]), "--key", ["--key=a1:a3"], BY_ID),
        ("3 3\n" + beside([30, 10, 20], separator=" "), "--no-text", ["--no-text"], BY_ID),
        ("1 1\n7 0.5\n", "--text", ["--text"], with_hashes(["7"], [[0.5]])),
        ("ids,a\n7,.5\n007,1\n", "--text", ["--text"], with_hashes(["7", "007"], [[0.5], [1]])),
        ("0,1\n0.5,1.5\n", "--header", ["--header"], {0: [0.5, 1.5]}),
        ("0,1\n0.5,1.5\n", "--no-header", ["--no-header"], {0: [0, 1], 1: [0.5, 1.5]}),
        ("2 9\n0.5 1.5\n", "--no-header", ["--no-header"], {0: [2, 9], 1: [0.5, 1.5]}),
        ("w,a\n a,.5\nb,1\n", "--trim", ["--trim"], with_hashes("ab", [[0.5], [1]])),
        (
            "a ,.5\na,1\nb,2\n",
            "--trim",
            ["--no-trim"],
            with_hashes(["a ", *"ab"], [[0.5], [1], [2]]),
        ),
        (GLOVE.replace("naïve", "  naïve"), "--trim", ["--trim"], BY_WORD),
        ("x,n,y\n0.5,7.0,1.5\n", "--ids", ["--ids=n"], {7: [0.5, 1.5]}),
        ("w,itemId,x\na,7.0,1.5\n", "--ids", ["--ids=itemId", "--key=x"], {7: [1.5]}),
        (CSV.encode("cp1252"), "--encoding", ["--encoding=cp1252"], BY_WORD),
        (("3 3\n" + GLOVE).encode("cp1252"), "--encoding", ["--encoding=cp1252"], BY_WORD),
    ],
)
def test_a_file_with_two_readings_needs_the_flag(client, run, content, flag, settling, expected):
    with pytest.raises(embank.Error, match=flag):
        run(content)
    assert client.tables() == []
    run(content, *settling)
    assert rows_of(client.table("t")) == expected


@pytest.mark.parametrize(
    ("content", "origin", "expected"),
    [
        (MATRIX, "count from 0", COUNTED),
        (MATRIX.replace(",", " "), "count from 0", COUNTED),
        ("IDS,a,b,c\n" + beside([30, 10, 20]), "integers in the column 'IDS'", BY_ID),
        (f"ids,a\n{2**64 - 1},.5\n-2,1\n", "integers", {-1: [0.5], -2: [1]}),
        ("ids\ta\tb\n7\t0,5\t-1,25\n", "'a' to 'b'", {7: [0.5, -1.25]}),
        ("w,x,y\na,1.0,2.5\n", "'x' to 'y'", with_hashes("a", [[1, 2.5]])),
        ("# of all,0.5\nb,1.5\n", "words", with_hashes(["# of all", "b"], [[0.5], [1.5]])),
        ("w,e10,e9\na,1,2\n", "'e9' to 'e10'", with_hashes("a", [[2, 1]])),
        ('w,v\n"a,\nb","[1, 2]"\n', "column 'v'", with_hashes(["a,\nb"], [[1, 2]])),
        ('"\t0.5\na\t1\n"\'\t2\n', "words", with_hashes(['"', "a", "\"'"], [[0.5], [1], [2]])),
        (
            "w,a\nNA,.5\nnan,1\nnull,2\n",
            "words",
            with_hashes(["NA", "nan", "null"], [[0.5], [1], [2]]),
        ),
        ("0 3\n", "word2vec text", {}),
    ],
)
def test_the_closing_line_says_what_was_read(client, run, content, origin, expected):
    assert origin in run(content)
    assert rows_of(client.table("t")) == expected


def test_odd_words_are_kept_as_they_are(client, run, tmp_path):
    words = ["#", ",", '"', ". . .", "at a@b.c", "\xa0", "\x85", "a\u2028b", "", " ", "nan", "1.5"]
    rows = [[number + 0.5, 1] for number in range(len(words))]
    text = "".join(f"{word} {a} {b}\n" for word, (a, b) in zip(words, rows, strict=True))
    run(text, "--vocab-out", tmp_path / "words")
    assert rows_of(client.table("t")) == with_hashes(words, rows)
    assert (tmp_path / "words").read_bytes().decode() == "".join(f"{word}\n" for word in words)


@pytest.mark.parametrize(
    ("content", "warning", "expected"),
    [
        ("a 1\nb 2\na 3\n", "'a'; the first row", with_hashes("ab", [[1], [2]])),
        ("w,v\na,.5\nb,2\na,3\n", "'a'; the last row", with_hashes("ab", [[3], [2]])),
        ("w,v\n a ,.5\nb,2\n", "' a ' on line 2", with_hashes("ab", [[0.5], [2]])),
        ("e\u0301 1\n", "NFC", with_hashes(["e\u0301"], [[1]])),
    ],
)
def test_what_may_surprise_gives_a_warning(client, run, content, warning, expected):
    with pytest.warns(UserWarning, match=warning):
        run(content)
    assert rows_of(client.table("t")) == expected


MANY = "".join(f"w{number} 0.5 1.5 2.5\n" for number in range(300))  # More than the sample.
MANY_CSV = "word,a,b,c\n" + MANY.replace(" ", ",")
MANY_IDS = MANY_CSV.replace("word", "ids").replace("w", "")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MANY + "last 1 2\n", "line 301 has 2 fields after its word, but a row has 3"),
        (MANY + "last 1 2 3 4\n", "line 301 has 4 fields"),
        (MANY + "last 1 x 3\n", "line 301 has 'x' as value 2"),
        (MANY + "last 1 nan 3\n", "line 301 has 'nan' .* finite"),
        (MANY + "last 1 1e39 3\n", "line 301 has '1e39' .* finite in float32"),
        (MANY + "last 1 1e5 3\n", "row 300: .* inf as float16"),
        ("301 3\n" + MANY, "says 301 rows, but as word2vec text it ends after 300"),
        ("299 3\n" + MANY, "says 299 rows, but line 301 is one more"),
        (binary(b"")[:-1], "as word2vec binary it ends after 2"),
        (binary(b"") + b"more", "goes on after the 3 rows"),
        (binary(b"")[:-4] + b"\xff" * 4, "'2010' has a value that is not finite"),
        ("1 3\nnaïve 1,5 2,5 3,5\n", "line 2 has '1,5' as value 1"),
        (gzip.compress(MANY.encode(), mtime=0)[:-9], "damaged"),
        (gzip.compress(MANY.encode(), mtime=0)[:-8] + bytes(8), "damaged.*CRC"),
        (MANY_CSV + "last,1,2\n", "line 302 has 3 fields, but line 1 has 4"),
        (MANY_CSV + "last,1,2,3,4\n", "line 302 has 5 fields"),
        (MANY_CSV + "last,1,,3\n", "line 302 has nothing in the column 'b'"),
        (MANY_CSV + ",1,2,3\n", "line 302 has no id or word"),
        (MANY_CSV + '"last,1,2,3\n', "line 302 has a quote"),
        (MANY_CSV + '"a\nb",1,2,3\n', "line break"),
        (MANY_IDS + "Total,1,2,3\n", "line 302 has 'Total'; give --text"),
        (MANY_IDS.replace("ids", "") + "400,1,2,3\n", "'index' may be the ids"),
        ("cat,n/a,1.5,2\ndog,0.5,1.5,2\n", "line 1 has 'n/a'"),
        ("w,a,b,c\nx,n/a,1.5,2.5\ny,0.5,1.5,2.5\nz,n/a,1.5,2.5\n", "line 2 has 'n/a'"),
        ("w;a;b;c\nx;1,234;1.5;2.5\n", "line 2 has '1,234'"),
        ("w;a;b;c\nx;0,5;1,5;1.234\n", "line 2 has a number with a point"),
        ("w,a,b,c\nx,(0.5),1.5,2.5\ny,(1.5),1.5,2.5\n", r"line 2 has '\(0.5\)'"),
        ("w,a,b,c,d\nx,NA,1.5,2.5,1.5\ny,NA,1.5,2.5,.5\n", "--key must pick"),
        (CSV + "Total,2.25,1.5,3.06\n", "line 5 is 'Total', the sum"),
        ("0.5 1.5 2.5\nNA 1.5 2.5\n1.5 1.5 2.5\n", "line 2 has 'NA' in the column '0'"),
        ("A title,,,\n" + CSV, "line 2 has no numbers"),
        ('w,v\na,"[1. ... 2.]"\n', r"line 2 has '\.\.\.'"),
        ("a 1 2\n", 'have 2 values, but table "t" needs 3'),
        ("word,a,b,c\n", "no rows"),
        ("", "no rows"),
        (b"\x80\x04\x95 gensim", "a pickle"),
        (b"\xba\x16\x4f\x2f\x0c", "fastText model; import its .vec"),
        (bytes(100), "none of safetensors"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_fault_on_any_line_changes_nothing(client, run, tmp_path, content, message):
    table = client.create_table("t", dim=3, optimizer=None, dtype="float16")
    table.write(embank.hash_ids(["w0", "cat"]), np.ones((2, 3)))
    before = contents(client)
    (tmp_path / "words").write_text("former")
    with pytest.raises((embank.InvalidArgument, embank.DataLoss), match=message):
        run(content, "--vocab-out", tmp_path / "words")
    assert contents(client) == before
    assert files(tmp_path).keys() == {"rows", "words"}
    assert files(tmp_path)["words"] == b"former"


@pytest.mark.parametrize("id", ["1.23457E+11", "9007199254740992.0", str(2**64), "1.5"])
def test_an_id_that_is_not_exact_is_refused(client, run, id):
    with pytest.raises(embank.InvalidArgument, match=r"lost digits|fit in|must be an integer"):
        run(f"ids,a\n1,0.5\n{id},1.5\n", "--no-text")
    assert client.tables() == []


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"99999999999999 300\n", "too short for so many rows"),
        (b"9" * 5000 + b" 300\n", "too short for so many rows"),
        (b"1 99999999999\n", "the width must be from 1 to 65,536"),
        (b"", "line 1 has over 4,194,304 characters"),
        (b"1 3\nword ", "goes on after"),
        (b"1 3\n", "line 2 has over 4,194,304 characters"),
        (b"w,a\nx,0.5\n", "line 3 has over 4,194,304 characters"),
        (b"a" + b" 1" * 200_000 + b"\n", "fields, but a row has at most 65,536"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_header_or_line_is_refused_unread(client, command, tmp_path, start, message):
    with (path := tmp_path / "rows").open("wb") as file:
        file.write(start)
        file.truncate(1 << 40)  # A hole, which would take hours to read.
    with pytest.raises(embank.Error, match=message):
        command(client, "import", "t", path)


def test_a_table_with_rows_takes_integers_or_counted_rows(client, run, tmp_path):
    table = client.create_table("t", rows=3, dim=3, optimizer=None, dtype="float64")
    with pytest.raises(embank.InvalidArgument, match=r"has rows=3; .* --ids none"):
        run(GLOVE)
    run(GLOVE, "--ids=none", "--vocab-out", tmp_path / "words")
    assert rows_of(table) == COUNTED
    assert (tmp_path / "words").read_text("utf-8").split() == WORDS
    run("1 3\n2 0.1 0.2 0.3\n")
    assert table.read(2).tolist() == [0.1, 0.2, 0.3]  # Not by way of float32.


def test_binary_rows_need_no_line_end_among_them(client, run, monkeypatch):
    monkeypatch.setattr("embank.files.interchange.text.text_file.MOST_LINE_CHARACTERS", 10)
    run(binary(b""))
    assert rows_of(client.table("t")) == BY_WORD


def test_a_temporary_folder_that_fails_is_named(run, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(embank.NotFound, match=r"\$TMPDIR.*absent"):
        run(GLOVE)


def test_the_vocabulary_never_replaces_the_file(run, tmp_path):
    with pytest.raises(embank.InvalidArgument, match="--vocab-out"):
        run(GLOVE, "--vocab-out", tmp_path / "rows")
    assert files(tmp_path) == {"rows": GLOVE.encode()}
