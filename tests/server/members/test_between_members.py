"""Tokens and TLS between members."""

import grpc
import pytest

import embank
from embank_protos.v1 import members_pb2
from tests.harness.counter import COUNTER, IDS, ONES
from tests.harness.loopback import channel_to
from tests.harness.processes import Shards
from tests.harness.waiting import eventually
from tests.server.members.counting import count_of

trustme = pytest.importorskip("trustme")

METHODS = [
    method.name for method in members_pb2.DESCRIPTOR.services_by_name["MemberService"].methods
]


@pytest.fixture
def secrets(tmp_path):
    folder = tmp_path / "secrets"
    folder.mkdir()
    for name in ("writer", "reader"):
        (folder / name).write_text(f"{name}-secret\n")
    for prefix in ("", "other-"):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / f"{prefix}ca")
        issued = authority.issue_cert("127.0.0.1", "shards.test")
        issued.cert_chain_pems[0].write_to_path(folder / f"{prefix}crt")
        issued.private_key_pem.write_to_path(folder / f"{prefix}key")
    return folder


def tls_flags(secrets, prefix=""):
    pair = [f"--tls-cert={secrets}/{prefix}crt", f"--tls-key={secrets}/{prefix}key"]
    return [*pair, f"--tls-client-ca={secrets}/ca"]


def token_flags(secrets):
    return [f"--token-file={secrets}/writer", f"--read-token-file={secrets}/reader"]


def test_only_the_write_token_may_follow_as_a_standby(secrets, tmp_path):
    def status_of(method, token):
        metadata = [("authorization", f"Bearer {token}-secret")] if token else []
        call = channel.stream_stream(f"/embank.v1.MemberService/{method}")
        try:
            list(call(iter([b""]), metadata=metadata, timeout=60))
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    flags = [*token_flags(secrets), f"--data-dir={tmp_path}/data"]
    with Shards(1, flags) as shards, channel_to(shards.addresses[0]) as channel:
        assert {status_of(method, None) for method in METHODS} == {"UNAUTHENTICATED"}
        assert {status_of(method, "writer") for method in METHODS} == {"OK", "INVALID_ARGUMENT"}
        allowed = [name for name in METHODS if status_of(name, "reader") != "PERMISSION_DENIED"]
        assert allowed == ["Greet", "Replicate"]


def test_a_failover_with_tokens_and_mutual_tls(make_pair, secrets):
    pair = make_pair(flags=[*token_flags(secrets), *tls_flags(secrets), "--peer-name=shards.test"])
    pair.start()
    replica = pair.add_replica(f"--token-file={secrets}/reader", *tls_flags(secrets))
    stranger = pair.add_replica(f"--token-file={secrets}/reader", *tls_flags(secrets, "other-"))
    tls = embank.TLS(ca=secrets / "ca", cert=secrets / "crt", key=secrets / "key")
    table = pair.connect(token="writer-secret", tls=tls).create_table("counter", **COUNTER)
    table.push(IDS, ONES)
    eventually(
        lambda: all(one.metric("embank_standby_in_sync") for one in pair.members), pair.events
    )
    next(member for member in pair.members if member.metric("embank_leader")).lose()
    table.push(IDS, ONES)
    assert count_of(table) == 2
    reader = pair.connect([replica], token="reader-secret", tls=tls)
    eventually(lambda: count_of(reader.table("counter")) == 2, pair.events)
    eventually(lambda: "finds no leader" in stranger.events(), pair.events)
    assert stranger.metric("embank_log_written_bytes_total") == 0
    assert "secret" not in pair.events()
