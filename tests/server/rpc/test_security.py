"""Tokens, TLS, and the refusal to listen in the open."""

import subprocess
import sys

import grpc
import numpy as np
import pytest

import embank
from embank_protos.v1 import shard_pb2
from embank_server.config import parse_config
from embank_server.rpc.auth import check_exposure
from tests.harness.loopback import channel_to, free_port
from tests.harness.processes import Shards, metric

trustme = pytest.importorskip("trustme")
health_pb2 = pytest.importorskip("grpc_health.v1.health_pb2")

WRITER, READER = "writer-secret", "reader-secret"
METHODS = list(shard_pb2.DESCRIPTOR.services_by_name["ShardService"].methods)
SGD = embank.optim.SGD(lr=1.0)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "writer").write_text(f"\ufeff{WRITER}\r\n", encoding="utf-8")  # As Notepad saves it.
    (folder / "reader").write_text(f"{READER}\n")
    for prefix in ("", "other-"):
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / f"{prefix}ca")
        for name, host in (("shard", "127.0.0.1"), ("client", "trainer")):
            issued = authority.issue_cert(host)
            issued.cert_chain_pems[0].write_to_path(folder / f"{prefix}{name}.crt")
            issued.private_key_pem.write_to_path(folder / f"{prefix}{name}.key")
    return folder


@pytest.fixture(scope="module")
def guarded(files):
    flags = [f"--token-file={files / 'writer'}", f"--read-token-file={files / 'reader'}"]
    with Shards(1, flags) as shards:
        yield shards


@pytest.fixture(scope="module")
def mutual(files):
    health = f"127.0.0.1:{free_port()}"
    flags = [f"--tls-cert={files / 'shard.crt'}", f"--tls-key={files / 'shard.key'}"]
    flags += [f"--tls-client-ca={files / 'ca'}", f"--health-listen={health}"]
    with Shards(1, flags) as shards:
        shards.health = health
        yield shards


def status_of(address, path, token=None):
    """Of one empty request. On the wire, a stream of one message is also a unary call."""
    metadata = [("authorization", f"Bearer {token}")] if token else []
    with channel_to(address) as channel:
        try:
            list(channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=60))
        except grpc.RpcError as error:
            return error.code().name
    return "OK"


def is_healthy(address):
    with channel_to(address) as channel:
        answer = channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)
    return health_pb2.HealthCheckResponse.FromString(answer).status == 1


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_every_rpc_needs_a_token_and_changes_need_the_writers(guarded, method):
    address, path = guarded.addresses[0], f"/embank.v1.ShardService/{method.name}"
    for token in (None, "wrong", WRITER[:-1], WRITER + "x"):
        assert status_of(address, path, token) == "UNAUTHENTICATED"
    # An empty change or softmax is invalid, which a stream reports in its answer.
    admitted = "INVALID_ARGUMENT" if method.name in ("Change", "Softmax") else "OK"
    changes = method.input_type.name == "ChangeRequest"
    assert status_of(address, path, READER) == ("PERMISSION_DENIED" if changes else admitted)
    assert status_of(address, path, WRITER) == admitted


def test_health_needs_no_token_and_reflection_does(guarded):
    assert is_healthy(guarded.addresses[0])
    path = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
    assert status_of(guarded.addresses[0], path) == "UNAUTHENTICATED"
    assert status_of(guarded.addresses[0], path, READER) == "OK"


def test_a_reader_looks_up_and_changes_nothing(guarded, monkeypatch):
    monkeypatch.setenv("EMBANK_TOKEN", WRITER)
    with embank.connect(guarded.addresses, token=READER) as reader:
        with embank.connect(guarded.addresses) as writer:
            rows = writer.create_table("t", rows=4, dim=2, optimizer=SGD).read([1])
        table = reader.table("t")
        with pytest.raises(embank.PermissionDenied, match="may only read"):
            table.write([1], [[5, 5]])
        with pytest.raises(embank.PermissionDenied):
            table.push([1], [[1, 1]])
        with pytest.raises(embank.PermissionDenied):
            reader.drop_table("t")
        np.testing.assert_array_equal(table.embedding_bag([[1]]).values, rows)
        assert table.top_k(rows, 1, metric="l2")[0].tolist() == [[1]]


