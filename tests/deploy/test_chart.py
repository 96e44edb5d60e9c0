"""The Helm chart, before `helm lint` and a real kube-apiserver."""

import json

import pytest
import yaml

from embank_server.config import parse_config
from tests.deploy.containers import render_chart
from tests.deploy.programs import DEPLOY, output
from tests.harness.waiting import eventually

CHART = DEPLOY / "chart"
MONITORING = [f"monitoring.{part}=true" for part in ("serviceMonitor", "rules", "dashboard")]
VARIANTS = {
    "default": [],
    "everything": [
        *("shards=3", "gpu.enabled=true", "gpu.runtimeClassName=nvidia", "persistence.fsync=true"),
        *("tls.secret=certificate", "tls.mutual=true", "persistence.storageClass=fast"),
        *("extraArgs={--max-clients=9}", "monitoring.labels.release=watch", *MONITORING),
    ],
    "followers": ["standby.enabled=true", "replicas=2", "tls.secret=certificate", *MONITORING],
    "etcd": [
        *("standby.enabled=true", "standby.arbiter=etcd://etcd:2379/ads"),
        *("standby.arbiterTls.secret=etcd", "standby.arbiterTls.mutual=true"),
        "standby.antiAffinity=preferred",
    ],
    "bare": [
        *("auth.enabled=false", "insecure=true"),
        *("persistence.enabled=false", "disruptionBudget.enabled=false"),
    ],
}


@pytest.fixture(scope="module")
def kubernetes(arbiters):
    """With the namespace `ml`, under the restricted pod security standard."""
    kubernetes = arbiters("kubernetes")
    metadata = {"name": "ml", "labels": {"pod-security.kubernetes.io/warn": "restricted"}}
    kubernetes.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    for kind in ("ServiceMonitor", "PrometheusRule"):
        kubernetes.create(_definition(kind))
        path = f"apis/monitoring.coreos.com/v1/{kind.lower()}s"
        eventually(lambda path=path: kubernetes.call(path), kind)
    return kubernetes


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

    kubernetes.helm("ml", "install", "live", CHART)
    first = tokens()
    assert first["token"] != first["read-token"]
    kubernetes.helm("ml", "upgrade", "live", CHART, "--set=threads=4")
    assert tokens() == first
    with pytest.raises(RuntimeError, match="shards is 3, but the rows are spread over 2"):
        kubernetes.helm("ml", "upgrade", "live", CHART, "--set=shards=3")


@pytest.mark.parametrize("trusts", [False, True])
def test_shards_get_the_authority_for_a_move_only_if_asked(trusts):
    objects = render_chart("tls.secret=certificate", f"tls.trustCa={str(trusts).lower()}")
    (shard,) = objects["StatefulSet", "embank"]["spec"]["template"]["spec"]["containers"]
    assert (parse_config(shard["args"], {}).peer_ca is not None) == trusts


def test_options_reach_the_shard_and_the_monitors():
    objects = render_chart(*VARIANTS["everything"])
    (shard,) = objects["StatefulSet", "embank"]["spec"]["template"]["spec"]["containers"]
    config = parse_config(shard["args"], {})
    assert (config.shards, config.device) == (3, "cuda:0")
    assert (config.fsync, config.max_clients) == (True, 9)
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
        ("standby.enabled=true,persistence.enabled=false", "need persistence.enabled"),
        ("replicas=1,persistence.enabled=false", "need persistence.enabled"),
        ("standby.enabled=true,disruptionBudget.maxUnavailable=2", "must be 0 or 1"),
        ("standby.arbiter=file:///tmp/each-pod-has-its-own", "standby/arbiter"),
        ("standby.arbiterTls.secret=etcd", "needs standby.arbiter"),
        ("standby.arbiterTls.mutual=true", "needs standby.arbiterTls.secret"),
        ("standby.failoverAfter=0.01", "failoverAfter"),
        ("maxLag=soon", "maxLag"),
    ],
)
def test_values_that_are_unsafe_or_wrong_are_refused(setting, message):
    with pytest.raises(RuntimeError, match=message):
        render_chart(setting)
