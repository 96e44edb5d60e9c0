"""Real shards, shared by the tests that do them no harm."""

import inspect
from unittest import mock

import pytest

import embank

TINY_CACHE = "--row-cache=4KiB"


@pytest.fixture(scope="session")
def clusters(device_name, tmp_path_factory):
    """A running cluster of so many shards. One for tables outside memory has a tiny cache."""
    running = {}

    def get(shards, storage="memory"):
        if (shards, storage) not in running:
            running[shards, storage] = embank.LocalCluster(
                shards,
                device=device_name,
                data_dir=tmp_path_factory.mktemp("shards") if storage == "disk" else None,
                options=[] if storage == "memory" else [TINY_CACHE],
            )
        return running[shards, storage]

    yield get
    for cluster in running.values():
        cluster.close()


@pytest.fixture
def table_storage(request):
    return request.config.getoption("--storage")


@pytest.fixture(params=[1, 3], ids=["1shard", "3shards"])
def cluster(request, clusters, table_storage):
    yield from cluster_for(request.param, table_storage, clusters)


def cluster_for(shards, storage, clusters):
    """A fixture's body. The test's tables get that storage, unless it asks for another."""
    # Not the `monkeypatch` fixture: a test's own patches must be undone before `client` cleans up.
    defaults = inspect.unwrap(embank.Client.create_table).__kwdefaults__
    with mock.patch.dict(defaults, storage=storage):
        yield clusters(shards, storage)


@pytest.fixture
def client(cluster):
    """A client of a cluster with no tables."""
    with embank.connect(cluster.addresses) as client:
        yield client
    with embank.connect(cluster.addresses) as cleaner:
        for info in cleaner._session.cluster.describe(all_tables=True)[0].tables:
            cleaner.drop_table(info.spec.name)
