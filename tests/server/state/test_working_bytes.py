"""A call allocates no more than it has counted, whatever its shape."""

import numpy as np
import pytest

from embank import optim
from embank_protos.codecs.chunks import encode_chunk
from embank_protos.codecs.cursors import Cursor, encode_cursor
from embank_protos.codecs.modes import Sync
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.v1.move_pb2 import Move
from embank_protos.wire.framing import parse
from embank_protos.wire.payload import PayloadWriter
from embank_server.lookups.request import PreparedLookup
from embank_server.lookups.sparse_softmax import serve_softmax
from embank_server.state.claims import Claim
from tests.harness.memory import peak_bytes
from tests.server.disk.driving import Driven
from tests.server.disk.test_version_5 import MOVE, begin

# A piece of first values or of a snapshot, which the rule counts as the shard's own.
OWN_PIECES = 3 << 20
# Just past a power of two, where hash tables are emptiest.
NARROW, WIDE = (2**18 + 1, 1), (2**15 + 1, 128)
KINDS_OF_TABLE = {
    "rows": {"rows": 2**19},
    "any id": {"rows": None},
    "admitting": {"rows": None, "admit_after": 2},
    "evicting": {"rows": None, "max_rows": 2**18 + 1, "expire_after": 1e9},
    "on disk": {"rows": 2**19, "storage": "disk"},
    "any id, on disk": {"rows": None, "storage": "disk"},
}
shapes = pytest.mark.parametrize(("entries", "dim"), [NARROW, WIDE], ids=["narrow", "wide"])
tables = pytest.mark.parametrize("options", KINDS_OF_TABLE.values(), ids=KINDS_OF_TABLE)


@pytest.fixture
def shard(tmp_path):
    with Driven(tmp_path, max_bytes_in_flight=16 << 20, row_cache=1 << 20) as shard:
        yield shard


def check_counted(shard, work):
    calls, claim = shard.state.memory.calls, Claim(lambda: None, lambda: None)
    with calls.serving(claim):
        peak = peak_bytes(work)
        assert peak <= max(calls.bytes, claim.in_use) + OWN_PIECES


def create(shard, entries, dim, options, **more):
    if options["rows"]:
        options = options | {"rows": 3 * entries}
    shard.create(1, dim=dim, optimizer=optim.Adam(), **options, **more)


def received(request, payload):
    return parse(type(request), payload.whole(request))


def lookup_of(shard, request, payload):
    """Returns what runs it."""
    arrived = received(request, payload)
    return lambda: PreparedLookup(shard.state, *arrived).run(pb.LookupResponse(), PayloadWriter())


def add_batch(batch, payload, ids, kind, bags, *more_lines):
    payload.add(batch.spans, np.array([[1, kind, bags, len(ids), *more_lines]]).T)
    payload.add(batch.ids, ids.astype(np.int32))


