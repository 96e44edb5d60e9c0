"""What the channel hands on when a call ends unusually."""

import pytest

from embank.rpc.channel import Channel, Ended
from tests.harness.moves import settings_of, watchdog
from tests.harness.mute_server import mute_server


def test_a_call_that_ends_well_without_an_answer_has_failed():
    with mute_server() as address, watchdog(60) as dog:
        channel = Channel(address, settings_of(address, 60), dog)
        dog.at_end(channel.close)
        with pytest.raises(Ended):
            channel.receive(channel.ask("Describe", b"", 60))
