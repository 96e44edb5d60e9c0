"""Calls whose arrays do not fit in the trainer's own memory."""

import contextlib
import resource
from pathlib import Path

import numpy as np
import pytest

import embank
from tests.harness.counter import COUNTER

DIM = 65_536
MANY = np.zeros(100_000, np.int64)  # Their rows take 24 GiB.
ENDLESS = np.broadcast_to(np.int64(0), (1 << 20, 1 << 12))  # A copy takes 32 GiB.

CALLS = {
    "rows": lambda client, table: client.lookup(embank.Rows(table, MANY)),
    "bags": lambda _, table: table.embedding_bag(MANY[:, None]),
    "async": lambda client, table: client.lookup_async(embank.Rows(table, MANY)).result(),
    "features": lambda _, table: embank.Features({"f": table}).lookup(MANY[None]),
    "features_async": lambda _, table: (
        embank.Features({"f": table}).lookup_async(MANY[None]).result()
    ),
    "read": lambda _, table: table.read(MANY),
    "contains": lambda _, table: table.contains(np.broadcast_to(np.int32(0), ENDLESS.shape)),
    "push": lambda _, table: table.push(MANY, np.broadcast_to(np.float32(0), (len(MANY), DIM))),
    "ids_of_rows": lambda _, table: embank.Rows(table, ENDLESS),
    "ids_of_bags": lambda _, table: embank.Bags(table, ENDLESS),
    "attention": lambda _, table: table.attention_bag(
        np.broadcast_to(np.float32(0), (len(MANY), DIM)), MANY[:, None]
    ),
    "parameter": lambda client, _: client.create_parameter("p", ENDLESS, optimizer=None),
}


@pytest.fixture
def cluster(clusters):
    return clusters(1)


@contextlib.contextmanager
def little_memory():
    """4 GiB more address space, whatever the machine has."""
    usual = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 30), usual[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, usual)


@pytest.mark.parametrize("call", CALLS)
def test_the_error_blames_the_trainers_memory_and_the_client_goes_on(client, call):
    table = client.create_table("t", **{**COUNTER, "dim": DIM})
    message = r"this process, not a shard, has no memory .* GiB"
    with little_memory(), pytest.raises(embank.ResourceExhausted, match=message) as failure:
        CALLS[call](client, table)
    assert isinstance(failure.value, MemoryError)
    table.push([0], np.ones((1, DIM)))
    assert (table.read(0) == -1).all()
