"""Tables of int8, against their originals and against float32 tables of the values read."""

import json

import grpc
import numpy as np
import pytest
from typer.testing import CliRunner

import embank
from embank.cli.app import app
from embank.init import Constant, Normal, Uniform
from embank_protos.v1 import shard_pb2 as pb
from tests.harness.int8_model import assert_within_half_a_step, decoded, random_rows
from tests.harness.loopback import channel_to
from tests.harness.needs import REPOSITORY
from tests.harness.processes import metric
from tests.harness.raw_calls import Raw
from tests.kernels.device_cases import assert_same

ROWS, DIM = 200, 19
IDS = np.arange(ROWS)
VALUES = np.random.default_rng(0).standard_normal((ROWS, DIM), np.float32)


def create(client, name="t", dtype="int8", dim=DIM, **options):
    return client.create_table(name, dim=dim, optimizer=None, dtype=dtype, **options)


def twins(client, rows=None):
    """An int8 table, and a float32 one of its values. Without `rows`, it stores only half."""
    table = create(client, rows=rows, init=Normal(std=1))
    written = IDS if rows else IDS[::2]
    table.write(written, VALUES[written])
    twin = create(client, "twin", "float32", rows=rows)
    twin.write(IDS, table.read(IDS))
    return table, twin


@pytest.mark.parametrize("rows", [ROWS, None])
def test_every_way_to_read_gives_float32_within_half_a_step(client, rows):
    table = create(client, rows=rows)
    table.write(IDS, VALUES.astype(np.float64))
    read = table.read(IDS)
    assert_within_half_a_step(read, VALUES)
    repeated = np.tile(IDS[:50], (40, 1))
    assert_same(client.lookup(embank.Rows(table, repeated))[0].values, read[repeated])
    assert_same(client.lookup(embank.Rows(table, IDS))[0].values, read)
    for pages in table.scan(batch_rows=64), table.changes():
        ids, values = map(np.concatenate, zip(*pages, strict=True))
        assert_same(values[ids.argsort()], read)
    assert table.state(IDS) == {}
    table.write(IDS, read)
    assert_same(table.read(IDS), read)


@pytest.mark.parametrize("rows", [ROWS, None])
@pytest.mark.parametrize("shape", [(9, 7), (2000, 2)], ids=["pooled by shards", "by the client"])
def test_pooling_has_the_bits_that_float32_gives(client, rows, shape):
    rng = np.random.default_rng(1)
    ids, weights = rng.integers(0, ROWS, shape), rng.standard_normal(shape)
    grad = rng.standard_normal((len(ids), DIM))
    results = []
    for table in twins(client, rows):
        found = [table.embedding_bag(ids, mode=mode) for mode in ("sum", "mean", "max")]
        found.append(table.embedding_bag(ids, mode="sum", per_sample_weights=weights))
        results.append([lookup.values for lookup in found])
        results[-1].append(found[-1].input_gradient(grad))
    for got, expected in zip(results[0][:-1], results[1], strict=False):
        assert_same(got, expected)
    np.testing.assert_allclose(results[0][-1], results[1][-1], atol=1e-5)


def test_attention_and_candidates_are_those_of_the_values_read(client):
    rng = np.random.default_rng(2)
    ids, query = rng.integers(0, ROWS, (9, 7)), rng.standard_normal((9, DIM))
    table, _ = twins(client)
    rows = table.read(ids).astype(np.float64)
    shares = np.exp(np.einsum("bed,bd->be", rows, query))
    shares /= shares.sum(axis=1, keepdims=True)
    candidates, attended = client.lookup(
        embank.Candidates(table, query, ids), embank.Attention(table, query, ids, scale=1)
    )
    assert candidates.values.dtype == attended.values.dtype == np.float32
    np.testing.assert_allclose(candidates.values, shares, atol=1e-5)
    np.testing.assert_allclose(attended.values, np.einsum("be,bed->bd", shares, rows), atol=1e-5)


def test_top_k_has_the_bits_that_float32_gives(client):
    table, twin = twins(client, ROWS)
    asked = {"queries": VALUES[:7], "k": 5, "metric": "cosine", "exclude": IDS[:7, None]}
    for got, expected in zip(table.top_k(**asked), twin.top_k(**asked), strict=True):
        assert_same(got, expected)


@pytest.mark.parametrize("other_type", ["float32", "float64"])
@pytest.mark.parametrize("bags", [5, 1500])
def test_features_mix_int8_with_tables_that_train(client, other_type, bags):
    rng = np.random.default_rng(3)
    table, twin = twins(client)
    other = client.create_table(
        "other", dim=4, optimizer=embank.optim.SGD(lr=1), dtype=other_type, init=Constant(0)
    )
    ids, weights = rng.integers(0, ROWS, (3, bags, 2)), np.ones((3, bags, 2))
    weights[0] = rng.standard_normal((bags, 2))
    modes = {"a": "sum", "b": "sum", "c": "max"}
    found, expected = (
        embank.Features({"a": own, "b": other, "c": own}, mode=modes).lookup(ids, weights=weights)
        for own in (table, twin)
    )
    assert_same(found.values, expected.values)
    grad = np.ones_like(found.values)
    assert_same(found.input_gradient(grad), expected.input_gradient(grad))
    client.push(found.gradient(grad))
    np.testing.assert_array_equal(other.read(IDS)[:, 0], -np.bincount(ids[1].flat, minlength=ROWS))


