"""Sparse softmax as a call, served by the shards in turn."""

from typing import Any, Protocol, TypeAlias

from embank.rpc.call import SOFTMAX, Reply
from embank.session import Session
from embank.sharding.out_of_memory import explains_out_of_memory
from embank_kernels.backends import HOST
from embank_kernels.checks import as_flag
from embank_kernels.dtypes import INT64
from embank_kernels.sparse.arrays import Coo, Csr, as_sparse, is_sparse
from embank_kernels.sparse.canonical import canonical
from embank_kernels.sparse.matching import values_at
from embank_kernels.sparse.softmax import as_axis
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadWriter


class SciPySparse(Protocol):
    """SciPy's COO or CSR array or matrix. SciPy is not a dependency, so it cannot be named."""

    def tocoo(self) -> object: ...


SparseLike: TypeAlias = Coo | Csr | SciPySparse


@explains_out_of_memory
def remote_softmax(session: Session, turn: int, x: Any, dy: Any, axis: int, log: bool) -> Coo | Csr:
    """Compute the softmax of `x` on a shard, or with `dy` the gradient of the result `x`.

    The input is made canonical before it is sent, so the result has the same indices, and only its
    values come back.
    """
    name = "x" if dy is None else "y"
    x = canonical(HOST, name, as_sparse(name, x))
    request = pb.SoftmaxRequest(axis=as_axis(axis, x), log=as_flag("log", log))
    request.input.shape.extend(x.shape)
    payload = PayloadWriter()
    payload.add(request.input.indices, x.indices)
    payload.add(request.input.values, x.values)
    if isinstance(x, Csr):
        payload.add(request.input.indptr, x.indptr)
    if dy is not None:
        dy = as_sparse("dy", dy) if is_sparse(dy) else dy
        payload.add(request.gradient, values_at(HOST, "dy", dy, x))

    def call() -> Reply:
        cluster = session.cluster
        shard = turn % cluster.size
        return cluster.call(SOFTMAX, {shard: (request, payload)})[shard]

    response, reader = session.on_one_cluster(call)
    values = reader.take("the answer", response.output.values, [x.values.dtype], x.values.shape)
    if isinstance(x, Csr):
        return Csr(x.indptr.astype(INT64), x.indices.astype(INT64), values.copy(), x.shape)
    return Coo(x.indices.astype(INT64), values.copy(), x.shape)
