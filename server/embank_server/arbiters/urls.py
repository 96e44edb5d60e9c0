"""From `--arbiter` and its TLS flags to an arbiter. Only the kind that is named is imported."""

import functools
import os
import re
from pathlib import Path

from embank_kernels.errors import InvalidArgument, about
from embank_kernels.spellings import Address, read_address, read_count, read_path, variable
from embank_server.arbiters.base import Arbiter
from embank_server.config import Config

_FORMS = {
    "etcd": "etcd://HOST:PORT,.../PREFIX",
    "kubernetes": "kubernetes://NAMESPACE/PREFIX",
    "file": "file://FOLDER",
}
_ETCD_PORT = 2379
_SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_LONGEST_NAMESPACE, _LONGEST_NAME = 63, 253


def open_arbiter(config: Config) -> Arbiter:
    """The register of `config.shard`, at the arbiter that `--arbiter` names. Nothing is contacted.

    Raises:
        InvalidArgument: The URL or a TLS file is wrong, or a Lease is named outside a pod.
    """
    url = config.arbiter or ""
    scheme, separator, rest = url.partition("://")
    scheme = scheme.lower()
    if scheme != "file" and re.search("[@?#]", url):  # Not quoted, since it may hold a password.
        raise InvalidArgument(
            "--arbiter has @, ? or #, but takes no user, password or options; "
            "etcd is shown --arbiter-cert, and Kubernetes the pod's service account"
        )
    if not separator or scheme not in _FORMS:
        raise InvalidArgument(f"--arbiter is {url!r}, but must be {' or '.join(_FORMS.values())}")
    if scheme != "etcd" and (config.arbiter_ca or config.arbiter_cert or config.arbiter_key):
        raise InvalidArgument(
            f"--arbiter-ca, --arbiter-cert and --arbiter-key are for etcd, but --arbiter is {url!r}"
        )
    if scheme == "file":
        return _open_folder(rest, config.shard)
    place, _, prefix = rest.partition("/")
    prefix = prefix.strip("/")
    if not place or not prefix or not rest.isprintable():
        raise InvalidArgument(
            f"--arbiter is {url!r}, but must be {_FORMS[scheme]}, "
            "with a PREFIX that no other cluster uses"
        )
    if scheme == "etcd":
        return _open_etcd(place, prefix, config)
    return _open_lease(place, f"{prefix}-{config.shard}")


def _open_folder(text: str, shard: int) -> Arbiter:
    from embank_server.arbiters.folder import FolderArbiter

    folder = read_path("the folder of --arbiter", text)
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise InvalidArgument(f"--arbiter names the file {folder}, but must name a folder")
    return FolderArbiter(folder, shard)


def _open_etcd(hosts: str, prefix: str, config: Config) -> Arbiter:
    from embank_server.arbiters.endpoint import Endpoint, tls_context
    from embank_server.arbiters.etcd import EtcdArbiter

    if (config.arbiter or "").count("://") > 1:
        raise InvalidArgument(
            f"--arbiter is {config.arbiter!r}, but must be {_FORMS['etcd']}, "
            "with no scheme before a HOST; --arbiter-ca turns TLS on"
        )
    addresses = [
        read_address("an endpoint of --arbiter", host, _ETCD_PORT) for host in hosts.split(",")
    ]
    if not all(address.port for address in addresses):
        raise InvalidArgument(f"--arbiter is {config.arbiter!r}, but ports must be 1 or more")
    if bool(config.arbiter_cert) != bool(config.arbiter_key):
        raise InvalidArgument("--arbiter-cert and --arbiter-key must be given together")
    if config.arbiter_cert and not config.arbiter_ca:
        raise InvalidArgument("--arbiter-cert needs --arbiter-ca, which turns TLS on")
    tls = None
    if config.arbiter_ca:
        files = (config.arbiter_ca, config.arbiter_cert, config.arbiter_key)
        tls = functools.partial(tls_context, *files)
        try:
            tls()
        except InvalidArgument as error:
            raise about("the TLS files of --arbiter", error) from None
    endpoints = [Endpoint(address, tls) for address in dict.fromkeys(addresses)]
    return EtcdArbiter(endpoints, f"/{prefix}/shard-{config.shard}")


def _open_lease(namespace: str, name: str) -> Arbiter:
    from embank_server.arbiters.endpoint import Endpoint, tls_context
    from embank_server.arbiters.kubernetes import LeaseArbiter

    if len(namespace) > _LONGEST_NAMESPACE or not re.fullmatch(_DNS_LABEL, namespace):
        raise InvalidArgument(
            f"the namespace of --arbiter is {namespace!r}, but must be at most "
            f"{_LONGEST_NAMESPACE} lower-case letters, digits and inner hyphens"
        )
    if len(name) > _LONGEST_NAME or not re.fullmatch(rf"{_DNS_LABEL}(?:\.{_DNS_LABEL})*", name):
        raise InvalidArgument(
            f"--arbiter gives the Lease the name {name!r}, but that must be at most "
            f"{_LONGEST_NAME} lower-case letters, digits, and inner hyphens and dots"
        )
    address = _api_server()
    account = Path(variable("EMBANK_SERVICE_ACCOUNT_DIR") or _SERVICE_ACCOUNT)
    if not os.access(account / "token", os.R_OK):
        raise InvalidArgument(
            f"--arbiter names a Lease, but {account / 'token'} cannot be read; set the pod's "
            "automountServiceAccountToken, or $EMBANK_SERVICE_ACCOUNT_DIR"
        )
    tls = functools.partial(tls_context, account / "ca.crt")
    tls()
    return LeaseArbiter(Endpoint(address, tls), account / "token", namespace, name)


def _api_server() -> Address:
    host = variable("KUBERNETES_SERVICE_HOST")
    if not host:
        raise InvalidArgument(
            "--arbiter names a Lease, but $KUBERNETES_SERVICE_HOST is not set, as it is in a pod; "
            "elsewhere use etcd://"
        )
    port = variable("KUBERNETES_SERVICE_PORT") or "443"
    return Address(host.strip("[]"), read_count("$KUBERNETES_SERVICE_PORT", port, 1, 65_535))
