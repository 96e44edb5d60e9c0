"""`--arbiter` and its TLS flags. Opening contacts nothing, so no server runs here."""

import subprocess
import sys

import pytest

from embank_kernels.errors import InvalidArgument
from embank_server.arbiters import open_arbiter
from embank_server.config import parse_config
from tests.harness.arbiters import Certificates


@pytest.fixture(autouse=True)
def pod(tmp_path, monkeypatch):
    """The working folder has a service account's files, and `own.pem`."""
    Certificates(tmp_path).ca.rename(tmp_path / "ca.crt")
    (tmp_path / "token").write_text("token")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EMBANK_SERVICE_ACCOUNT_DIR", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "1")


def opened(url, *flags):
    return open_arbiter(parse_config([f"--arbiter={url}", "--shard=2", "--shards=3", *flags], {}))


@pytest.mark.parametrize(
    ("url", "label"),
    [
        ("etcd://a:1,[::1]:2/ads", "etcd://a:1,[::1]:2/ads/shard-2"),
        (' "ETCD://a, a:2379,b/team/ads/" ', "etcd://a:2379,b:2379/team/ads/shard-2"),
        ("kubernetes://ml/ads.v2/", "kubernetes://ml/ads.v2-2"),
        ("file://new/a@b#c", "file://{folder}/new/a@b#c/shard-2"),
        ("file://~/new", "file://{folder}/new/shard-2"),
    ],
)
def test_a_url_names_the_shards_register(url, label, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert opened(url).label == label.format(folder=tmp_path)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a:2379", "must be etcd://.* or kubernetes://.* or file://"),
        ("consul://a/ads", "must be etcd://"),
        ("etcd://a:2379", "with a PREFIX"),
        ("etcd:///ads", "HOST:PORT"),
        ("etcd://a,,b/ads", "an endpoint of --arbiter is ''"),
        ("etcd://a:0/ads", "ports must be 1 or more"),
        ("etcd://https://a:2379/ads", "--arbiter-ca turns TLS on"),
        ("etcd://a/ads --arbiter-ca=missing", "missing must hold an authority"),
        ("etcd://a/ads --arbiter-ca=token", "token must hold an authority"),
        ("etcd://a/ads --arbiter-ca=ca.crt --arbiter-cert=own.pem", "together"),
        ("etcd://a/ads --arbiter-cert=own.pem --arbiter-key=own.pem", "needs --arbiter-ca"),
        (
            "etcd://a/ads --arbiter-ca=ca.crt --arbiter-cert=ca.crt --arbiter-key=own.pem",
            "its .*key",
        ),
        ("kubernetes://ml/ads --arbiter-ca=ca.crt", "are for etcd"),
        ("kubernetes://ML/ads", "namespace of --arbiter is 'ML'"),
        ("kubernetes://ml/../ads", "the name '../ads-2'"),
        ("kubernetes://ml/" + "a" * 252, "at most 253"),
        ("file://", "must name a file or a folder"),
        ("file://token", "must name a folder"),
    ],
)
def test_what_is_wrong_is_named(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        opened(*arguments.split())


@pytest.mark.parametrize("url", ["etcd://me:hunter2@a/ads", "https://a/ads?password=hunter2"])
def test_a_password_is_refused_and_not_repeated(url):
    with pytest.raises(InvalidArgument, match="no user, password") as failure:
        opened(url)
    assert "hunter2" not in str(failure.value)


def test_a_lease_needs_what_a_pod_has(tmp_path, monkeypatch):
    (tmp_path / "token").unlink()
    with pytest.raises(InvalidArgument, match="automountServiceAccountToken"):
        opened("kubernetes://ml/ads")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    with pytest.raises(InvalidArgument, match="KUBERNETES_SERVICE_HOST is not set"):
        opened("kubernetes://ml/ads")


def test_importing_the_package_loads_no_http_client():
    code = "import sys, embank_server.arbiters; print(sys.modules.keys() & {'ssl', 'http.client'})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
