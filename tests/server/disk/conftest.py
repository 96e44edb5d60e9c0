import functools

import pytest

from tests.server.disk.driving import Driven


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def start(folder, device_name):
    """Starts a shard in this process, on the test's folder."""
    return functools.partial(Driven, folder, device_name)
