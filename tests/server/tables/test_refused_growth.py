"""Memory that the system refuses, or that another change takes, leaves every table whole."""

import itertools
import threading

import numpy as np
import pytest

from embank import optim
from embank_kernels.cpu import memory
from embank_kernels.errors import ResourceExhausted
from embank_server.disk.log import DiskLog
from tests.server.disk.driving import Driven


@pytest.mark.parametrize("refused", range(7))
def test_a_table_works_on_after_any_array_was_refused_its_growth(tmp_path, monkeypatch, refused):
    calls, retired = itertools.count(), []

    def grow_by_copying(array, rows):
        if next(calls) == refused:
            raise ResourceExhausted("the system refused")
        larger = memory.allocate((rows, *array.shape[1:]), array.dtype)
        larger[: len(array)] = array
        array[...] = 0  # As memory that is used anew.
        retired.append(array)
        return larger

    with Driven(tmp_path) as shard:
        shard.create(1, rows=None, optimizer=optim.Rprop(lr=1), dtype="float16")
        shard.push(1, [5])
        monkeypatch.setattr(memory, "grow", grow_by_copying)
        ids, table = np.arange(20_000), shard.state.tables[1]
        with pytest.raises(ResourceExhausted):
            shard.push(1, ids)
        shard.push(1, [5], -1.0)
        assert (shard.read(1, [4, 5]), table.index.count) == ([0, -1], 1)
        shard.push(1, ids)
        assert min(map(len, table.storage.operands)) >= len(ids)
        assert shard.read(1, ids) == np.where(ids == 5, -1.5, -1).tolist()


def test_a_table_cannot_take_the_memory_of_a_push_that_is_being_logged(tmp_path, monkeypatch):
    def create():
        try:
            with shard.state.memory.reserve(150_000, "a table"):
                outcomes.append("taken")
        except ResourceExhausted:
            outcomes.append("refused")

    def append(*arguments):
        creator = threading.Thread(target=create)
        creator.start()
        creator.join()
        original(*arguments)

    outcomes, original = [], DiskLog.append
    with Driven(tmp_path, memory_limit=200_000) as shard:
        shard.create(1, rows=None)
        shard.push(1, [0])
        monkeypatch.setattr(DiskLog, "append", append)
        shard.push(1, np.arange(5000))
        assert shard.state.memory.used == shard.state.tables[1].bytes == 5000 * (8 + 20)
    assert outcomes == ["refused"]
