"""Paths, settings, tensors and ids as people have them give what the plain ones give."""

import codecs

import numpy as np
import pytest

import embank
from tests.client.cli.processes import run
from tests.harness.counter import COUNTER, IDS, ONES

SGD = embank.optim.SGD(lr=1.0)
UNSIGNED = np.array([[2**63, 2**64 - 1], [7, 2**63 + 5]], np.uint64)
SIGNED = np.array([[-(2**63), -1], [7, 5 - 2**63]])
QUERY = np.array([[1.0, 2.0], [3.0, -1.0]])
CALLS = {
    "read": lambda table, ids: table.read(ids),
    "state": lambda table, ids: table.state(ids),
    "contains": lambda table, ids: table.contains(ids),
    "bag": lambda table, ids: table.embedding_bag(ids).values,
    "attention": lambda table, ids: table.attention_bag(QUERY, ids).values,
    "candidates": lambda table, ids: table.candidate_softmax(QUERY, ids).values,
    "gradient": lambda table, ids: table.gradient(ids, np.ones((2, 2, 2))).rows(),
    "features": lambda table, ids: embank.Features({"a": table, "b": table}).lookup(ids).values,
}


@pytest.fixture
def cluster(clusters):
    return clusters(3)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    home, here = tmp_path / "home", tmp_path / "here"
    here.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("EMBANK_CACHE_DIR", "~/cache")
    monkeypatch.chdir(here)
    with embank.LocalCluster(data_dir="~/data") as local, embank.connect(local.addresses) as client:
        table = client.create_table("t", **COUNTER)
        table.push(IDS, ONES)
        client.save("~/saved")
        table.export("~/t.npz")
        client.drop_table("t")
        refused = run("save", "~/saved", "--addresses", local.addresses[0])
        assert "would only erase the checkpoint" in refused.stderr
        client.load("~/saved")
        assert (client.table("t").read(IDS) == -1).all()
    assert {path.name for path in home.iterdir()} == {"cache", "data", "saved", "t.npz"}
    assert not list(here.iterdir())


def test_connect_reads_its_variables_as_people_write_them(client, cluster, monkeypatch):
    client.create_table("t", **COUNTER)
    monkeypatch.setenv("EMBANK_ADDRESSES", "grpc://{};{}\n{} ".format(*cluster.addresses))
    monkeypatch.setenv("EMBANK_DIRECT_STREAMS", "False")
    with embank.connect() as other:
        assert other.tables() == ["t"]
        assert not other._session.settings.direct_streams


def test_tokens_and_certificates_may_have_a_byte_order_mark(tmp_path):
    authority = pytest.importorskip("trustme").CA()
    issued = authority.issue_cert("127.0.0.1")
    blobs = {"ca": authority.cert_pem, "cert": issued.cert_chain_pems[0]}
    for name, blob in (blobs | {"key": issued.private_key_pem}).items():
        (tmp_path / name).write_bytes(codecs.BOM_UTF8 + blob.bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "token").write_text("secret\r\n", encoding="utf-16")
    flags = {"token-file": "token", "tls-cert": "cert", "tls-key": "key", "tls-client-ca": "ca"}
    options = [f"--{flag}={tmp_path / name}" for flag, name in flags.items()]
    tls = embank.TLS(*(tmp_path / name for name in ("ca", "cert", "key")))
    with embank.LocalCluster(options=options) as local:
        for token in ("secret", "\ufeffsecret\r\n", (tmp_path / "token").read_bytes()):
            with embank.connect(local.addresses, token=token, tls=tls) as client:
                assert client.tables() == []


def test_counts_and_types_may_be_written_as_in_a_configuration_file(client):
    plain = client.create_table("t", dim=4, optimizer=SGD, max_rows=10**6, dtype="bfloat16")
    plain.write(IDS, np.ones((len(IDS), 4)))
    for max_rows in (1e6, "1e6", np.float32(1e6)):
        same = client.create_table("t", dim=4.0, optimizer=SGD, max_rows=max_rows, dtype="bf16")
        assert sum(len(ids) for ids, _ in same.scan(1e3)) == len(IDS)
    assert client.create_table("rows", rows=1e3, dim=1, optimizer=None).info().rows == 1000
    assert (embank.Sync("2"), embank.Async(1e1)) == (embank.Sync(2), embank.Async(10))
    for max_rows in (1000.5, 1e17, float("nan"), float("inf"), "many", True):
        with pytest.raises(embank.InvalidArgument, match="max_rows is"):
            client.create_table("u", dim=4, optimizer=SGD, max_rows=max_rows)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("given", ["float32", "bfloat16"])
def test_tensors_of_any_float_type_may_require_a_gradient(client, dtype, given):
    torch = pytest.importorskip("torch")
    expected = np.array([[1.5, -2.0], [0.25, 3.0]])
    weight = torch.nn.Parameter(torch.tensor(expected.T, dtype=getattr(torch, given)))
    table = client.create_table("t", rows=2, dim=2, optimizer=SGD, dtype=dtype)
    table.write([0, 1], weight.T)
    np.testing.assert_array_equal(table.read([0, 1]).astype(float), expected)
    table.push([0, 1], list(-weight.T))
    np.testing.assert_array_equal(table.read([0, 1]).astype(float), 2 * expected)
    parameter = client.create_parameter("p", weight, optimizer=None)
    assert parameter.read().dtype.name == given
    parameter.write(weight.T)
    np.testing.assert_array_equal(parameter.read().astype(float), expected)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_unsigned_ids_are_the_same_bits_in_a_table_without_rows(client, call):
    table = client.create_table("t", dim=2, optimizer=embank.optim.Adagrad())
    table.write(UNSIGNED[0], QUERY)
    table.push(UNSIGNED[1, 1:], QUERY[:1])
    assert table.read(SIGNED[0]).tolist() == QUERY.tolist()
    assert table.contains(SIGNED).tolist() == [[True, True], [False, True]]
    mixed = [[2**63, -1], [7, 2**63 + 5]]
    for ids in (UNSIGNED, UNSIGNED.tolist(), UNSIGNED.astype(object), mixed):
        np.testing.assert_equal(call(table, ids), call(table, SIGNED))
    with pytest.raises(embank.InvalidArgument, match=rf"ids\[0, 0\] is {2**64}.* or uint64"):
        call(table, [[2**64, 1], [2, 3]])

    numbered = client.create_table("numbered", rows=8, dim=2, optimizer=SGD)
    with pytest.raises(embank.InvalidArgument, match=rf"ids\[0, 0\] is {2**63}"):
        call(numbered, UNSIGNED)


def test_an_unsigned_id_may_be_the_padding(client):
    table = client.create_table("t", dim=2, optimizer=SGD)
    features = embank.Features({"a": table}, padding_idx=2**64 - 1)
    for found in (
        table.embedding_bag(UNSIGNED[:1], padding_idx=UNSIGNED[0, 1]),
        features.lookup(UNSIGNED[None, :1]),
    ):
        np.testing.assert_array_equal(found.values, table.read([-(2**63)]))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_strings_as_ids_get_an_error_that_names_hash_ids(client, call):
    table = client.create_table("t", dim=2, optimizer=SGD)
    words = [["cat", "dog"], ["a", "b"]]
    for ids in (words, np.array(words), np.array(words, object), np.array(words, bytes)):
        with pytest.raises(embank.InvalidArgument, match=r"is b?'cat', .*embank\.hash_ids"):
            call(table, ids)
