"""What the chart renders for standbys and replicas, and what a real kube-apiserver makes of it."""

import json
import secrets

import pytest

from embank_kernels.errors import Unavailable
from embank_server.arbiters import open_arbiter
from embank_server.config import Config, parse_config
from tests.deploy.containers import POD_INDEX, pod_container, render_chart
from tests.deploy.programs import DEPLOY
from tests.harness.arbiters import LEASES
from tests.harness.waiting import eventually

CHART = DEPLOY / "chart"
PATIENCE = 30


def configs(objects, name):
    """Those of a StatefulSet's pods, by address."""
    workload, data = objects["StatefulSet", name], {"embank-tokens": {}, "etcd": {}}
    found = {}
    for index in range(workload["spec"]["replicas"]):
        container = pod_container(workload, {POD_INDEX: str(index)}, data)
        config = parse_config(container.command[1:], container.variables)
        assert str(config.advertise) == f"{name}-{index}.embank.ml.svc:7070"
        found[str(config.advertise)] = config
    return found


def listed(objects, name):
    return objects["ConfigMap", name]["data"]["EMBANK_ADDRESSES"].split(",")


def selects(selector, workload):
    labels = workload["spec"]["template"]["metadata"]["labels"]
    return selector["matchLabels"].items() <= labels.items() and all(
        {"NotIn": labels.get(term["key"]) not in term["values"]}[term["operator"]]
        for term in selector.get("matchExpressions", ())
    )


def test_members_name_each_other_and_each_replica_names_both():
    settings = "standby.alone=wait", "standby.failoverAfter=2.5", "maxLag=9"
    objects = render_chart("shards=3", "standby.enabled=true", "replicas=2", *settings)
    members, replicas = configs(objects, "embank"), configs(objects, "embank-replica")
    assert [config.shard for config in members.values()] == [0, 1, 2, 0, 1, 2]
    assert listed(objects, "embank-addresses") == list(members)
    for config in members.values():
        peer = members[str(config.peer)]
        assert peer is not config
        assert (peer.shard, peer.peer) == (config.shard, config.advertise)
        assert (config.arbiter, config.alone) == ("kubernetes://ml/embank", "wait")
        assert config.failover_after == 2.5
    for config in replicas.values():
        own = [member.advertise for member in members.values() if member.shard == config.shard]
        assert (list(config.replica_of), config.max_lag, config.arbiter) == (own, 9, None)
    sets = [listed(objects, f"embank-replica-addresses-{number}") for number in range(2)]
    assert sets[0] + sets[1] == list(replicas)
    assert [[replicas[address].shard for address in each] for each in sets] == [[0, 1, 2]] * 2


def test_replicas_leave_the_shards_pods_as_they_were():
    objects = render_chart("replicas=1")
    assert objects["StatefulSet", "embank"] == render_chart()["StatefulSet", "embank"]
    followed = [str(*config.replica_of) for config in configs(objects, "embank-replica").values()]
    assert followed == listed(objects, "embank-addresses")


def test_etcd_gets_its_files_and_needs_no_service_account():
    url = "etcd://a:2379,b:2379/ads"
    objects = render_chart(
        *("standby.enabled=true", "standby.arbiter=" + url.replace(",", r"\,")),
        *("standby.arbiterTls.secret=etcd", "standby.arbiterTls.mutual=true"),
    )
    pod = objects["StatefulSet", "embank"]["spec"]["template"]["spec"]
    mounts = {mount["name"]: mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}
    for config in configs(objects, "embank").values():
        files = [config.arbiter_ca, config.arbiter_cert, config.arbiter_key]
        expected = [f"{mounts['arbiter']}/{name}" for name in ("ca.crt", "tls.crt", "tls.key")]
        assert (config.arbiter, list(map(str, files))) == (url, expected)
    assert pod["automountServiceAccountToken"] is False
    assert not {kind for kind, _ in objects} & {"Lease", "Role", "ServiceAccount"}


