"""Two real shards, shared by the tests that only watch them."""

import pytest

import embank


@pytest.fixture(scope="package")
def cluster(device_name):
    with embank.LocalCluster(2, device=device_name, options=["--memory-limit=256MiB"]) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    """A client of a cluster with no tables."""
    with embank.connect(cluster.addresses) as client:
        yield client
    with embank.connect(cluster.addresses) as cleaner:
        for name in cleaner.tables() + cleaner.parameters():
            cleaner.drop_table(name)
