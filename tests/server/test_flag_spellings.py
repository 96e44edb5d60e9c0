"""The server's flags and variables, as people and templates write them."""

from dataclasses import fields

import pytest

from embank_server.config import Config, Share, metrics_address, parse_config

PATHS = [option.name for option in fields(Config) if "Path" in str(option.type)]


@pytest.mark.parametrize("name", PATHS)
def test_a_tilde_is_the_home_folder_in_every_path(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    by_flag = parse_config([f"--{name.replace('_', '-')}=~/a"], {})
    by_variable = parse_config([], {f"EMBANK_{name.upper()}": "~/a"})
    assert getattr(by_flag, name) == getattr(by_variable, name) == tmp_path / "a"


def test_a_switch_takes_a_value_which_overrides_the_variable():
    assert parse_config(["--fsync=true", "--data-dir=d"], {}).fsync
    assert parse_config([], {"EMBANK_INSECURE": "On "}).insecure
    assert not parse_config(["--insecure=off"], {"EMBANK_INSECURE": "1"}).insecure
    assert not parse_config(["--insecure", "--insecure=false"], {}).insecure


def test_other_values_are_read_as_their_plain_forms():
    flags = ["--memory-limit", "80 %", "--max-call-bytes=4e9", "--snapshot-after=1"]
    flags += ["--max-clients=1e5", "--listen=grpc://localhost", "--metrics-listen=::1"]
    config = parse_config(flags, {"EMBANK_DEVICE": "CUDA:0\r", "EMBANK_LOG_FORMAT": "JSON"})
    assert (config.memory_limit, config.max_call_bytes) == (Share(0.8), 4_000_000_000)
    assert (config.snapshot_after, config.max_clients) == (1, 100_000)
    assert (str(config.listen), str(metrics_address(config))) == ("localhost:7070", "[::1]:9470")
    assert (config.device, config.log_format) == ("cuda:0", "json")


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--memory-limit", "80"], {}, "--memory-limit is '80', which is ambiguous"),
        ([], {"EMBANK_MEMORY_LIMIT": "0.8"}, "$EMBANK_MEMORY_LIMIT is '0.8', which is ambiguous"),
        (["--insecure="], {}, "--insecure is '', but must be true or false"),
        (["--health-listen=localhost"], {}, "not HOST:PORT"),
        (["--data-dir=s3://bucket"], {}, "must be on this machine's disk"),
    ],
)
def test_an_ambiguous_value_stops_the_start(flags, variables, message, capsys):
    with pytest.raises(SystemExit):
        parse_config(flags, variables)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("given", ['"a b"', "'a b'\r", " a b ", "a b\r"])
def test_a_path_in_a_variable_is_unquoted_unless_it_exists(name, given, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {f"EMBANK_{name.upper()}": given}
    assert str(getattr(parse_config([], variables), name)) == "a b"
    (tmp_path / given).mkdir()
    assert str(getattr(parse_config([], variables), name)) == given
