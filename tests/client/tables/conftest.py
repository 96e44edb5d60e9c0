"""The tests here that use any shared cluster also run on disk tables, with a tiny row cache."""

import pytest

from tests.harness.shared_clusters import cluster_for

ON_DISK = "disk"


@pytest.fixture
def table_storage(request):
    is_on_disk = request.node.callspec.params["cluster"] == ON_DISK
    return "disk" if is_on_disk else request.config.getoption("--storage")


@pytest.fixture(params=[1, 3, ON_DISK], ids=["1shard", "3shards", "disk"])
def cluster(request, clusters, table_storage):
    shards = 3 if request.param == ON_DISK else request.param
    yield from cluster_for(shards, table_storage, clusters)