def test_a_wrong_token_is_counted_and_never_shown(guarded):
    name, labels = "embank_rpc_duration_seconds_count", {"code": "UNAUTHENTICATED"}
    before = metric(guarded.metrics_urls, name, **labels)
    with pytest.raises(embank.Unauthenticated, match="token is wrong") as wrong:
        embank.connect(guarded.addresses, token="my-secret")
    with pytest.raises(embank.InvalidArgument, match="one line") as malformed:
        embank.connect(guarded.addresses, token="my-secret\nx-other: header")
    assert "my-secret" not in f"{wrong.value}{malformed.value}"
    assert metric(guarded.metrics_urls, name, **labels) == before + 1


def test_training_under_mutual_tls(mutual, files, monkeypatch):
    for variable, name in (("CA", "ca"), ("CERT", "client.crt"), ("KEY", "client.key")):
        monkeypatch.setenv(f"EMBANK_TLS_{variable}", str(files / name))
    with embank.connect(mutual.addresses) as client:
        table = client.create_table("t", rows=2, dim=1, optimizer=SGD, init=embank.init.Constant(0))
        table.push([1], [[2]])
        assert table.read([0, 1]).tolist() == [[0], [-2]]


def test_the_health_port_serves_health_alone(mutual):
    assert is_healthy(mutual.health)
    assert status_of(mutual.health, "/embank.v1.ShardService/Describe") == "UNIMPLEMENTED"


@pytest.mark.parametrize(
    ("host", "names", "message"),
    [
        ("127.0.0.1", ("other-ca", "client.crt", "client.key"), "certificate is not trusted"),
        ("localhost", ("ca", "client.crt", "client.key"), "certificate is not for the host"),
        ("127.0.0.1", ("ca", "other-client.crt", "other-client.key"), "client's certificate"),
        ("127.0.0.1", ("ca",), "refused this client's certificate"),
        ("127.0.0.1", None, "it uses TLS"),
    ],
)
def test_a_wrong_certificate_is_named_without_waiting(mutual, files, host, names, message):
    tls = names and embank.TLS(*(files / name for name in names))
    with pytest.raises(embank.Unauthenticated, match=message):
        embank.connect(mutual.addresses[0].replace("127.0.0.1", host), tls=tls, timeout=3600)


def test_tls_to_a_plain_shard_is_named(guarded, files):
    with pytest.raises(embank.Unauthenticated, match="does not use TLS"):
        embank.connect(guarded.addresses, tls=embank.TLS(files / "ca"), timeout=3600)


@pytest.mark.parametrize(
    "names", [("missing",), ("writer",), ("ca", "client.crt"), ("ca", "client.crt", "shard.key")]
)
def test_wrong_client_files_are_refused(guarded, files, names):
    with pytest.raises(embank.InvalidArgument, match="TLS"):
        embank.connect(guarded.addresses, tls=embank.TLS(*(files / name for name in names)))


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
def test_listening_beyond_loopback_needs_authentication(host):
    def check(*flags):
        check_exposure(parse_config([f"--listen={host}:7070", *flags], {}))

    tls = ("--tls-cert=c", "--tls-key=k")
    for flags in ((), tls):
        with pytest.raises(embank.InvalidArgument, match="--insecure"):
            check(*flags)
    for flags in (("--insecure",), ("--token-file=t",), (*tls, "--tls-client-ca=a")):
        check(*flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--listen=0.0.0.0:0"], "--insecure"),
        (["--read-token-file=reader"], "needs --token-file"),
        (["--token-file=ca"], "on one line"),
        (["--tls-cert=shard.crt", "--tls-key=client.key"], "belong together"),
    ],
)
def test_the_server_refuses_to_start(files, flags, message):
    command = [sys.executable, "-m", "embank_server", "--listen=127.0.0.1:0", *flags]
    result = subprocess.run(command, cwd=files, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr
