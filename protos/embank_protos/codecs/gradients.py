"""Bags and gradients to and from protobuf. Decoding checks all that kernels rely on."""

from typing import NamedTuple

import numpy as np

from embank_kernels.backends import HOST
from embank_kernels.bags import check_offsets
from embank_kernels.checks import check_finite, first_where, outside_table
from embank_kernels.cpu import scans
from embank_kernels.dtypes import INT32, INT64, Array
from embank_kernels.errors import InvalidArgument
from embank_kernels.offsets import even_offsets
from embank_kernels.types import EVERY_ENTRY, Term
from embank_protos.spec import TableSpec
from embank_protos.v1 import arrays_pb2, shard_pb2
from embank_protos.wire.payload import INTEGERS, PayloadReader, PayloadWriter

_NO_IDS = np.empty(0, INT64)


class WireBags(NamedTuple):
    """Bags in their shortest form."""

    ids: Array
    offsets: Array | None
    size: int  # of every bag, if there are no offsets


def shorten(ids: Array, offsets: Array) -> WireBags:
    if (narrow := scans.converted(ids, INT32, -(2**31), 2**31 - 1)) is not None:
        ids = narrow
    size = scans.common_size(offsets)
    return WireBags(ids, None if size else offsets.astype(INT32), size)


def encode_bags(message: arrays_pb2.Bags, payload: PayloadWriter, bags: WireBags) -> None:
    payload.add(message.ids, bags.ids)
    if bags.offsets is None:
        message.bag_size = bags.size
    else:
        payload.add(message.offsets, bags.offsets)


def decode_bags(
    message: arrays_pb2.Bags, payload: PayloadReader, spec: TableSpec
) -> tuple[Array, Array]:
    """Ids and offsets as int64."""
    ids = payload.take("ids", message.ids, INTEGERS, (None,))
    if len(ids) >= 2**31:
        raise InvalidArgument(f"there are {len(ids)} ids, but there must be fewer than 2**31")
    if message.HasField("offsets"):
        offsets = payload.take("offsets", message.offsets, INTEGERS, (None,)).astype(INT64)
        if not len(offsets):
            raise InvalidArgument("offsets is empty, but must have one more element than bags")
        check_offsets(offsets, HOST.survey(_NO_IDS, offsets), len(ids))
    else:
        size = message.bag_size or 1
        if len(ids) % size:
            raise InvalidArgument(f"there are {len(ids)} ids, which do not make bags of {size}")
        offsets = even_offsets(len(ids) // size, size)
    if spec.rows is None:
        return ids.astype(INT64, copy=False), offsets
    if (wide := scans.converted(ids, INT64, 0, spec.rows - 1)) is None:
        raise outside_table(ids, spec.rows)
    return wide, offsets


def encode_empty_term(message: shard_pb2.Gradient, payload: PayloadWriter, spec: TableSpec) -> None:
    payload.add(message.bags.ids, np.empty(0, INT32))
    payload.add(message.values, np.empty((0, spec.dim), spec.compute_type))


def decode_term(message: shard_pb2.Gradient, payload: PayloadReader, spec: TableSpec) -> Term:
    ids, offsets = decode_bags(message.bags, payload, spec)
    real = (spec.compute_type,)
    shape = (len(offsets) - 1, spec.dim)
    values = payload.take("the gradient", message.values, real, shape)
    weights = winners = None
    if message.HasField("weights"):
        weights = payload.take("weights", message.weights, real, ids.shape)
    if message.HasField("winners"):
        winners = payload.take("winners", message.winners, (INT32,), shape)
    term = Term(ids, offsets, values, weights, winners)
    check_winners(term)
    check_term(term)
    return term


def check_winners(term: Term) -> None:
    if (winners := term.winners) is None:
        return
    inside = (winners >= term.offsets[:-1, None]) & (winners < term.offsets[1:, None])
    if (wrong := ~inside & ((winners >= 0) | (winners < EVERY_ENTRY))).any():
        raise InvalidArgument(
            f"{first_where('winners', winners, wrong)}, but must be in its bag, -1 or -2"
        )


def check_term(term: Term) -> None:
    check_finite("gradient", term.values)
    if term.weights is not None:
        check_finite("the gradient's weights", term.weights)
