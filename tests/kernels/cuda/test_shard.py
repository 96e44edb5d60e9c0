"""Shards that keep their tables on the GPU. Run with `--device cuda`."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embank
from embank_kernels.records import Field
from embank_kernels.types import Term
from embank_protos.codecs.gradients import encode_bags, shorten
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.framing import parse
from embank_protos.wire.payload import PayloadWriter
from embank_server.lookups.request import PreparedLookup
from tests.harness.nearest_model import best_by_sorting
from tests.harness.raw_calls import encode_term
from tests.kernels.cuda.spying import spy
from tests.kernels.device_cases import assert_same, whole_numbers
from tests.server.disk.driving import Driven

ROWS, DIM = 50, 8


@pytest.fixture(scope="module", autouse=True)
def on_a_gpu(device_name):
    if device_name == "cpu":
        pytest.skip("needs --device cuda; test_emulated.py runs it without a GPU")


@pytest.fixture(scope="module")
def cluster(device_name):
    with embank.LocalCluster(shards=2, device=device_name) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def client(cluster):
    with embank.connect(cluster.addresses, timeout=20) as client:
        yield client


@pytest.mark.parametrize("rows", [ROWS, None])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_training_follows_torch(client, mode, rows):
    rng = np.random.default_rng(0)
    optimizer = embank.optim.Adagrad(lr=0.1, initial_accumulator_value=0.1)
    table = client.create_table(f"{mode}-{rows}", rows=rows, dim=DIM, optimizer=optimizer)
    weight = torch.tensor(table.read(np.arange(ROWS)), requires_grad=True)
    reference = torch.optim.Adagrad([weight], lr=0.1, initial_accumulator_value=0.1)
    ids, offsets = rng.integers(0, ROWS, 200), np.arange(0, 200, 20)
    target, losses = rng.standard_normal((10, DIM), np.float32), []
    for _ in range(12):
        bags = table.embedding_bag(ids, offsets, mode=mode)
        client.push(bags.gradient(bags.values - target))
        losses.append(np.square(bags.values - target).sum())
        reference.zero_grad()
        arguments = torch.tensor(ids), weight, torch.tensor(offsets)
        pooled = torch.nn.functional.embedding_bag(*arguments, mode=mode)
        pooled.backward(pooled.detach() - torch.tensor(target))
        reference.step()
    assert losses[-1] < 0.9 * losses[0]
    np.testing.assert_allclose(table.read(np.arange(ROWS)), weight.detach(), atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_rprop_follows_torch_through_its_master(client, dtype):
    rng, ids = np.random.default_rng(0), np.arange(ROWS)
    options = {"optimizer": embank.optim.Rprop(), "init": embank.init.Constant(1.0)}
    table = client.create_table(dtype, rows=ROWS, dim=DIM, dtype=dtype, **options)
    weight = torch.ones(ROWS, DIM)
    reference = torch.optim.Rprop([weight])
    for gradient in whole_numbers(rng, (6, ROWS, DIM), np.float32):
        table.push(ids, gradient)
        weight.grad = torch.tensor(gradient)
        reference.step()
    served = weight.to(getattr(torch, dtype)).float()
    np.testing.assert_array_equal(table.read(ids).astype(np.float32), served)
    np.testing.assert_array_equal(
        table.state(ids)["step_size"], reference.state[weight]["step_size"]
    )


@pytest.mark.parametrize("kind", ["attention_bag", "candidate_softmax"])
def test_softmax_lookups_and_their_gradients_follow_torch(client, kind):
    rng = np.random.default_rng(0)
    options = {"optimizer": embank.optim.SGD(lr=1.0), "init": embank.init.Normal(std=1.0)}
    table = client.create_table(kind, rows=ROWS, dim=DIM, **options)
    ids = rng.integers(0, ROWS, (6, 40))
    weight = torch.tensor(table.read(np.arange(ROWS)), requires_grad=True)
    query = torch.tensor(rng.standard_normal((6, DIM), np.float32), requires_grad=True)
    expected = torch.softmax(0.5 * torch.einsum("bkd,bd->bk", weight[ids], query), dim=1)
    if kind == "attention_bag":
        expected = torch.einsum("bk,bkd->bd", expected, weight[ids])
    dy = rng.standard_normal(expected.shape, np.float32)
    expected.backward(torch.tensor(dy))

    lookup = getattr(table, kind)(query.detach().numpy(), ids, scale=0.5)
    np.testing.assert_allclose(lookup.values, expected.detach(), atol=1e-5)
    np.testing.assert_allclose(lookup.input_gradient(dy), query.grad, atol=1e-5)
    client.push(lookup.gradient(dy))
    np.testing.assert_allclose(
        table.read(np.arange(ROWS)), weight.detach() - weight.grad, atol=1e-5
    )


# Rules without row reductions, and no id with more than 64 entries, give the CPU's bits.
FEATURES = {
    "sum": {"rows": ROWS, "dim": 8, "optimizer": embank.optim.Adagrad(lr=0.1)},
    "max": {"rows": ROWS, "dim": 3, "optimizer": embank.optim.SGD(lr=0.1)},
    "max-any-id": {"dim": 8, "optimizer": embank.optim.Adagrad(lr=0.1)},
    "mean-any-id": {"dim": 50, "dtype": "float16", "optimizer": embank.optim.Rprop()},
    "sum-any-id": {"dim": 3, "dtype": "float64", "optimizer": embank.optim.SGD(lr=0.1)},
}


def train_features(addresses, name, update):
    """Every result of some steps by two trainers, and then every table's rows."""
    with contextlib.ExitStack() as stack:
        trainers = [stack.enter_context(embank.connect(addresses, rank=rank)) for rank in (0, 1)]
        for seed, (feature, options) in enumerate(FEATURES.items()):
            trainers[0].create_table(f"{name}-{feature}", seed=seed, update=update, **options)
        tables = [{f: trainer.table(f"{name}-{f}") for f in FEATURES} for trainer in trainers]
        modes = {feature: feature.split("-")[0] for feature in FEATURES}
        features = [embank.Features(own, mode=modes) for own in tables]
        together = 2 if isinstance(update, embank.Sync) else 1
        threads = stack.enter_context(ThreadPoolExecutor(together))
        rng, results = np.random.default_rng(0), []
        for step in range(4):
            gradients = []
            for own in features:
                lengths = rng.integers(0, 5, (len(FEATURES), 6))
                # Each step brings ids that the tables without rows have not stored.
                found = own.lookup(rng.integers(0, 20 + 10 * step, lengths.sum()), lengths)
                results.append(found.values)
                gradients.append(found.gradient(rng.standard_normal(found.values.shape)))
            list(threads.map(embank.Client.push, trainers, gradients))
        return results + [table.read(np.arange(ROWS)) for table in tables[0].values()]


