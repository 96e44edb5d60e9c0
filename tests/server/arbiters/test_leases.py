"""What others do to a Lease between a member's calls, and the service account."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from embank_kernels.errors import Unavailable
from embank_server.arbiters import Entry, open_arbiter
from embank_server.config import Config
from tests.harness.arbiters import LEASES
from tests.server.arbiters.relays import relaying, serving

PATIENCE = 30


@pytest.fixture
def place(arbiters):
    return arbiters("kubernetes").place()


def path_of(place):
    return f"{LEASES.format(namespace=place.server.namespace)}/{place.prefix}-0"


def create_lease(place):
    metadata = {"name": f"{place.prefix}-0", "annotations": {"owner": "helm"}}
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
    place.server.create(lease, place.server.namespace)


def relabel(place):
    place.server.call(path_of(place), {"metadata": {"labels": {"version": "2"}}}, "PATCH")


def swap_around(place, version, interference):
    """Swaps, with `interference` between the swap's read of the Lease and its update."""
    arbiter, pending = place.open(), [interference]
    call = arbiter._call

    def late(method, *arguments):
        if method == "PUT" and pending:
            pending.pop()()
        return call(method, *arguments)

    arbiter._call = late
    stored = arbiter.swap(version, "late", PATIENCE)
    assert not pending
    return stored


def version_of_a_record(place):
    assert place.open().swap("", "first", PATIENCE)
    return place.open().read(PATIENCE).version


def opened(monkeypatch, place, **variables):
    for name, value in (place.environment() | variables).items():
        monkeypatch.setenv(name, str(value))
    return open_arbiter(Config(arbiter=f"kubernetes://{place.server.namespace}/{place.prefix}"))


def test_a_lease_without_the_annotation_has_no_record_and_keeps_its_own(place):
    create_lease(place)
    assert place.open().read(PATIENCE) == Entry("", None)
    assert place.open().swap("", "first", PATIENCE)
    annotations = json.loads(place.server.call(path_of(place)))["metadata"]["annotations"]
    assert (annotations["owner"], annotations["embank/record"]) == ("helm", "first")


def test_a_new_label_keeps_the_version_and_fails_no_swap(place):
    version = version_of_a_record(place)
    assert swap_around(place, version, lambda: relabel(place)) is True
    assert json.loads(place.server.call(path_of(place)))["metadata"]["labels"] == {"version": "2"}


def test_a_late_update_does_not_bring_back_a_deleted_lease(place):
    assert swap_around(place, version_of_a_record(place), place.delete) is False
    assert place.read() is None


def test_a_late_update_loses_to_an_equal_rewrite(place):
    version = version_of_a_record(place)
    assert not swap_around(place, version, lambda: place.open().swap(version, "first", PATIENCE))
    assert place.read() == "first"


def test_a_late_creation_loses_to_a_record_but_not_to_an_empty_lease(place):
    assert swap_around(place, "", lambda: version_of_a_record(place)) is False
    assert place.read() == "first"
    place.delete()
    assert swap_around(place, "", lambda: create_lease(place)) is True


def test_the_token_is_read_again_and_never_shown(place, monkeypatch, tmp_path):
    account = Path(place.environment()["EMBANK_SERVICE_ACCOUNT_DIR"])
    copy = shutil.copytree(account, tmp_path / "account")
    arbiter = opened(monkeypatch, place, EMBANK_SERVICE_ACCOUNT_DIR=copy)
    assert arbiter.read(PATIENCE).text is None
    for token, message in [("expired-secret", "is not accepted"), ("two\nsecrets", "one line")]:
        (copy / "token").write_text(token)
        with pytest.raises(Unavailable, match=message) as failure:
            arbiter.read(PATIENCE)
        assert "secret" not in str(failure.value)
    shutil.copy(account / "token", copy)
    assert arbiter.swap("", "stored", PATIENCE)


def test_an_account_without_the_role_is_told_what_it_needs(place, monkeypatch):
    server = place.server
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": place.prefix}}
    server.create(account, server.namespace)
    folder = server.account_folder(server.namespace, place.prefix)
    arbiter = opened(monkeypatch, place, EMBANK_SERVICE_ACCOUNT_DIR=folder)
    with pytest.raises(Unavailable, match=f"get, update and create on the Lease {place.prefix}-0"):
        arbiter.read(PATIENCE)


def test_the_api_server_may_have_an_ipv6_address(place, monkeypatch):
    with contextlib.ExitStack() as stack:
        try:
            relay = stack.enter_context(serving(relaying(place.server.port), "::1"))
        except OSError:
            pytest.skip("needs IPv6")
        variables = {"KUBERNETES_SERVICE_HOST": "::1", "KUBERNETES_SERVICE_PORT": relay.port}
        assert opened(monkeypatch, place, **variables).swap("", "stored", PATIENCE)
    assert place.read() == "stored"
