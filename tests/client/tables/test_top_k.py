"""`Table.top_k` through real shards, against NumPy."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import embank
from embank.rpc.shards import Cluster
from embank_protos.v1 import shard_pb2 as pb
from tests.harness import processes
from tests.harness.nearest_model import best_by_sorting
from tests.harness.waiting import eventually

DIM = 6
METRICS = ["dot", "cosine", "l2"]
on_three_shards = pytest.mark.parametrize("cluster", [3], indirect=True)


def whole_numbers(rng, count):
    """Products and distances of these are exact, and often equal."""
    return rng.integers(-2, 3, (count, DIM)).astype(np.float32)


def filled(client, values, ids=None, name="t", **options):
    rows = len(values) if ids is None else None
    table = client.create_table(name, rows=rows, dim=values.shape[1], **options)
    table.write(np.arange(rows) if ids is None else ids, values)
    return table


def assert_same(found, expected):
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_array_equal(found[1], expected[1])


def total(cluster, name):
    return processes.metric(cluster.metrics_urls, f"embank_{name}")


@pytest.mark.parametrize("metric", ["dot", "l2"])
@pytest.mark.parametrize(
    ("has_rows", "options"),
    [
        (True, {}),
        (False, {}),
        (True, {"dtype": "float16", "shards": 2}),
        (False, {"dtype": "bfloat16", "shards": 1, "expire_after": 1e6}),
        (False, {"dtype": "float64", "shards": 2, "optimizer": None}),
    ],
    ids=["rows", "any id", "placed float16", "expiring bfloat16", "frozen float64"],
)
def test_it_equals_numpy_with_ties_and_exclusions(client, has_rows, options, metric):
    rng = np.random.default_rng(0)
    values, queries = whole_numbers(rng, 3000), whole_numbers(rng, 9)
    ids = np.arange(3000) if has_rows else rng.integers(-(2**63), 2**63, 3000)
    options = {"optimizer": embank.optim.SGD()} | options
    table = filled(client, values, None if has_rows else ids, **options)
    leaders = best_by_sorting(queries, ids, values, 30, metric)[0]
    exclude = [rng.choice(own, 3 * number) for number, own in enumerate(leaders)]
    for k, left_out in itertools.product((1, 25, 3010), (None, exclude)):
        found = table.top_k(queries, k, metric=metric, exclude=left_out)
        assert_same(found, best_by_sorting(queries, ids, values, k, metric, left_out))
    assert found[0].dtype == np.int64
    assert found[1].dtype == (np.float64 if options.get("dtype") == "float64" else np.float32)


@pytest.mark.parametrize("metric", METRICS)
def test_results_have_the_same_bits_on_any_shards_and_equal_rows_tie(clusters, metric):
    rng = np.random.default_rng(1)
    distinct, queries = rng.standard_normal((2, 50, DIM), np.float32)
    kinds = rng.integers(0, 50, 5000)
    ids = rng.permutation(5000) - 2500
    results = []
    for shards in (1, 3):
        with embank.connect(clusters(shards).addresses, namespace="ties") as client:
            table = filled(client, distinct[kinds], ids, optimizer=None)
            results.append(table.top_k(queries, 250, metric=metric))
            alone = table.top_k(queries[7], 250, metric=metric)
            client.drop_table("t")
        assert_same(alone, [array[7] for array in results[-1]])
    assert_same(*results)
    expected = best_by_sorting(queries, ids, distinct[kinds], 250, metric)
    np.testing.assert_array_equal(results[0][0], expected[0])
    np.testing.assert_allclose(results[0][1], expected[1], rtol=1e-5, atol=1e-6)


def test_under_cosine_zeros_score_zero(client):
    values = np.zeros((5, DIM), np.float32)
    values[:, 0] = [-3, 0, 7, 0, 1]
    table = filled(client, values, optimizer=None)
    found = table.top_k(values[2:4], 5, metric="cosine")
    assert_same(found, ([[2, 4, 1, 3, 0], [0, 1, 2, 3, 4]], [[1, 1, 0, 0, -1], [0] * 5]))


def test_distances_between_near_neighbours_are_accurate(client):
    rng = np.random.default_rng(2)
    values = (1000 + 1e-3 * rng.standard_normal((200, DIM))).astype(np.float32)
    ids, scores = filled(client, values, optimizer=None).top_k(values[:5], 4, metric="l2")
    expected = best_by_sorting(values[:5], np.arange(200), values, 4, "l2")
    np.testing.assert_array_equal(ids, expected[0])
    np.testing.assert_allclose(scores, expected[1], rtol=1e-6)


def test_a_row_with_the_worst_score_comes_before_the_padding(client):
    values = np.zeros((3, DIM), np.float32)
    values[:, 0] = [-3e38, 3e38, 1]
    table = filled(client, values, np.array([5, 9, -1]), optimizer=None)
    found = table.top_k(10 * values[2], 4)
    assert_same(found, ([9, -1, 5, -1], [np.inf, 10, -np.inf, -np.inf]))


def test_evicted_rows_and_ids_that_wait_for_admission_are_no_candidates(client):
    rng = np.random.default_rng(3)
    options = {"optimizer": embank.optim.SGD(), "max_rows": 90, "admit_after": 2}
    table = client.create_table("t", dim=DIM, **options)
    queries = whole_numbers(rng, 4)
    assert_same(table.top_k(queries, 2), (np.full((4, 2), -1), np.full((4, 2), -np.inf)))
    ids, values = np.arange(300), whole_numbers(rng, 300)
    for start in range(0, 300, 20):
        table.write(ids[start : start + 20], values[start : start + 20])
    table.push([1000], -100 * queries[:1])
    kept = table.contains(ids)
    assert kept.sum() == 90
    assert_same(table.top_k(queries, 100), best_by_sorting(queries, ids[kept], values[kept], 100))


def test_the_places_of_expired_rows_are_passed_over(client):
    table = client.create_table("t", dim=DIM, optimizer=embank.optim.SGD(), expire_after=0.2)
    table.write(np.arange(100), np.ones((100, DIM)))
    eventually(lambda: table.info().rows == 0, "the rows to expire")
    assert_same(table.top_k(np.ones(DIM), 2), ([-1, -1], [-np.inf, -np.inf]))


def test_many_queries_over_rows_that_get_ever_better(client):
    """It takes several calls and blocks, and pieces give more pairs than they have room for."""
    rng = np.random.default_rng(4)
    values, queries = whole_numbers(rng, 4000), whole_numbers(rng, 1100)
    values[:, 0], queries[:, 0] = np.arange(4000).clip(2000), 1
    exclude = rng.integers(3990, 4000, (1100, 2))
    table = filled(client, values, optimizer=None)
    ids, scores = best_by_sorting(queries, np.arange(4000), values, 400, exclude=exclude)
    assert_same(table.top_k(queries, 400, exclude=exclude), (ids, scores))
    assert_same(table.top_k(queries, 3, exclude=exclude), (ids[:, :3], scores[:, :3]))


@on_three_shards
def test_ordinary_forms_of_input_give_the_same(client):
    values = whole_numbers(np.random.default_rng(5), 40)
    table = filled(client, values, optimizer=None)
    exclude = [[0, 7], [1]]
    expected = best_by_sorting(values[:2], np.arange(40), values, 40, exclude=exclude)
    queries = torch.tensor(values[:2], dtype=torch.bfloat16, requires_grad=True)
    padded = [[7, 0], [-1, 1]]
    for form in ([{0, 7}, range(1, 2)], iter(exclude), np.array(padded), torch.tensor(padded)):
        assert_same(table.top_k(queries, np.int32(40), exclude=form), expected)
    one = table.top_k(values[0].tolist(), 40, exclude={0, 7}, timeout=60)
    assert_same(one, [array[0] for array in expected])
    assert [array.shape for array in table.top_k(values[:0], 3, exclude=[])] == [(0, 3)] * 2


@on_three_shards
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"k": 0}, "k is 0, but must be from 1"),
        ({"k": 2.5}, "k is 2.5, but must be an integer"),
        ({"metric": "ip"}, 'metric is \'ip\', but must be "dot", "cosine" or "l2"'),
        ({"queries": np.ones((2, 5))}, r"shape \(2, 5\), but must have shape \(queries, 6\)"),
        ({"queries": np.full((2, DIM), 1e300)}, r"queries\[0, 0\] is inf as float32"),
        ({"exclude": [[1]]}, "exclude has length 1, but .* each of the 2 queries"),
        ({"exclude": [1, 2]}, r"exclude\[0\] is 1, but must be a flat sequence of ids"),
        ({"exclude": 1}, "exclude is 1, but must be a sequence of ids for each query"),
        ({"exclude": [[], [1.5]]}, r"exclude\[1\]\[0\] is 1.5"),
        ({"exclude": [[], [3, 10]]}, r"exclude\[1\]\[1\] is 10, but the table has rows 0 to 9"),
        ({"timeout": -1}, "timeout is -1"),
    ],
)
def test_bad_input_is_named(client, wrong, message):
    table = client.create_table("t", rows=10, dim=DIM, optimizer=None)
    with pytest.raises(embank.InvalidArgument, match=message):
        table.top_k(**({"queries": np.ones((2, DIM)), "k": 3} | wrong))


@on_three_shards
def test_it_follows_a_load_and_not_a_drop(client, cluster, tmp_path):
    values = whole_numbers(np.random.default_rng(6), 40)
    table = filled(client, values, optimizer=None)
    client.save(tmp_path)
    table.write(np.arange(40), -values)
    with embank.connect(cluster.addresses) as other:
        other.load(tmp_path)
        assert_same(table.top_k(values, 5), best_by_sorting(values, np.arange(40), values, 5))
        other.drop_table("t")
    with pytest.raises(embank.NotFound, match="dropped"):
        table.top_k(values, 5)


@on_three_shards
def test_a_shard_that_does_not_know_the_query_is_called_too_old(client, monkeypatch):
    """Today's shard refuses the next kind as an older one refuses this one."""
    table = client.create_table("t", rows=10, dim=DIM, optimizer=None)
    call = Cluster.call
    unknown = max(pb.QueryKind.values()) + 1

    def call_older(self, method, requests):
        for request, _ in requests.values():
            request.queries[0].kind = unknown
        return call(self, method, requests)

    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "call", call_older)
        with pytest.raises(embank.InvalidArgument, match=r"shard 0 of 3.*too old for top_k"):
            table.top_k(np.ones(DIM), 1)