def push_of(shard, ids, dim, bags=1, rank=0, step=-1):
    """As a batch. Returns what sends it."""
    shard.number += 1
    request, payload = pb.ChangeRequest(client=shard.client, number=shard.number), PayloadWriter()
    push = request.push_batch
    push.rank, push.trainer = rank, 100 + rank
    add_batch(push.batch, payload, ids, pb.QUERY_KIND_SUM, bags, -1, step)
    payload.add(push.batch.weights, np.ones(len(ids), np.float32))
    payload.add(push.blocks.values, np.ones(-(-bags * dim // 4) * 4, np.float32).view(np.uint8))
    arrived = received(request, payload)
    return lambda: shard.shard.change(*arrived)


@shapes
@tables
def test_a_push_of_new_ids(shard, entries, dim, options):
    create(shard, entries, dim, options)
    push_of(shard, np.arange(4), dim)()
    for start, bags in ((0, 1), (0, entries), (entries, 1), (entries, 1)):
        check_counted(shard, push_of(shard, start + np.arange(entries), dim, bags))
    assert shard.read(1, [entries + 5])[0] < 0


@shapes
@tables
def test_a_write(shard, entries, dim, options):
    create(shard, entries, dim, options, dtype="float16")
    shard.write(1, [0, 0], 1.0)
    shard.number += 1
    request, payload = pb.ChangeRequest(client=shard.client, number=shard.number), PayloadWriter()
    request.write.table = 1
    payload.add(request.write.rows.ids, np.arange(entries, dtype=np.int32).clip(1))
    payload.add(request.write.rows.values, np.ones((entries, dim), np.float16))
    arrived = received(request, payload)
    check_counted(shard, lambda: shard.shard.change(*arrived))
    assert shard.read(1, [entries - 1]) == [1]


@shapes
@tables
def test_what_a_target_receives(shard, entries, dim, options):
    begin(shard, Move.STEP_RECEIVE)
    shard.move = MOVE
    create(shard, entries, dim, options, ready=False)
    spec = shard.state.tables[1].spec

    def receive(ids, is_removal):
        shard.number += 1
        request = pb.ChangeRequest(client=shard.client, number=shard.number, to={"move": MOVE})
        part, payload = request.receive.parts.add(table=1), PayloadWriter()
        if is_removal:
            payload.add(part.removed, ids)
        else:
            encode_chunk(part.rows, payload, shard.state.tables[1].storage.first_rows(ids))
            if spec.evicts:
                payload.add(part.update_times, np.zeros(len(ids)))
        arrived = received(request, payload)
        return lambda: shard.shard.change(*arrived)

    for is_removal in (False, True):
        receive(np.arange(4), is_removal)()
        check_counted(shard, receive(np.arange(entries).clip(1), is_removal))


@shapes
@tables
@pytest.mark.parametrize("held", [False, True], ids=["stored", "held"])
def test_a_delete(shard, entries, dim, options, held):
    create(shard, entries, dim, options, mode=Sync(2) if held else None)
    if held:
        shard.join_steps(1, 0)
        push_of(shard, np.arange(entries), dim, step=0)()
    else:
        shard.write(1, np.arange(entries), 1.0)
    shard.delete(1, [0])
    check_counted(shard, lambda: shard.delete(1, [1]))
    ids = np.arange(entries)
    check_counted(shard, lambda: shard.delete(1, ids))
    assert shard.read(1, [entries - 1]) == [0]


@shapes
@pytest.mark.parametrize("rows", [True, None])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
@pytest.mark.parametrize("ending", ["push", "leave"])
def test_the_end_of_a_step(shard, entries, dim, rows, reduce, ending):
    ranks, each = 16, entries // 2
    create(shard, entries, dim, {"rows": rows}, mode=Sync(ranks, reduce))
    for rank in range(ranks):
        shard.join_steps(1, rank)
    for rank in range(ranks):
        push_of(shard, np.arange(4), dim, rank=rank, step=0)()
    for rank in range(ranks - 1):
        push_of(shard, rank * 1000 + np.arange(each), dim, rank=rank, step=1)()
    if ending == "push":
        check_counted(shard, push_of(shard, np.arange(each), dim, rank=ranks - 1, step=1))
    else:
        leave = pb.Leave(table=1, rank=ranks - 1, trainer=99 + ranks)
        check_counted(shard, lambda: shard.send(leave=leave))
    assert shard.state.tables[1].updates == 2


@shapes
@pytest.mark.parametrize("rows", [True, None])
@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_each_kind_of_lookup(shard, entries, dim, rows, storage):
    def lookup(kind, count, as_batch):
        request, payload, ids = pb.LookupRequest(), PayloadWriter(), np.arange(count)
        if as_batch:
            add_batch(request.batch, payload, ids, kind, count)
        else:
            query = request.queries.add(table=1, kind=kind, count=count, with_state=True)
            payload.add(query.bags.ids, ids.astype(np.int32))
            query.bags.bag_size = count
            payload.add(query.queries, np.ones((1, dim), np.float32))
        return lookup_of(shard, request, payload)

    create(shard, entries, dim, {"rows": rows}, dtype="float16", storage=storage)
    shard.write(1, np.arange(0, entries, 2), 1.0)
    pooled = (pb.QUERY_KIND_ROWS, pb.QUERY_KIND_SUM, pb.QUERY_KIND_MAX)
    cases = [(kind, False) for kind in pb.QueryKind.values() if kind]
    for kind, as_batch in cases + [(kind, True) for kind in pooled]:
        if kind in pooled or kind <= pb.QUERY_KIND_SCAN:
            lookup(kind, 4, as_batch)()
            check_counted(shard, lookup(kind, entries, as_batch))


@pytest.mark.parametrize("kind", ["rows", "evicting", "any id, on disk"])
@pytest.mark.parametrize(
    ("rows", "dim", "queries", "k", "excluded"),
    [(2**18, 1, 2, 2**18, 0), (2**12, 1, 600, 500, 1), (64, 1, 4, 1, 2**17), (48, 2**14, 99, 1, 0)],
    ids=["large k", "many queries", "many exclusions", "wide"],
)
def test_a_top_k(shard, kind, rows, dim, queries, k, excluded):
    def top_k(count):
        request, payload = pb.LookupRequest(), PayloadWriter()
        query = request.queries.add(table=1, kind=pb.QUERY_KIND_TOP_K, count=k)
        query.metric = pb.METRIC_COSINE
        payload.add(query.bags.ids, np.zeros(count * excluded, np.int32))
        payload.add(query.bags.offsets, np.arange(count + 1) * excluded)
        payload.add(query.queries, np.ones((count, dim), np.float32))
        return lookup_of(shard, request, payload)

    options = {"rows": rows} if kind == "rows" else KINDS_OF_TABLE[kind]
    shard.create(1, dim=dim, optimizer=None, dtype="float16", **options)
    shard.write(1, np.arange(rows), 1.0)
    top_k(1)()
    check_counted(shard, top_k(queries))


@shapes
@tables
def test_following_changes(shard, entries, dim, options):
    def lookup(kind, since):
        query = pb.Query(table=1, kind=kind, count=2**40, since=encode_cursor(since))
        return lookup_of(shard, pb.LookupRequest(queries=[query]), PayloadWriter())

    create(shard, entries, dim, options)
    shard.write(1, np.arange(entries), 1.0)
    cursor = shard.state.trackers.start_round(shard.state.tables[1])
    shard.write(1, np.arange(entries), 2.0)
    shard.delete(1, np.arange(0, entries, 4))
    for kind in (pb.QUERY_KIND_ROUND, pb.QUERY_KIND_REMOVED, pb.QUERY_KIND_CHANGED):
        for since in (cursor, Cursor()):
            check_counted(shard, lookup(kind, since))
    shard.state.clear()


@pytest.mark.parametrize("form", ["coo", "csr", "dense rows"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_a_softmax_of_unsorted_entries(shard, form, axis, dtype):
    def softmax(count):
        request, payload = pb.SoftmaxRequest(axis=axis), PayloadWriter()
        rng = np.random.default_rng(0)
        given, values = request.input, np.ones(count, dtype)
        given.shape.extend([count, 1] if form == "dense rows" else [count, count])
        if form == "csr":
            payload.add(given.indptr, np.linspace(0, count, count + 1).astype(np.int32) // 4 * 4)
        index_shape = {"coo": (2, count), "csr": (count,), "dense rows": (1, count)}[form]
        payload.add(given.indices, rng.integers(count, size=index_shape, dtype=np.int32))
        payload.add(given.values, values[:, None] if form == "dense rows" else values)
        arrived = received(request, payload)
        return lambda: serve_softmax(shard.state, *arrived, pb.SoftmaxResponse(), PayloadWriter())

    softmax(64)()
    check_counted(shard, softmax(2**18))
