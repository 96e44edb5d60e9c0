"""The chart's upgrades, standbys and replicas, while a trainer counts its pushes."""

import contextlib
import math
import shutil
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import embank
from embank.cli.scrape import scrape
from tests.deploy.kubelet import Kubelet
from tests.deploy.prometheus import FOLLOWERS_ROW, RULES, dashboard_queries, scraping
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.needs import REPOSITORY
from tests.harness.waiting import eventually

# The tests' machine may be busy, and these tests are not about false failovers.
STANDBY = "standby.enabled=true", "standby.failoverAfter=5"


@pytest.fixture
def kubelet(arbiters, tmp_path):
    with contextlib.ExitStack() as stack:
        yield Kubelet(arbiters("kubernetes"), tmp_path, stack)


def connect(kubelet, config_map="embank-addresses", token="token", **options):
    token = kubelet.secrets()["embank-tokens"][token].decode()
    return embank.connect(kubelet.addresses(config_map), token=token, **options)


@contextlib.contextmanager
def pushing(client):
    """Pushes to the table "counter" meanwhile, and then checks that each push was applied once."""
    table, done = client.table("counter"), threading.Event()
    before = table.read(IDS)

    def push():
        pushes = 0
        while not done.wait(0.02):
            client.push(table.gradient(IDS, ONES))
            pushes += 1
        return pushes

    with ThreadPoolExecutor(1) as thread:
        pushes = thread.submit(push)
        try:
            yield
        finally:
            done.set()
    assert pushes.result() > 0
    np.testing.assert_array_equal(table.read(IDS), before - pushes.result())


def leader(kubelet):
    (name,) = (
        name
        for name in ("embank-0", "embank-1")
        if scrape(f"http://{kubelet.hosts[name]}:9470/metrics").total("embank_leader")
    )
    return name


def test_a_running_release_gains_standbys_is_upgraded_and_loses_them(kubelet):
    kubelet.roll_out()
    with connect(kubelet) as client:
        client.create_table("counter", **COUNTER)
        with pushing(client):
            kubelet.roll_out(*STANDBY)
    assert [name for name, _ in kubelet.stops] == ["embank-0"]

    kubelet.stops.clear()
    with connect(kubelet) as client:
        with pushing(client):
            kubelet.roll_out("threads=1")
        rows = client.table("counter").read(IDS)
    assert kubelet.stops == [("embank-1", {"embank-0"}), ("embank-0", {"embank-1"})]

    # As docs/operations.md says.
    assert leader(kubelet) == "embank-1"
    kubelet.patch_members({"spec": {"replicas": 0}})
    kubelet.settle()
    kubelet.patch_members({"metadata": {"annotations": {"embank/arbiter": None}}})
    kubelet.roll_out("standby.enabled=false")
    assert kubelet.account_of_members() == "default"  # The release's own has been deleted.
    with connect(kubelet) as client:
        np.testing.assert_array_equal(client.table("counter").read(IDS), rows)


def test_a_release_of_an_earlier_chart_is_upgraded_and_rolled_back(kubelet, release):
    """As docs/upgrading.md says. Pods run today's code whatever their image."""

    def image_and_last_flag():
        container = kubelet.running["embank-0"].container
        return container["image"], container["args"][-1]

    kubelet.roll_out(chart=release.folder / "deploy/chart")
    first = image_and_last_flag()
    version = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    with connect(kubelet) as client:
        client.create_table("counter", **COUNTER)
        with pushing(client):
            kubelet.roll_out()
            assert image_and_last_flag() == (f"embank:{version}", first[1])
            kubelet.roll_out("extraArgs={--whole-snapshots}")
            assert image_and_last_flag() == (f"embank:{version}", "--whole-snapshots")
            kubelet.roll_back(1)
            assert image_and_last_flag() == first


def test_under_mutual_tls_a_shard_outlives_its_leaders_volume_and_is_counted_once(kubelet):
    authority, folder = trustme.CA(), kubelet.folder
    issued = authority.issue_cert(*kubelet.hosts.values())
    files = {
        "tls.crt": issued.cert_chain_pems[0].bytes(),
        "tls.key": issued.private_key_pem.bytes(),
        "ca.crt": authority.cert_pem.bytes(),
    }
    kubelet.add_secret("certificate", files)
    authority.cert_pem.write_to_path(ca := folder / "ca.pem")
    own = folder / "trainer.pem"
    authority.issue_cert("trainer").private_key_and_cert_chain_pem.write_to_path(own)
    tls = embank.TLS(ca, own, own)
    kubelet.roll_out(*STANDBY, "replicas=1", "tls.secret=certificate", "tls.mutual=true")

    with connect(kubelet, tls=tls) as client:
        client.create_table("counter", **COUNTER)
        with pushing(client):
            lost = leader(kubelet)
            kubelet.running[lost].process.kill()
            kubelet.running[lost].process.wait()
            shutil.rmtree(folder / lost / "data")
            kubelet.settle()
        rows = client.table("counter").read(IDS)
    assert leader(kubelet) != lost
    assert all(kubelet.passes(name, "livenessProbe") for name in kubelet.hosts)
    with connect(kubelet, "embank-replica-addresses-0", "read-token", tls=tls) as reader:
        copy = reader.table("counter")
        eventually(lambda: np.array_equal(copy.read(IDS), rows), "the replica")

    with scraping([f"{host}:9470" for host in kubelet.hosts.values()], folder) as prometheus:
        prometheus.catch_up()
        panels = dashboard_queries()
        assert prometheus.values(panels["Health"]["Shards up"][0]) == [1]
        assert prometheus.values(panels["Shards"]["Rows"][0]) == [len(IDS)]
        for queries in panels[FOLLOWERS_ROW].values():
            for query in queries:
                assert any(map(math.isfinite, prometheus.values(query))), query
        eventually(
            lambda: not any(prometheus.values(rule["expr"]) for rule in RULES.values()), "no alert"
        )

    eventually(lambda: kubelet.evict("embank-0"), "the members' budget")
    eventually(lambda: kubelet.evict("embank-replica-0"), "the replicas' budget")
    assert not kubelet.evict("embank-1")
