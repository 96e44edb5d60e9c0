"""Queries sent in one message a shard, and the shards' parts of an answer put together."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embank.rpc.call import LOOKUP
from embank.rpc.shards import Cluster
from embank.sharding.split import Part
from embank.sharding.table_ref import TableRef
from embank_kernels.backends import HOST
from embank_kernels.cpu.rows import add_rows
from embank_kernels.dtypes import Array, DType
from embank_kernels.errors import NotFound
from embank_protos.codecs.gradients import encode_bags
from embank_protos.v1 import arrays_pb2
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import DTYPES, PayloadReader, PayloadWriter


class ShardQuery(NamedTuple):
    """One query of one table, over all its shards."""

    table: TableRef
    kind: pb.QueryKind
    parts: list[Part]
    weights: Array | None = None  # For each entry of the whole batch.
    queries: Array | None = None  # For each bag of the whole batch.


class ShardResult(NamedTuple):
    """One shard's. Its arrays are views of the message."""

    part: Part
    result: pb.Result
    payload: PayloadReader

    def array(self, field: arrays_pb2.Array) -> Array:
        return self.payload.take("the answer", field, DTYPES.values())

    @property
    def values(self) -> Array:
        return self.array(self.result.values)


def ask(cluster: Cluster, asks: Sequence[ShardQuery]) -> list[list[ShardResult]]:
    """For each ask, an answer for each of its parts."""
    try:
        return _ask(cluster, asks)
    except NotFound:
        if not all([table.refresh() for table in {item.table for item in asks}]):  # noqa: C419
            raise
    return _ask(cluster, asks)


def _ask(cluster: Cluster, asks: Sequence[ShardQuery]) -> list[list[ShardResult]]:
    requests: dict[int, tuple[pb.LookupRequest, PayloadWriter]] = {}
    for table, kind, parts, weights, queries in asks:
        table.check_alive()
        for part in parts:
            if part.shard not in requests:
                requests[part.shard] = pb.LookupRequest(), PayloadWriter()
            request, payload = requests[part.shard]
            query = request.queries.add(table=table.id, kind=kind)
            encode_bags(query.bags, payload, part.bags)
            if weights is not None:
                payload.add(query.weights, part.of_entries(weights))
            if queries is not None:
                payload.add(query.queries, part.of_bags(queries))
    replies = cluster.call(LOOKUP, requests)
    results = {shard: iter(reply.response.results) for shard, reply in replies.items()}
    return [
        [
            ShardResult(part, next(results[part.shard]), replies[part.shard].payload)
            for part in item.parts
        ]
        for item in asks
    ]


def seen_updates(answers: list[ShardResult]) -> dict[int, int]:
    return {answer.part.shard: answer.result.updates for answer in answers}


def merge_entries(pieces: list[tuple[Part, Array]], shape: tuple[int, ...], dtype: DType) -> Array:
    """A new array, from the shards' values for their entries."""
    merged = np.empty(shape, dtype)
    for part, values in pieces:
        if part.entries is None:
            merged[...] = values
        elif values.ndim == 2:
            HOST.scatter(merged, part.entries, values)
        else:
            merged[part.entries] = values
    return merged


def entry_values(answers: list[ShardResult], shape: tuple[int, ...], dtype: DType) -> Array:
    return merge_entries([(answer.part, answer.values) for answer in answers], shape, dtype)


def add_bags(pieces: list[tuple[Part, Array]], shape: tuple[int, int], dtype: DType) -> Array:
    """A new array, with the shards' values for their bags added up."""
    if len(pieces) == 1 and pieces[0][0].bag_numbers is None:
        return pieces[0][1].copy()
    total = np.zeros(shape, dtype)
    for part, values in pieces:
        assert part.bag_numbers is not None
        if values.shape != (len(part.bag_numbers), shape[1]):
            raise TypeError(f"a shard's answer has shape {values.shape}")
        add_rows(dtype, shape[1])(total, part.bag_numbers, values, len(values))
    return total


def bag_sums(answers: list[ShardResult], shape: tuple[int, int], dtype: DType) -> Array:
    if len(answers) == 1 and answers[0].part.bag_numbers is None:
        return answers[0].payload.owned(answers[0].values)
    return add_bags([(answer.part, answer.values) for answer in answers], shape, dtype)
