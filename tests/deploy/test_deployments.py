"""Shards and trainers started with what the chart, the compose file and the Job render."""

import base64
import contextlib
import json
import os
import re
import subprocess

import numpy as np
import pytest
import trustme
import yaml

import embank
from embank.cli.scrape import scrape
from embank_server.config import parse_config
from embank_server.rpc.auth import check_exposure
from tests.deploy.containers import (
    POD_INDEX,
    Container,
    loopback_hosts,
    passes,
    pod_container,
    render_chart,
)
from tests.deploy.programs import DEPLOY, output
from tests.harness.loopback import free_port
from tests.harness.waiting import eventually

JOB_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"


def checked_config(container):
    """On loopback a shard would start without authentication, so check the flags as rendered."""
    config = parse_config(container.command[1:], container.variables)
    check_exposure(config)
    return config


def train(client):
    """Ten steps of SGD that each halve the distance from 0 to 1."""
    first, rule = embank.init.Constant(0.0), embank.optim.SGD(lr=0.5)
    table = client.create_table("t", rows=16, dim=2, optimizer=rule, init=first)
    for _ in range(10):
        bags = table.embedding_bag(np.arange(16)[:, None])
        client.push(bags.gradient(bags.values - 1))


def check_trained(client):
    np.testing.assert_array_equal(client.table("t").read(np.arange(16)), 1 - 0.5**10)


class Release:
    """The chart's pods, as processes."""

    def __init__(self, root, stack, hosts, *settings, secrets=()):
        self._root, self._stack, self.hosts = root, stack, hosts
        objects = render_chart(*settings)
        self._workload = objects["StatefulSet", "embank"]
        tokens = objects["Secret", "embank-tokens"]["data"]
        self.data = {
            "embank-tokens": {key: base64.b64decode(text) for key, text in tokens.items()},
            "embank-addresses": objects["ConfigMap", "embank-addresses"]["data"],
            **dict(secrets),
        }
        self.names = {f"embank-{n}.embank.ml.svc": host for n, host in enumerate(hosts)}
        listed = self.data["embank-addresses"]["EMBANK_ADDRESSES"].split(",")
        self.addresses = [f"{self.names[a.split(':')[0]]}:{a.split(':')[1]}" for a in listed]
        self.pods = [self.start(shard) for shard in range(self._workload["spec"]["replicas"])]

    def start(self, shard):
        container = pod_container(self._workload, {POD_INDEX: str(shard)}, self.data)
        assert checked_config(container).shard == shard
        return self._stack.enter_context(container.running(self.hosts[shard], self.folder(shard)))

    def folder(self, shard):
        return self._root / f"shard-{shard}"

    def token(self, key):
        return self.data["embank-tokens"][key].decode()

    def passes_probes(self, shard):
        (container,) = self._workload["spec"]["template"]["spec"]["containers"]
        probes = "startupProbe", "readinessProbe", "livenessProbe"
        return all(passes(container[probe], self.hosts[shard]) for probe in probes)


def test_the_charts_shards_train_under_mutual_tls_and_come_back_after_sigterm(tmp_path):
    hosts, authority = loopback_hosts(2), trustme.CA()
    server, trainer = authority.issue_cert(*hosts), authority.issue_cert("trainer")
    files = {
        "tls.crt": server.cert_chain_pems[0].bytes(),
        "tls.key": server.private_key_pem.bytes(),
        "ca.crt": authority.cert_pem.bytes(),
    }
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    trainer.private_key_and_cert_chain_pem.write_to_path(own := tmp_path / "trainer.pem")
    tls, settings = embank.TLS(ca, own, own), ("tls.secret=certificate", "tls.mutual=true")

    with contextlib.ExitStack() as stack:
        release = Release(tmp_path, stack, hosts, *settings, secrets={"certificate": files})
        eventually(lambda: all(map(release.passes_probes, range(2))), "the probes")
        with embank.connect(release.addresses, token=release.token("token"), tls=tls) as client:
            train(client)
        with pytest.raises(embank.Unauthenticated):
            embank.connect(release.addresses, tls=tls)

        release.pods[1].terminate()
        assert release.pods[1].wait(60) == 0
        release.start(1)
        eventually(lambda: release.passes_probes(1), "the probes after a restart")
        seen = scrape(f"http://{hosts[1]}:9470/metrics")
        assert seen.total("embank_table_rows") == 8
        assert seen.total("embank_recovery_duration_seconds") > 0
        read_token = release.token("read-token")
        with embank.connect(release.addresses, token=read_token, tls=tls) as reader:
            check_trained(reader)

    log = (release.folder(1) / "log").read_text()
    events = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert any(event["message"].startswith('created table "t"') for event in events)
    assert release.token("token") not in log


