"""Runs a Helm release: Kubernetes' controller manages the pods, and processes stand in for them.

No pod is bound to a node, so the API server deletes one at once. Its successor starts only when the
old process has ended, as under a real kubelet. A pod's folder outlasts it, as its volume would.
"""

import base64
import contextlib
import json
import secrets
import subprocess
import urllib.error
from http import HTTPStatus
from typing import NamedTuple

from tests.deploy.containers import POD_INDEX, loopback_hosts, passes, pod_container
from tests.deploy.programs import DEPLOY, program, running
from tests.harness.waiting import eventually

_NAMES = ("embank-0", "embank-1", "embank-replica-0")
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


class _Running(NamedTuple):
    uid: str
    process: subprocess.Popen
    container: dict


class Kubelet:
    """For the release `embank`, with one shard and at most one replica, in a new namespace."""

    def __init__(self, kubernetes, folder, stack):
        self._kubernetes, self.folder, self._stack = kubernetes, folder, stack
        self.namespace = f"pods-{secrets.token_hex(4)}"
        self.hosts = dict(zip(_NAMES, loopback_hosts(len(_NAMES)), strict=True))
        self._names = {f"{n}.embank.{self.namespace}.svc": host for n, host in self.hosts.items()}
        self._core = f"api/v1/namespaces/{self.namespace}"
        self._workloads = f"apis/apps/v1/namespaces/{self.namespace}/statefulsets"
        self.running = {}
        self.stops = []  # Each pod that was told to stop, with the others that were ready then.
        self._stopping = set()
        kubernetes.create(_object("Namespace", self.namespace))
        kubernetes.create(_object("ServiceAccount", "default"), self.namespace)
        controller = [
            *(program("kube-controller-manager"), f"--kubeconfig={kubernetes.folder}/kubeconfig"),
            *("--leader-elect=false", "--secure-port=0", "--controllers=statefulset,disruption"),
        ]
        stack.enter_context(running(controller, folder / "controller.log"))

    def add_secret(self, name, files):
        data = {key: base64.b64encode(content).decode() for key, content in files.items()}
        self._kubernetes.create(_object("Secret", name) | {"data": data}, self.namespace)

    def secrets(self):
        return {
            secret["metadata"]["name"]: {k: base64.b64decode(v) for k, v in secret["data"].items()}
            for secret in self._list(f"{self._core}/secrets")
        }

    def addresses(self, config_map):
        data = json.loads(self._kubernetes.call(f"{self._core}/configmaps/{config_map}"))["data"]
        listed = [address.split(":") for address in data["EMBANK_ADDRESSES"].split(",")]
        return [f"{self._names[name]}:{port}" for name, port in listed]

    def roll_out(self, *settings, chart=DEPLOY / "chart"):
        """Installs or upgrades, on top of the earlier settings."""
        flags = ["--install", "--reuse-values", "--force-conflicts"]
        flags += [f"--set={setting}" for setting in ("shards=1", *settings)]
        self._kubernetes.helm(self.namespace, "upgrade", "embank", chart, *flags)
        self.settle()

    def roll_back(self, revision):
        self._kubernetes.helm(self.namespace, "rollback", "embank", revision)
        self.settle()

    def account_of_members(self):
        members = json.loads(self._kubernetes.call(f"{self._workloads}/embank"))
        return members["spec"]["template"]["spec"].get("serviceAccountName", "default")

    def patch_members(self, patch):
        self._kubernetes.call(f"{self._workloads}/embank", patch, "PATCH")

    def evict(self, name):
        """As a drain would. Whether the disruption budgets allowed it."""
        eviction = _object("Eviction", name) | {"apiVersion": "policy/v1"}
        try:
            self._kubernetes.call(f"{self._core}/pods/{name}/eviction", eviction)
        except urllib.error.HTTPError as error:
            if error.code != HTTPStatus.TOO_MANY_REQUESTS:
                raise
            return False
        return True

    def settle(self):
        """Runs pods until each is current and ready."""
        eventually(self._is_settled, f"the pods; see {self.folder}", seconds=50)

    def passes(self, name, probe):
        return passes(self.running[name].container[probe], self.hosts[name])

    def _is_settled(self):
        workloads = self._list(self._workloads)
        pods = {pod["metadata"]["name"]: pod for pod in self._list(f"{self._core}/pods")}
        ready = [self._tend(name, pods.get(name)) for name in sorted({*pods, *self.running})]
        return all(ready) and all(map(_is_rolled_out, workloads))

    def _tend(self, name, pod):
        """Whether it is ready."""
        if old := self.running.get(name):
            is_deleted = not pod or pod["metadata"]["uid"] != old.uid
            if old.process.poll() is not None:
                assert old.process.returncode <= 0, (self.folder / name / "log").read_text()
                del self.running[name]
                self._stopping.discard(name)
            elif is_deleted:
                self._stop(name)
                return False
        if not pod:
            return False
        if name not in self.running:
            self.running[name] = self._start(name, pod)
        is_ready = self.passes(name, "readinessProbe")
        condition = {"type": "Ready", "status": str(is_ready)}
        # The uid keeps a late report from reaching the pod's successor.
        patch = {
            "metadata": {"uid": pod["metadata"]["uid"]},
            "status": {"phase": "Running", "conditions": [condition]},
        }
        with contextlib.suppress(urllib.error.HTTPError):
            self._kubernetes.call(f"{self._core}/pods/{name}/status", patch, "PATCH")
        return is_ready

    def _start(self, name, pod):
        index = pod["metadata"]["labels"]["apps.kubernetes.io/pod-index"]
        container = pod_container({"spec": {"template": pod}}, {POD_INDEX: index}, self.secrets())
        if pod["spec"]["automountServiceAccountToken"]:
            account = pod["spec"]["serviceAccountName"]
            folder = self._kubernetes.account_folder(self.namespace, account)
            container.mounts[_ACCOUNT] = {file.name: file.read_bytes() for file in folder.iterdir()}
            container.variables.update(self._kubernetes.environment(account=f"{_ACCOUNT}/"))
        process = container.running(self.hosts[name], self.folder / name, self._names)
        (spec,) = pod["spec"]["containers"]
        return _Running(pod["metadata"]["uid"], self._stack.enter_context(process), spec)

    def _stop(self, name):
        if name not in self._stopping:
            self._stopping.add(name)
            others = self.running.keys() - self._stopping
            self.stops.append((name, {n for n in others if self.passes(n, "readinessProbe")}))
            self.running[name].process.terminate()

    def _list(self, path):
        return json.loads(self._kubernetes.call(path))["items"]


def _is_rolled_out(workload):
    status, wanted = workload["status"], workload["spec"]["replicas"]
    return (
        status.get("observedGeneration") == workload["metadata"]["generation"]
        and status.get("updatedReplicas", 0) == status.get("readyReplicas", 0) == wanted
    )


def _object(kind, name):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}