@pytest.mark.parametrize("init", [Normal(), Uniform(-1, 2), Constant(0.3)], ids=repr)
def test_first_values_are_float32_s_quantized_whether_stored_or_not(client, init):
    floats = create(client, "floats", "float32", init=init, seed=1).read(IDS)
    dense = create(client, "dense", rows=ROWS, init=init, seed=1)
    hashed = create(client, "hashed", init=init, seed=1)
    first = dense.read(IDS)
    assert_within_half_a_step(first, floats)
    hashed.write(IDS[:10])
    assert_same(hashed.read(IDS), first)
    for table in dense, hashed:
        table.write(IDS, VALUES)
        assert table.delete(IDS) == ROWS
        assert_same(table.read(IDS), first)
    assert not create(client, "zeros", init=init, unknown="zeros").read(IDS).any()


def test_eviction_keeps_the_rows_last_written_and_changes_tell_of_it(client):
    table = create(client, max_rows=30, shards=1)
    table.write(IDS[:30], VALUES[:30])
    before = table.changes()
    list(before)
    table.write(IDS[30:60], VALUES[30:60])
    changes = table.changes(before.cursor)
    ids, values = map(np.concatenate, zip(*changes, strict=True))
    assert (sorted(ids), changes.deleted.tolist()) == (list(range(30, 60)), list(range(30)))
    assert_within_half_a_step(values, VALUES[ids])


def test_integers_that_are_written_are_numbers_and_not_codes(client):
    table = create(client, dim=3)
    table.write([0], np.array([[-128, 5, 127]], np.int8))
    assert table.read([0]).tolist() == [[-128, 5, 127]]


def test_one_table_replaces_another_of_int8_alone(client):
    served, coming = create(client), create(client, "next")
    coming.write(IDS, VALUES)
    expected = coming.read(IDS)
    client.rename_table("next", "t", replace=True)
    assert_same(served.read(IDS), expected)
    create(client, "floats", "float32")
    with pytest.raises(embank.InvalidArgument, match=r"dtype int8, so it cannot replace .*float32"):
        client.rename_table("t", "floats", replace=True)


def test_a_row_of_64_takes_72_bytes_in_info_status_and_metrics(cluster, client):
    info = create(client, dim=64, rows=3000, dtype=np.int8, storage="memory").info()
    assert (info.dtype, info.dim, info.bytes) == ("int8", 64, 3000 * 72)
    assert metric(cluster.metrics_urls, "embank_table_bytes", table="t") == 3000 * 72
    arguments = ["status", "--json", "--addresses", ",".join(cluster.addresses)]
    (listed,) = json.loads(CliRunner().invoke(app, arguments).stdout)["tables"]
    assert (listed["dtype"], listed["bytes"]) == ("int8", 3000 * 72)


def test_what_int8_cannot_do_is_refused(client):
    with pytest.raises(embank.InvalidArgument, match="for frozen tables, but optimizer is SGD"):
        client.create_table("t", dim=2, optimizer=embank.optim.SGD(), dtype="int8")
    with pytest.raises(embank.InvalidArgument, match="do not fit in int8"):
        create(client, init=Normal(std=4e37))
    table = create(client, dim=2)
    with pytest.raises(embank.InvalidArgument, match=r"values\[1\] goes from -3e\+38 to 3e\+38"):
        table.write([0, 1], [[1, 2], [-3e38, 3e38]])
    with pytest.raises(embank.InvalidArgument, match=r"values\[0, 1\] is inf as float32"):
        table.write([0], [[1, 1e39]])
    with pytest.raises(embank.InvalidArgument, match="frozen"):
        table.push([0], [[1, 2]])
    assert table.info().rows == 0


@pytest.mark.parametrize("cluster", [1], indirect=True)
def test_a_shard_takes_floats_or_stored_rows_from_any_client_and_checks_them(cluster, client):
    table = create(client)
    stored = random_rows(np.random.default_rng(4), 2, DIM)
    damaged = stored.copy()
    damaged[1, -4:] = -1
    wide = np.tile(np.float32([-3e38, 3e38]), DIM).reshape(2, DIM)
    with channel_to(cluster.addresses[0]) as channel:
        raw = Raw(channel, table, protocol=1)
        raw.call(raw.write(IDS[:2], VALUES[:2]))
        raw.call(raw.write(IDS[2:4], stored))
        for values, why in (damaged, "offset nan"), (stored[:, :DIM], "shape"), (wide, "may span"):
            with pytest.raises(grpc.RpcError, match=why):
                raw.call(raw.write(IDS[:2], values))
        result = raw.call(raw.lookup(IDS[2:4], kind=pb.QUERY_KIND_ROWS))
    assert_within_half_a_step(table.read(IDS[:2]), VALUES[:2])
    assert_same(table.read(IDS[2:4]), decoded(stored))
    answer = result.results[0].values
    assert list(answer.shape) == [2, DIM + 8]
    assert result.payload[answer.offset :][: stored.size] == stored.tobytes()


def test_the_example_in_the_manual_runs():
    section = (REPOSITORY / "docs" / "tables.md").read_text().split("## int8 tables")[1]
    exec(section.split("```python\n")[1].split("```")[0], {})
