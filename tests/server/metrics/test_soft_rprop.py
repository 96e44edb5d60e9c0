"""SoftRprop's step sizes in the metrics and in `embank top`, against its formula."""

import numpy as np
import pytest

from embank import init, optim
from embank.cli.scrape import scrape
from embank_protos.placement import shards_of
from tests.client.cli.test_commands import invoke, line_of
from tests.harness.soft_rprop_model import SoftRpropModel

RECENT = 8  # updates, as docs/metrics.md says
ROWS, DIM, LOW, HIGH = 40, 6, 0.04, 0.15


@pytest.mark.parametrize("rowwise", [False, True], ids=["elementwise", "rowwise"])
def test_its_step_sizes_are_reported_and_flips_are_not(cluster, client, rowwise):
    rule = optim.SoftRprop(0.05, eta=1.5, beta=0.5, step_sizes=(LOW, HIGH), rowwise=rowwise)
    table = client.create_table(
        "t", rows=ROWS, dim=DIM, optimizer=rule, init=init.Constant(0), dtype="float64"
    )
    ids, model, history = np.arange(ROWS), SoftRpropModel(np.zeros((ROWS, DIM)), rule), []
    gradients = np.random.default_rng(0).standard_normal((12, ROWS, DIM))
    gradients[:, :10] = 1  # These steps grow to the upper bound.
    for gradient in gradients:
        table.push(ids, gradient)
        model.push(ids, gradient)
        history.append(model.slots["step_size"].copy())

    shares = []
    for shard, url in enumerate(cluster.metrics_urls):
        seen, steps = scrape(url), np.array(history)[:, shards_of(ids, 2) == shard]
        shares.append([(steps[-RECENT:] == bound).mean() for bound in (LOW, HIGH)])
        expected = {
            "steps_at_min_ratio": shares[-1][0],
            "steps_at_max_ratio": shares[-1][1],
            "min_step_size": LOW,
            "max_step_size": HIGH,
            "step_size_count": steps.size,
            "step_size_sum": steps.sum(),
        }
        assert all(expected.values())
        found = {name: seen.total(f"embank_rprop_{name}", table="t") for name in expected}
        assert found == pytest.approx(expected)
        below = seen.total("embank_rprop_step_size_bucket", table="t", le="0.1")
        assert below == (steps <= 0.1).sum()
        assert seen.total("embank_rprop_sign_flip_ratio", table="t") is None

    view = invoke(cluster.addresses, "top", "--interval=0.1").stdout
    assert line_of(view, "t ")[5:] == ["-", *(f"{share:.0%}" for share in np.mean(shares, axis=0))]
