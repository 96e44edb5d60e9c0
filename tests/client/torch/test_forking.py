"""A DataLoader's workers, which are forked anew for every epoch."""

import os

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import embank.torch as remote
from embank.rpc.call import LOOKUP
from tests.client.torch.tables import ROWS, new_table, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")


def test_forked_workers_look_rows_up_while_the_parent_trains(client):
    fixed, table = new_table(client, "fixed", optimizer=None), new_table(client)
    features, embedding = remote.Embedding(fixed), remote.Embedding(table)
    optimizer, before = remote.Optimizer(embedding), rows_of(table)

    def collate(ids):
        return torch.tensor(ids), features(torch.tensor(ids)), os.getpid()

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    loader = DataLoader(range(ROWS), batch_size=5, collate_fn=collate, **options)
    workers = set()
    for _ in range(3):
        for ids, rows, worker in loader:
            (embedding(ids) * rows).sum().backward()
            optimizer.step()
            workers.add(worker)
    assert len(workers - {os.getpid()}) == 6
    assert_close(rows_of(table), before - 3 * rows_of(fixed))


def test_idle_streams_are_closed_so_that_they_do_not_hold_a_fork_back(client):
    table = new_table(client)
    before = rows_of(table)
    streams = []
    for connection in client._session.cluster.connections:
        streams.append(connection.streams.take(LOOKUP.path, direct=False))
        connection.streams.keep(LOOKUP.path, streams[-1])
    ended = []
    client._session.cluster.watchdog.wait_for_jobs()
    for stream in streams:
        _, rpc = stream._channel._streams[stream._orders]
        rpc.add_callback(lambda: ended.append(True))
    if not (child := os.fork()):
        os._exit(len(ended))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == len(streams) > 0
    assert_close(rows_of(table), before)
