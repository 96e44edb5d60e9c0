"""Changes that come between the pieces of a top-k scan."""

import contextlib

import numpy as np
import pytest

from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import parse
from embank_protos.wire.payload import PayloadReader, PayloadWriter
from embank_server.lookups.request import PreparedLookup
from tests.server.disk.driving import Driven

ROWS = 1000


@pytest.fixture
def shard(tmp_path):
    with Driven(tmp_path) as shard:
        yield shard


def scan(shard, k, after_the_first_piece):
    """The ids and scores of the best rows for a query of ones."""
    pieces = []

    class Turn(contextlib.nullcontext):
        def __exit__(self, *_):
            pieces.append(None)
            if len(pieces) == 1:
                after_the_first_piece()

    shard.state.scanning = Turn()
    request, payload = pb.LookupRequest(), PayloadWriter()
    query = request.queries.add(table=1, kind=pb.QUERY_KIND_TOP_K, count=k, metric=pb.METRIC_DOT)
    payload.add(query.bags.ids, np.zeros(0, np.int32))
    payload.add(query.bags.offsets, np.array([0, 0]))
    payload.add(query.queries, np.ones((1, 2), np.float32))
    response, output = pb.LookupResponse(), PayloadWriter()
    lookup = PreparedLookup(shard.state, *parse(pb.LookupRequest, payload.whole(request)))
    lookup.run(response, output)
    assert len(pieces) > 1
    reader = PayloadReader(parse(pb.LookupResponse, output.whole(response))[1])
    (result,) = response.results
    ids = reader.take("ids", result.ids, [np.dtype(np.int64)])
    return ids[0].tolist(), reader.take("scores", result.values, [np.dtype(np.float32)])[0].tolist()


def test_an_id_that_is_evicted_and_comes_back_further_on_is_given_once(shard):
    shard.create(1, rows=None, max_rows=ROWS)
    shard.write(1, [7], 9.0)
    shard.write(1, np.arange(100, 99 + ROWS), 1.0)

    def move_it():
        shard.write(1, np.arange(100, 600), 1.0)
        shard.write(1, [5000], 0.0)
        shard.write(1, [7, 8], 9.0)
        assert shard.state.tables[1].index.find(np.array([7]))[0] > 500

    assert scan(shard, 4, move_it) == ([7, 8, 100, 101], [18, 18, 2, 2])


@pytest.mark.parametrize("options", [{}, {"expire_after": 1e9}], ids=["plain", "evicting"])
def test_an_id_that_is_deleted_and_comes_back_further_on_is_given_once(shard, options):
    shard.create(1, rows=None, **options)
    shard.write(1, [7], 9.0)
    shard.write(1, np.arange(100, 99 + ROWS), 1.0)
    shard.write(1, [900, 901], 20.0)

    def move_it():
        shard.delete(1, [7, 900, 901])
        shard.write(1, [5000], 0.0)
        shard.write(1, [7], 9.0)
        assert shard.state.tables[1].index.find(np.array([7]))[0] > 500

    assert scan(shard, 3, move_it) == ([7, 100, 101], [18, 2, 2])


@pytest.mark.parametrize("options", [{}, {"expire_after": 1e9}], ids=["plain", "evicting"])
def test_each_row_is_given_once_while_the_table_grows_and_trains(shard, options):
    shard.create(1, rows=None, **options)
    shard.write(1, np.arange(ROWS), 1.0)

    def grow_and_train():
        shard.write(1, np.arange(ROWS, 100 * ROWS), 0.0)
        shard.push(1, [0, ROWS - 1], -1.0)

    ids, scores = scan(shard, ROWS, grow_and_train)
    assert ids == [ROWS - 1, *range(ROWS - 1)]
    assert scores == [4] + [2] * (ROWS - 1)
