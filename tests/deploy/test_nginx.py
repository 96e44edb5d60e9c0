"""Training through a real nginx, as docs/proxies.md sets it up."""

import contextlib
import re

import numpy as np
import pytest

import embank
from tests.deploy.nginx import manual, nginx
from tests.deploy.programs import program
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.processes import Shards, metric
from tests.harness.waiting import eventually

trustme = pytest.importorskip("trustme")

TOKEN = "a-secret"
WIDE = COUNTER | {"rows": 100_000, "dim": 256}  # A row takes 1 KiB.


def without_tls(config):
    config = re.sub(r"^(grpc_)?ssl_.*", "", config, flags=re.MULTILINE)
    return config.replace(" ssl ", " ").replace("grpcs://", "grpc://")


@pytest.fixture
def files(tmp_path):
    program("nginx")
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name, host in (("proxy", "127.0.0.1"), ("shard", "shards.example")):
        issued = authority.issue_cert(host)
        issued.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
        issued.private_key_pem.write_to_path(tmp_path / f"{name}.key")
    (tmp_path / "token").write_text(TOKEN)
    return tmp_path


def guarded_shards(files, *flags):
    own = {"tls-cert": "shard.pem", "tls-key": "shard.key", "token-file": "token"}
    return Shards(2, [*(f"--{flag}={files / name}" for flag, name in own.items()), *flags])


def check_large_calls(client):
    table = client.create_table("wide", **WIDE)
    for rows in (10_000, 100_000):
        table.push(np.arange(rows), np.ones((rows, 256), np.float32))
    values = table.read(np.arange(100_000))
    assert (values[:10_000] == -2).all()
    assert (values[10_000:] == -1).all()
    client.drop_table("wide")


@contextlib.contextmanager
def waiting_sync_step(addresses, metrics_urls, **settings):
    """Rank 0's push waits during the block. Then rank 1 pushes, and the rows are checked."""
    with (
        embank.connect(addresses, rank=0, **settings) as first,
        embank.connect(addresses, rank=1, **settings) as second,
    ):
        table = first.create_table("steps", **COUNTER, update=embank.Sync(2))
        pushed = first.push_async(table.gradient(IDS, ONES))
        eventually(
            lambda: metric(metrics_urls, "embank_sync_ranks_missing", table="steps") == 2,
            "the push",
        )
        yield
        second.table("steps").push(IDS, 3 * ONES)
        pushed.result()
        assert table.read(IDS).tolist() == (-2 * ONES).tolist()  # The mean of the two.


def test_the_manuals_configuration_carries_large_calls_and_a_step_over_a_restart(files):
    settings = {"tls": embank.TLS(ca=files / "ca.pem"), "token": TOKEN}
    with (
        guarded_shards(files, f"--data-dir={files}/{{shard}}") as shards,
        nginx(manual(), shards.addresses, files) as addresses,
    ):
        with waiting_sync_step(addresses, shards.metrics_urls, **settings):
            shards.kill(1)
            shards.start(1)
        with embank.connect(addresses, **settings) as client:
            check_large_calls(client)
        with pytest.raises(embank.Unauthenticated, match="token is wrong"):
            embank.connect(addresses, **settings | {"token": "another"})


def test_certificates_are_checked_at_the_proxy_and_at_the_shards(files):
    config = f"""
        grpc_ssl_certificate /etc/embank/proxy.pem;
        grpc_ssl_certificate_key /etc/embank/proxy.key;
        ssl_verify_client on;
        ssl_client_certificate /etc/embank/ca.pem;
        {manual()}"""
    tls = embank.TLS(ca=files / "ca.pem", cert=files / "shard.pem", key=files / "shard.key")
    with (
        guarded_shards(files, f"--tls-client-ca={files}/ca.pem") as shards,
        nginx(config, shards.addresses, files) as addresses,
    ):
        with embank.connect(addresses, tls=tls, token=TOKEN) as client:
            assert client.create_table("t", **COUNTER).read([0]).tolist() == [[0]]
        with pytest.raises(embank.Error, match="400"):
            embank.connect(addresses, tls=embank.TLS(ca=tls.ca), token=TOKEN, timeout=2)


@pytest.mark.usefixtures("client")  # It drops the tables afterwards.
def test_without_tls_large_calls_pass_and_a_step_outlasts_short_timeouts(cluster, tmp_path):
    urls, config = cluster.metrics_urls, without_tls(manual())
    with (
        nginx(config, cluster.addresses, tmp_path) as addresses,
        embank.connect(addresses) as client,
    ):
        check_large_calls(client)
    with (
        nginx(config.replace(" 1h;", " 1s;"), cluster.addresses, tmp_path) as addresses,
        waiting_sync_step(addresses, urls),
    ):
        eventually(lambda: metric(urls, "embank_pushes_repeated_total") >= 2, "resent pushes")


@pytest.mark.usefixtures("client")
def test_the_default_body_size_cuts_small_pushes_off_and_stops_large_ones(cluster, tmp_path):
    config = without_tls(manual()).replace("client_max_body_size 0;", "")
    with nginx(config, cluster.addresses, tmp_path) as addresses:
        with embank.connect(addresses) as client:
            table = client.create_table("wide", **WIDE)
            for _ in range(12):
                table.push(np.arange(400), np.ones((400, 256), np.float32))
            assert (table.read(np.arange(400)) == -12).all()
        assert "too large" in (tmp_path / "nginx.log").read_text()
        with (
            embank.connect(addresses, timeout=3) as client,
            pytest.raises(embank.Error, match="413"),
        ):
            client.table("wide").push(np.arange(10_000), np.ones((10_000, 256), np.float32))
