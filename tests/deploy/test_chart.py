"""The Helm chart, before `helm lint` and a real kube-apiserver."""

import json
import ssl
import urllib.error
import urllib.request

import pytest
import trustme
import yaml

from embank_server.config import parse_config
from tests.deploy.containers import render_chart
from tests.deploy.programs import DEPLOY, eventually, output, program, running
from tests.harness.loopback import free_port

CHART = DEPLOY / "chart"
MONITORING = [f"monitoring.{part}=true" for part in ("serviceMonitor", "rules", "dashboard")]
VARIANTS = {
    "default": [],
    "everything": [
        *("shards=3", "gpu.enabled=true", "gpu.runtimeClassName=nvidia", "persistence.fsync=true"),
        *("tls.secret=certificate", "tls.mutual=true", "persistence.storageClass=fast"),
        *("extraArgs={--max-clients=9}", "monitoring.labels.release=watch", *MONITORING),
    ],
    "bare": [
        *("auth.enabled=false", "insecure=true"),
        *("persistence.enabled=false", "disruptionBudget.enabled=false"),
    ],
}


class Kubernetes:
    def __init__(self, url, ca, kubeconfig):
        self._url, self._kubeconfig = url, kubeconfig
        https = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)

    def call(self, path, body=None):
        headers = {"Authorization": "Bearer admin", "Content-Type": "application/json"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"{self._url}/{path}", data, headers)
        with self._opener.open(request, timeout=30) as response:
            assert response.headers.get_all("Warning") is None
            return response.read()

    def create(self, thing, namespace=None, dry_run=False):
        """Fails on an unknown field, and on any warning, those of pod security included."""
        group = "api/v1" if thing["apiVersion"] == "v1" else f"apis/{thing['apiVersion']}"
        within = f"namespaces/{namespace}/" if namespace else ""
        options = "fieldValidation=Strict" + "&dryRun=All" * dry_run
        try:
            return json.loads(
                self.call(f"{group}/{within}{thing['kind'].lower()}s?{options}", thing)
            )
        except urllib.error.HTTPError as error:
            pytest.fail(error.read().decode())

    def helm(self, *arguments):
        return output("helm", f"--kubeconfig={self._kubeconfig}", "--namespace=ml", *arguments)


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    """With the namespace `ml`, under the restricted pod security standard."""
    folder, authority = tmp_path_factory.mktemp("kubernetes"), trustme.CA()
    own, ca, kubeconfig = folder / "server.pem", folder / "ca.pem", folder / "kubeconfig"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(own)
    authority.cert_pem.write_to_path(ca)
    (folder / "tokens").write_text("admin,admin,1,system:masters\n")
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    port = free_port()
    url = f"https://127.0.0.1:{port}"
    config = {
        "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": str(ca)}}],
        "users": [{"name": "u", "user": {"token": "admin"}}],
        "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "test",
    }
    kubeconfig.write_text(yaml.safe_dump(config))
    etcd = [
        *(program("etcd"), f"--data-dir={folder}/etcd", f"--initial-cluster=default={peers}"),
        *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
        *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
    ]
    server = [
        *(program("kube-apiserver"), f"--etcd-servers={store}", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.0.0.0/24"),
        *(f"--tls-cert-file={own}", f"--tls-private-key-file={own}"),
        *(f"--service-account-key-file={own}", f"--service-account-signing-key-file={own}"),
        *(f"--service-account-issuer={url}", f"--token-auth-file={folder}/tokens"),
        "--authorization-mode=RBAC",
    ]
    with running(etcd, folder / "etcd.log"), running(server, folder / "server.log"):
        kubernetes = Kubernetes(url, ca, kubeconfig)
        eventually(lambda: kubernetes.call("readyz"), f"kube-apiserver; see {folder}")
        metadata = {"name": "ml", "labels": {"pod-security.kubernetes.io/warn": "restricted"}}
        kubernetes.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
        for kind in ("ServiceMonitor", "PrometheusRule"):
            kubernetes.create(_definition(kind))
            path = f"apis/monitoring.coreos.com/v1/{kind.lower()}s"
            eventually(lambda path=path: kubernetes.call(path), kind)
        yield kubernetes


def _definition(kind):
    """Stands in for the Prometheus operator's, and takes any `spec`."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_chart_passes_lint_and_the_api_server(kubernetes, variant):
    output("helm", "lint", "--strict", CHART, *(f"--set={s}" for s in VARIANTS[variant]))
    for (kind, _), thing in render_chart(*VARIANTS[variant]).items():
        assert kubernetes.create(thing, "ml", dry_run=True)["kind"] == kind


def test_the_example_job_passes_the_api_server(kubernetes):
    things = yaml.safe_load_all((DEPLOY / "trainer" / "job.yaml").read_text())
    assert [kubernetes.create(t, "ml", dry_run=True)["kind"] for t in things] == ["Service", "Job"]


def test_an_upgrade_keeps_the_tokens_and_refuses_another_shard_count(kubernetes):
    def tokens():
        return json.loads(kubernetes.call("api/v1/namespaces/ml/secrets/live-tokens"))["data"]

    kubernetes.helm("install", "live", CHART)
    first = tokens()
    assert first["token"] != first["read-token"]
    kubernetes.helm("upgrade", "live", CHART, "--set=threads=4")
    assert tokens() == first
    with pytest.raises(RuntimeError, match="shards is 3, but the rows are spread over 2"):
        kubernetes.helm("upgrade", "live", CHART, "--set=shards=3")


def test_options_reach_the_shard_and_the_monitors():
    objects = render_chart(*VARIANTS["everything"])
    (shard,) = objects["StatefulSet", "embank"]["spec"]["template"]["spec"]["containers"]
    config = parse_config(shard["args"], {})
    assert (config.shards, config.device, config.fsync, config.max_clients) == (
        3,
        "cuda:0",
        True,
        9,
    )
    assert shard["resources"]["limits"] == {"memory": "4Gi", "nvidia.com/gpu": 1}
    assert shard["image"].endswith("-cuda")
    service, monitor = objects["Service", "embank"], objects["ServiceMonitor", "embank"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["metadata"]["labels"][monitor["jobLabel"]] == "embank"
    alerts = yaml.safe_load((CHART / "files" / "alerts.yml").read_text())
    assert objects["PrometheusRule", "embank"]["spec"] == alerts
    assert json.loads(objects["ConfigMap", "embank-dashboard"]["data"]["embank.json"])["panels"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("auth.enabled=false", "anyone could read and change"),
        ("tls.mutual=true", "needs tls.secret"),
        ("shards=0", "shards"),
        ("tls.secrets=misspelt", "secrets"),
    ],
)
def test_values_that_are_unsafe_or_wrong_are_refused(setting, message):
    with pytest.raises(RuntimeError, match=message):
        render_chart(setting)
