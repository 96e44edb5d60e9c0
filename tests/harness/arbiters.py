"""Real arbiters on loopback: a folder, an etcd, and a kube-apiserver with RBAC on.

    from tests.harness.arbiters import KINDS, arbiters  # noqa: F401  (a session fixture)

    @pytest.mark.parametrize("kind", KINDS)
    def test_something(arbiters, kind):
        server = arbiters(kind)           # Started at first use, and shared by the whole run.
        place = server.place()            # A fresh prefix, for one cluster.
        Shards(flags=[*place.flags(), ...], env=place.environment())
        place.read(shard=0)               # The record's text, or None.
        place.delete(shard=0)
        with server.stopped():            # Or `server.stop()` and `server.start()`.
            ...

To put a TCP proxy between one member and the arbiter, point it at `server.address`, and give its
port to both `flags(port=...)` and `environment(port=...)`. The folder has no address.
A kube-apiserver takes seconds to start, so cutting such a proxy is quicker than `stopped`.
"""

import base64
import contextlib
import json
import os
import secrets
import shutil
import ssl
import urllib.error
import urllib.request
from unittest import mock

import pytest
import yaml

from embank_server.arbiters import open_arbiter
from embank_server.config import parse_config
from tests.deploy.programs import output, program, running
from tests.harness.loopback import free_port
from tests.harness.waiting import eventually

NETWORKED = ("etcd", "kubernetes")
KINDS = ("file", *NETWORKED)
LEASES = "apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"


@pytest.fixture(scope="session")
def arbiters(tmp_path_factory, pytestconfig):
    """Gives the running server of a kind. Each module that imports this gets the same ones."""
    servers = pytestconfig.stash.setdefault(_SERVERS, {})

    def server(kind):
        if kind not in servers:
            kinds = {"file": Folder, "etcd": Etcd, "kubernetes": Kubernetes}
            servers[kind] = kinds[kind](tmp_path_factory.mktemp(kind))
            pytestconfig.add_cleanup(servers[kind].close)
        servers[kind].start()
        return servers[kind]

    return server


_SERVERS = pytest.StashKey()


class Place:
    """Where the members of one cluster keep their records."""

    def __init__(self, server, prefix):
        self.server, self.prefix = server, prefix

    def flags(self, port=None):
        return self.server.flags(self.prefix, port)

    def environment(self, port=None):
        return self.server.environment(port)

    def open(self, shard=0, port=None):
        """The `Arbiter` that a member with these flags would have."""
        flags = [*self.flags(port), f"--shard={shard}", f"--shards={shard + 1}"]
        with mock.patch.dict(os.environ, self.environment(port)):
            return open_arbiter(parse_config(flags, {}))

    def read(self, shard=0):
        return self.open(shard).read(30).text

    def delete(self, shard=0):
        """As an operator would."""
        self.server.delete(self.prefix, shard)


class _Server:
    address = None

    def place(self):
        return Place(self, f"test-{secrets.token_hex(4)}")

    def environment(self, port):
        return {}

    @contextlib.contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def close(self):
        self.stop()


class Folder(_Server):
    """Members reach it through a link. While it is stopped, that leads to a plain file."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "records").mkdir()
        (folder / "broken").touch()

    def flags(self, prefix, port):
        assert port is None, "a folder has no port"
        return [f"--arbiter=file://{self._folder}/link/{prefix}"]

    def delete(self, prefix, shard):
        markers = self._folder / "records" / prefix / f"shard-{shard}"
        shutil.rmtree(markers.rename(self._folder / "deleted"))

    def start(self):
        self._link("records")

    def stop(self):
        self._link("broken")

    def _link(self, target):
        (self._folder / "next").symlink_to(target)
        (self._folder / "next").replace(self._folder / "link")


class _Process(_Server):
    """`stop` kills it, and `start` brings it back with its data, on the same port."""

    def __init__(self, folder, scheme, tls=None):
        self.folder = folder
        self.port = free_port()
        self.process = None
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"{scheme}://{self.address}"
        self._stack = contextlib.ExitStack()
        https = urllib.request.HTTPSHandler(context=tls)
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https)

    def launch(self):
        self.process = self._stack.enter_context(running(self.command(), self.folder / "log"))

    def start(self):
        if self.process is None:
            self.launch()
            self.wait()

    def wait(self):
        eventually(self.is_ready, f"{self.command()[0]}; see {self.folder}", seconds=180)

    def stop(self):
        self._stack.close()
        self.process = None


class Etcd(_Process):
    """With `certificates`, it speaks TLS and admits only clients that their authority signed."""

    def __init__(self, folder, certificates=None):
        folder.mkdir(exist_ok=True)
        tls = certificates and certificates.context()
        super().__init__(folder, "https" if certificates else "http", tls)
        self._certificates = certificates
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.cluster = [self]  # Set it before `launch`, for a cluster of several.

    def command(self):
        members = ",".join(f"etcd-{each.port}={each.peer_url}" for each in self.cluster)
        command = [
            *(program("etcd"), f"--name=etcd-{self.port}", f"--data-dir={self.folder}/data"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            f"--listen-peer-urls={self.peer_url}",
            *(f"--initial-advertise-peer-urls={self.peer_url}", f"--initial-cluster={members}"),
        ]
        if files := self._certificates:
            command += [f"--cert-file={files.own}", f"--key-file={files.own}"]
            command += [f"--trusted-ca-file={files.ca}", "--client-cert-auth"]
        return command

    def flags(self, prefix, port):
        endpoints = f"127.0.0.1:{port}" if port else ",".join(e.address for e in self.cluster)
        flags = [f"--arbiter=etcd://{endpoints}/{prefix}"]
        if files := self._certificates:
            flags += [f"--arbiter-ca={files.ca}"]
            flags += [f"--arbiter-cert={files.own}", f"--arbiter-key={files.own}"]
        return flags

    def call(self, path, body):
        with self._opener.open(f"{self.url}/v3/{path}", json.dumps(body).encode(), 30) as response:
            return json.load(response)

    def is_ready(self):
        return self.call("kv/range", {"key": "AA=="})

    def delete(self, prefix, shard):
        key = base64.b64encode(f"/{prefix}/shard-{shard}".encode()).decode()
        assert self.call("kv/deleterange", {"key": key})["deleted"] == "1"


class Certificates:
    """An authority, and one file with a key and a certificate for loopback, for either side."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        authority = pytest.importorskip("trustme").CA()
        self.ca, self.own = folder / "ca.pem", folder / "own.pem"
        authority.cert_pem.write_to_path(self.ca)
        issued = authority.issue_cert("127.0.0.1", "::1")
        issued.private_key_and_cert_chain_pem.write_to_path(self.own)

    def context(self):
        context = ssl.create_default_context(cafile=self.ca)
        context.load_cert_chain(self.own)
        return context


