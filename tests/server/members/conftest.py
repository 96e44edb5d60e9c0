import contextlib

import pytest

from tests.harness.arbiters import arbiters  # noqa: F401
from tests.server.members.pairs import Pair


@pytest.fixture
def make_pair(tmp_path, arbiters, device_name):  # noqa: F811
    """Gives a pair that is not started yet. `arbiter` is a kind, or None."""
    with contextlib.ExitStack() as stack:

        def make(arbiter="file", flags=(), wired=False):
            place = arbiters(arbiter).place() if arbiter else None
            pair = Pair(tmp_path, place, flags, wired, device_name)
            stack.callback(pair.close)
            return pair

        yield make


@pytest.fixture
def start_pair(make_pair):
    """Gives a pair in sync, with its leader and its standby."""

    def start(*arguments, **options):
        pair = make_pair(*arguments, **options).start()
        return pair, *pair.settled()

    return start
