"""A shard's calls as ordinary protobuf messages, without the Python client and its checks."""

import itertools

import numpy as np

from embank_protos.codecs.gradients import encode_bags, shorten
from embank_protos.placement import shards_of
from embank_protos.v1 import arrays_pb2, table_pb2
from embank_protos.v1 import shard_pb2 as pb
from embank_protos.wire.payload import CODES

ROWS, DIM = 30, 2
OWN = np.flatnonzero(shards_of(np.arange(ROWS), 3) == 0)[:2]
FOREIGN = np.flatnonzero(shards_of(np.arange(ROWS), 3) == 1)[:2]
ONES = np.ones((2, DIM), np.float32)


class Raw:
    """Shard 0, through ordinary protobuf messages."""

    def __init__(self, channel, table, protocol=0):
        self.channel, self.table = channel, table
        self.protocol = protocol
        self.client = self.call(pb.ChangeRequest(register=pb.Register())).client
        self.numbers = itertools.count(1)
        self.id = self.call(pb.DescribeRequest(name="t")).tables[0].id

    def call(self, request):
        if self.protocol:
            request.protocol = self.protocol
        name = type(request).__name__.removesuffix("Request")
        data = self.channel.unary_unary(f"/embank.v1.ShardService/{name}")(
            request.SerializeToString()
        )
        return getattr(pb, f"{name}Response").FromString(data)

    def stream(self, *requests):
        call = self.channel.stream_stream("/embank.v1.ShardService/ChangeStream")
        frames = (r if isinstance(r, bytes) else r.SerializeToString() for r in requests)
        return [pb.ChangeResponse.FromString(frame) for frame in call(frames)]

    def change(self, **fields):
        return pb.ChangeRequest(client=self.client, number=next(self.numbers), **fields)

    def push(self, ids=OWN, values=ONES, offsets=None, **arrays):
        request = self.change()
        gradient = request.push.gradients.add(table=self.id)
        attach(request, gradient.bags, ids=ids, offsets=offsets)
        attach(request, gradient, values=values, **arrays)
        return request

    def lookup(self, ids=OWN, offsets=None, kind=pb.QUERY_KIND_SUM, **arrays):
        request = pb.LookupRequest()
        query = request.queries.add(table=self.id, kind=kind)
        attach(request, query.bags, ids=ids, offsets=offsets)
        attach(request, query, **arrays)
        return request

    def write(self, ids=OWN, values=ONES):
        request = self.change(write=pb.Write(table=self.id))
        attach(request, request.write.rows, ids=ids, values=values)
        return request

    def create(self, edit):
        spec = self.call(pb.DescribeRequest(name="t")).tables[0].spec
        spec.name = "new"
        edit(spec)
        create = pb.CreateTable(table=7, spec=spec, stage=table_pb2.STAGE_CREATING)
        return self.change(create_table=create)


def attach(request, message, **arrays):
    for name, given in arrays.items():
        if given is not None:
            array = np.asarray(given)
            field = arrays_pb2.Array(
                dtype=CODES[array.dtype], shape=array.shape, offset=len(request.payload)
            )
            getattr(message, name).CopyFrom(field)
            request.payload += array.tobytes() + bytes(-array.nbytes % 8)


def encode_term(message, payload, term):
    """A `pb.Gradient`, as clients of protocol 0 send it."""
    encode_bags(message.bags, payload, shorten(term.ids, term.offsets))
    for name in ("values", "weights", "winners"):
        if (array := getattr(term, name)) is not None:
            payload.add(getattr(message, name), array)