def test_members_keep_apart_and_have_a_budget_of_their_own():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    objects = render_chart(
        *("standby.enabled=true", "replicas=1"),
        f"affinity.podAntiAffinity.{required}[0].topologyKey=the-users",
    )
    members, replicas = objects["StatefulSet", "embank"], objects["StatefulSet", "embank-replica"]
    users, own = members["spec"]["template"]["spec"]["affinity"]["podAntiAffinity"][required]
    assert (users["topologyKey"], own["topologyKey"]) == ("the-users", "kubernetes.io/hostname")
    budget = objects["PodDisruptionBudget", "embank"]["spec"]
    assert budget["maxUnavailable"] == 1
    for selector in (own["labelSelector"], budget["selector"]):
        assert selects(selector, members)
        assert not selects(selector, replicas)
    assert not selects(
        objects["PodDisruptionBudget", "embank-replica"]["spec"]["selector"], members
    )
    assert selects({"matchLabels": objects["Service", "embank"]["spec"]["selector"]}, replicas)


class Installed:
    """The release `ads`, of two shards with standbys, in a namespace of its own."""

    def __init__(self, kubernetes, monkeypatch):
        self.kubernetes, self.namespace = kubernetes, f"chart-{secrets.token_hex(4)}"
        self.leases = LEASES.format(namespace=self.namespace)
        self.helm("install", "ads", CHART, "--create-namespace", "--set=standby.enabled=true")
        eventually(lambda: self.may("get", "ads-0"), "the Role")
        account = kubernetes.account_folder(self.namespace, "ads")
        for name, value in kubernetes.environment(account=account).items():
            monkeypatch.setenv(name, value)

    def helm(self, *arguments):
        return self.kubernetes.helm(self.namespace, *arguments)

    def may(self, verb, lease):
        return self.kubernetes.may(self.namespace, "ads", verb, lease)

    def arbiter(self, shard):
        return open_arbiter(Config(arbiter=f"kubernetes://{self.namespace}/ads", shard=shard))

    def lease_names(self):
        leases = json.loads(self.kubernetes.call(self.leases))["items"]
        return [lease["metadata"]["name"] for lease in leases]


@pytest.fixture
def release(arbiters, monkeypatch):
    return Installed(arbiters("kubernetes"), monkeypatch)


def test_the_role_covers_its_own_leases_alone_and_restores_a_deleted_one(release):
    assert release.lease_names() == ["ads-0", "ads-1"]
    assert release.arbiter(0).swap("", "first", PATIENCE)
    release.kubernetes.call(f"{release.leases}/ads-0", method="DELETE")
    assert release.arbiter(0).swap("", "second", PATIENCE)
    with pytest.raises(Unavailable, match="HTTP 403"):
        release.arbiter(2).read(PATIENCE)
    # A POST and a listing are authorized without a name.
    forbidden = [("create", ""), ("list", ""), ("update", "other"), ("delete", "ads-0")]
    assert not any(release.may(verb, lease) for verb, lease in forbidden)

    release.helm("upgrade", "ads", CHART, "--reuse-values", "--set=threads=3")
    assert release.arbiter(0).read(PATIENCE).text == "second"
    release.helm("uninstall", "ads")
    assert release.lease_names() == []


@pytest.mark.parametrize("server_side", ["true", "false"])
def test_upgrades_and_rollbacks_keep_the_record_and_its_version(release, server_side):
    arbiter = release.arbiter(1)
    assert arbiter.swap("", "kept", PATIENCE)
    entry = arbiter.read(PATIENCE)
    flag = f"--server-side={server_side}"
    release.helm("upgrade", "ads", CHART, "--reuse-values", "--set=replicas=1", flag)
    release.helm("rollback", "ads", flag)
    assert arbiter.read(PATIENCE) == entry


def test_running_members_keep_their_arbiter_until_the_operator_says_otherwise(release):
    for change in ("standby.enabled=false", "standby.arbiter=etcd://etcd/ads"):
        with pytest.raises(RuntimeError, match="pushes could be lost"):
            release.helm("upgrade", "ads", CHART, "--reuse-values", f"--set={change}")
    path = f"apis/apps/v1/namespaces/{release.namespace}/statefulsets/ads"
    release.kubernetes.call(path, {"metadata": {"annotations": {"embank/arbiter": None}}}, "PATCH")
    release.helm("upgrade", "ads", CHART, "--reuse-values", "--set=standby.enabled=false")
    assert release.lease_names() == []
