"""Runs a container's command and variables as a process, with no container engine.

Two things stand in for what an engine provides: each container has a loopback address of its own
for 0.0.0.0, and a folder of its own for its mounts.
"""

import contextlib
import http.client
import os
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.deploy.programs import DEPLOY, output, running
from tests.harness.loopback import channel_to

POD_INDEX = "metadata.labels['apps.kubernetes.io/pod-index']"


def loopback_hosts(count):
    """Random ones, since the ports are fixed and other runs may be using them."""
    network = f"127.{1 + secrets.randbelow(250)}.{secrets.randbelow(250)}"
    return [f"{network}.{number + 1}" for number in range(count)]


class Container(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    mounts: dict[str, dict[str, bytes]]  # The files in each folder.

    def here(self, host, root, names=()):
        """The command and the environment for this machine. `names` maps host names to others."""
        replacements = {"0.0.0.0": host, **dict(names)}
        for mount, files in self.mounts.items():
            (folder := Path(f"{root}{mount}")).mkdir(parents=True, exist_ok=True)
            replacements[f"{mount}/"] = f"{folder}/"
            for name, content in files.items():
                (folder / name).write_bytes(content)
        pattern = re.compile("|".join(map(re.escape, replacements)))

        def local(text):
            return pattern.sub(lambda match: replacements[match[0]], text)

        environment = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
            "OMP_NUM_THREADS": "1",
            **{name: local(value) for name, value in self.variables.items()},
        }
        return list(map(local, self.command)), environment

    def running(self, host, root, names=()):
        command, environment = self.here(host, root, names)
        return running(command, root / "log", env=environment)


def render_chart(*settings):
    """The release `embank`'s objects, by kind and name."""
    flags = [f"--set={setting}" for setting in settings]
    text = output("helm", "template", "embank", DEPLOY / "chart", "--namespace=ml", *flags)
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}


def pod_container(workload, fields, data):
    """As a kubelet would start it. `data` has the contents of Secrets and ConfigMaps, by name."""
    pod = workload["spec"]["template"]["spec"]
    (container,), variables = pod["containers"], {}
    for source in container.get("envFrom", ()):
        variables |= data[source["configMapRef"]["name"]]
    for variable in container["env"]:
        if field := variable["valueFrom"].get("fieldRef"):
            variables[variable["name"]] = fields[field["fieldPath"]]
        else:
            secret = variable["valueFrom"]["secretKeyRef"]
            variables[variable["name"]] = data[secret["name"]][secret["key"]].decode()
    volumes = {claim["metadata"]["name"]: {} for claim in _claims(workload)}
    for volume in pod.get("volumes", ()):
        volumes[volume["name"]] = data[volume["secret"]["secretName"]] if "secret" in volume else {}
    command = [
        re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], word)
        for word in container["command"] + container["args"]
    ]
    if command[0] == "/bin/sh":
        command = _executed_by(command, variables)
    mounts = {m["mountPath"]: volumes[m["name"]] for m in container.get("volumeMounts", ())}
    return Container(command, variables, mounts)


def passes(probe, host):
    """Whether the container at this address passes a Kubernetes probe."""
    if request := probe.get("httpGet"):
        with contextlib.closing(http.client.HTTPConnection(host, request["port"], 30)) as client:
            client.request("GET", request["path"])
            return client.getresponse().status == 200
    with channel_to(f"{host}:{probe['grpc']['port']}") as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        answer = check.future(health_pb2.HealthCheckRequest(), timeout=5)
        return not answer.exception() and answer.result().status == answer.result().SERVING


def _executed_by(shell, variables):
    """The `embank-server` command that this shell ends in, so that tests can replace its hosts."""
    with tempfile.TemporaryDirectory() as folder:
        (stub := Path(folder, "embank-server")).write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
        stub.chmod(0o755)
        text = subprocess.check_output(shell, env=variables | {"PATH": folder}, text=True)
    return ["embank-server", *text.splitlines()]


def _claims(workload):
    return workload["spec"].get("volumeClaimTemplates", ())
