import bz2
import gzip
import lzma
import re
import zlib

import pytest

from delimited import BadFile, Column, read_columns
from movies import read_genres
from ratings import read_ratings
from text_classifier import read_data

HEADER = "userId,movieId,rating,timestamp\n"
PLAIN = HEADER + "1,31,2.5,86400\n7,1029,4.0,86460\n"
FORMS = {
    "plain": PLAIN.encode(),
    "windows": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old mac": PLAIN.replace("\n", "\r").encode(),
    "utf-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ",").encode(),
    "title and empty rows": f"Ratings, 2024\n\n{PLAIN},,,\n\n".encode(),
    "joined files": PLAIN.replace("7,", HEADER + "7,").encode(),
    "other names and order": b"Rating, Item ID,note,USER,timestamp\n2.5,31,,1,86400\n"
    b'4E+00, 1029.0,"a, b",7,86460',
    "gzip": gzip.compress(PLAIN.encode()),
    "bzip2": bz2.compress(PLAIN.encode()),
    "xz of utf-16": lzma.compress(PLAIN.encode("utf-16")),
    "colons": PLAIN.replace(",", "::").encode(),
    "a fence": f"```csv\n{PLAIN}```\n".encode(),
    "thousands": (HEADER + '1,31,2.5,86 400\n7,"1,029",4,"86,460.00"\n').encode(),
    "exponents": (HEADER + "1E+00,3.1e1,2.5,8.6400e+04\n7,1.029000000e+03,4,86460").encode(),
    "full-width digits": PLAIN.replace("31,2", "\uff13\uff11,\uff12").encode(),
    "latin-1 in another column": b"user,item,rating,timestamp,by\n1,31,2.5,86400,Ren\xe9\n"
    b"7,1029,4,86460,",
    "dates": (HEADER + "1,31,2.5,1970-01-02\n7,1029,4,1970-01-02T01:01:00+01:00\n").encode(),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "ratings.csv"


@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_the_same_however_it_was_saved(path, form):
    path.write_bytes(FORMS[form])
    columns = [column.tolist() for column in read_ratings(path)]
    assert columns == [[1, 7], [31, 1029], [2.5, 4.0], [86400, 86460]]


@pytest.mark.parametrize("text", ["user,movie,rating\n1,2,3\n", HEADER + "1,2,3,\n"])
def test_timestamps_are_optional(path, text):
    path.write_text(text)
    ratings = read_ratings(path)
    assert (ratings.ratings.tolist(), ratings.timestamps) == ([3.0], None)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1,2,NaN,0", "rating is 'NaN', but must be a number"),
        (b"1,2,,0", "rating has no value"),
        (b"1,2,3", "timestamp has no value"),
        (b"1,2,3,5,0", "5 fields, but the header has 4"),
        (b'1,2,"1,500",0', "rating is '1,500'"),
        (b"1.000,2,3,0", "userId is '1.000', but must be a whole number"),
        (b'"1,000",2,3,0', "userId is '1,000', but must be a whole number"),
        (b"1,2.500,3,0", "movieId is '2.500', but must be a whole number"),
        (b"1,1.25e+01,3,0", "movieId is '1.25e+01'"),
        (b"1,1.152921504606846976e+18,3,0", "movieId is '1.152921504606846976e+18'"),
        (b"1,1.2E+11,3,0", "movieId is '1.2E+11'"),
        (b"9223372036854775808,2,3,0", "userId is '9223372036854775808'"),
        (b"1,2,3,01/02/2024", "timestamp is '01/02/2024', but must be seconds since 1970"),
        (b'1,2,"3,0\n1,2,3,0', "unexpected end of data; check this row's quotes"),
        (b"1,2,3,\xe9", "not UTF-8 text"),
    ],
)
def test_a_bad_row_is_named_by_its_line(path, row, message):
    path.write_bytes(PLAIN.encode() + row)
    with pytest.raises(BadFile, match=re.escape(f"{path}, line 4: {message}")):
        read_ratings(path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "found no header line; it must name the columns userId"),
        ("1,2,3,0\n", "found no header line"),
        ("1\t2\t881250949\t3\n", "found no header line"),
        ("n/a\t2\t3\t881250949\n1\t2\t3\t881250949\n", "line 1: userId is 'n/a'"),
        ("PK\3\4", "a zip archive or a workbook; unpack it"),
        (HEADER, "no rows below the header"),
        ("user,movie,item,rating\n1,2,3,4\n", "'movie' and 'item' could both be the movie"),
    ],
)
def test_a_file_without_one_clear_table_is_refused(path, text, message):
    path.write_text(text)
    with pytest.raises(BadFile, match=message):
        read_ratings(path)


