"""An ordinary spelling gives what the plain one gives, and an ambiguous one names its cause."""

from pathlib import Path

import numpy as np
import pytest

from embank_kernels import InvalidArgument, spellings
from embank_kernels.dtypes import float_type
from embank_kernels.spellings import Share


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


def test_only_a_leading_tilde_is_the_home_folder(home):
    assert spellings.read_path("path", "~") == home
    assert spellings.read_path("path", Path("~/a b")) == home / "a b"
    for plain in ("a/~/b", "~no-such-user/b", "./~", "b~", "$HOME/b", " b "):
        assert spellings.read_path("path", plain) == Path(plain)


def test_data_in_a_folder_really_named_tilde_still_opens(home, tmp_path, caplog):
    (tmp_path / "~/data").mkdir(parents=True)
    assert spellings.read_path("--data-dir", "~/data") == tmp_path / "~/data"
    (home / "data").mkdir(parents=True)
    assert spellings.read_path("--data-dir", "~/data") == home / "data"
    assert [str(home / "data") in message for message in caplog.messages] == [True, True]


@pytest.mark.parametrize("path", ["", "a\0", "s3://bucket/a", None, 3])
def test_what_is_no_local_path_is_refused(path):
    with pytest.raises(InvalidArgument, match="--data-dir is"):
        spellings.read_path("--data-dir", path)


@pytest.mark.parametrize(
    "given",
    [
        "a:7070,[::1]:9",
        "a:7070 [::1]:9",
        "\ufeffa:7070\r\n[::1]:9\r\n",
        "a; [::1]:9;",
        "grpc://a:7070/,\tGRPC://[::1]:9",
        "dns:///a,\u00a0tcp://[::1]:9",
        '"a:7070,[::1]:9"',
        '["a:7070", "[::1]:9"]',
        "'a' '[::1]:9'",
        ["a\n", "", " [::1]:9"],
        ["a,[::1]:9"],
    ],
)
def test_each_spelling_of_a_list_gives_the_same_addresses(given):
    assert list(map(str, spellings.read_addresses("addresses", given))) == ["a:7070", "[::1]:9"]


def test_an_ipv6_host_alone_has_the_default_port():
    assert spellings.read_addresses("addresses", "::1 [::1]") == [("::1", 7070)] * 2


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ("a:7070,7071", "'7071', which is not HOST:PORT"),
        ("::1:7070", r"needs brackets, as in \[::1\]:7070"),
        ("grpcs://a:1", "does not turn TLS on"),
        ("unix:///a", "not HOST:PORT"),
        ("a:1/path", "not HOST:PORT"),
        ("a:65536", "not HOST:PORT"),
        ("a:", "not HOST:PORT"),
        ("a:0", "1 or more"),
        (7070, "a list or a string"),
    ],
)
def test_a_wrong_address_is_refused_with_its_cause(given, why):
    with pytest.raises(InvalidArgument, match=why):
        spellings.read_addresses("addresses", given)


@pytest.mark.parametrize(
    ("expected", "texts"),
    [
        (4 * 10**9, ["4e9", "4E+9", "4G ", " 4 gb", "4,000,000,000", "4_000_000_000", "'4G'"]),
        (2**29, ["512Mi", "512 MiB\r\n", "0.5GiB", ".5Gi", "536870912 bytes", "512\u00a0MiB"]),
        (80, ["80B"]),
        (101, ["101"]),
        (Share(0.8), ["80%", "80 %", " 80.0% "]),
    ],
)
def test_each_spelling_of_a_size_gives_the_same_size(expected, texts):
    assert {spellings.read_size_or_share("limit", text) for text in texts} == {expected}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("80", r"ambiguous.* 80% .* 80GiB"),
        ("0.8", r"ambiguous.* 80% .* 0.8GiB"),
        ("1.0", r"ambiguous.* 100% .* 1GiB"),
        ("100", "ambiguous"),
        ("120%", "at most 100%"),
        ("0%", "above 0%"),
        *((text, "not a size") for text in ("1,500G", "1,5G", "0", "-1G", "200.5", "1e99", "nan")),
    ],
)
def test_an_ambiguous_or_wrong_size_is_refused_with_its_cause(text, why):
    with pytest.raises(InvalidArgument, match=why):
        spellings.read_size_or_share("limit", text)


def test_a_count_may_be_spelled_in_many_ways_but_must_be_whole():
    for text in ("100000", "1e5", "100_000", "100,000", " 100000.0\n", "+100000"):
        assert spellings.read_count("count", text, 1) == 100_000
    for text in ("1.5", "1.000", "1,5", "0", "", "inf", "1e99", "9" * 5000):
        with pytest.raises(InvalidArgument, match="must be a whole number from 1"):
            spellings.read_count("count", text, 1)


def test_the_usual_words_for_true_and_false_are_taken_and_others_refused():
    assert all(spellings.read_boolean("x", text) for text in ("on", "True ", "YES", "1", '"y"'))
    assert not any(spellings.read_boolean("x", text) for text in ("Off", "false\r", "no", "0"))
    with pytest.raises(InvalidArgument, match="x is '2', but must be true or false"):
        spellings.read_boolean("x", "2")


@pytest.mark.parametrize(
    ("plain", "others"),
    [
        ("float32", ["Float32", "fp32", "F32", " np.float32", np.float32, np.dtype("f4")]),
        ("float64", ["double", "FP64", "torch.double"]),
        ("float16", ["half", "fp16", "torch.float16", np.half]),
        ("bfloat16", ["bf16", "BF16", "BFloat16", "jnp.bfloat16"]),
    ],
)
def test_each_librarys_name_for_a_type_gives_that_type(plain, others):
    assert {float_type(other).name for other in others} == {plain}


def test_a_type_name_that_libraries_read_differently_is_refused():
    for name in ("float", float):
        with pytest.raises(InvalidArgument, match="float32 to PyTorch and float64 to NumPy"):
            float_type(name)


def test_a_variable_is_unquoted_unless_a_file_has_that_name(home, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBANK_TLS_CA", '"ca.pem"\r')
    assert spellings.variable("EMBANK_TLS_CA") == "ca.pem"
    (tmp_path / '"ca.pem"\r').touch()
    assert spellings.variable("EMBANK_TLS_CA") == '"ca.pem"\r'
