"""A shard's output is one line an event, whatever the text."""

import json
import subprocess
import sys

import pytest

from embank_server.config import parse_config

TEXT = 'a\nERROR forged\r\x1b[2J\u2028 "%s" é'
PROGRAM = """
import logging, sys
from embank_server.config import parse_config
from embank_server.logging_setup import configure_events

configure_events(parse_config(sys.argv[2:], {}))
logging.error("about %s", sys.argv[1], exc_info=ValueError(sys.argv[1]))
"""


def event(*flags):
    command = [sys.executable, "-c", PROGRAM, TEXT, *flags]
    (line,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    return line


def test_text_escapes_what_does_not_print():
    escaped = r'a\nERROR forged\r\x1b[2J\u2028 "%s" é'
    assert event().split(" ", 1)[1] == rf"ERROR about {escaped}\nValueError: {escaped}"


def test_json_keeps_the_text_as_it_is():
    fields = json.loads(event("--log-format=json", "--shard=1", "--shards=2"))
    assert fields.pop("time").endswith("Z")
    assert fields == {
        "level": "ERROR",
        "shard": 1,
        "message": f"about {TEXT}",
        "exception": f"ValueError: {TEXT}",
    }


def test_another_format_is_refused(capsys):
    with pytest.raises(SystemExit):
        parse_config([], {"EMBANK_LOG_FORMAT": "xml"})
    assert "is 'xml', but must be text or json" in capsys.readouterr().err
