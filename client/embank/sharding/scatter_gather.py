"""Queries sent in one message a shard, and the shards' parts of an answer put together."""

import collections
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from embank.rpc.call import LOOKUP, Reply
from embank.rpc.shards import Cluster
from embank.sharding.following import following_successors
from embank.sharding.split import Part, Split
from embank_kernels.backends import HOST
from embank_kernels.cpu.addresses import address_of
from embank_kernels.cpu.rows import Source, add_rows
from embank_kernels.dtypes import Array, DType
from embank_kernels.errors import InvalidArgument
from embank_protos.codecs.gradients import encode_bags
from embank_protos.v1 import arrays_pb2
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import PayloadReader, PayloadWriter


class Connected(Protocol):
    @property
    def cluster(self) -> Cluster:
        """The one that holds the tables now."""


class LookupRequests(dict[int, tuple[pb.LookupRequest, PayloadWriter]]):
    """The request and payload for each shard. A missing one is created on first use."""

    def __missing__(self, shard: int) -> tuple[pb.LookupRequest, PayloadWriter]:
        request = self[shard] = pb.LookupRequest(), PayloadWriter()
        return request


class ShardQuery(NamedTuple):
    """One query of one table, over all its shards."""

    split: Split
    kind: pb.QueryKind
    weights: Array | None = None  # For each entry of the whole batch.
    queries: Array | None = None  # For each bag of the whole batch.


class ShardResult(NamedTuple):
    """One shard's answer to one query. Its arrays are views of the message."""

    part: Part
    result: pb.Result
    payload: PayloadReader

    def by_entry(self, field: arrays_pb2.Array, shape: tuple[int, ...], dtype: DType) -> Array:
        """This shard's lines of an array with a line for each entry. `shape` is the whole's."""
        return self._lines(field, self.part.entries, shape, dtype)

    def by_bag(self, field: arrays_pb2.Array, shape: tuple[int, ...], dtype: DType) -> Array:
        """This shard's lines of an array with a line for each bag. `shape` is the whole's."""
        return self._lines(field, self.part.bag_numbers, shape, dtype)

    def _lines(
        self, field: arrays_pb2.Array, numbers: Array | None, shape: tuple[int, ...], dtype: DType
    ) -> Array:
        own = shape if numbers is None else (len(numbers), *shape[1:])
        return self.payload.take("the answer", field, (dtype,), own)


def checked_results(shard: int, reply: Reply, queries: int) -> Sequence[pb.Result]:
    results: Sequence[pb.Result] = reply.response.results
    if len(results) != queries:
        raise InvalidArgument(f"shard {shard} answered {queries} queries with {len(results)}")
    return results


def ask(session: Connected, queries: Sequence[ShardQuery]) -> list[list[ShardResult]]:
    """For each query, a result for each of its parts."""

    def attempt() -> list[list[ShardResult]]:
        requests = LookupRequests()
        parts = add_queries(requests, queries)
        return results_of(parts, session.cluster.call(LOOKUP, requests))

    return following_successors((query.split.table for query in queries), attempt)


def add_queries(requests: LookupRequests, queries: Sequence[ShardQuery]) -> list[list[Part]]:
    """Returns the parts that each query was split into."""
    all_parts = []
    for split, kind, weights, vectors in queries:
        split.table.check_alive()
        table_id = split.table.id  # Before its shards: see `TableRef.update`.
        all_parts.append(split.parts())
        for part in all_parts[-1]:
            request, payload = requests[part.shard]
            query = request.queries.add(table=table_id, kind=kind)
            encode_bags(query.bags, payload, part.bags)
            if weights is not None:
                payload.add(query.weights, part.of_entries(weights))
            if vectors is not None:
                payload.add(query.queries, part.of_bags(vectors))
    return all_parts


def results_of(all_parts: list[list[Part]], replies: dict[int, Reply]) -> list[list[ShardResult]]:
    asked = collections.Counter(part.shard for parts in all_parts for part in parts)
    results = {shard: iter(checked_results(shard, replies[shard], asked[shard])) for shard in asked}
    return [
        [
            ShardResult(part, next(results[part.shard]), replies[part.shard].payload)
            for part in parts
        ]
        for parts in all_parts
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
    pieces = [(own.part, own.by_entry(own.result.values, shape, dtype)) for own in answers]
    return merge_entries(pieces, shape, dtype)


def bag_values(
    answers: list[ShardResult], shape: tuple[int, int], dtype: DType
) -> list[tuple[Part, Array]]:
    return [(own.part, own.by_bag(own.result.values, shape, dtype)) for own in answers]


def add_bags(pieces: list[tuple[Part, Array]], shape: tuple[int, int], dtype: DType) -> Array:
    """A new array, with the shards' values for their bags added up."""
    if len(pieces) == 1 and pieces[0][0].bag_numbers is None:
        return pieces[0][1].copy()
    total = np.zeros(shape, dtype)
    for part, values in pieces:
        assert part.bag_numbers is not None
        if values.shape != (len(part.bag_numbers), shape[1]) or values.dtype != dtype:
            raise TypeError(f"a shard's answer has shape {values.shape}")
        rows = Source.arguments(total, part.bag_numbers)
        add_rows(dtype, shape[1])(0, len(values), address_of(values), *rows)
    return total


def bag_sums(answers: list[ShardResult], shape: tuple[int, int], dtype: DType) -> Array:
    pieces = bag_values(answers, shape, dtype)
    if len(answers) == 1 and answers[0].part.bag_numbers is None:
        return answers[0].payload.owned(pieces[0][1])
    return add_bags(pieces, shape, dtype)
