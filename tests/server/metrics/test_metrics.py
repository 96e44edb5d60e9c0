"""Metrics of real shards, against figures calculated from known pushes."""

import math

import numpy as np
import pytest

import embank
from embank import init, optim
from embank.cli.scrape import scrape
from embank_protos.placement import shards_of
from tests.harness.waiting import eventually

RECENT = 8  # updates, as docs/metrics.md says


def values(cluster, name, **labels):
    return [scrape(url).total(f"embank_{name}", **labels) for url in cluster.metrics_urls]


def total(cluster, name, **labels):
    return sum(value or 0 for value in values(cluster, name, **labels))


def rms(array):
    return np.sqrt(np.mean(np.square(array, dtype=np.float64)))


def rprop_history(gradients, lr, low, high, decay):
    """For each update, by the formula: the flips, the step sizes and the moves."""
    weight, prev, history = np.ones_like(gradients[0]), np.zeros_like(gradients[0]), []
    step = np.full_like(weight, lr)
    for gradient in gradients:
        gradient = gradient + np.float32(decay) * weight
        agreement = gradient * prev
        factor = np.select([agreement > 0, agreement < 0], [1.2, 0.5], 1).astype(np.float32)
        step, prev = np.clip(step * factor, low, high), np.where(agreement < 0, 0, gradient)
        before, weight = weight, weight - np.sign(prev) * step
        history.append((agreement < 0, step, weight - before))
    return map(np.array, zip(*history, strict=True))


@pytest.mark.parametrize(
    ("optimizer", "low", "high", "dtype"),
    [
        (optim.Rprop(0.02, step_sizes=(0.0008, 0.11)), 0.0008, 0.11, "float32"),
        (optim.Rprop(0.02, step_sizes=(0.0008, 0.11), weight_decay=0.1), 0.0008, 0.11, "float32"),
        (optim.Rprop.minibatch(0.02), 0.006, 0.02, "bfloat16"),
    ],
)
def test_rprop_figures_follow_the_formula(cluster, client, optimizer, low, high, dtype):
    table = client.create_table(
        "t", rows=40, dim=6, optimizer=optimizer, init=init.Constant(1.0), dtype=dtype
    )
    ids = np.arange(40)
    gradients = np.random.default_rng(0).integers(-2, 3, (20, 40, 6)).astype(np.float32)
    gradients[:, :, 0] = 1  # These steps grow to the upper bound.
    for gradient in gradients:
        table.push(np.tile(ids, 2), np.concatenate([gradient - 4, np.full_like(gradient, 4)]))
    flips, steps, moves = rprop_history(gradients, 0.02, low, high, optimizer.weight_decay)

    for shard, url in enumerate(cluster.metrics_urls):
        seen, own = scrape(url), shards_of(ids, 2) == shard
        recent = np.s_[-RECENT:, own]
        expected = {
            "updates_total": 20,
            "rows_updated_total": 20 * 20,
            "gradient_rms": rms(gradients[recent]),
            "update_rms": rms(moves[recent]),
            "rprop_sign_flip_ratio": flips[recent].mean(),
            "rprop_steps_at_min_ratio": (steps[recent] == np.float32(low)).mean(),
            "rprop_steps_at_max_ratio": (steps[recent] == np.float32(high)).mean(),
            "rprop_min_step_size": low,
            "rprop_max_step_size": high,
            "rprop_step_size_count": 20 * 20 * 6,
            "rprop_step_size_sum": steps[:, own].sum(),
        }
        assert all(expected.values())
        found = {name: seen.total(f"embank_{name}", table="t") for name in expected}
        assert found == pytest.approx(expected, rel=1e-5)
        for bound in ("0.0001", "0.001", "0.01", "0.1", "1.0"):
            count = (steps[:, own] <= np.float32(bound)).sum()
            assert seen.total("embank_rprop_step_size_bucket", table="t", le=bound) == count


def test_bounds_follow_a_schedule(cluster, client):
    table = client.create_table("t", rows=4, dim=2, optimizer=optim.Rprop.minibatch(0.5))
    table.set_hyperparameters(lr=0.1)
    assert values(cluster, "rprop_min_step_size") == pytest.approx([0.03, 0.03])
    assert values(cluster, "rprop_max_step_size") == [0.1, 0.1]


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_a_large_update_is_estimated_from_a_sample_and_left_exact(cluster, client, mode):
    table = client.create_table("t", rows=4000, dim=32, optimizer=optim.SGD(lr=0.5))
    rng, everything = np.random.default_rng(0), np.arange(4000)
    ids, before = rng.integers(0, 4000, (2000, 8)), table.read(everything)
    weights = rng.uniform(0, 3, ids.shape).astype(np.float32) if mode == "sum" else None
    bags = table.embedding_bag(ids, mode=mode, per_sample_weights=weights)
    gradient = bags.gradient(rng.standard_normal((2000, 32), np.float32))
    touched, rows = gradient.rows()
    client.push(gradient)

    before[touched] -= 0.5 * rows
    np.testing.assert_allclose(table.read(everything), before, atol=1e-6)
    assert values(cluster, "gradient_rms") == pytest.approx([rms(rows)] * 2, rel=0.1)
    halves = [value / 2 for value in values(cluster, "gradient_rms")]
    assert values(cluster, "update_rms") == pytest.approx(halves, rel=1e-5)
    assert values(cluster, "rprop_sign_flip_ratio") == [None, None]