class Kubernetes(_Process):
    """Members are a service account that may get, update and create the Leases of `namespace`."""

    namespace = "arbiter"

    def __init__(self, folder):
        self.certificates = Certificates(folder)
        super().__init__(folder, "https", ssl.create_default_context(cafile=self.certificates.ca))
        self._etcd = Etcd(folder / "etcd")
        self._account = None
        (folder / "tokens").write_text("admin,admin,1,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(self.certificates.ca)}
        config = {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": "admin"}}],
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))

    def command(self):
        own = self.certificates.own
        return [
            *(program("kube-apiserver"), f"--etcd-servers={self._etcd.url}"),
            *(f"--secure-port={self.port}", "--bind-address=127.0.0.1"),
            *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *("--service-cluster-ip-range=10.0.0.0/24", "--authorization-mode=RBAC"),
            *(f"--tls-cert-file={own}", f"--tls-private-key-file={own}"),
            *(f"--service-account-key-file={own}", f"--service-account-signing-key-file={own}"),
            *(f"--service-account-issuer={self.url}", f"--token-auth-file={self.folder}/tokens"),
        ]

    def start(self):
        self._etcd.start()
        super().start()
        if self._account is None:
            self._account = self._admit_members()

    def close(self):
        self.stop()
        self._etcd.stop()

    def is_ready(self):
        return self.call("readyz")

    def flags(self, prefix, port):
        return [f"--arbiter=kubernetes://{self.namespace}/{prefix}"]

    def environment(self, port=None, account=None):
        return {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(port or self.port),
            "EMBANK_SERVICE_ACCOUNT_DIR": str(account or self._account),
        }

    def delete(self, prefix, shard):
        self.call(f"{LEASES.format(namespace=self.namespace)}/{prefix}-{shard}", method="DELETE")

    def call(self, path, body=None, method=None):
        """As the administrator. Fails on any warning, those of pod security included."""
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": "Bearer admin", "Content-Type": f"application/{kind}"}
        data = body and json.dumps(body).encode()
        request = urllib.request.Request(f"{self.url}/{path}", data, headers, method=method)
        with self._opener.open(request, timeout=30) as response:
            assert response.headers.get_all("Warning") is None
            return response.read()

    def create(self, thing, namespace=None, dry_run=False):
        """Fails on an unknown field."""
        group = "api/v1" if thing["apiVersion"] == "v1" else f"apis/{thing['apiVersion']}"
        within = f"namespaces/{namespace}/" if namespace else ""
        path = f"{group}/{within}{thing['kind'].lower()}s?fieldValidation=Strict"
        if dry_run:
            path += "&dryRun=All"
        try:
            return json.loads(self.call(path, thing))
        except urllib.error.HTTPError as error:
            pytest.fail(error.read().decode())

    def helm(self, namespace, *arguments):
        kubeconfig = self.folder / "kubeconfig"
        return output("helm", f"--kubeconfig={kubeconfig}", f"--namespace={namespace}", *arguments)

    def account_folder(self, namespace, name):
        """What the kubelet would mount in a pod of this service account."""
        path = f"api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
        answer = json.loads(self.call(path, {"spec": {"expirationSeconds": 86_400}}))
        (folder := self.folder / f"account-{secrets.token_hex(4)}").mkdir()
        (folder / "token").write_text(answer["status"]["token"])
        shutil.copy(self.certificates.ca, folder / "ca.crt")
        return folder

    def may(self, namespace, account, verb, lease):
        """Whether RBAC lets this service account do that. A new Role takes a moment to count."""
        attributes = {"group": "coordination.k8s.io", "resource": "leases", "name": lease}
        spec = {
            "user": f"system:serviceaccount:{namespace}:{account}",
            "resourceAttributes": attributes | {"namespace": namespace, "verb": verb},
        }
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        return self.create(review | {"spec": spec})["status"]["allowed"]

    def _admit_members(self):
        rbac, named = "rbac.authorization.k8s.io", {"metadata": {"name": "member"}}
        rule = {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
        role = {"kind": "Role", "rules": [rule | {"verbs": ["get", "update", "create"]}]}
        binding = {
            "kind": "RoleBinding",
            "roleRef": {"apiGroup": rbac, "kind": "Role", "name": "member"},
            "subjects": [{"kind": "ServiceAccount", "name": "member"}],
        }
        self.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}})
        self.create(named | {"apiVersion": "v1", "kind": "ServiceAccount"}, self.namespace)
        for thing in (role, binding):
            self.create(named | thing | {"apiVersion": f"{rbac}/v1"}, self.namespace)
        eventually(lambda: self.may(self.namespace, "member", "get", "any"), "the Role")
        return self.account_folder(self.namespace, "member")
