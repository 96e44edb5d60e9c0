"""One cluster for this folder, and the device that tensors go on."""

import pytest
import torch

import embank


@pytest.fixture(scope="package")
def cluster(device_name):
    with embank.LocalCluster(2, device=device_name) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with embank.connect(cluster.addresses, rank=0) as client:
        yield client
    with embank.connect(cluster.addresses) as cleaner:
        for name in cleaner.tables():
            cleaner.drop_table(name)


@pytest.fixture
def where(device_name):
    """A build of PyTorch for the CPU alone can still train on shards that use a GPU."""
    torch.manual_seed(0)
    return torch.device(device_name if torch.cuda.is_available() else "cpu")
