"""What the channel hands on when a call ends unusually."""

import pytest

from embank.rpc.channel import Channel, Ended
from embank.rpc.settings import read_settings
from embank.rpc.watchdog import Watchdog
from tests.harness.mute_server import mute_server


def test_a_call_that_ends_well_without_an_answer_has_failed():
    with mute_server() as address:
        watchdog = Watchdog(60)
        channel = Channel(address, read_settings(address, 60, None, None, None), watchdog)
        watchdog.at_end(channel.close)
        try:
            with pytest.raises(Ended):
                channel.receive(channel.ask("Describe", b"", 60))
        finally:
            watchdog.stop()
