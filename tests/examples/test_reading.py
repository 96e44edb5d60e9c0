import re

import pytest

from delimited import BadFile, Column, read_columns
from ratings import read_ratings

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
        (HEADER, "no rows below the header"),
        ("user,movie,item,rating\n1,2,3,4\n", "'movie' and 'item' could both be the movie"),
    ],
)
def test_a_file_without_one_clear_table_is_refused(path, text, message):
    path.write_text(text)
    with pytest.raises(BadFile, match=message):
        read_ratings(path)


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