@pytest.mark.parametrize("update", [embank.Async(), embank.Sync(2)], ids=["Async", "Sync"])
def test_steps_over_many_tables_give_what_cpu_shards_give(cluster, update):
    name = type(update).__name__
    with embank.LocalCluster(shards=2) as on_cpu:
        expected = train_features(on_cpu.addresses, name, update)
    for pair in zip(train_features(cluster.addresses, name, update), expected, strict=True):
        assert_same(*pair)


def step_by_hand(shard, tables, ids):
    """One lookup and one push of all the tables, with one bag each."""
    offsets = np.array([0, len(ids)])
    request, payload = pb.LookupRequest(), PayloadWriter()
    for table in tables:
        query = request.queries.add(table=table, kind=pb.QUERY_KIND_SUM)
        encode_bags(query.bags, payload, shorten(ids, offsets))
    lookup = PreparedLookup(shard.state, *parse(pb.LookupRequest, payload.whole(request)))
    lookup.run(pb.LookupResponse(), PayloadWriter())
    push, payload = pb.Push(trainer=1), PayloadWriter()
    for table in tables:
        term = Term(ids, offsets, np.ones((1, shard.state.tables[table].spec.dim), np.float32))
        encode_term(push.gradients.add(table=table), payload, term)
    shard.send(payload, push=push)


