"""Fixtures for every test folder."""

import pytest

from embank_kernels.backends import open_device
from tests.harness.shared_clusters import client, cluster, clusters, table_storage  # noqa: F401


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where kernels and shards run: cpu or cuda")
    parser.addoption(
        "--storage", default="memory", help="of the tables on shared clusters: memory, disk or host"
    )


@pytest.fixture(scope="session")
def device_name(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def device(device_name):
    """Tests that take this are device-independent: they move arrays with upload and download."""
    return open_device(device_name)
