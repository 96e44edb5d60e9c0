"""A real Prometheus on a training cluster: the dashboard's queries and the alerts' expressions."""

import math
import os
import secrets
import subprocess
import sys
import time
import urllib.parse
from pathlib import Path

import numpy as np
import pytest

import embank
from embank import optim
from tests.deploy.programs import output
from tests.deploy.prometheus import (
    DASHBOARD,
    FOLLOWERS_ROW,
    RULES,
    dashboard_queries,
    filled_in,
    get,
    scraping,
)
from tests.harness.needs import REPOSITORY, data_file

FILES = {
    "movielens": ["movielens/ratings.csv"],
    "text_classifier": ["banking77/train.csv", "banking77/test.csv"],
}
# An example, with one more recipe: Rprop's defaults on small batches.
EXAMPLE = """
import embank, training, {} as example
example.RECIPES["defaults"] = training.Recipe(embank.optim.Rprop(), batch=256, epochs=10)
example.main()
"""


@pytest.fixture(scope="module")
def prometheus(cluster, tmp_path_factory):
    targets = [urllib.parse.urlsplit(url).netloc for url in cluster.metrics_urls]
    with scraping(targets, tmp_path_factory.mktemp("prometheus")) as prometheus:
        yield prometheus


def test_promtool_passes_the_metrics(cluster, client):
    table = client.create_table("t", rows=2, dim=2, optimizer=optim.Rprop(), update=embank.Sync(1))
    with embank.connect(cluster.addresses, rank=0) as trainer:
        trainer.push(trainer.table(table.name).gradient([0, 1], np.ones((2, 2))))
    text = get(cluster.metrics_urls[0])
    assert "embank_rprop_step_size_bucket" in text
    output("promtool", "check", "metrics", input=text)


def test_promtool_passes_the_rule_tests():
    cases = Path(__file__).with_name("alert_cases.yml")
    assert "SUCCESS" in output("promtool", "test", "rules", cases)


@pytest.mark.parametrize("alert", RULES)
def test_each_alert_says_what_to_do_and_has_a_test_and_a_place_in_the_manual(alert):
    assert RULES[alert]["annotations"].keys() == {"summary", "action"}
    assert alert in Path(__file__).with_name("alert_cases.yml").read_text()
    assert alert in (REPOSITORY / "docs" / "operations.md").read_text()


def test_every_query_of_the_dashboard_returns_data(cluster, client, prometheus):
    client.create_table("async", rows=100, dim=4, optimizer=optim.Rprop())
    client.create_table("sync", dim=4, optimizer=optim.Adam(), update=embank.Sync(1))
    rng = np.random.default_rng(0)
    with embank.connect(cluster.addresses, rank=0) as trainer:
        for _ in range(2):
            for name in ("async", "sync"):
                bags = trainer.table(name).embedding_bag(rng.integers(0, 100, (8, 4)))
                trainer.push(bags.gradient(bags.values - 1))
            prometheus.catch_up()

    rows = dashboard_queries()
    del rows[FOLLOWERS_ROW]  # test_rollouts.py has followers to ask about.
    queries = [query for row in rows.values() for panel in row.values() for query in panel]
    assert len(queries) > 30
    for variable in DASHBOARD["templating"]["list"][1:]:
        series, label = variable["query"].removeprefix("label_values(")[:-1].rsplit(", ", 1)
        queries.append(f'count by ({label}) ({series}) and on ({label}) {{{label}!=""}}')
    for query in map(filled_in, queries):
        assert any(map(math.isfinite, prometheus.values(query))), query


def test_a_healthy_cluster_has_its_rules_loaded_and_no_shard_alert(prometheus):
    (group,) = prometheus.ask("rules")["groups"]
    assert [rule["name"] for rule in group["rules"]] == list(RULES)
    for alert in ("ShardDown", "ShardMissing", "NoLeader", "FollowerDown", "MemoryNearLimit"):
        assert prometheus.values(RULES[f"Embank{alert}"]["expr"]) == []


@pytest.fixture
def alerts_of(cluster, client, prometheus):
    """Runs an example, and gives the Rprop alerts whose expressions became true meanwhile."""

    def run(example, *flags):
        files = [data_file(name) for name in FILES[example]]
        name, start = secrets.token_hex(4), time.time()
        command = [sys.executable, "-c", EXAMPLE.format(example), *files, *flags]
        command += [f"--addresses={','.join(cluster.addresses)}", f"--name={name}"]
        # The matrices are small, and BLAS threads would only spin on the shards' cores.
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, cwd=REPOSITORY / "examples", env=environment, check=True)
        end = prometheus.catch_up()
        assert prometheus.values(f'embank_rprop_steps_at_min_ratio{{table=~"{name}/.*"}}')
        return {
            alert
            for alert in ("EmbankRpropStepsCollapsed", "EmbankRpropStepsExploding")
            for table in prometheus.tables_in(RULES[alert]["expr"], start, end)
            if table.startswith(f"{name}/")
        }

    return run


def test_small_batches_collapse_the_steps_on_movielens(alerts_of):
    alerts = alerts_of("movielens", "--optimizer=defaults", "--epochs=2")
    assert "EmbankRpropStepsCollapsed" in alerts


def test_small_batches_explode_the_steps_on_banking77(alerts_of):
    assert "EmbankRpropStepsExploding" in alerts_of("text_classifier", "--optimizer=defaults")


@pytest.mark.parametrize("recipe", ["rprop", "rprop-minibatch"])
@pytest.mark.parametrize("example", FILES)
def test_good_recipes_raise_no_alert(alerts_of, example, recipe):
    assert alerts_of(example, f"--optimizer={recipe}") == set()


def test_soft_rprops_large_steps_raise_no_alert(alerts_of):
    assert alerts_of("text_classifier", "--optimizer=soft-rprop", "--epochs=5") == set()