def test_a_step_launches_and_copies_as_often_for_40_tables_as_for_10(device, tmp_path, monkeypatch):
    kinds = [
        {"dim": 8, "rows": ROWS},
        {"dim": 8, "rows": None},
        {"dim": 48, "rows": ROWS, "optimizer": embank.optim.Adagrad()},
        {"dim": 64, "rows": None, "optimizer": embank.optim.Adagrad()},
        {"dim": 3, "rows": ROWS, "dtype": "float16"},
    ]
    cuda, counts = device.xp.cuda, []
    with Driven(tmp_path, device.name) as shard:
        for table in range(1, 51):
            shard.create(table, **kinds[table % len(kinds)])
            # Sampling for metrics reads one table at a time, now and then.
            shard.state.tables[table].record[Field.SAMPLE_DUE] = 2**62
        step_by_hand(shard, range(1, 51), np.arange(16))  # Makes the tables without rows grow.
        launches = spy(monkeypatch, cuda.driver, "launchKernel")
        copies = spy(monkeypatch, cuda.runtime, "memcpyAsync")
        for tables in (range(1, 11), range(11, 51)):
            step_by_hand(shard, tables, np.array([16, *[3] * 70]))
            counts.append((len(launches), len(copies)))
            launches.clear()
            copies.clear()
    # Three groups each pool, sum the hot id's runs, and update. One launch writes the new rows.
    # The batches go up and down, and the unknown id's first values go up for each of them.
    assert counts == [(3 * 3 + 1, 2 * 3)] * 2


def test_spare_room_stays_within_the_limit_and_is_given_up_for_rows(tmp_path, device_name):
    limit, row_bytes = 3_000_000, 256 + 20

    def on_the_gpu(shard):
        tables = shard.state.all_tables()
        return sum(t.storage.served.data.mem.size + 20 * t.index.capacity for t in tables)

    with Driven(tmp_path, device_name, memory_limit=limit) as shard:
        for id in (1, 2):
            shard.create(id, rows=None, dim=64)
        shard.push(1, np.arange(8000))
        assert shard.state.tables[1].spare_bytes > 0
        rest = limit // row_bytes - 8000
        for ids in np.array_split(np.arange(rest), 12):
            shard.push(2, ids)
            assert on_the_gpu(shard) <= limit
        assert shard.state.tables[1].spare_bytes == 0
        before = shard.contents()
    with Driven(tmp_path, device_name, memory_limit=limit) as shard:
        assert shard.contents() == before
        assert shard.read(1, [0, 7999]) + shard.read(2, [0, rest - 1]) == [-1] * 4


@pytest.mark.parametrize("rows", [700, None])
def test_top_k_equals_numpy(client, rows):
    rng = np.random.default_rng(0)
    values, queries = rng.integers(-2, 3, (700, DIM)), rng.integers(-2, 3, (5, DIM))
    ids, exclude = np.arange(700), rng.integers(0, 700, (5, 100))
    table = client.create_table(f"top-{rows}", rows=rows, dim=DIM, optimizer=None)
    table.write(ids, values)
    found = table.top_k(queries, 20, exclude=exclude)
    np.testing.assert_equal(found, best_by_sorting(queries, ids, values, 20, exclude=exclude))


@pytest.mark.parametrize("options", [{"rows": ROWS}, {}, {"max_rows": 1000}], ids=str)
def test_deleted_rows_start_again_and_changes_tells_of_them(client, options):
    rule, zero = embank.optim.SGD(lr=1.0, momentum=0.5), embank.init.Constant(0)
    name = "-".join(["deleting", *options])
    table = client.create_table(name, dim=DIM, optimizer=rule, init=zero, **options)
    table.push(np.arange(10), np.ones((10, DIM)))
    changes = table.changes()
    list(changes)
    assert table.delete([1, 2, 3]) == 3
    table.push([3, 4, 20], np.ones((3, DIM)))
    changes = table.changes(changes.cursor)
    given = {id: row[0] for ids, rows in changes for id, row in zip(ids, rows, strict=True)}
    reset, deleted = ({1: 0, 2: 0}, []) if "rows" in options else ({}, [1, 2])
    assert given == {3: -1, 4: -2.5, 20: -1, **reset}
    assert changes.deleted.tolist() == deleted
