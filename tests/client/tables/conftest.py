"""The tests here that use a shared cluster also run on disk tables, with a tiny row cache."""

import pytest

from tests.harness.shared_clusters import cluster_for


@pytest.fixture(params=[(1, None), (3, None), (3, "disk")], ids=["1shard", "3shards", "disk"])
def layout(request):
    shards, storage = request.param
    return shards, storage or request.config.getoption("--storage")


@pytest.fixture
def storage(layout):
    return layout[1]


@pytest.fixture
def cluster(layout, clusters, monkeypatch):
    return cluster_for(*layout, clusters, monkeypatch)
