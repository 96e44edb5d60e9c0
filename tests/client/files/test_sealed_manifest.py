"""A checkpoint's manifest whose checksum is right and whose content is wrong."""

import json
from pathlib import Path

import pytest

import embank
from tests.fuzz.targets.manifests import sealed

NAME = "manifest.embank.json"
STORED = json.loads((Path(__file__).with_name("version_1") / NAME).read_text())
del STORED["xxh3_64"]


def with_first_table(**changes):
    return json.dumps({**STORED, "tables": [STORED["tables"][0] | changes]})


@pytest.mark.parametrize(
    "text",
    [
        '{"tables": ' + "[" * 100_000,
        with_first_table(mode={"\ud800": 1}),
        with_first_table(mode={"synchronous": {"trainers": 1, "timeout_seconds": 10**400}}),
        json.dumps({**STORED, "format": "another"}),
        json.dumps({**STORED, "version": "1"}),
    ],
    ids=["nesting", "surrogate", "overflow", "format", "version"],
)
def test_it_is_named_as_damaged(client, tmp_path, text):
    (tmp_path / NAME).write_bytes(sealed(text.encode()))
    with pytest.raises(embank.DataLoss, match=f"{NAME} is damaged"):
        client.load(tmp_path)
