"""Sparse softmax served by real shards."""

import grpc
import numpy as np
import pytest

import embank
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import DTYPES, PayloadReader, PayloadWriter
from tests.harness.loopback import channel_to
from tests.harness.processes import metric
from tests.kernels.sparse.softmax_cases import SoftmaxCases, assert_close, one_row


class TestOnShards(SoftmaxCases):
    @pytest.fixture
    def api(self, client):
        return client


def softmax_calls(url):
    return metric([url], "embank_rpc_duration_seconds_count", method="Softmax")


def test_shards_serve_in_turn(cluster, client):
    before = np.array([softmax_calls(url) for url in cluster.metrics_urls])
    for _ in before:
        y = client.sparse_softmax(one_row([1.0, 2.0]))
        client.sparse_softmax_backward(y, y)
    assert [softmax_calls(url) for url in cluster.metrics_urls] == (before + 2).tolist()


def test_an_array_larger_than_a_message_is_served(client):
    rows, size = 80_000, 20
    values = np.random.default_rng(0).standard_normal((rows, size))
    indptr, indices = np.arange(rows + 1) * size, np.tile(np.arange(size), rows)
    y = client.sparse_softmax(embank.Csr(indptr, indices, values.reshape(-1), (rows, size)))
    assert_close(y.values.reshape(rows, size), np.exp(values) / np.exp(values).sum(1)[:, None])


def test_the_caller_owns_the_result(client):
    x = embank.Csr(np.array([0, 2]), np.array([0, 1]), np.zeros(2), (1, 2))
    y = client.sparse_softmax(x)
    y.indptr[:] = y.indices[:] = y.values[:] = 7
    assert (x.indptr.tolist(), x.indices.tolist(), x.values.tolist()) == ([0, 2], [0, 1], [0, 0])


@pytest.fixture
def raw(clusters):
    """The unary call, as a client in another language would make it."""
    with channel_to(clusters(1).addresses[0]) as channel:
        call = channel.unary_unary(
            "/embank.v1.ShardService/Softmax", response_deserializer=pb.SoftmaxResponse.FromString
        )

        def send(shape, axis=-1, gradient=None, edit=None, **arrays):
            request, payload = pb.SoftmaxRequest(axis=axis), PayloadWriter()
            request.input.shape.extend(shape)
            for name, array in arrays.items():
                if array is not None:
                    payload.add(getattr(request.input, name), np.asarray(array))
            if gradient is not None:
                payload.add(request.gradient, np.asarray(gradient))
            if edit:
                edit(request)
            response = call(payload.whole(request), timeout=30)
            reader = PayloadReader(memoryview(response.payload))
            return {
                field.name: reader.take(field.name, value, DTYPES.values()).tolist()
                for field, value in response.output.ListFields()
                if field.name != "shape"
            }

        yield send


COO = {"shape": (2, 3), "indices": [[0, 0], [0, 2]], "values": [1.0, 1.0]}
CSR = {"shape": (2, 3), "indptr": [0, 2, 2], "indices": [0, 2], "values": [1.0, 1.0]}


@pytest.mark.parametrize("array", [COO, CSR])
def test_indices_that_are_canonical_are_not_sent_back(raw, array):
    assert raw(**array) == {"values": [0.5, 0.5]}
    assert raw(**array | {"values": [0.5, 0.5]}, gradient=[4.0, 0.0]) == {"values": [1, -1]}


def test_a_shard_sorts_and_sums_entries_itself(raw):
    values, y = [1.0, 3.0, 2.0], [0.5, 0.5]
    assert raw((3,), indices=[[2, 0, 2]], values=values) == {"indices": [[0, 2]], "values": y}
    found = raw((1, 3), indptr=np.int32([0, 3]), indices=np.int32([2, 0, 2]), values=values)
    assert found == {"indptr": [0, 2], "indices": [0, 2], "values": y}
    found = raw((3,), indices=[[2, 0]], values=y, gradient=[4.0, 0.0])
    assert found == {"indices": [[0, 2]], "values": [-1, 1]}


def test_entries_that_take_no_bytes_take_no_memory(raw):
    found = raw((0,), indices=np.empty((0, 2**50), int), values=np.empty((2**50, 0)))
    assert found == {"indices": [], "values": [[]]}


def beyond_the_payload(request):
    request.input.values.offset = 2**20


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": ()}, "values is missing"),
        (COO | {"indices": None}, "indices is missing"),
        (COO | {"values": [1, 1]}, "values has type int64"),
        (COO | {"values": [1.0]}, r"values has shape \(1,\)"),
        (COO | {"indices": [[0.0, 0], [0, 2]]}, "indices has type float64"),
        (COO | {"indices": [0, 2]}, r"indices has shape \(2,\)"),
        (COO | {"indices": [[0, 0], [0, 3]]}, r"indices\[1\]\[1\] is 3"),
        (COO | {"indices": [[0, -(2**62)], [0, 2]], "axis": 1}, r"indices\[0\]\[1\] is -"),
        (COO | {"shape": (2, 2**63)}, r"shape\[1\] is 9223372036854775808"),
        (COO | {"shape": (3,) * 100_000}, "shape has 100000 dimensions"),
        (COO | {"axis": 2}, "axis is 2"),
        (COO | {"gradient": [1.0]}, r"gradient has shape \(1,\)"),
        (COO | {"gradient": np.float32([1, 1])}, "gradient has type float32"),
        (COO | {"edit": beyond_the_payload}, "values takes 16 bytes from offset"),
        (CSR | {"indptr": [0, 2**40, 2]}, "indptr must not decrease"),
        (CSR | {"indptr": [0, 2, 2**40]}, "must be the number of indices"),
        (CSR | {"indptr": [-1, 2, 2]}, r"indptr\[0\] is -1"),
        (CSR | {"indptr": [0, 2]}, r"indptr has shape \(2,\)"),
        (CSR | {"indices": [0, 2**40], "axis": 0}, r"indices\[1\] is 1099511627776"),
        (CSR | {"shape": (2, 3, 1)}, "two dimensions"),
    ],
)
def test_a_shard_refuses_a_bad_request_and_goes_on(raw, fields, message):
    with pytest.raises(grpc.RpcError, match=message) as refusal:
        raw(**fields)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert raw(**COO) == {"values": [0.5, 0.5]}
