"""Real shards, shared by the tests that do them no harm."""

import pytest

import embank


@pytest.fixture(scope="session")
def clusters(device_name):
    """A running cluster of so many shards."""
    running = {}

    def get(shards):
        if shards not in running:
            running[shards] = embank.LocalCluster(shards, device=device_name)
        return running[shards]

    yield get
    for cluster in running.values():
        cluster.close()


@pytest.fixture(params=[1, 3], ids=["1shard", "3shards"])
def cluster(request, clusters):
    return clusters(request.param)


@pytest.fixture
def client(cluster):
    """A client of a cluster with no tables."""
    with embank.connect(cluster.addresses) as client:
        yield client
    with embank.connect(cluster.addresses) as cleaner:
        for info in cleaner._session.cluster.describe(all_tables=True)[0].tables:
            cleaner.drop_table(info.spec.name)