def test_gauges_go_on_following_updates_after_the_first_few_dozen(cluster, client):
    table = client.create_table("t", rows=2, dim=2, optimizer=optim.SGD())
    for _ in range(50):
        table.push([0, 1], np.ones((2, 2)))

    def followed():
        table.push([0, 1], np.full((2, 2), 3.0))
        return values(cluster, "gradient_rms") == [3, 3]

    eventually(followed, "new samples")


def test_sizes_lookups_and_calls_are_counted(cluster, client):
    table = client.create_table("t", rows=100, dim=8, optimizer=optim.Rprop())
    calls, sent = "rpc_duration_seconds_count", "sent_bytes_total"
    before = [total(cluster, name, method="Lookup") for name in (calls, sent)]
    table.read(np.arange(64))
    assert total(cluster, calls, method="Lookup") - before[0] == 2
    assert total(cluster, sent, method="Lookup") - before[1] == 64 * 8 * 4
    assert values(cluster, "ids_looked_up_total", table="t") == [32, 32]
    assert values(cluster, "table_rows", table="t") == [50, 50]
    assert values(cluster, "table_bytes", table="t") == [50 * 8 * 4 * 3] * 2
    assert values(cluster, "memory_used_bytes") == [50 * 8 * 4 * 3] * 2
    assert values(cluster, "memory_limit_bytes") == [256 << 20] * 2


def test_a_row_that_overflows_is_skipped_and_spoils_no_gauge(cluster, client):
    table = client.create_table("t", rows=8, dim=1, optimizer=optim.SGD(lr=1.0))
    table.push([*range(8), 0], [[3e38], *[[1.0]] * 7, [3e38]])
    assert total(cluster, "rows_skipped_total") == 1
    assert total(cluster, "rows_updated_total") == 7
    assert math.isfinite(total(cluster, "gradient_rms") + total(cluster, "update_rms"))


def test_staleness_is_the_updates_between_a_lookup_and_its_push(cluster, client):
    mode = embank.Async(max_staleness=2)
    table = client.create_table("t", rows=2, dim=2, optimizer=optim.SGD(), update=mode)
    for bags in [table.embedding_bag([[0, 1]]) for _ in range(5)]:
        client.push(bags.gradient(np.ones((1, 2))))
    # The ages are 0, 1, 2, 3 and 3, since a push that is dropped is no update.
    assert values(cluster, "push_staleness_sum") == [9, 9]
    assert values(cluster, "push_staleness_bucket", le="2.0") == [3, 3]
    assert values(cluster, "pushes_stale_total") == [2, 2]
    assert values(cluster, "updates_total") == [3, 3]


def test_evictions_and_refusals_are_counted(cluster, client):
    table = client.create_table("t", dim=2, optimizer=optim.SGD(), max_rows=20)
    table.push(np.arange(20), np.ones((20, 2)))
    table.push(np.arange(20, 26), np.ones((6, 2)))
    with pytest.raises(embank.Error) as refusal:
        table.push(np.arange(100), np.ones((100, 2)))
    refusal.value.abandon()
    assert values(cluster, "rows_evicted_total") == [3, 3]
    assert values(cluster, "pushes_rejected_total") == [1, 1]


def test_a_sync_step_shows_that_it_waits(cluster, client):
    client.create_table("t", rows=2, dim=2, optimizer=optim.SGD(), update=embank.Sync(2))
    with (
        embank.connect(cluster.addresses, rank=0) as first,
        embank.connect(cluster.addresses, rank=1) as second,
    ):
        pushed = first.push_async(first.table("t").gradient([0], np.ones((1, 2))))
        eventually(lambda: values(cluster, "sync_ranks_missing") == [1, 1], "the first push")
        assert min(values(cluster, "sync_step_wait_seconds")) > 0
        assert values(cluster, "requests_in_flight") == [1, 1]
        second.table("t").push([1], np.ones((1, 2)))
        pushed.result()
    assert values(cluster, "sync_step_wait_seconds") == [0, 0]
    assert values(cluster, "pushes_rejected_total") == [0, 0]


def test_dropping_a_table_drops_its_series(cluster, client):
    def labels():
        return {key for sample in scrape(cluster.metrics_urls[0]).samples for key in sample.labels}

    client.create_table("t", rows=2, dim=2, optimizer=optim.Rprop()).push([0, 1], np.ones((2, 2)))
    assert labels() == {"table", "method", "code", "phase", "le"}
    client.drop_table("t")
    assert labels() == {"method", "code", "phase", "le"}
