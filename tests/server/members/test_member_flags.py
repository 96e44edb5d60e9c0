"""The flags of members that cannot go together."""

import pytest

import embank
from embank_server.config import parse_config
from embank_server.members.start import check_member_flags


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--peer=b:1", "--peer needs --data-dir"),
        ("--replica-of=b:1", "--replica-of needs --data-dir"),
        ("--data-dir=d --arbiter=file://x", "--arbiter needs --peer"),
        ("--data-dir=d --alone=wait", "--alone wait needs --peer"),
        ("--data-dir=d --peer=b:1 --arbiter-ca=x", "--arbiter-ca needs --arbiter"),
        ("--peer-name=x", "--peer-name needs --data-dir"),
        ("--peer-ca=x", "--peer-ca needs --data-dir"),
        ("--data-dir=d --peer=b:1 --replica-of=c:1", "cannot go with --peer"),
        ("--data-dir=d --peer=b:1 --advertise=b:1", "this member's own address"),
    ],
)
def test_flags_that_would_have_no_effect_are_refused(flags, message):
    with pytest.raises(embank.InvalidArgument, match=message):
        check_member_flags(parse_config(flags.split(), {}))