def test_the_example_job_trains_on_the_charts_shards(tmp_path):
    _, job = yaml.safe_load_all((DEPLOY / "trainer" / "job.yaml").read_text())
    with contextlib.ExitStack() as stack:
        release = Release(tmp_path, stack, loopback_hosts(1), "shards=1")
        names = release.names | {"trainer-0.trainer": "127.0.0.1", "29500": str(free_port())}
        trainers = []
        for rank in range(job["spec"]["completions"]):
            container = pod_container(job, {JOB_INDEX: str(rank)}, release.data)
            container.mounts["/app"] = {"train.py": (DEPLOY / "trainer" / "train.py").read_bytes()}
            container.variables["GLOO_SOCKET_IFNAME"] = "lo"
            process = stack.enter_context(container.running("", tmp_path / str(rank), names))
            stack.callback(process.wait, 60)
            stack.callback(process.terminate)  # Killed, torchrun would leave its worker running.
            trainers.append(process)
        for rank, process in enumerate(trainers):
            status, log = process.wait(200), (tmp_path / str(rank) / "log").read_text()
            assert status == 0, log
            assert float(re.search(rf"rank {rank}: loss (\S+)", log)[1]) < 0.3  # Chance is 0.69.


def test_the_compose_files_shards_become_healthy_and_train(tmp_path):
    environment = os.environ | {"EMBANK_TOKEN": "a-token"}
    flags = "--file", DEPLOY / "compose.yaml", "config", "--format=json"
    compose = json.loads(output("docker-compose", *flags, env=environment))
    entrypoint = json.loads(re.search("ENTRYPOINT (.*)", (DEPLOY / "Dockerfile").read_text())[1])
    secrets = {
        name: environment[secret["environment"]].encode()
        for name, secret in compose["secrets"].items()
    }
    for service in compose["services"].values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(os.path.exists(v["source"]) for v in service["volumes"] if v["type"] == "bind")

    (host,) = loopback_hosts(1)
    addresses, targets, checks = [], [], []
    with contextlib.ExitStack() as stack:
        for name in ("shard-0", "shard-1"):
            service = compose["services"][name]
            mounts = {volume["target"]: {} for volume in service["volumes"]}
            mounts["/run/secrets"] = {s["source"]: secrets[s["source"]] for s in service["secrets"]}
            container = Container(entrypoint, service["environment"], mounts)
            config = checked_config(container)
            ports = [config.listen.port, config.metrics_listen.port]
            assert [port["target"] for port in service["ports"]] == ports
            addresses.append(f"{host}:{ports[0]}")
            targets.append(f"{name}:{ports[1]}")
            stack.enter_context(container.running(host, tmp_path / name))
            check = container._replace(command=service["healthcheck"]["test"][1:])
            checks.append(check.here(host, tmp_path / name, {"127.0.0.1": host}))
        with embank.connect(addresses, token="a-token") as client:
            train(client)
            check_trained(client)
        assert [subprocess.run(command, env=env).returncode for command, env in checks] == [0, 0]
    command, env = checks[0]
    assert subprocess.run(command, env=env, capture_output=True).returncode == 1

    scraped = yaml.safe_load((DEPLOY / "compose" / "prometheus.yml").read_text())
    assert scraped["scrape_configs"][0]["static_configs"][0]["targets"] == targets