def test_metrics_count_queries_and_scores_and_only_k_rows_leave_a_shard(client, cluster):
    table = client.create_table("t", rows=5000, dim=DIM, optimizer=None)
    shards = len(cluster.addresses)
    sent = total(cluster, "sent_bytes_total")
    table.top_k(np.ones((4, DIM)), 10)
    assert total(cluster, "top_k_queries_total") == 4 * shards
    assert total(cluster, "top_k_scores_total") == 4 * 5000
    assert total(cluster, "sent_bytes_total") - sent == shards * 4 * (10 * (8 + 4) + 8)


@pytest.mark.parametrize("cluster", [1], indirect=True)
def test_other_calls_pass_a_long_scan_and_a_timeout_ends_it(client, cluster):
    rows, queries = 2**20, np.ones((80_000, DIM))  # Half a minute on one fast core.
    table = client.create_table("t", rows=rows, dim=DIM, optimizer=embank.optim.SGD(lr=1))
    table.top_k(queries[0], 1)
    with ThreadPoolExecutor(1) as thread:
        scan = thread.submit(table.top_k, queries, 1, timeout=0.5)
        with pytest.raises(embank.Unavailable, match=r"timeout=0\.5"):
            scan.result()
        eventually(lambda: total(cluster, "requests_in_flight") == 0, "the scan to stop")
        assert total(cluster, "top_k_queries_total") == 1  # The shard gave up too.
        before = total(cluster, "top_k_scores_total")
        scan = thread.submit(table.top_k, queries, 1)
        eventually(lambda: total(cluster, "top_k_scores_total") > before, "the scan to begin")
        table.push([3], queries[:1])
        table.top_k(queries[0], 1)
        assert total(cluster, "top_k_queries_total") == 2
        client.drop_table("t")
        with pytest.raises(embank.NotFound, match="dropped"):
            scan.result()