@pytest.mark.parametrize(
    "data",
    [
        b"196::242::3::881250949\n22::377::0.5::878887116\n",
        b"196\t242\t3\t881250949\r\n22\t377\t0.5\t878887116\r\n",
        b'Ratings\n"196"\t"242.0"\t"3E+00"\t"881,250,949"\n22\t377\t0,5\t878.887.116',
    ],
    ids=["ratings.dat", "u.data", "u.data from a spreadsheet"],
)
def test_movielens_files_without_a_header_are_read(path, data):
    path.write_bytes(data)
    columns = [column.tolist() for column in read_ratings(path)]
    assert columns == [[196, 22], [242, 377], [3, 0.5], [881250949, 878887116]]


@pytest.mark.parametrize("compression", [gzip, bz2, lzma])
def test_a_compressed_file_that_is_cut_short_is_refused(path, compression):
    path.write_bytes(compression.compress(PLAIN.encode())[:-9])
    with pytest.raises(BadFile, match="damaged or cut short"):
        read_ratings(path)


def test_a_tilde_is_the_home_folder(path, monkeypatch):
    monkeypatch.setenv("HOME", str(path.parent))
    path.write_text(PLAIN)
    assert read_ratings(f"~/{path.name}").users.tolist() == [1, 7]


def genre_ids(*names):
    return [zlib.crc32(name.encode()) for name in names]


@pytest.mark.parametrize(
    "rows",
    [
        "1,Sci-Fi|Comédie|IMAX\n2,(no genres listed)",
        "1, Sci-Fi | Comédie | IMAX \n2,",
        "1.0,sci-fi|COMÉDIE|imax\n2.0,",
        "1,Sci-Fi|Come\u0301die|IMAX\n2,|",
        '1,|Sci-Fi||Comédie|IMAX|Sci-Fi|\n2,""',
        '1,"Sci-Fi, Comédie; IMAX"\n2,',
        "1,\"['Sci-Fi', 'Comédie', 'IMAX']\"\n2,[]",
        "1,Sci-Fi\n2,\n1,Comédie|IMAX",
    ],
)
def test_genres_have_the_same_ids_however_they_were_typed(path, rows):
    path.write_text(f"movieId,genres\n{rows}\n", "utf-8")
    assert read_genres(path) == {1: genre_ids("Sci-Fi", "Comédie", "IMAX"), 2: []}


@pytest.mark.parametrize(
    "text",
    [
        '1::"Léon", a: b (1994)::Children\'s|Western\n2::Untitled::\n',
        f"1|Léon (1994)|01-Jan-1994||url|0|0|0|0|1{'|0' * 13}|1\n2|unknown||||1{'|0' * 18}\n",
    ],
    ids=["movies.dat", "u.item"],
)
def test_movielens_older_files_of_movies_are_read(path, text):
    path.write_text(text, "latin-1")
    assert read_genres(path) == {1: genre_ids("Children's", "Western"), 2: []}


def test_one_class_gets_one_label_and_a_text_may_be_empty(path, capsys):
    rows = "a,café  noir\n,cafe\u0301\u00a0noir\nb,7\nA,7.0\n"
    path.write_text(f"text,label\n{rows}", "utf-8")
    bags, labels = read_data(path, path).train
    assert [bag.tolist() for bag in bags] == [[0], [], [1], [0]]
    assert labels.tolist() == [1, 1, 0, 0]
    assert capsys.readouterr().err == ""


def test_a_stray_line_is_not_a_class_with_an_empty_text(path):
    path.write_text("label,text\na,\nb,it broke\nover two lines\n")
    with pytest.raises(BadFile, match="line 4: text has no value"):
        read_data(path, path)


def test_classes_that_differ_only_in_case_get_a_warning(path, capsys):
    path.write_text("text,label\na,Spam\nb,spam\n")
    assert read_data(path, path).class_count == 2
    assert capsys.readouterr().err == f"warning: {path}: 'Spam' and 'spam' are two classes\n"


def test_a_column_is_found_by_its_name_in_any_unicode_form(path):
    path.write_text("Cate\u0301gorie,कम,काम\n1,2,3\n", "utf-8")
    columns = {"class": Column(("catégorie",)), "text": Column(("काम",))}
    assert read_columns(path, columns) == {"class": ["1"], "text": ["3"]}


def test_a_missing_file_is_named(path):
    with pytest.raises(BadFile, match=re.escape(f"{path}: No such file")):
        read_ratings(path)


def test_quoted_line_breaks_stay_in_the_text_and_count_as_lines(path):
    columns = {"text": Column(("text",)), "class": Column(("label",))}
    path.write_text('text,label\n"one,\n""two""",a\n')
    assert read_columns(path, columns) == {"text": ['one,\n"two"'], "class": ["a"]}
    path.write_text('text,label\n"one,\ntwo",a\nthree\n')
    with pytest.raises(BadFile, match="line 4: label has no value"):
        read_columns(path, columns)
